// Lends a kernel the threads of the OpenMP runtime that PyTorch has loaded. They spin for a while
// after each of its ops, so threads of our own would compete with them for the cores.
#pragma once

#include <condition_variable>
#include <deque>
#include <exception>
#include <mutex>
#include <thread>

#include "kernels/core/kernel.h"

// It is weak, so that the module also loads in a process without that runtime.
extern "C" __attribute__((weak, visibility("default"))) void GOMP_parallel(void (*)(void*), void*,
                                                                           unsigned, unsigned);

namespace kf {

// One parallel region, in which the calling thread runs a kernel and the others take its tasks.
class OpenMpTeam {
 public:
  static void run(const Call& call, Context context) {
    if (!GOMP_parallel || context.threads < 2) {
      context.threads = 1;
      return call.run(context);
    }
    OpenMpTeam team(call, context);
    GOMP_parallel([](void* self) { static_cast<OpenMpTeam*>(self)->join(); }, &team,
                  context.threads, 0);
    if (team.error_) std::rethrow_exception(team.error_);
  }

 private:
  using Task = std::function<void()>;

  OpenMpTeam(const Call& call, const Context& context) : call_(call), context_(context) {
    context_.schedule = [this](Task task) { push(std::move(task)); };
  }

  void join() {
    if (std::this_thread::get_id() != caller_) {
      while (const Task task = pop()) task();
      return;
    }
    try {
      call_.run(context_);
    } catch (...) {
      error_ = std::current_exception();
    }
    for (int i = 1; i < context_.threads; ++i) push({});  // an empty task dismisses a thread
  }

  void push(Task task) {
    std::lock_guard lock(mutex_);
    tasks_.push_back(std::move(task));
    changed_.notify_one();
  }

  Task pop() {
    std::unique_lock lock(mutex_);
    changed_.wait(lock, [&] { return !tasks_.empty(); });
    Task task = std::move(tasks_.front());
    tasks_.pop_front();
    return task;
  }

  const Call& call_;
  Context context_;
  const std::thread::id caller_ = std::this_thread::get_id();
  std::mutex mutex_;
  std::condition_variable changed_;
  std::deque<Task> tasks_;
  std::exception_ptr error_;
};

}  // namespace kf
