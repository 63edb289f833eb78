// Products of tiles in shared memory with mma.sync, in fp16 or bf16 with fp32 accumulators.
#pragma once

#include <cute/arch/copy_sm75.hpp>
#include <cute/arch/mma_sm80.hpp>

#include "common/cuda/tile.cuh"

namespace pk::cuda {

template <typename T>
struct MmaAtom;
template <>
struct MmaAtom<Half> : cute::SM80_16x8x16_F32F16F16F32_TN {};
template <>
struct MmaAtom<BFloat16> : cute::SM80_16x8x16_F32BF16BF16F32_TN {};

// Adds the product of a lane's fragments to its four sums.
template <typename T>
__device__ void add_mma(float* d, const uint32_t* a, const uint32_t* b) {
  MmaAtom<T>::fma(d[0], d[1], d[2], d[3], a[0], a[1], a[2], a[3], b[0], b[1], d[0], d[1], d[2],
                  d[3]);
}

// One warp's rectangle of a kRows x kColumns product: kRowTiles times 16 rows, by kWidth columns.
template <int kRows, int kColumns, int kWarps,
          int kRowTiles_ = (kRows * kColumns / kWarps >= 1024 ? 2 : 1)>
struct WarpTile {
  static constexpr int kRowTiles = kRowTiles_;
  static constexpr int kWidth = kRows * kColumns / kWarps / (kRowTiles * kMmaRows);
  float sums[kRowTiles][kWidth / 2] = {};

  __device__ static int row(int row_tile = 0) {
    return (threadIdx.x / kWarp / (kColumns / kWidth) * kRowTiles + row_tile) * kMmaRows;
  }
  __device__ static int column() { return threadIdx.x / kWarp % (kColumns / kWidth) * kWidth; }

  // Calls body(row tile, index, row, column) for each of this thread's sums.
  template <typename Body>
  __device__ static void for_each(const Body& body) {
#pragma unroll
    for (int row_tile = 0; row_tile < kRowTiles; ++row_tile) {
#pragma unroll
      for (int i = 0; i < kWidth / 2; ++i) {
        body(row_tile, i, row(row_tile) + lane() / 4 + i / 2 % 2 * 8,
             column() + i / 4 * 8 + lane() % 4 * 2 + i % 2);
      }
    }
  }

  // Adds a b^T. An operand's inner dimension is along its rows, or if transposed down its columns.
  template <typename T, int kInner, bool kTransposedA, bool kTransposedB, typename A, typename B>
  __device__ void add_product(A& a, B& b) {
    const unsigned own_a = offset_of_left<kTransposedA>(a);
#pragma unroll
    for (int inner = 0; inner < kInner; inner += 16) {
      uint32_t x[kRowTiles][4];
#pragma unroll
      for (int row_tile = 0; row_tile < kRowTiles; ++row_tile)
        load<kTransposedA>(x[row_tile], a, own_a, row_tile * kMmaRows, inner);
      add_step<T, kTransposedB>(x, b, inner);
    }
  }

  // Adds a b, where `a` is an earlier product's accumulators, rounded.
  template <typename T, int kElements, typename B>
  __device__ void add_product(const Pack<T, kElements> (&a)[kRowTiles], B& b) {
#pragma unroll
    for (int step = 0; step < kElements / 8; ++step) {
      uint32_t x[kRowTiles][4];
#pragma unroll
      for (int i = 0; i < 4 * kRowTiles; ++i) x[i / 4][i % 4] = a[i / 4].words[4 * step + i % 4];
      add_step<T, true>(x, b, 16 * step);
    }
  }

  // The warp's first 16 rows of `a`, in the order of a product's sums.
  template <typename T, int kInner, bool kTransposed, typename A>
  __device__ static Pack<T, kInner / 2> left_operand(A& a) {
    const unsigned own = offset_of_left<kTransposed>(a);
    Pack<T, kInner / 2> pack;
#pragma unroll
    for (int inner = 0; inner < kInner; inner += 16)
      load<kTransposed>(pack.words + inner / 4, a, own, 0, inner);
    return pack;
  }

  template <typename T, typename To>
  __device__ void store_rounded(To& tile) const {
    const unsigned own = tile.offset(row() + lane() / 4, column() + lane() % 4 * 2);
#pragma unroll
    for (int row_tile = 0; row_tile < kRowTiles; ++row_tile) {
      const auto pack = Pack<T, kWidth / 2>::rounded(sums[row_tile]);
#pragma unroll
      for (int i = 0; i < kWidth / 4; ++i)
        at_byte<uint32_t>(&tile, tile.moved(own, row_tile * kMmaRows + i % 2 * 8, i / 2 * 8)) =
            pack.words[i];
    }
  }

 private:
  // ldmatrix takes the rows of four 8 x 8 matrices from the four eighths of the warp.
  template <bool kTransposed, typename A>
  __device__ static unsigned offset_of_left(A& a) {
    const int within = lane() % 8, second = lane() / 8 % 2 * 8, third = lane() / 16 * 8;
    return kTransposed ? a.offset(within + third, row() + second)
                       : a.offset(row() + within + second, third);
  }

  // For 16 of the inner dimension.
  template <typename T, bool kTransposedB, typename B>
  __device__ void add_step(const uint32_t (&x)[kRowTiles][4], B& b, int inner) {
    const int within = lane() % 8, second = lane() / 8 % 2 * 8, third = lane() / 16 * 8;
    const unsigned own = kTransposedB ? b.offset(within + second, column() + third)
                                      : b.offset(column() + within + third, second);
#pragma unroll
    for (int first = 0; first < kWidth; first += 16) {
      uint32_t y[4];
      load<kTransposedB>(y, b, own, first, inner);
#pragma unroll
      for (int i = 0; i < 2 * kRowTiles; ++i)
        add_mma<T>(sums[i / 2] + first / 2 + i % 2 * 4, x[i / 2], y + i % 2 * 2);
    }
  }

  template <bool kTransposed, typename From>
  __device__ static void load(uint32_t* words, From& tile, unsigned own, int outer, int inner) {
    using Atom = std::conditional_t<kTransposed, cute::SM75_U16x8_LDSM_T, cute::SM75_U32x4_LDSM_N>;
    const unsigned at = kTransposed ? tile.moved(own, inner, outer) : tile.moved(own, outer, inner);
    Atom::copy(at_byte<cute::uint128_t>(&tile, at), words[0], words[1], words[2], words[3]);
  }
};

}  // namespace pk::cuda
