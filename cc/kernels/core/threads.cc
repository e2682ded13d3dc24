#include "kernels/core/threads.h"

#include <algorithm>
#include <atomic>
#include <condition_variable>
#include <memory>
#include <mutex>

namespace kf {

// The caller may itself be one of the pool's threads, so it takes tasks too and waits only for
// tasks that have begun. A helper that starts late finds none left and touches only `progress`.
void run_tasks(const Context& context, int64_t count, const std::function<void(int64_t)>& task) {
  struct Progress {
    std::atomic<int64_t> next{0};
    int64_t done = 0;
    std::mutex mutex;
    std::condition_variable changed;
  };
  auto progress = std::make_shared<Progress>();
  auto work = [progress, count, &task] {
    int64_t done = 0;
    for (int64_t i; (i = progress->next++) < count; ++done) task(i);
    std::lock_guard lock(progress->mutex);
    progress->done += done;
    progress->changed.notify_one();
  };
  for (int64_t i = 1; i < std::min<int64_t>(context.threads, count); ++i) context.schedule(work);
  work();
  std::unique_lock lock(progress->mutex);
  progress->changed.wait(lock, [&] { return progress->done == count; });
}

}  // namespace kf
