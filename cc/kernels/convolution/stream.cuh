// A block's weights on their way through a pipeline, the same steps for each of its tiles.
#pragma once

#include "kernels/matrix/pipeline.cuh"

namespace kf {
inline namespace on_cuda {

// Each multiplying warp has one. The warp that `fills` copies a step into each stage as soon as all
// have used it. If there is a stage for every step, it copies them once.
template <class Cores, int kStepBytes>
class WeightStream {
 public:
  KF_INLINE WeightStream(StageBarriers* barriers, char* memory, int stages, const char* weights,
                         int steps, int tiles, bool fills)
      : memory_(memory),
        weights_(weights),
        steps_(steps),
        fills_(fills),
        state_{barriers, stages, stages < steps},
        behind_{barriers, stages},
        unmarked_{barriers, stages},
        left_(state_.refills ? tiles * steps : stages) {
    KF_UNROLL_BY(1)
    for (int stage = 0; stage < stages; ++stage) refill();
    complete();
  }

  // Returns the current step's weights.
  KF_INLINE const char* await() const {
    state_.await_filled();
    return memory_ + state_.stage * kStepBytes;
  }

  // Call this once the products of the step before are done, if there is one.
  KF_INLINE void release_previous() {
    if (left_ == 0 || behind_.stage == state_.stage) return;
    behind_.mark_emptied();
    complete();
    refill();
    if (left_ == 0) complete();
  }

  KF_INLINE void advance() { state_.advance(); }

 private:
  KF_INLINE void complete() {
    if (fills_) Cores::complete(unmarked_, behind_);
  }

  KF_INLINE void refill() {
    if (fills_) {
      behind_.await_emptied();
      Cores::template fill<kStepBytes>(behind_, memory_ + behind_.stage * kStepBytes,
                                       weights_ + uint64_t(unsigned(step_)) * kStepBytes);
    }
    behind_.advance();
    step_ = step_ + 1 == steps_ ? 0 : step_ + 1, --left_;
  }

  char* const memory_;
  const char* const weights_;
  const int steps_;
  const bool fills_;
  PipelineState state_, behind_,
      unmarked_;         // the stage in use, the next to refill, and the next to complete
  int left_, step_ = 0;  // how many copies are still to come, and the step of the next
};

}  // namespace on_cuda
}  // namespace kf
