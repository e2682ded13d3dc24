// Brings the operands of a block's GEMMs into shared memory.
//
// A block holds a tile of one or two tensors for each warpgroup, and streams tiles of two more:
//
//                       held            streamed
//   forward             query           key, value
//   queries' gradient   query, grad     key, value
//   keys' gradient      key, value      query, grad
//
// run(visits, prologue, body) calls body(visit) for each tile that the warpgroup sees. Within it:
//
//   scores<i>(acc)              acc = held[i] @ streamed[i].T
//   weigh<i>(acc, weights)      acc += weights @ streamed[i], for the block's slice of its columns
//   terms()                     the RowTerms of the streamed queries
#pragma once

#include "kernels/attention/panel_loader.cuh"
#include "kernels/attention/schedule.cuh"

namespace kf {
inline namespace on_cuda {

// What the backward pass needs of each query: its statistics in base 2, and D.
struct alignas(16) RowTerms {
  float reference, log_sum, delta, padding = 0;
};

template <class T>
struct Operands {
  Source<T> held[2], streamed[2];
  RowTerms* terms;  // with whole tiles for each head
};

// Those of one head.
template <class T>
int64_t streamed_bytes(const Operands<T>& operands) {
  const Heads<const T>&first = operands.streamed[0].heads, &second = operands.streamed[1].heads;
  return int64_t{first.length} * (first.depth + second.depth) * sizeof(T);
}

constexpr int kTermBytes = kTile * sizeof(RowTerms);

template <class Tiling>
class PipelineBase {
 public:
  using T = typename Tiling::Element;
  using TensorCores =
      std::conditional_t<kArchitecture == 900 && sizeof(T) == 2, WgmmaCores<T>, MmaCores<T>>;
  using Cores = std::conditional_t<Tiling::kExact, FmaCores, TensorCores>;

  // A warpgroup's own panel, which is free once run() has returned.
  KF_INLINE char* scratch() const { return memory_ + group() * kPanelBytes; }
  KF_INLINE static int group() {
    return Tiling::kGroups == 1 ? 0 : __shfl_sync(~0u, threadIdx.x / kTileThreads, 0);
  }

 protected:
  using Loader =
      std::conditional_t<kArchitecture == 900, TmaLoader, ThreadLoader<Tiling::kThreads>>;

  // `key_head` is the one that the block holds or streams.
  KF_INLINE PipelineBase(const Problem<T>& problem, const Operands<T>& operands,
                         const BlockPlace& place, int key_head, int bytes)
      : problem_(problem),
        operands_(operands),
        place_(place),
        key_head_(key_head),
        memory_(held_shared_memory()),
        loader_(memory_ + bytes - sizeof(uint64_t)) {}

  KF_INLINE void copy_held(char* to, int operand, int group, int panel) {
    const Rows rows = {place_.batch, Tiling::kByKey ? key_head_ : place_.head,
                       place_.block * Tiling::kGroups + group};
    loader_.panel(to, operands_.held[operand], rows, panel);
  }

  KF_INLINE void copy_streamed(char* to, int operand, const Visit& visit, int panel) {
    const Rows rows = {place_.batch, Tiling::kByKey ? visit.head : key_head_, visit.tile};
    loader_.panel(to, operands_.streamed[operand], rows, panel);
  }

  KF_INLINE void copy_terms(char* to, const Visit& visit) {
    if constexpr (Tiling::kByKey) {
      const int head = place_.batch * problem_.query.count + visit.head;
      const int64_t tile = head * problem_.mask.query_tiles + visit.tile;
      loader_.contiguous(to, operands_.terms + tile * kTile, kTermBytes);
    }
  }

  const Problem<T>& problem_;
  const Operands<T>& operands_;
  const BlockPlace& place_;
  const int key_head_;
  char* const memory_;
  Loader loader_;
};

// The held tiles stay in shared memory, and the next streamed ones arrive while these are used.
template <class Tiling>
class Resident : public PipelineBase<Tiling> {
  using Base = PipelineBase<Tiling>;
  static constexpr int kPanels = Tiling::kDepthPanels, kTileBytes = kPanels * kPanelBytes;
  static constexpr int kHeldBytes = Tiling::kHeld * Tiling::kGroups * kTileBytes;
  static constexpr int kTerms = Tiling::kByKey * kTermBytes, kStageBytes = 2 * kTileBytes + kTerms;

 public:
  using typename Base::Cores;
  using typename Base::T;
  static constexpr int kBytes = kHeldBytes + 2 * kStageBytes + sizeof(uint64_t);

  KF_INLINE Resident(const Problem<T>& problem, const Operands<T>& operands,
                     const BlockPlace& place, int key_head)
      : Base(problem, operands, place, key_head, kBytes),
        held_(this->memory_ + Base::group() * Tiling::kHeld * kTileBytes) {}

  template <class Visits, class Prologue, class Body>
  KF_INLINE void run(Visits visits, const Prologue& prologue, const Body& body) {
    Visit visit = visits.next();
    if (visit) {
      this->loader_.start(kHeldBytes + kStageBytes, [&] {
        KF_LANES (i, kHeldBytes / kPanelBytes) {
          const int tile = i / kPanels;
          this->copy_held(this->memory_ + i * kPanelBytes, tile % Tiling::kHeld,
                          tile / Tiling::kHeld, i % kPanels);
        }
        copy_stage(visit, 0);
      });
    }
    prologue();
    if (!visit) return;
    this->loader_.template await<Tiling::kTf32>(this->memory_,
                                                kHeldBytes / kPanelBytes + 2 * kPanels);
    while (true) {
      const Visit next = visits.next();
      if (next) this->loader_.start(kStageBytes, [&] { copy_stage(next, stage_ ^ 1); });
      if (visit.state != kHidden) body(visit);
      if (!next) break;
      visit = next, stage_ ^= 1;
      this->loader_.template await<Tiling::kTf32>(stage(stage_), 2 * kPanels);
    }
    __syncthreads();
  }

  template <int kOperand>
  KF_INLINE void scores(Scores& acc) {
    KF_LANES (panel, kPanels) {
      const int i = kOperand * kPanels + panel;
      Cores::scores(acc, held_ + i * kPanelBytes, stage(stage_) + i * kPanelBytes, panel);
    }
  }

  template <int kOperand>
  KF_INLINE void weigh(float* acc, const Weights<T>& weights) {
    const int slice = Tiling::kPanels < kPanels ? this->place_.slice : 0;
    const char* first =
        stage(stage_) + kOperand * kTileBytes + slice * Tiling::kPanels * kPanelBytes;
    KF_LANES (i, Tiling::kPanels)
      Cores::weigh(acc + i * kPanelSums<T>, weights, first + i * kPanelBytes);
  }

  KF_INLINE const RowTerms* terms() const {
    return reinterpret_cast<const RowTerms*>(stage(stage_) + 2 * kTileBytes);
  }

 private:
  KF_INLINE char* stage(int number) const {
    return this->memory_ + kHeldBytes + number * kStageBytes;
  }

  KF_INLINE void copy_stage(const Visit& visit, int number) {
    KF_LANES (i, 2 * kPanels)
      this->copy_streamed(stage(number) + i * kPanelBytes, i / kPanels, visit, i % kPanels);
    this->copy_terms(stage(number) + 2 * kTileBytes, visit);
  }

  const char* const held_;
  int stage_ = 0;
};

// For heads too deep for that. Each GEMM copies its own operands, a panel at a time, and waits for
// them. It takes so little shared memory that other blocks fill those waits.
template <class Tiling>
class Chunked : public PipelineBase<Tiling> {
  using Base = PipelineBase<Tiling>;
  static constexpr int kPanels = Tiling::kPanels > 2 ? Tiling::kPanels : 2;
  static_assert(Tiling::kGroups == 1);

 public:
  using typename Base::Cores;
  using typename Base::T;
  static constexpr int kBytes = kPanels * kPanelBytes + kTermBytes + sizeof(uint64_t);

  KF_INLINE Chunked(const Problem<T>& problem, const Operands<T>& operands, const BlockPlace& place,
                    int key_head)
      : Base(problem, operands, place, key_head, kBytes) {}

  template <class Visits, class Prologue, class Body>
  KF_INLINE void run(Visits visits, const Prologue& prologue, const Body& body) {
    prologue();
    while ((visit_ = visits.next())) body(visit_);
    __syncthreads();
  }

  template <int kOperand>
  KF_INLINE void scores(Scores& acc) {
    char *left = this->memory_, *right = left + kPanelBytes;
    const int panels = ceil_div(this->operands_.held[kOperand].heads.depth, kPanelColumns<T>);
    KF_LANES (i, kThreadScores) acc[i] = 0;
    KF_UNROLL_BY(1)
    for (int panel = 0; panel < panels; ++panel) {
      copy(2, Tiling::kByKey * kTermBytes, [&] {
        this->copy_held(left, kOperand, 0, panel);
        this->copy_streamed(right, kOperand, visit_, panel);
        this->copy_terms(left + kPanels * kPanelBytes, visit_);
      });
      Cores::settle(acc);
      Cores::start();
      Cores::scores(acc, left, right, true);
      Cores::await();
      Cores::settle(acc);
    }
  }

  template <int kOperand>
  KF_INLINE void weigh(float* acc, const Weights<T>& weights) {
    copy(Tiling::kPanels, 0, [&] {
      KF_LANES (i, Tiling::kPanels) {
        const int panel = this->place_.slice * Tiling::kPanels + i;
        this->copy_streamed(this->memory_ + i * kPanelBytes, kOperand, visit_, panel);
      }
    });
    Cores::start();
    KF_LANES (i, Tiling::kPanels)
      Cores::weigh(acc + i * kPanelSums<T>, weights, this->memory_ + i * kPanelBytes);
    Cores::await();
  }

  KF_INLINE const RowTerms* terms() const {
    return reinterpret_cast<const RowTerms*>(this->memory_ + kPanels * kPanelBytes);
  }

 private:
  template <class Copies>
  KF_INLINE void copy(int panels, int more_bytes, const Copies& copies) {
    __syncthreads();
    this->loader_.start(panels * kPanelBytes + more_bytes, copies);
    this->loader_.template await<Tiling::kTf32>(this->memory_, panels);
  }

  Visit visit_;
};

template <class Tiling>
using Pipeline = std::conditional_t<Tiling::kDepthPanels == 0, Chunked<Tiling>, Resident<Tiling>>;

}  // namespace on_cuda
}  // namespace kf
