// How the GPU kernels divide an attention backward, and what lies in its workspace.
//
// A job is one block of keys of one key head. It keeps their dk and dv in registers while it visits
// the tiles of queries that can see them, last tile first, for each query head in turn. Every visit
// adds to that tile's dq in fp32. If there would be too few jobs, a key head's query heads are
// split among several, whose dk and dv are added up afterwards.
#pragma once

#include "common/cuda/launch.cuh"
#include "common/cuda/tile.cuh"
#include "ops/attention/mask.h"

namespace pk::attention {

using namespace pk::cuda;
using Ranges = TwoRanges<int>;

constexpr int kSlab = kSwizzleBytes / 2;  // Features are padded to a Tile's slabs.
constexpr int kMostKeys = 128;            // In a block of keys.
constexpr int kMostReducers = 8;          // The parts of a tile's dq that are added independently.

// In tiles of queries.
struct BlockPlan {
  Ranges skipped;  // No key of the block is seen. At least one tile is always left.
  Ranges masked;   // Some score may be hidden or have a term added.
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

// An fp32 matrix for each of several heads, stored as (head, slab, row tile, fragment), so that a
// warp writes its accumulators as they are. A fragment is (lane, 4) if `by_lane`, and else (4,
// lane).
struct Accumulator {
  float* data;
  int row_tiles, slabs;

  PK_INLINE int64_t floats_per_head() const {
    return int64_t{row_tiles} * slabs * kMmaRows * kSlab;
  }

  __device__ float* fragment(int64_t head, int row, int feature) const {
    const int64_t row_tile = (head * slabs + feature / kSlab) * row_tiles + row / kMmaRows;
    return data + row_tile * kMmaRows * kSlab + feature % kSlab * kMmaRows;
  }
};

// What a query adds to its q k^T and dout v^T: -lse * sqrt(head_size), and -delta = -(dout . out).
// Each is the sum of three bf16 terms and a zero, so that one more step of the product can add it.
// Reading them into registers would wait behind the products' own use of shared memory.
struct alignas(16) RowTerms {
  BFloat16 lse[4], delta[4];
};

struct Job {
  int head_split;  // (batch, key head, split)
  int block;
};

struct Problem : pk_attention_params {
  int tile_queries, block_keys, tiles, blocks;
  int splits, job_heads, splits_per_batch, head_splits, section_splits;
  int plan_heads, plan_batch_stride, plans;  // `plan_heads` consecutive heads share a plan.
  float scale, scale_in_base_2;
  bool by_lane;

  RowTerms* row_terms;                         // (batch, heads, query)
  Ranges* hidden;                              // (plan, key), in queries
  BlockPlan* block_plans;                      // (plan, block)
  Accumulator dq_accumulator;                  // For each (batch, head).
  Accumulator dk_accumulator, dv_accumulator;  // For each head split, if splits > 1.
  int* jobs_taken;
  int* semaphores;  // (batch, heads, tile, reducer): 1 + the block that added last, if
                    // deterministic.

  PK_INLINE int jobs() const { return head_splits * blocks; }

  // Head splits run a section at a time, which keeps their queries in L2. Within a section the
  // first blocks start first: under a causal mask they are the longest, and deterministic sums
  // start with them.
  __device__ Job job(int index) const {
    const unsigned left = jobs() - 1 - index, section_jobs = section_splits * blocks;
    const unsigned first = left / section_jobs * section_splits, within = left % section_jobs;
    const unsigned width = min(section_splits, head_splits - first);
    return {static_cast<int>(first + within % width),
            static_cast<int>(blocks - 1 - within / width)};
  }

  __device__ int batch_of(Job job) const { return unsigned(job.head_split) / splits_per_batch; }
  __device__ int first_head_of(Job job) const {
    return unsigned(job.head_split) % splits_per_batch * job_heads;
  }
  __device__ int key_head_of(Job job) const {
    return unsigned(job.head_split) % splits_per_batch / splits;
  }
  __device__ int plan_of(int batch, int head) const {
    return batch * plan_batch_stride + unsigned(head) / plan_heads;
  }
  __device__ const BlockPlan& block_plan(int plan, int block) const {
    return block_plans[int64_t{plan} * blocks + block];
  }
  __device__ int head_index(int batch, int head) const { return batch * int(heads) + head; }
  __device__ RowTerms* terms_of(int head_index, int query) const {
    return row_terms + int64_t{head_index} * dq_accumulator.row_tiles * kMmaRows + query;
  }
};

// A kernel and the sizes that it was compiled for.
struct Kernel {
  int block_keys, tile_queries, slabs;
  bool by_lane;
  int (*launch)(const Problem&, const pk_launch*);
};

Kernel wgmma_kernel(const pk_attention_params& p);  // For head sizes up to 128.
Kernel mma_kernel(const pk_attention_params& p, int shared_bytes);

// Fills `hidden` and `block_plans`.
int plan_blocks(const Problem& p, const pk_launch* context);

}  // namespace pk::attention
