// softmax(query @ key.T) @ value, a tile at a time, so that the scores are never written (Dao et
// al., 2022). `statistics` lets the backward pass compute the weights again.
#ifdef __CUDACC__
#include "kernels/attention/forward.cuh"
#else
#include "kernels/attention/cpu_passes.h"
#endif

namespace kf {
namespace {

struct Attention {
  static Kernel declare() {
    return declare_attention("Attention", {}, {{"out"}, {"statistics", Role::kWide}});
  }

  static void infer(Call& call) {
    const AttentionSizes sizes = infer_attention(call);
    call.produce("out", sizes.output());
    call.produce("statistics", sizes.statistics());
  }

  template <class T>
  static void run(const Call& call, Device& device) {
    attend(call, device, Problem<T>(call));
  }
};

const Register<Attention> attention;

}  // namespace
}  // namespace kf
