// How the GPU kernels divide an attention forward.
//
// A job is one tile of queries. It keeps their outputs in registers while it visits the blocks of
// keys that they see, last block first. With few queries a tile holds several heads of a group, and
// with few jobs the keys are split among several, whose results are merged afterwards.
#pragma once

#include "ops/attention/plan.cuh"

namespace pk::attention::forward {

struct Job {
  Sequence sequence;
  int first_head, first_query, tile, split;
  int first_block, end_block;  // From the sequence's first key.
};

struct Problem : Tiling {
  using Tiling::Tiling;

  int tile_heads;  // A tile's rows are (query, head).
  int columns;     // A column is the tiles of one batch row and set of heads.
  int section_columns, last_section_columns;
  int splits;
  bool merges_in_block;          // The splits are a thread block's warps.
  bool spares_l2;                // Decoding's keys and values are evicted first.
  float *split_out, *split_lse;  // (split, batch, heads, queries), and for the first, features.

  PK_INLINE int jobs() const { return splits * columns * tiles; }

  // Columns run a section at a time, which keeps their keys in L2. Within a section the last tiles
  // start first: under a causal mask they are the longest. Says whether the tile has any query.
  // If splits are interleaved, a job has every `splits`-th block from its last.
  template <bool kInterleaves = false>
  __device__ bool find(unsigned index, Job& job) const {
    const unsigned split_jobs = columns * tiles, left = index % split_jobs, column = left / tiles;
    const unsigned last = columns - last_section_columns;
    const unsigned first = column < last ? column - column % section_columns : last;
    const unsigned width = column < last ? min(section_columns, last - first) : columns - last;
    const unsigned within = left - first * tiles;
    const unsigned head = (first + within % width) * tile_heads;
    job.split = index / split_jobs;
    job.tile = tiles - 1 - within / width;
    job.first_head = head % unsigned(heads);
    job.first_query = job.tile * tile_queries;
    if (table.data) {
      const int own = table.index_at(job.tile, tile_queries, &Sequence::first_query);
      job.sequence = table.data[own];
      job.first_query += table.shift(own, tile_queries, &Sequence::first_query);
    } else {
      job.sequence = sequence_of<int>(*this, head / unsigned(heads));
    }
    const auto seen = job.sequence.keys_seen_by(job.first_query, end_query(job) - 1);
    const int begin = (seen.begin - job.sequence.first_key) / block_keys;
    const int end = (seen.end - job.sequence.first_key + block_keys - 1) / block_keys;
    const int each = seen.begin < seen.end ? (end - begin + splits - 1) / splits : 0;
    job.first_block = begin + job.split * each;
    job.end_block = each ? min(end, job.first_block + each) : 0;
    if (kInterleaves) job.first_block = begin, job.end_block = each ? end - job.split : 0;
    return job.first_query < job.sequence.end_query;
  }

  __device__ int end_query(const Job& job) const {
    return min(job.first_query + tile_queries, job.sequence.end_query);
  }
  __device__ int key_head_of(const Job& job) const {
    return unsigned(job.first_head) / (unsigned(heads) / unsigned(key_heads));
  }
  __device__ int plan_of(const Job& job) const {
    return Tiling::plan_of(job.sequence.batch, job.first_head);
  }
  __device__ int first_key(const Job& job, int block) const {
    return job.sequence.first_key + block * block_keys;
  }
  __device__ const Ranges* hidden_from(const Job& job, int key) const {
    return hidden + int64_t{plan_of(job)} * blocks * block_keys + key;
  }

  // The block to visit after `block`, or a negative number. The whole warp must call.
  __device__ int next_block(const Job& job, int block) const {
    if (!block_plans) return block > job.first_block ? block - 1 : -1;
    for (; block > job.first_block; block -= kWarp) {
      const int earlier = block - 1 - lane();
      const bool is_seen = earlier >= job.first_block &&
                           !Ranges(block_plan(plan_of(job), earlier).skipped).contains(job.tile);
      if (const unsigned found = __ballot_sync(kAllLanes, is_seen)) return block - __ffs(found);
    }
    return -1;
  }

  __device__ bool is_masked(const Job& job, int block) const {
    if (block_plans) return Ranges(block_plan(plan_of(job), block).masked).contains(job.tile);
    const int key = first_key(job, block);
    return mask.data ||
           !job.sequence.all_see_all({job.first_query, end_query(job)}, {key, key + block_keys});
  }
};

// These cost registers, so only some instances of a kernel have them.
inline bool has_extras(const pk_attention_params& p) {
  return p.mask.data || p.softcap || p.dropout;
}

// A kernel and the sizes that it was compiled for.
struct Kernel {
  int rows, block_keys;
  int resident;     // Thread blocks on a multiprocessor.
  bool takes_jobs;  // From the counter `jobs_taken`.
  int (*launch)(const Problem&, const pk_launch*);
  bool is_one_warp = false;
};

Kernel wgmma_kernel(const pk_attention_params& p);     // With one head in a tile.
Kernel decoding_kernel(const pk_attention_params& p);  // Hopper's, without FlashMask or extras.
Kernel mma_kernel(const pk_attention_params& p, bool is_decoding);  // For decoding, of 16 rows.

}  // namespace pk::attention::forward
