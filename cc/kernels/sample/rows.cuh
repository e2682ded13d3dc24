// The loop of rows.h on a GPU. A team of 1 to 256 threads takes each row.
#pragma once

namespace kf {
inline namespace on_cuda {

struct RowTeam {
  // Every thread of the block must call it.
  template <class A, int S>
  KF_INLINE Lanes<A, S> sum(Lanes<A, S> terms) const {
    for (int other = min(size, 32) / 2; other > 0; other /= 2) {
      KF_LANES (s, S) terms[s] += __shfl_xor_sync(~0u, terms[s], other);
    }
    if (size <= 32) return terms;
    __shared__ Lanes<A, S> of_warps[kThreads / 32];
    __syncthreads();
    if (threadIdx.x % 32 == 0) of_warps[threadIdx.x / 32] = terms;
    __syncthreads();
    terms = {};
    for (int warp = 0; warp < size / 32; ++warp) {
      KF_LANES (s, S) terms[s] += of_warps[(threadIdx.x - rank) / 32 + warp][s];
    }
    return terms;
  }

  int size, rank;
};

// `Walk` has each(). A team past the last row is given no columns.
template <class A, int V, class Walk>
struct TeamWalk {
  template <int S, class Body>
  KF_INLINE Lanes<A, S> mean(const Body& body) const {
    Lanes<A, S> terms = {};
    static_cast<const Walk*>(this)->each([&](auto lanes, const Place& at) {
      const auto vectors = body(lanes, at);
      KF_LANES (s, S) {
        A of_vector = 0;
        KF_LANES (i, V) of_vector += vectors[s][i];
        terms[s] += of_vector;
      }
    });
    terms = team.sum(terms);
    KF_LANES (s, S) terms[s] /= columns;
    return terms;
  }

  RowTeam team;
  int64_t columns;
};

// A row that fits in its team's registers, as do the sums down its columns.
template <class A, int V, int kSums, int kHeldVectors>
struct HeldWalk : TeamWalk<A, V, HeldWalk<A, V, kSums, kHeldVectors>> {
  static constexpr int kResident = kSums > 0 ? 2 : kHeldVectors > 2 ? 3 : 4;

  KF_INLINE HeldWalk(const RowTeam& team, A*, int64_t) { this->team = team; }

  KF_INLINE int column(int index) const { return (index * this->team.size + this->team.rank) * V; }

  template <class Body>
  KF_INLINE void each(const Body& body) const {
    KF_LANES (n, kHeldVectors) {
      if (column(n) < int(this->columns)) body(Width<V>{}, Place{column(n), n});
    }
  }

  template <class Body>
  KF_INLINE auto keep(const Body& body) const {
    Lanes<decltype(body(Width<V>{}, Place{})), kHeldVectors> held = {};
    each([&](auto lanes, const Place& at) { held[at.index] = body(lanes, at); });
    return [=](auto, const Place& at) { return held[at.index]; };
  }

  template <class Read>
  KF_INLINE auto hold(const Read& read) const {
    return keep([&](auto lanes, const Place& at) { return read(lanes, at.column); });
  }

  KF_INLINE void add(const Place& at, const Lanes<Lanes<A, V>, kSums + !kSums>& terms) {
    KF_LANES (i, kSums * V) sums[at.index][i / V][i % V] += terms[i / V][i % V];
  }

  // Adds the sums of the block's teams.
  KF_INLINE void finish(A* totals, int64_t width) const {
    __shared__ Lanes<A, V> shared[kThreads];
    const int size = this->team.size;
    KF_LANES (n, kHeldVectors) {
      KF_LANES (s, kSums) {
        __syncthreads();
        shared[threadIdx.x] = sums[n][s];
        __syncthreads();
        for (int i = threadIdx.x; i < size * V && n * size * V + i < width; i += kThreads) {
          A total = 0;
          for (int other = i / V; other < kThreads; other += size) total += shared[other][i % V];
          totals[s * width + n * size * V + i] = total;
        }
      }
    }
  }

  Lanes<A, V> sums[kHeldVectors][kSums + 1] = {};
};

// A longer row, which has the whole block for its team.
template <class A, int V, int kSums>
struct LongWalk : TeamWalk<A, V, LongWalk<A, V, kSums>>, Unheld<A> {
  static constexpr int kResident = 2;

  KF_INLINE LongWalk(const RowTeam& team, A* totals, int64_t width) : Unheld<A>{totals, width} {
    this->team = team;
    for (int64_t i = threadIdx.x; i < kSums * width; i += kThreads) totals[i] = 0;
    __syncthreads();
  }

  template <class Body>
  KF_INLINE void each(const Body& body) const {
    KF_UNROLL_BY(2)
    for (int64_t column = threadIdx.x * V; column < this->columns; column += kThreads * V) {
      body(Width<V>{}, Place{column, 0});
    }
  }

  KF_INLINE void finish(A*, int64_t) const {}
};

template <class Walk, class Functor, class A>
__global__ void __launch_bounds__(kThreads, Walk::kResident)
    rows_kernel(int64_t rows, int64_t width, int team_size, Functor functor, A* partials) {
  await_previous_kernel();
  const int teams = kThreads / team_size;
  A* totals = partials + blockIdx.x * Functor::kSums * width;
  Walk walk(RowTeam{team_size, int(threadIdx.x % team_size)}, totals, width);
  for (int64_t first = int64_t{blockIdx.x} * teams; first < rows; first += gridDim.x * teams) {
    const int64_t row = first + threadIdx.x / team_size;
    walk.columns = row < rows ? width : 0;
    functor(walk, min(row, rows - 1));
  }
  walk.finish(totals, width);
}

template <class T, class Functor>
Partials<Wide<T>> for_rows(const Call& call, Device& device, const Functor& functor) {
  using A = Wide<T>;
  const int64_t rows = call.shape("x").rows(), width = call.shape("x").back();
  const int most = std::min<int64_t>({rows, (1 << 22) / (width + 1) + 1, 1024});
  Partials<A> partials = {device.take<A>(most * Functor::kSums * width), 0, width};
  if (device.planning() || width == 0) return partials;
  auto launch = [&](auto lanes) {
    constexpr int V = decltype(lanes)::value, S = Functor::kSums;
    int size = 1;
    // The vectors of a thread. The sums down their columns take most of its registers.
    constexpr int kUsual = S ? 2 : 4, kThirds = S > 2 ? 2 : 3;
    const int held = width % 3 ? kUsual : kThirds;
    while (size < kThreads && size * held * V < width) size *= 2;
    const auto kernel = size * held * V < width ? rows_kernel<LongWalk<A, V, S>, Functor, A>
                        : held == kUsual ? rows_kernel<HeldWalk<A, V, S, kUsual>, Functor, A>
                                         : rows_kernel<HeldWalk<A, V, S, kThirds>, Functor, A>;
    const int filling = resident_blocks(kernel, kThreads, 0) * current_limits().multiprocessors;
    partials.parts =
        std::min<int64_t>(ceil_div(rows, kThreads / size), S ? std::min(filling, most) : 1 << 20);
    device.launch(kernel, partials.parts, kThreads, 0, rows, width, size, functor, partials.data);
  };
  call.aligned() && width % kLanes<T> == 0 ? launch(Width<kLanes<T>>{}) : launch(Width<1>{});
  return partials;
}

}  // namespace on_cuda
}  // namespace kf
