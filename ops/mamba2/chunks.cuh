// How the GPU divides the scan: steps into chunks, a head's channels into slabs, and its states
// into slices. One slab and slice of a head's chunk is a piece.
#pragma once

#include "common/cuda/launch.cuh"
#include "common/cuda/mma_sm80.cuh"
#include "ops/mamba2/steps.h"

namespace pk::ssd {

using namespace pk::cuda;

constexpr int kSteps = 64, kSlab = 64;
constexpr int kWarps = kSteps / kMmaRows, kThreads = kWarps * kWarp;

// A kernel's Products has `start` for a b^T or a b, `start_adding` for a b with `a` in registers,
// `wait` for all of those, and `publish` for a thread's writes to their operands.

template <typename T, int kColumns>
using Rows = Tile<T, kSteps, kColumns>;
template <int kColumns>
using Sums = WarpTile<kSteps, kColumns, kWarps, 1>;

// Where this thread's index-th sum lies. It has two rows, of which this is the `half`-th.
__device__ inline int half_of(int index) { return index / 2 % 2; }
__device__ inline int own_row(int half) { return Sums<kSlab>::row() + lane() / 4 + 8 * half; }
__device__ inline int own_column(int index) { return index / 4 * 8 + lane() % 4 * 2 + index % 2; }

// The entry of a vector in shared memory for the column of that sum.
__device__ inline float of_column(const float* vector, int index) {
  const float2 pair = *reinterpret_cast<const float2*>(vector + own_column(index & ~1));
  return index % 2 ? pair.y : pair.x;
}

// One head's chunk. A cut is a step that keeps nothing of the state: a restart, or a decay below
// fp32's range. Steps beyond the length have a delta of 0.
struct alignas(16) Decays {
  float exponent[kSteps];  // log2 of the product of the decays so far, but for those of cuts.
  float delta[kSteps];
  float from_start[kSteps];  // The share of the chunk's first state in a step's.
  float to_end[kSteps];      // The share of a step's state in the chunk's last.
  int16_t first[kSteps];     // The latest cut up to here, or -1.
  int16_t last[kSteps];      // The step before the next cut, or kSteps.

  __device__ float of_chunk() const { return from_start[kSteps - 1]; }
};

// The decays between one step and the chunk's earlier steps, or in reverse its later ones.
class DecaysOfStep {
 public:
  __device__ DecaysOfStep(const Decays& decays, int step, bool is_reverse)
      : exponents_(decays.exponent),
        sign_(is_reverse ? -1 : 1),
        own_(sign_ * decays.exponent[step]),
        low_(is_reverse ? step : decays.first[step]),
        high_(is_reverse ? decays.last[step] : step) {}

  // For the column of this thread's index-th sum.
  __device__ float operator[](int index) const {
    const float decay = power_of_two(own_ - sign_ * of_column(exponents_, index));
    return own_column(index) >= low_ && own_column(index) <= high_ ? decay : 0;
  }

 private:
  const float* exponents_;
  float sign_, own_;
  int low_, high_;
};

struct Chunks {
  int64_t batch, length, heads, head_size, groups, states;
  int64_t count, slabs, slices, slice_states;
  Decays* decays;
  bool* met_non_finite;  // (batch, heads): for stepwise.cuh.

  PK_INLINE int64_t members() const { return groups ? heads / groups : 0; }
  PK_INLINE int64_t of_all_heads() const { return batch * count * heads; }
  PK_INLINE int64_t pieces() const { return of_all_heads() * slabs * slices; }
  PK_INLINE int64_t index(int64_t row, int64_t chunk, int64_t head) const {
    return (row * count + chunk) * heads + head;
  }
  PK_INLINE int64_t piece(int64_t index, int64_t slab, int64_t slice) const {
    return (index * slabs + slab) * slices + slice;
  }
  PK_INLINE int steps_in(int64_t chunk) const { return lesser(kSteps, length - chunk * kSteps); }
};

// A slab of a head's columns, or a slice of a group's, in a tensor whose rows are aligned.
template <typename T>
struct Strip {
  T* data;
  int64_t stride;
  int columns;

  __device__ Strip(const pk_tensor& tensor, int64_t row, int64_t third, int64_t first, int64_t end)
      : data(address<T>(tensor, row, 0, third) + first),
        stride(tensor.stride[1]),
        columns(lesser(end - first, INT_MAX)) {}

  __device__ T* at(int64_t chunk, int step) const {
    return data + (chunk * kSteps + step) * stride;
  }

  template <int kColumns>
  __device__ void start_copy(Rows<T, kColumns>& tile, int64_t chunk, int steps) const {
    copy_tile<kThreads>(tile, [&](int step) { return at(chunk, step); }, stride, steps, columns);
  }

  // `sums` are a product's.
  template <int kCount>
  __device__ void store(const float (&sums)[kCount], int64_t chunk, int steps) const {
    const auto rounded = Pack<T, kCount>::rounded(sums);
#pragma unroll
    for (int part = 0; part < kCount / 8; ++part) {
      const int half = part % 2, column = part / 2 * 32 + lane() % 4 * 8;
      Pack<T, 8> pack;
#pragma unroll
      for (int i = 0; i < 4; ++i) pack.words[i] = rounded.words[part / 2 * 8 + 2 * i + half];
      transpose_in_fours(pack.words);
      if (own_row(half) < steps && column < columns) pack.store(at(chunk, own_row(half)) + column);
    }
  }
};

template <typename Whole>
__device__ void start_copy(Whole& shared, const Whole& global) {
  constexpr int kCount = sizeof(Whole) / sizeof(uint4);
#pragma unroll
  for (int first = 0; first < kCount; first += kThreads) {
    const int index = first + threadIdx.x;
    if (first + kThreads <= kCount || index < kCount) {
      copy_async<16>(reinterpret_cast<uint4*>(&shared) + index,
                     reinterpret_cast<const uint4*>(&global) + index);
    }
  }
}

// Calls body(T{}, the states of a slice as a constant).
template <typename Body>
int dispatch_slices(const Chunks& chunks, int64_t dtype, const Body& body) {
  return dispatch_among<Half, BFloat16>(dtype, [&](auto type) {
    return chunks.slice_states == 64 ? body(type, std::integral_constant<int, 64>())
                                     : body(type, std::integral_constant<int, 128>());
  });
}

}  // namespace pk::ssd
