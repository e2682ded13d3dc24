// Stages a tile's pixels in shared memory, a chunk of the channels at a time.
#pragma once

#include "kernels/convolution/pipeline.cuh"
#include "kernels/convolution/tiling.h"

namespace kf {
inline namespace on_cuda {

constexpr int kMostBlocks = 192;  // more than any GPU has multiprocessors
// Products from registers are issued in beats, and a beat's registers are loaded one beat early.
constexpr int kBeats = 4;

// A stage holds 2^log_planes planes, each with one 16-byte vector of every staged pixel.
struct Staging {
  Staging(const Tiling& tiling, const Widths& widths, int log_planes)
      : tiling(tiling), widths(widths), log_planes(log_planes) {
    // Eight threads write eight vectors at once. With this length those are in different banks.
    const int spread = 8 >> log_planes;
    plane_pixels = ceil_div(tiling.most_pixels - spread, 8) * 8 + spread;
  }

  // The most pixels for which these stages, and the loader's table, fit in so many bytes.
  static int room(int bytes, int stages, int log_planes) {
    return bytes / (stages * (16 << log_planes) + int{sizeof(Origin)}) - 8;
  }

  KF_ANYWHERE int planes() const { return 1 << log_planes; }
  KF_ANYWHERE int stage_bytes() const { return plane_pixels * 16 << log_planes; }
  KF_ANYWHERE int table_bytes() const { return plane_pixels * sizeof(Origin); }

  // A piece is one vector of one tap. Returns how many bytes it lies from its window's corner.
  KF_ANYWHERE int piece_offset(int distance, int piece) const {
    return ((piece & (planes() - 1)) * plane_pixels + distance) * 16;
  }

  Tiling tiling;
  Widths widths;
  int log_planes, plane_pixels;
};

// Calls body(step) with a prologue or an epilogue whose activation the compiler knows, if that is a
// common one. Few warps are resident, so a loop is fast only if it has no branches.
template <class Step, class Body, class = decltype(Step::activation)>
KF_INLINE void with_known_activation(Step step, const Body& body) {
  auto& activation = step.activation;
  if (activation.kind == activation.kRectifier && activation.rectifier.is_relu) {
    activation.kind = activation.kRectifier, activation.rectifier.is_relu = true;
    activation.rectifier.slope = 0;
    body(step);
  } else if (activation.kind == activation.kSilu) {
    activation.kind = activation.kSilu;
    body(step);
  } else {
    body(step);
  }
}
// For a step without one.
template <class Step, class... Body>
KF_INLINE void with_known_activation(const Step& step, const Body&... body) {
  (body(step), ...);
}

// One of kWarps warps, which never wait for each other: each lists the origins of its own pixels.
// A thread keeps to one plane, and so to its constants, and reads kBatch vectors at once.
template <class T, int kWarps, int kBatch, class Prologue>
class Loader {
  static constexpr int V = kLanes<T>, kCount = 32 * kWarps;

 public:
  // `thread` counts from the first of the warps. The block's chunks start at `first_vector`.
  KF_INLINE Loader(const Staging& staging, const Prologue& prologue, char* table, int thread,
                   int first_vector)
      : staging_(staging),
        prologue_(prologue),
        origins_(reinterpret_cast<Origin*>(table)),
        thread_(thread),
        first_vector_(first_vector) {}

  // Turns to a tile.
  KF_INLINE void list(const Tiling::Tile& tile) const {
    __syncwarp();
    KF_UNROLL_BY(1)
    for (int i = first_listed(); i < tile.pixels; i += 2 * kCount) {
      const Origin next = staging_.tiling.origin(tile, i + kCount);
      origins_[i] = staging_.tiling.origin(tile, i);
      if (i + kCount < tile.pixels) origins_[i + kCount] = next;
    }
    __syncwarp();
  }

  // Waits until the stage is empty, and fills it with a chunk. `writes` is for the prologue's
  // output.
  KF_INLINE void fill(const PipelineState& state, char* stage, const Tiling::Tile& tile, int chunk,
                      bool writes) const {
    const int channels = staging_.widths.channels, stride = kCount >> staging_.log_planes;
    const int channel = min(channel_of(chunk, plane()), channels - V);
    const int real = channel == channel_of(chunk, plane()) ? tile.pixels : 0;
    auto* to = reinterpret_cast<Packed<T, V>*>(stage) + plane() * staging_.plane_pixels;
    Origin origins[kBatch];
    decltype(prologue_.read(0)) operands[kBatch];
    auto read = [&](int first) {
      KF_LANES (b, kBatch) {
        origins[b] = first + b * stride < real ? origins_[first + b * stride] : Origin{};
      }
      KF_LANES (b, kBatch) operands[b] = prologue_.read(offset_of(origins[b], channel));
    };
    int i = thread_ >> staging_.log_planes;
    read(i);
    const auto constants = prologue_.prepare(channel);
    auto write = [&](int b, const Packed<T, V>& vector) {
      const Packed<T, V> staged = as_operand(vector, origins[b].exists());
      if (i + b * stride < tile.pixels) to[i + b * stride] = staged;
    };
    auto apply = [&](const Prologue& prologue) {
      KF_LANES (b, kBatch) {
        const Packed<T, V> vector = prologue.apply(constants, operands[b]);
        if (prologue.written && writes && origins[b].exists() && origins[b].owned()) {
          put(prologue.written + offset_of(origins[b], channel), vector);
        }
        write(b, vector);
      }
    };
    state.await_emptied();
    while (true) {
      if (prologue_.copies()) {
        KF_LANES (b, kBatch) write(b, operands[b][0]);
      } else {
        with_known_activation(prologue_, apply);
      }
      if ((i += kBatch * stride) >= tile.pixels) break;
      read(i);
    }
  }

 private:
  KF_INLINE int plane() const { return thread_ & (staging_.planes() - 1); }
  KF_INLINE int channel_of(int chunk, int plane) const {
    return (first_vector_ + (chunk << staging_.log_planes) + plane) * V;
  }
  KF_INLINE int first_listed() const { return (thread_ + plane() * kCount) >> staging_.log_planes; }

  // Padding reads the first row, so that there is no branch.
  KF_INLINE int64_t offset_of(Origin origin, unsigned channel) const {
    const uint64_t row = origin.exists() ? origin.row() : 0;
    return row * unsigned(prologue_.pitch) + channel;
  }

  KF_INLINE static Packed<T, V> as_operand(const Packed<T, V>& vector, bool exists) {
    auto words = bit_cast<Lanes<uint32_t, 4>>(vector);
    KF_LANES (i, 4) {
      // The compiler would otherwise branch around the whole prologue.
      asm volatile("" : "+r"(words[i]));
      words[i] = !exists ? 0 : sizeof(T) == 4 ? round_tf32(words[i]) : words[i];
    }
    return bit_cast<Packed<T, V>>(words);
  }

  const Staging& staging_;
  const Prologue& prologue_;
  Origin* const origins_;
  const int thread_, first_vector_;
};

template <class Block, class Members>
__global__ void __launch_bounds__(Block::kThreads, 1)
    convolution_kernel(const __grid_constant__ Members members) {
  if constexpr (kCompiles<typename Block::Generation>) {
    cute::apply(members, [](const auto&... each) { Block{each...}.run(); });
  } else {
    __trap();
  }
}

}  // namespace on_cuda
}  // namespace kf
