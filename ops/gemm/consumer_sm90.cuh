// A warp of product_sm90.cuh that multiplies: it owns 16 columns, for all of a job's tokens.
#pragma once

#include <cute/arch/copy_sm90.hpp>

#include "common/cuda/mma_sm80.cuh"
#include "ops/gemm/decoder.cuh"
#include "ops/gemm/job_sm90.cuh"

namespace pk::gemm::hopper {

template <typename S>
__device__ void sync_consumers() {
  cutlass::arch::NamedBarrier::sync(S::kConsumerThreads, 0);
}

// Decodes a lane's two columns of a stage, in the order of the rows.
template <typename T, int kBits>
struct ColumnReader {
  Decoder<T, kBits> decoders[2];
  T scales[2];
  alignas(16) uint32_t words[4];

  // This lane's pair among the 8 rows from `row` on.
  __device__ uint32_t decoded(const uint4 (*tiles)[kWarp], int row, int upper, bool is_scaled) {
    constexpr int kRows = rows_in_tile(kBits), kPairs = 16 / kBits;
    const int pair = row % kRows / 4 + upper;
    if (pair == 0) *reinterpret_cast<uint4*>(words) = tiles[row / kRows][lane()];
    const auto steps = decoders[upper].steps(words[pair / kPairs], pair % kPairs);
    if (!is_scaled) return steps.words[0];
    const Pack<T, 2> scale{{0x10001u * scales[upper].bits}}, negative_zero{{0x80008000}};
    return steps.multiply_add(scale, negative_zero).words[0];
  }
};

template <typename T, typename S>
class Consumer {
  static constexpr int kSums = S::kTokens / 2;
  using Sums = float[kSums];

 public:
  __device__ Consumer(const Product& p, typename S::Shared& s, int warp) : p(p), s(s), warp(warp) {}

  __device__ void multiply(const Job& job) {
    float scales[2], biases[2];
#pragma unroll
    for (int upper = 0; upper < 2; ++upper) {
      const int own = min(job.first_column + column(upper), p.outputs - 1);
      scales[upper] = p.has_groups ? 1 : read(job.column_scales, own);
      biases[upper] = cute::block_rank_in_cluster() || slice() ? 0 : read_or_zero(job.bias, own);
    }
#pragma unroll
    for (float& sum : sums) sum = 0;
    if (S::kSliceRows >= 128 && p.group_shift == 7) {
      add_steps<lesser(S::kSliceRows, 128), true>(job.zeros);
    } else if (p.has_groups) {
      add_steps<kLeastGroup, true>(job.zeros);
    } else {
      add_steps<S::kSliceRows, false>(job.zeros);
    }
#pragma unroll
    for (int i = 0; i < kSums; ++i) sums[i] = sums[i] * scales[i / 2 % 2] + biases[i / 2 % 2];
  }

  __device__ void store_tiles(const Job& job) {
    const int side = warp / kWarpgroupWarps;
    const bool is_leader = threadIdx.x % kWarpgroupThreads == 0;
    auto& tile = s.stored[side];
    const unsigned own = tile.offset(lane() % 8 + lane() / 16 * 8,
                                     warp % kWarpgroupWarps * kTileColumns + lane() / 8 % 2 * 8);
#pragma unroll
    for (int first = 0; first < S::kTokens; first += S::kStoredTokens) {
      if (is_leader) cute::tma_store_wait<0>();
      sync_warpgroup(side);
#pragma unroll
      for (int token = 0; token < S::kStoredTokens; token += 16) {
        const auto pack = Pack<T, 8>::rounded(sums + (first + token) / 2);
        cute::SM90_U16x8_STSM_T::copy(pack.words[0], pack.words[1], pack.words[2], pack.words[3],
                                      at_byte<cute::uint128_t>(&tile, tile.moved(own, token, 0)));
      }
      cutlass::arch::fence_view_async_shared();
      sync_warpgroup(side);
      if (is_leader)
        tma_store(tile, p.y_map, job.first_column + side * kWgmmaRows, job.first_token + first);
    }
  }

  // Leaves y in the first side's sums. The factors are rounded, as they are when kept for a
  // backward.
  __device__ void gate() {
    using Own = Pack<T, kSums>;
    static_assert(sizeof(s.stored) >= kWarpgroupThreads * sizeof(Own));
    Own& up = reinterpret_cast<Own*>(s.stored)[threadIdx.x % kWarpgroupThreads];
    const Own own = Own::rounded(sums);
    sync_consumers<S>();
    if (warp >= kWarpgroupWarps) up = own;
    sync_consumers<S>();
    if (warp >= kWarpgroupWarps) return;
#pragma unroll
    for (int i = 0; i < kSums; ++i) sums[i] = activated(p.activation, own[i]).value * up[i];
  }

  __device__ void store_elements(const Job& job) const {
    if (S::kIsGated && warp >= kWarpgroupWarps) return;
#pragma unroll
    for (int i = 0; i < kSums; ++i) {
      const int own = job.first_column + column(i / 2 % 2);
      if (token(i) < job.tokens && own < p.outputs)
        *address<T>(p.y, job.first_token + token(i), job.first_output + own) =
            from_float<T>(sums[i]);
    }
  }

