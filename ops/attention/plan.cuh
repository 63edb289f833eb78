// How both GPU passes cut the scores into tiles of queries and blocks of keys, and which they skip.
#pragma once

#include "common/cuda/launch.cuh"
#include "common/cuda/tile.cuh"
#include "common/functions.h"
#include "ops/attention/mask.h"

namespace pk::attention {

using namespace pk::cuda;
using Ranges = TwoRanges<int>;
using Sequence = SequenceOf<int>;

constexpr int kSlab = kSwizzleBytes / 2;  // Features are padded to a Tile's slabs.
constexpr int kMostKeys = 128;            // In a block of keys.

// In tiles of queries.
struct BlockPlan {
  Ranges skipped;  // No key of the block is seen.
  Ranges masked;   // Some score may be hidden or have a term added.
};

// Where a block of keys and its queries lie. Adding a shift to a row of the tiles gives its token.
struct Span {
  int key_shift, query_shift;
  int end_key, end_of_cache, end_query;  // Its sequence's.
};

// The packed sequences, checked. Without them, `data` is null and a tile's rows are its tokens.
struct SequenceTable {
  Sequence* data;
  int count;

  __device__ int index_at(int tile, int tile_size, int Sequence::* first) const {
    return sequence_at(tile, tile_size, count, [&](int index) { return data[index].*first; });
  }

  __device__ int shift(int index, int tile_size, int Sequence::* first) const {
    const int token = data[index].*first;
    return token - first_tile(token, index, tile_size) * tile_size;
  }
};

struct Tiling : pk_attention_params {
  int tile_queries, block_keys, tiles, blocks;
  int plan_heads, plan_batch_stride, plans;  // `plan_heads` consecutive heads share a plan.
  float scale, scale_in_base_2;

  SequenceTable table;
  Ranges* hidden;          // (plan, key), in rows of the tiles.
  BlockPlan* block_plans;  // (plan, block)
  Span* spans;             // (plan, block), for the backward.
  int* jobs_taken;

  Tiling(const pk_attention_params& params, int tile_queries, int block_keys)
      : pk_attention_params(params),
        tile_queries(tile_queries),
        block_keys(block_keys),
        tiles(tile_count(params, queries, tile_queries)),
        blocks(tile_count(params, keys, block_keys)),
        scale(softmax_scale),
        scale_in_base_2(scale * kLog2E),
        table{},
        hidden(),
        block_plans(),
        spans(),
        jobs_taken() {
    const int per_batch = mask.stride[1] ? heads : row_bounds.data ? bound_heads : 1;
    plan_heads = heads / per_batch;
    plan_batch_stride = mask.stride[0] || row_bounds.stride[0] || key_lengths.data ? per_batch : 0;
    plans = plan_batch_stride ? batch * per_batch : per_batch;
  }

  void lay_out_table(Workspace& workspace) {
    if (is_packed(*this)) table = {workspace.take<Sequence>(sequences + 1), int(sequences + 1)};
  }

  void lay_out_plans(Workspace& workspace) {
    hidden = workspace.take<Ranges>(int64_t{plans} * blocks * block_keys);
    block_plans = workspace.take<BlockPlan>(int64_t{plans} * blocks);
  }

  __device__ int plan_of(int batch, int head) const {
    return batch * plan_batch_stride + unsigned(head) / plan_heads;
  }
  __device__ const BlockPlan& block_plan(int plan, int block) const {
    return block_plans[int64_t{plan} * blocks + block];
  }
};

// The tile to visit after `tile`, or a negative number.
__device__ inline int next_tile(const Ranges& skipped, int tile) {
  --tile;
#pragma unroll
  for (int range : {0, 1, 0}) {  // Leaving either range may lead into the other.
    if (skipped.in_range(range, tile)) tile = skipped.begin[range] - 1;
  }
  return tile;
}

// Bit i says whether `first + i` is in one of the ranges.
__device__ inline uint32_t bits_of(const Ranges& ranges, int first) {
  const auto from = [&](int index) { return __funnelshift_lc(0, ~0u, max(index - first, 0)); };
  return (from(ranges.begin[0]) & ~from(ranges.end[0])) |
         (from(ranges.begin[1]) & ~from(ranges.end[1]));
}

// Fills `table`, if there are packed sequences.
int list_sequences(const Tiling& p, const pk_launch* context);

// Fills `hidden`, `block_plans` and any `spans`, after `table`.
int plan_blocks(const Tiling& p, const pk_launch* context);

}  // namespace pk::attention
