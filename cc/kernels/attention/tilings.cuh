// The forms in which each pass of attention is compiled, and the choice among them.
#pragma once

#include "kernels/attention/pipelines.cuh"

namespace kf {
inline namespace on_cuda {

enum class Pass { kForward, kQueries, kKeys };

// kDepth is the deepest head that stays in shared memory, or zero for the chunked pipeline. A
// kPlain kernel has neither bias nor cap, which frees the registers for another block.
template <class T, Pass kPass, int kDepth, bool kIsPlain = false, bool kIsExact = false>
struct Tiling {
  using Element = T;
  static constexpr bool kPlain = kIsPlain, kExact = kIsExact, kByKey = kPass == Pass::kKeys;
  static constexpr bool kTf32 = sizeof(T) == 4 && !kExact;
  static constexpr int kHeld = kPass == Pass::kForward ? 1 : 2;
  static constexpr int kDepthPanels = kDepth / kPanelColumns<T>;

  // The columns of a block's output. The keys' pass has two outputs, and room for half as many.
  static constexpr int kColumns = kExact                                    ? 64
                                  : kDepth == 0 || (kByKey && kDepth > 128) ? 128
                                                                            : kDepth;
  static constexpr int kPanels = kColumns / kPanelColumns<T>, kSums = kColumns / 2;

  // Where few blocks fit in shared memory, two warpgroups of the forward pass share the streamed
  // tiles. Otherwise lone warpgroups are faster, since one's softmax overlaps another's GEMMs.
  static constexpr int kGroups = kPass == Pass::kForward && kDepthPanels > 1 ? 2 : 1;
  static constexpr int kThreads = kGroups * kTileThreads;
  // Before Hopper the operands of mma.sync take registers too, and shared memory holds no more.
  static constexpr int kBlocks =
      kDepthPanels != 1 ? 1 : 2 + kPlain + (!kByKey && (kArchitecture == 900 || !kPlain));

  static constexpr int kFirstArchitecture = kDepth > 128                        ? 900
                                            : kExact || std::is_same_v<T, Half> ? 750
                                                                                : 800;
  static constexpr int kLastArchitecture = 1 << 20;
};

template <class Tiling>
constexpr int kSharedBytes = Pipeline<Tiling>::kBytes + kSharedSlack;

// Calls launch(Tiling{}) with the fastest one that serves a problem on this GPU.
template <Pass kPass, class T, class Launch>
void with_tiling(const Call& call, const Problem<T>& problem, const Launch& launch) {
  const int architecture = 10 * current_gpu().code_architecture;
  const int depth = std::max(problem.key.depth, problem.value.depth);
  auto tried = [&](auto tiling, bool serves) {
    using Tiling = decltype(tiling);
    serves &=
        architecture >= Tiling::kFirstArchitecture && Pipeline<Tiling>::kBytes <= shared_room();
    if (serves) launch(tiling);
    return serves;
  };
  bool done = false;
  if constexpr (sizeof(T) == 2) {
    const bool is_plain = problem.logits.is_plain;
    done = tried(Tiling<T, kPass, 64, true>{}, depth <= 64 && is_plain) ||
           tried(Tiling<T, kPass, 64>{}, depth <= 64 && !is_plain) ||
           tried(Tiling<T, kPass, 128>{}, depth <= 128) ||
           tried(Tiling<T, kPass, 256>{}, depth > 128) || tried(Tiling<T, kPass, 0>{}, true);
  } else if constexpr (sizeof(T) == 4) {
    const bool tf32 = call.integer("tf32");
    done = tried(Tiling<T, kPass, 64>{}, tf32 && depth <= 64) ||
           tried(Tiling<T, kPass, 0>{}, tf32) || tried(Tiling<T, kPass, 0, false, true>{}, true);
  }
  require(done, "This GPU has no attention kernel for ", name_of(call.dtype()));
}

}  // namespace on_cuda
}  // namespace kf