  // They take the ring's place, so every warp must have left it.
  __device__ void share_sums() const {
#pragma unroll
    for (int i = 0; i < kSums; ++i) s.sums[slice()][token(i)][column(i / 2 % 2)] = sums[i];
  }

 private:
  __device__ int slice() const { return S::kSlices > 1 ? warp / S::kAcross : 0; }
  __device__ int across() const { return S::kSlices > 1 ? warp % S::kAcross : warp; }
  __device__ int column(int upper) const {
    return across() * kTileColumns + lane() / 4 + 8 * upper;
  }
  __device__ static int token(int sum) { return sum / 4 * 8 + lane() % 4 * 2 + sum % 2; }

  // Scales and zeros hold for at least kRun inputs.
  template <int kRun, bool kHasGroups>
  __device__ void add_steps(bool has_zeros) {
    constexpr bool kAfter = kHasGroups && S::kScalesSums;
    // The inputs of one batch of wgmma. ptxas serialises a loop in which more than two overlap.
    constexpr int kBatch = S::kOverlaps ? S::kSliceRows / 2 : kAfter ? lesser(kRun, 64) : 64;
    const int steps = p.end_step() - p.first_step(), top = slice() * S::kSliceRows;
    Sums of_run = {};
    // Otherwise ptxas finds the zeros set between two wgmma, and serialises them too.
    __builtin_assume(steps > 0);
    fence_registers(sums);
    for (int step = 0; step < steps; ++step, ++use) {
      const auto& weights = s.ring.weights[use % S::kStages];
      const auto* tiles = weights.codes[across()] + top / rows_in_tile(S::kBits);
      ColumnReader<T, S::kBits> reader;
      s.pipeline.consumer_wait(use);
#pragma unroll
      for (int first = 0; first < S::kSliceRows; first += kBatch) {
        Pack<T, kBatch / 2> left;
#pragma unroll
        for (int i = 0; i < kBatch / 4; ++i) {
          const int row = first + i / 2 * 8, upper = i % 2;
          if (row % kRun == 0) {
            const int group = !kHasGroups           ? 0
                              : kRun == kLeastGroup ? (top + row) >> p.group_shift
                                                    : top / kRun + row / kRun;
            const int zero = has_zeros ? weights.zeros[group][column(upper)] : 1 << (S::kBits - 1);
            reader.decoders[upper] = Decoder<T, S::kBits>(zero);
            if (kHasGroups) reader.scales[upper] = {weights.scales[group][column(upper)]};
          }
          left.words[i] = reader.decoded(tiles, row, upper, kHasGroups && !kAfter);
        }
        multiply_batch(kAfter ? of_run : sums, left, top, first, !kAfter || first % kRun);
        if (S::kOverlaps && first == 0 && step > 0) s.pipeline.consumer_release(use - 1);
        if (!kAfter || (first + kBatch) % kRun) continue;
#pragma unroll
        for (int i = 0; i < kSums; ++i) sums[i] += of_run[i] * to_float(reader.scales[i / 2 % 2]);
      }
      if (!S::kOverlaps) s.pipeline.consumer_release(use);
    }
    if (S::kOverlaps) wgmma_wait<0>(sums), s.pipeline.consumer_release(use - 1);
  }

  // With x's inputs from top + first on. If batches overlap, this one is left in flight.
  template <int kElements>
  __device__ void multiply_batch(Sums& to, Pack<T, kElements>& left, int top, int first,
                                 bool adds) const {
    auto& x = s.ring.x[use % S::kStages];
    const unsigned top_bytes = top / x.kSlabColumns * x.kSlabBytes;
    if constexpr (S::kUsesWgmma) {
      auto right = operand_in_cluster<gmma::Major::K>(x);
      right.start += top_bytes / 16;
      wgmma_async(to, left, right.from(first / 16), adds);
      S::kOverlaps ? cute::warpgroup_wait<1>() : wgmma_wait<0>(to);
    } else {
      const unsigned own = x.offset(lane() % 8, lane() / 8 * 8) + top_bytes;
#pragma unroll
      for (int i = 0; !adds && i < kSums; ++i) to[i] = 0;
#pragma unroll
      for (int part = 0; part < kElements / 16 * (S::kTokens / 8); ++part) {
        const int run = part / (S::kTokens / 8), tokens = part % (S::kTokens / 8) * 8;
        uint32_t right[4];
        cute::SM75_U32x4_LDSM_N::copy(
            at_byte<cute::uint128_t>(&x, x.moved(own, tokens, first + 32 * run)), right[0],
            right[1], right[2], right[3]);
        add_mma<T>(to + tokens / 2, left.words + 8 * run, right);
        add_mma<T>(to + tokens / 2, left.words + 8 * run + 4, right + 2);
      }
    }
  }

  const Product& p;
  typename S::Shared& s;
  const int warp;
  unsigned use = 0;
  Sums sums;
};

}  // namespace pk::gemm::hopper
