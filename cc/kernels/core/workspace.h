// Scratch memory, handed out from the one buffer that a kernel's caller provides.
#pragma once

#include <algorithm>

#include "kernels/core/kernel.h"

namespace kf {

// Sums over some of the rows, laid out as [parts][sums][channels].
template <class A>
struct Partials {
  A* data;
  int parts;
  int64_t channels;
};

class Workspace {
 public:
  explicit Workspace(const Context& context) : context_(context) {}

  // How much a kernel takes may depend on shapes and attributes alone, never on addresses or the
  // GPU, because a planning run has neither.
  template <class T>
  T* take(int64_t count) {
    const size_t start = taken_;
    taken_ += (count * sizeof(T) + 255) / 256 * 256;
    if (context_.planning) return nullptr;
    require(taken_ <= context_.workspace_bytes, "The workspace is too small");
    return reinterpret_cast<T*>(static_cast<char*>(context_.workspace) + start);
  }

  // Room for the most parts that any loop splits these rows into.
  template <class A>
  Partials<A> take_partials(int64_t rows, int64_t channels, int sums) {
    const int64_t most = std::min({rows / 8, (1 << 18) / (channels + 1), int64_t{1024}}) + 1;
    return {take<A>(most * sums * channels), static_cast<int>(most), channels};
  }

  size_t taken() const { return taken_; }
  bool planning() const { return context_.planning; }

 protected:
  const Context& context_;

 private:
  size_t taken_ = 0;
};

}  // namespace kf
