// How product_sm90.cuh divides a product, and what a thread block keeps in shared memory.
#pragma once

#include <cute/arch/cluster_sm90.hpp>

#include "common/sm90/pipeline.cuh"
#include "common/sm90/tma.cuh"
#include "common/sm90/wgmma.cuh"
#include "ops/gemm/problem.h"

namespace pk::gemm::hopper {

using namespace pk::cuda;
using namespace pk::sm90;

constexpr int kMostSplits = 8, kTileBytes = kTileWords * 4;

// The groups' scales are in x's dtype. Their rows and the zeros' are aligned to 16 bytes.
struct Job {
  const void *codes, *scales, *zeros;
  pk_tensor column_scales, bias;  // (outputs). The first is for a weight without groups.
  int first_token, tokens, first_column;
  int first_output;                             // Of y, for the weight's first column.
  const void *up_codes, *up_scales, *up_zeros;  // A gated shape's second weight.
  int first_of_up;  // The column of it that meets the first weight's first.

  // The job as the warpgroups on one side see it.
  template <typename S>
  __device__ Job of_side(int side) const {
    Job own = *this;
    if (!S::kIsGated || side == 0) return own;
    own.codes = up_codes, own.column_scales.data = const_cast<void*>(own.scales = up_scales);
    own.zeros = up_zeros, own.first_column += first_of_up - kWgmmaRows;
    return own;
  }
};

// A subclass has `Job job<tokens, columns>(index)`. Spare jobs come last, and have no tokens.
struct Product {
  // If a subclass gathers, shapes without wgmma take a job's rows from its `row_of(token)`.
  static constexpr bool kGathers = false;

  CUtensorMap x_map, y_map;
  pk_tensor y;
  int inputs, outputs, tiles_down, groups, group_shift, activation;
  int scale_pitch, zero_pitch;
  int fetched_tokens;  // No more than x has: TMA is slow to fill in rows that do not exist.
  int jobs, splits, first_steps[kMostSplits + 1];
  bool has_groups;
  bool reads_once;  // No other job needs a job's codes.
  bool suits_tma_stores;
  bool is_persistent;  // Otherwise a thread block has one job.

  void describe(const Problem& p, int64_t scales_stride, int64_t zeros_stride) {
    inputs = p.inputs, outputs = p.outputs, tiles_down = p.tiles_down, groups = p.groups;
    group_shift = lesser(p.group_shift, 30), has_groups = p.group_size;
    scale_pitch = scales_stride, zero_pitch = zeros_stride;
  }

  // How many thread blocks take jobs.
  template <int kColumns>
  __device__ int blocks() const {
    return gridDim.x;
  }

  // This thread block's share of the inputs, which is never empty.
  __device__ int first_step() const { return first_steps[cute::block_rank_in_cluster()]; }
  __device__ int end_step() const { return first_steps[cute::block_rank_in_cluster() + 1]; }

  __device__ const char* tile(const Job& job, int across, int down) const {
    const int64_t index = int64_t{job.first_column / kTileColumns + across} * tiles_down + down;
    return static_cast<const char*>(job.codes) + index * kTileBytes;
  }
};

// kSide warpgroups lie side by side. There are kSlices such rows of them, each of which takes
// kSliceRows of a step's inputs. kResident thread blocks share a multiprocessor. In a gated
// shape the two sides take the same 64 columns of two weights, and y is activation(first) * second.
template <int kBits_, int kTokens_, int kSide_, int kSlices_, int kSliceRows_, int kResident_ = 1,
          bool kIsGated_ = false>
struct Shape {
  static constexpr int kBits = kBits_, kTokens = kTokens_, kSide = kSide_, kSlices = kSlices_;
  static constexpr int kSliceRows = kSliceRows_, kResident = kResident_;
  static constexpr int kWarpgroups = kSide * kSlices, kStep = kSlices * kSliceRows;
  static constexpr int kColumns = kSide * kWgmmaRows;
  static constexpr int kAcross = kColumns / kTileColumns, kDown = kStep / rows_in_tile(kBits);
  static constexpr int kConsumerThreads = kWarpgroups * kWarpgroupThreads;
  static constexpr int kThreads = kWarpgroupThreads + kConsumerThreads;

  static constexpr bool kIsGated = kIsGated_;
  static constexpr bool kUsesWgmma = kTokens > 16;
  // With few tokens it is cheaper to scale a group's sums than its weights.
  static constexpr bool kScalesSums = kTokens <= 32;
  // With few warps, each decodes a batch while its previous one is multiplied.
  static constexpr bool kOverlaps = kWarpgroups * kResident == 2 && !kScalesSums;
  // What the consumers raise their registers to, at the producers' cost, or 0.
  static constexpr int kRegisters = kOverlaps ? 232 : kTokens > 128 ? 152 : 0;
  // A persistent thread block's results leave by TMA, or straight from the registers.
  static constexpr bool kStoresTiles = kTokens >= 96;
  static constexpr bool kStoresElements = kTokens <= 16 && kSlices == 1;
  static constexpr int kStoredTokens = kStoresTiles ? kTokens / (kTokens % 32 ? 3 : 2) : 8;
  static_assert(!kIsGated || (kSide == 2 && kStoresElements));

  using Factors = Tile<uint16_t, kTokens, kStep>;
  using Stored = Tile<uint16_t, kStoredTokens, kWgmmaRows>;
  struct Weights {
    uint4 codes[kAcross][kDown][kWarp];
    uint16_t scales[kStep / kLeastGroup][kColumns];
    uint8_t zeros[kStep / kLeastGroup][kColumns];
  };
  static constexpr int kRoom = (228 << 10) / kResident - 2048 - kSide * sizeof(Stored);
  static constexpr int kStages = lesser(8, kRoom / (sizeof(Factors) + sizeof(Weights)));
  // When memory is the limit, it is fastest with about 64 KB in flight on a multiprocessor.
  static constexpr int kInFlight = kTokens > 32 ? kStages : kSlices > 1 ? 3 : 2;

  struct Shared {
    union {
      struct {
        Factors x[kStages];
        Weights weights[kStages];
      } ring;
      float sums[kSlices][kTokens][kColumns + 4];  // The padding avoids bank conflicts.
    };
    Stored stored[kSide];
    Pipeline<kStages> pipeline;
  };
};

}  // namespace pk::gemm::hopper
