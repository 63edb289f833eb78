// wgmma: a warpgroup's asynchronous product of 64 rows, in fp16 or bf16, with fp32 accumulators.
// Each thread holds half as many accumulators as the product has columns.
#pragma once

#include <cute/arch/mma_sm90_gmma.hpp>
#include <utility>

#include "common/cuda/tile.cuh"

namespace pk::sm90 {

namespace gmma = cute::SM90::GMMA;
using cuda::Tile;

constexpr int kWgmmaRows = 64;

// A tile as an operand. The inner dimension runs along its rows (K) or down its columns (MN).
template <gmma::Major kMajor_, int kSlabBytes>
struct Operand {
  static constexpr gmma::Major kMajor = kMajor_;
  uint32_t start;  // In units of 16 bytes.

  // The matrix descriptor of the step-th 16 of the inner dimension.
  __device__ uint64_t descriptor(int step) const {
    constexpr uint64_t kSwizzle128 = uint64_t{1} << 62, kEightRows = uint64_t{1024 / 16} << 32;
    return kSwizzle128 | kEightRows | (from(step).start + (kSlabBytes / 16 << 16));
  }

  // The operand from that step on. Unless that starts a slab, it ends with the slab.
  __device__ Operand from(int step) const {
    constexpr bool kAlongRows = kMajor == gmma::Major::K;
    const uint32_t bytes = kAlongRows ? step / 4 * kSlabBytes + step % 4 * 32 : step * 16 * 128;
    return moved(bytes / 16);
  }

  __device__ Operand moved(uint32_t distance) const { return {start + distance}; }
};

template <typename T, int kRows, int kColumns>
__device__ auto k_major(Tile<T, kRows, kColumns>& tile, int first_row = 0) {
  return Operand<gmma::Major::K, kRows * 128>{cuda::shared_address(&tile) / 16 + first_row * 8};
}

template <typename T, int kRows, int kColumns>
__device__ auto mn_major(Tile<T, kRows, kColumns>& tile, int first_slab = 0) {
  return Operand<gmma::Major::MN, kRows * 128>{cuda::shared_address(&tile) / 16 +
                                               first_slab * kRows * 8};
}

// In a cluster, an address also holds the block's rank, which must not reach the
// descriptor's other fields.
template <gmma::Major kMajor, typename T, int kRows, int kColumns>
__device__ auto operand_in_cluster(Tile<T, kRows, kColumns>& tile) {
  return Operand<kMajor, kRows * 128>{cuda::shared_address(&tile) / 16 % (1 << 14)};
}

// The instructions for a dtype and a number of columns; any other pair does not compile. The left
// operand is in shared memory (SS) or in registers (RS).
template <typename T, int kColumns>
struct Atoms;

#define PK_WGMMA_ATOMS(T, types, columns)                                       \
  template <>                                                                   \
  struct Atoms<T, columns> {                                                    \
    template <gmma::Major kA, gmma::Major kB>                                   \
    using SS = gmma::MMA_64x##columns##x16_F32##types##_SS<kA, kB>;             \
    template <gmma::Major kB>                                                   \
    using RS = gmma::MMA_64x##columns##x16_F32##types##_RS<gmma::Major::K, kB>; \
  };
#define PK_WGMMA_WIDTH(columns) \
  PK_WGMMA_ATOMS(Half, F16F16, columns) PK_WGMMA_ATOMS(BFloat16, BF16BF16, columns)
PK_WGMMA_WIDTH(32)
PK_WGMMA_WIDTH(64)
PK_WGMMA_WIDTH(96)
PK_WGMMA_WIDTH(128)
#ifdef CUTE_SM90_EXTENDED_MMA_SHAPES_ENABLED  // They take seconds to parse.
PK_WGMMA_WIDTH(144)
PK_WGMMA_WIDTH(160)
#endif
PK_WGMMA_WIDTH(192)
PK_WGMMA_WIDTH(256)
#undef PK_WGMMA_WIDTH
#undef PK_WGMMA_ATOMS

template <typename Atom, size_t... kIndex, typename... Operands>
__device__ void issue_wgmma(float* sums, bool adds, std::index_sequence<kIndex...>,
                            Operands... operands) {
  Atom::fma(operands..., sums[kIndex]..., adds ? gmma::ScaleOut::One : gmma::ScaleOut::Zero);
}

// Keeps the compiler from moving other uses of the registers across this point.
template <int kCount>
__device__ void fence_registers(float (&sums)[kCount]) {
#pragma unroll
  for (int i = 0; i < kCount; ++i) cute::warpgroup_fence_operand(sums[i]);
}

// Starts sums = a b, with both operands in shared memory. With `continues`, it adds to the result
// of a wgmma that has just been issued, and commits that one too.
template <typename T, int kInner, int kCount, typename A, typename B>
__device__ void wgmma_async(float (&sums)[kCount], A a, B b, bool continues) {
  using Atom = typename Atoms<T, 2 * kCount>::template SS<A::kMajor, B::kMajor>;
  if (!continues) cute::warpgroup_arrive();
#pragma unroll
  for (int step = 0; step < kInner / 16; ++step) {
    issue_wgmma<Atom>(sums, continues || step > 0, std::make_index_sequence<kCount>(),
                      a.descriptor(step), b.descriptor(step));
  }
  cute::warpgroup_commit_batch();
}

// Starts sums += a b, or unless it `adds`, sums = a b, for one slab of the inner dimension.
template <typename Atom, int kCount, typename A, typename B>
__device__ void wgmma_slab(float (&sums)[kCount], A a, B b, bool adds) {
  cute::warpgroup_arrive();
#pragma unroll
  for (int step = 0; step < 4; ++step) {
    issue_wgmma<Atom>(sums, adds || step > 0, std::make_index_sequence<kCount>(),
                      a.descriptor(step), b.descriptor(step));
  }
  cute::warpgroup_commit_batch();
}

// Starts sums += a b, or unless it `adds`, sums = a b. `a` is an earlier product's sums, rounded.
template <typename T, int kCount, int kElements, typename B>
__device__ void wgmma_async(float (&sums)[kCount], cuda::Pack<T, kElements>& a, B b,
                            bool adds = true) {
  using Atom = typename Atoms<T, 2 * kCount>::template RS<B::kMajor>;
  a.keep_packed();
  cute::warpgroup_arrive();
#pragma unroll
  for (int step = 0; step < kElements / 8; ++step) {
    const uint32_t* words = a.words + 4 * step;
    issue_wgmma<Atom>(sums, adds || step > 0, std::make_index_sequence<kCount>(), words[0],
                      words[1], words[2], words[3], b.descriptor(step));
  }
  cute::warpgroup_commit_batch();
}

// Waits for all products but the newest kPending, after which `sums` may be used.
template <int kPending, int kCount>
__device__ void wgmma_wait(float (&sums)[kCount]) {
  cute::warpgroup_wait<kPending>();
  fence_registers(sums);
}

}  // namespace pk::sm90
