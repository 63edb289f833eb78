// The attention forward's GPU entry point: chooses a kernel and how to divide the work, lays out
// the workspace, and merges the results of split keys.
#include <numeric>

#include "ops/attention/device.cuh"
#include "ops/attention/forward_merge.cuh"
#include "ops/attention/staging.cuh"
#include "ops/attention/valid_dtypes.h"

namespace pk::attention::forward {
namespace {

constexpr int kMergeThreads = 128;
constexpr int kLeastSplitKeys = 256;  // Fewer would not repay their share of the merge.

template <typename T>
__global__ __launch_bounds__(kMergeThreads) void merge_kernel(const Problem p, int lanes) {
  const unsigned chunks = p.value_size / 8, queries = p.queries, heads = p.heads;
  const unsigned rows = p.batch * heads * queries, item = unsigned(global_thread()) / lanes;
  const unsigned row = min(item / chunks, rows - 1);
  merge_splits<T>(p, row / queries / heads, row / queries % heads, row % queries, item % chunks * 8,
                  lanes, item / chunks < rows);
}

int merge(const Problem& p, const pk_launch* context) {
  int lanes = 1;
  while (kSplitsInFlight * lanes < p.splits && lanes < kWarp) lanes *= 2;
  const int64_t threads = p.batch * p.heads * p.queries * (p.value_size / 8) * lanes;
  return launch(p.q.dtype == PK_FLOAT16 ? merge_kernel<Half> : merge_kernel<BFloat16>,
                {ceil_div(threads, kMergeThreads), kMergeThreads}, context, p, lanes);
}

// The heads in a tile share their keys, and also their FlashMask.
int64_t heads_that_share(const pk_attention_params& p) {
  if (!p.row_bounds.data) return p.heads / p.key_heads;
  return p.mask.stride[1] ? 1 : std::gcd(p.heads / p.key_heads, p.heads / p.bound_heads);
}

int64_t mean_length(const pk_attention_params& p, int64_t tokens) {
  return is_packed(p) ? ceil_div(tokens, greater(p.sequences, 1)) : tokens;
}

int tile_heads_for(const pk_attention_params& p, const Kernel& kernel) {
  return heads_in_tile(heads_that_share(p), mean_length(p, p.queries), kernel.rows);
}

Kernel choose_kernel(const pk_attention_params& p) {
  const bool is_decoding = mean_length(p, p.queries) * heads_that_share(p) <= kMmaRows;
  const Kernel kernel = mma_kernel(p, is_decoding);
#if PK_WGMMA
  if (uses_hopper(p.as_sm) && p.keys) {
    if (is_decoding && !has_extras(p) && !p.row_bounds.data) return decoding_kernel(p);
    if (!is_decoding && tile_heads_for(p, kernel) == 1) return wgmma_kernel(p);
  }
#endif
  return kernel;
}

Problem divide(const pk_attention_params& params, const Kernel& kernel) {
  const int tile_heads = kernel.takes_jobs ? 1 : tile_heads_for(params, kernel);
  Problem p(params, kernel.rows / tile_heads, kernel.block_keys);
  p.tile_heads = tile_heads;
  p.columns = p.batch * p.heads / tile_heads;

  // Each half of the multiprocessors has its own copy in L2, and queries and results pass through.
  const int64_t l2_bytes = device_attribute(cudaDevAttrL2CacheSize), cache_bytes = l2_bytes / 6;
  const int64_t head_bytes = greater(1, mean_length(p, p.keys)) * (p.head_size + p.value_size) * 2;
  const int64_t group_columns = p.heads / p.key_heads / tile_heads;
  p.section_columns = lesser(p.columns, greater(1, cache_bytes / head_bytes) * group_columns);
  // The GPU would end half idle unless the last section has enough short jobs after its long ones.
  // Short sequences wait for memory instead, and cannot afford to lose their keys.
  const int64_t resident = multiprocessor_count() * kernel.resident;
  const int64_t filling = p.causal ? ceil_div(4 * resident, greater(p.tiles, 16)) : 0;
  p.last_section_columns = lesser(p.columns, greater(p.section_columns, filling));

  // Most packed sequences leave one of their tiles without queries.
  const int64_t tiles = greater(ceil_div(p.queries, p.tile_queries), p.sequences);
  const int64_t jobs = tiles * p.columns, multiprocessors = multiprocessor_count();
  // With a tile for most multiprocessors, its splits can be the warps of one thread block.
  p.merges_in_block = kernel.is_one_warp && 4 * jobs >= 3 * multiprocessors;
  const int64_t room =
      p.merges_in_block ? kernel.resident / ceil_div(jobs, multiprocessors) : resident / jobs;
  const int64_t seen = p.window[0] ? lesser(p.keys, p.window[0] + p.queries) : p.keys;
  p.splits = greater(1, lesser(room, lesser(seen, mean_length(p, p.keys)) / kLeastSplitKeys));
  // Sparing L2 saves writing other data back, but costs 4% of the bandwidth.
  p.spares_l2 = p.batch * p.key_heads * p.keys * (p.head_size + p.value_size) * 2 < 4 * l2_bytes;
  return p;
}

void lay_out(Problem& p, const Kernel& kernel, Workspace& workspace) {
  p.lay_out_table(workspace);
  const bool tiles_share_plans = !is_packed(p) && p.plan_heads % p.tile_heads == 0;
  if ((p.mask.data || p.row_bounds.data) && tiles_share_plans) p.lay_out_plans(workspace);
  if (kernel.takes_jobs) p.jobs_taken = workspace.take<int>(1);
  const int64_t split_rows = p.splits > 1 ? p.splits * p.batch * p.heads * p.queries : 0;
  p.split_out = workspace.take(split_rows * p.value_size);
  p.split_lse = workspace.take(split_rows);
}

}  // namespace

PK_EXPORT int pk_attention_forward_cuda(const pk_attention_params* params, pk_launch* launch) {
  if (!has_valid_dtypes(*params)) return PK_UNSUPPORTED_DTYPE;
  using Params = pk_attention_params;
  const Params given = with_defaults(*params);
  if (given.batch * given.heads * given.queries * given.head_size == 0) return PK_OK;
  PK_RETURN_IF_FAILED(gpu_status(given));
  Workspace workspace(launch);
  const Staging staging(given,
                        {{&Params::q, given.queries, given.heads, given.head_size},
                         {&Params::k, given.keys, given.key_heads, given.head_size},
                         {&Params::v, given.keys, given.key_heads, given.value_size},
                         {&Params::out, given.queries, given.heads, given.value_size, true}},
                        workspace);
  const Kernel kernel = choose_kernel(staging.params);
  Problem p = divide(staging.params, kernel);
  lay_out(p, kernel, workspace);
  if (!workspace.fits()) return PK_NEEDS_WORKSPACE;

  PK_RETURN_IF_FAILED(staging.copy_in(launch));
  PK_RETURN_IF_FAILED(list_sequences(p, launch));
  if (p.block_plans) PK_RETURN_IF_FAILED(plan_blocks(p, launch));
  if (kernel.takes_jobs) {
    PK_RETURN_IF_FAILED(
        cudaMemsetAsync(p.jobs_taken, 0, sizeof(int), static_cast<cudaStream_t>(launch->stream)));
  }
  PK_RETURN_IF_FAILED(kernel.launch(p, launch));
  if (p.splits > 1 && !p.merges_in_block) PK_RETURN_IF_FAILED(merge(p, launch));
  return staging.copy_out(launch);
}

}  // namespace pk::attention::forward
