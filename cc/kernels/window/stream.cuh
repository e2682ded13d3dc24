// A block's weights on their way through a ring, the same steps for each of its tiles.
#pragma once

#include "kernels/matrix/ring.cuh"

namespace kf {
inline namespace on_cuda {

// Each multiplying warp has one. The warp that `fills` copies a step into each slot as soon as all
// have used it. If there is a slot for every step, it copies them once.
template <class Cores, int kStepBytes>
class WeightStream {
 public:
  KF_INLINE WeightStream(SlotBarriers* barriers, char* memory, int slots, const char* weights,
                         int steps, int tiles, bool fills)
      : memory_(memory),
        weights_(weights),
        steps_(steps),
        fills_(fills),
        turn_{barriers, slots, slots < steps},
        behind_{barriers, slots},
        unmarked_{barriers, slots},
        left_(turn_.refills ? tiles * steps : slots) {
    KF_UNROLL_BY(1)
    for (int slot = 0; slot < slots; ++slot) refill();
    complete();
  }

  // Returns the current step's weights.
  KF_INLINE const char* await() const {
    turn_.await_filled();
    return memory_ + turn_.slot * kStepBytes;
  }

  // Call this once the products of the step before are done, if there is one.
  KF_INLINE void release_previous() {
    if (left_ == 0 || behind_.slot == turn_.slot) return;
    behind_.mark_emptied();
    complete();
    refill();
    if (left_ == 0) complete();
  }

  KF_INLINE void advance() { turn_.advance(); }

 private:
  KF_INLINE void complete() {
    if (fills_) Cores::complete(unmarked_, behind_);
  }

  KF_INLINE void refill() {
    if (fills_) {
      behind_.await_emptied();
      Cores::template fill<kStepBytes>(behind_, memory_ + behind_.slot * kStepBytes,
                                       weights_ + uint64_t(unsigned(step_)) * kStepBytes);
    }
    behind_.advance();
    step_ = step_ + 1 == steps_ ? 0 : step_ + 1, --left_;
  }

  char* const memory_;
  const char* const weights_;
  const int steps_;
  const bool fills_;
  Turn turn_, behind_, unmarked_;  // the slot in use, the next to refill, and the next to complete
  int left_, step_ = 0;            // how many copies are still to come, and the step of the next
};

}  // namespace on_cuda
}  // namespace kf
