// Hopper's asynchronous matrix products, on tiles and register arrays.
#pragma once

#include <cute/arch/mma_sm90_gmma.hpp>
#include <utility>

#include "paddle_bwd_ops/attention_fragments.cuh"
#include "paddle_bwd_ops/attention_tile.cuh"

namespace pk::attention {

namespace gmma = cute::SM90::GMMA;

// A tile as an operand. The product's inner dimension runs along its rows or down its columns.
template <gmma::Major kMajor_, int kSlabBytes>
struct Operand {
  static constexpr gmma::Major kMajor = kMajor_;
  uint32_t start;  // In units of 16 bytes.

  // The matrix descriptor of the step-th 16 of the inner dimension.
  __device__ uint64_t descriptor(int step) const {
    constexpr uint64_t kSwizzle128 = uint64_t{1} << 62, kEightRows = uint64_t{1024 / 16} << 32;
    constexpr bool kAlongRows = kMajor == gmma::Major::K;
    const uint32_t bytes = kAlongRows ? step / 4 * kSlabBytes + step % 4 * 32 : step * 16 * 128;
    return kSwizzle128 | kEightRows | (start + bytes / 16 + (kSlabBytes / 16 << 16));
  }
};

template <int kRows, int kColumns>
__device__ auto along_rows(Tile<kRows, kColumns>& tile, int first_row = 0) {
  return Operand<gmma::Major::K, kRows * 128>{shared_address(&tile) / 16 + first_row * 8};
}

template <int kRows, int kColumns>
__device__ auto down_columns(Tile<kRows, kColumns>& tile, int first_slab = 0) {
  return Operand<gmma::Major::MN, kRows * 128>{shared_address(&tile) / 16 + first_slab * kRows * 8};
}

#define PK_WGMMA_ATOM(source, a_major, b_major)                                                   \
  std::conditional_t<                                                                             \
      std::is_same_v<T, Half>,                                                                    \
      std::conditional_t<kCount == 32, gmma::MMA_64x64x16_F32F16F16_##source<a_major, b_major>,   \
                         gmma::MMA_64x128x16_F32F16F16_##source<a_major, b_major>>,               \
      std::conditional_t<kCount == 32, gmma::MMA_64x64x16_F32BF16BF16_##source<a_major, b_major>, \
                         gmma::MMA_64x128x16_F32BF16BF16_##source<a_major, b_major>>>

template <typename Atom, size_t... kIndex, typename... Operands>
__device__ void issue(float* sums, bool adds, std::index_sequence<kIndex...>,
                      Operands... operands) {
  Atom::fma(operands..., sums[kIndex]..., adds ? gmma::ScaleOut::One : gmma::ScaleOut::Zero);
}

// Keeps the compiler from moving other uses of the registers across this point.
template <int kCount>
__device__ void pin(float (&sums)[kCount]) {
#pragma unroll
  for (int i = 0; i < kCount; ++i) cute::warpgroup_fence_operand(sums[i]);
}

// Starts sums = one of the queries' offsets, or adds that. It counts as part of the next product.
template <int kCount>
__device__ void start_offsets(float (&sums)[kCount], const Offsets* offsets, Offset which,
                              bool adds) {
  using T = BFloat16;
  using Atom = PK_WGMMA_ATOM(RS, gmma::Major::K, gmma::Major::K);
  // Not swizzled. The second half of the inner dimension repeats the first, and meets zeros.
  const uint64_t right = uint64_t{8 * sizeof(Offsets) / 16} << 32 | shared_address(offsets) / 16;
  Pack<T, 8> left{{selector(which), selector(which)}};
  left.keep_packed();
  if (adds) pin(sums);
  cute::warpgroup_arrive();
  issue<Atom>(sums, adds, std::make_index_sequence<kCount>(), left.words[0], left.words[1],
              left.words[2], left.words[3], right);
}

// Starts sums = a b, or adds that to the offsets just started. Both operands are in shared memory.
template <typename T, int kInner, int kCount, typename A, typename B>
__device__ void start_product(float (&sums)[kCount], A a, B b, bool adds) {
  using Atom = PK_WGMMA_ATOM(SS, A::kMajor, B::kMajor);
  if (!adds) cute::warpgroup_arrive();
#pragma unroll
  for (int step = 0; step < kInner / 16; ++step) {
    issue<Atom>(sums, adds || step > 0, std::make_index_sequence<kCount>(), a.descriptor(step),
                b.descriptor(step));
  }
  cute::warpgroup_commit_batch();
}

// Starts sums += a b, where `a` is a rounded band of accumulators.
template <typename T, int kCount, int kElements, typename B>
__device__ void start_product(float (&sums)[kCount], Pack<T, kElements>& a, B b) {
  using Atom = PK_WGMMA_ATOM(RS, gmma::Major::K, B::kMajor);
  a.keep_packed();
  cute::warpgroup_arrive();
#pragma unroll
  for (int step = 0; step < kElements / 8; ++step) {
    const uint32_t* words = a.words + 4 * step;
    issue<Atom>(sums, true, std::make_index_sequence<kCount>(), words[0], words[1], words[2],
                words[3], b.descriptor(step));
  }
  cute::warpgroup_commit_batch();
}

#undef PK_WGMMA_ATOM

// Waits for all products but the newest kPending, after which `sums` may be used.
template <int kPending, int kCount>
__device__ void finish_product(float (&sums)[kCount]) {
  cute::warpgroup_wait<kPending>();
  pin(sums);
}

}  // namespace pk::attention
