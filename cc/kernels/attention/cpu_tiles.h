// Tiles of attention in a CPU's cache, and their products.
#pragma once

#include "kernels/attention/problem.h"

namespace kf {
inline namespace on_cpu {

// A row-major matrix, whose width is padded with zeros to whole vectors.
template <class A>
class Matrix {
 public:
  static constexpr int kVector = 64 / sizeof(A);

  Matrix(int64_t rows, int columns)
      : width(ceil_div(columns, kVector) * kVector), numbers_(rows * width) {}

  A* operator[](int64_t row) { return numbers_.data() + row * width; }
  void clear() { std::fill(numbers_.begin(), numbers_.end(), A(0)); }

  // Takes a tile of a head, with zeros past its end.
  template <bool kTransposed = false, class T>
  void load(const Heads<T>& from, int batch, int head, int tile) {
    const int rows = std::min(kTile, from.length - tile * kTile), depth = from.depth;
    if (rows < kTile) clear();
    for (int row = 0; row < rows; ++row) {
      const T* source = from.row(batch, head, tile * kTile + row);
      A* to = kTransposed ? (*this)[0] + row : (*this)[row];
      KF_LANES (i, depth) to[kTransposed ? i * kTile : i] = widen(source[i]);
    }
  }

  template <class T>
  void store(int64_t row, A factor, T* to, int count) {
    const A* from = (*this)[row];
    KF_LANES (i, count) to[i] = narrow<T>(from[i] * factor);
  }

  const int width;

 private:
  std::vector<A> numbers_;
};

// out += left @ right, in blocks of four rows that stay in registers. An element of `left` lies
// `down` from the one above it, and `along` from the one before it.
template <class A>
struct TileProduct {
  template <int kVectors, int kBytes>
  KF_INLINE void run() const {
    constexpr int kRows = 4, V = kBytes / sizeof(A);
    for (int column = 0; column < width; column += kVectors * V) {
      for (int row = 0; row < rows; row += kRows) {
        A sums[kRows * kVectors][V] = {};
        for (int k = 0; k < depth; ++k) {
#pragma GCC unroll 16
          for (int n = 0; n < kRows * kVectors; ++n) {
            const A x = left[(row + n / kVectors) * down + k * along];
            const A* y = right + k * width + column + n % kVectors * V;
            KF_LANES (i, V) sums[n][i] = std::fma(x, y[i], sums[n][i]);
          }
        }
#pragma GCC unroll 16
        for (int n = 0; n < kRows * kVectors; ++n) {
          A* to = out + (row + n / kVectors) * width + column + n % kVectors * V;
          KF_LANES (i, V) to[i] += sums[n][i];
        }
      }
    }
  }

#ifdef __x86_64__
  __attribute__((target("avx512f,fma,prefer-vector-width=512"))) void run_avx512() const {
    run<4, 64>();
  }
#endif

  A* out;
  const A *left, *right;
  int rows, depth, width, down, along;
};

// Adds left @ right, or with kTransposed left.T @ right, to some rows of `out`. It is not inlined,
// so that all its uses share one copy.
template <bool kTransposed, class A>
KF_OUTLINED void add_product(A* out, Matrix<A>& left, Matrix<A>& right, int rows, int depth) {
  const int down = kTransposed ? 1 : left.width, along = kTransposed ? left.width : 1;
  const TileProduct<A> product = {out, left[0], right[0], rows, depth, right.width, down, along};
#ifdef __x86_64__
  if (right.width * sizeof(A) % 256 == 0 && __builtin_cpu_supports("avx512f"))
    return product.run_avx512();
#endif
  run_vectorised([=] { product.template run<2, 32>(); });
}

// One tile of scores. With kByKey its rows are keys, and otherwise queries.
template <class T, bool kByKey>
struct ScoreTile {
  using A = Wide<T>;

  explicit ScoreTile(const Problem<T>& problem) : problem(problem) {}

  // Returns whether any of it is visible.
  bool move_to(int batch, int head, int query_tile, int key_tile) {
    this->batch = batch, this->head = head;
    first_query = query_tile * kTile, first_key = key_tile * kTile;
    queries = std::min(kTile, problem.query.length - first_query);
    keys = std::min(kTile, problem.key.length - first_key);
    state = problem.mask.state(batch, head, query_tile, key_tile);
    return state != kHidden;
  }

  void compute(Matrix<A>& rows, Matrix<A>& transposed) {
    scores.clear();
    add_product<false>(scores[0], rows, transposed, kByKey ? keys : queries, problem.query.depth);
    if (!problem.logits.is_plain) modify();
    for (int thread = 0; state == kPartial && thread < kTileThreads; ++thread) {
      const uint32_t word = problem.mask.template word<kByKey>(batch, head, first_query / kTile,
                                                               first_key / kTile, thread);
      for (int i = 0; i < kThreadScores; ++i) {
        A& score = scores[row_of(thread, i)][column_of(thread, i)];
        score = is_visible(word, i) ? score : kMasked;
      }
    }
  }

  const Problem<T>& problem;
  Matrix<A> scores{kTile, kTile}, slopes{kTile, kTile};
  int batch, head, first_query, first_key, queries, keys;
  TileState state;

 private:
  void modify() {
    const Logits<A> logits = problem.logits;
    const int64_t step = logits.strides.of[kByKey ? 2 : 3];
    for (int row = 0; row < (kByKey ? keys : queries); ++row) {
      const int64_t first = logits.strides.at(batch, head, first_query + (kByKey ? 0 : row),
                                              first_key + (kByKey ? row : 0));
      for (int i = 0; i < (kByKey ? queries : keys); ++i) {
        const auto score =
            logits.modified(scores[row][i], logits.bias ? logits.bias[first + i * step] : 0);
        scores[row][i] = score.value, slopes[row][i] = score.slope;
      }
    }
  }
};

}  // namespace on_cpu
}  // namespace kf
