// The attention backward's GPU entry point: chooses a kernel, lays out the workspace, and runs the
// passes before and after it.
#include <algorithm>
#include <cmath>

#include "common/cuda/pack.cuh"
#include "common/functions.h"
#include "ops/attention/backward_problem.cuh"
#include "ops/attention/device.cuh"
#include "ops/attention/staging.cuh"
#include "ops/attention/valid_dtypes.h"

namespace pk::attention {
namespace {

constexpr int kSm80SharedBytes = 163 << 10, kSm86SharedBytes = 99 << 10;  // The most for a block.
constexpr int kRowLanes = kSlab / 8, kPrepareThreads = kMmaRows * kRowLanes;

__device__ void split(float value, BFloat16* terms) {
#pragma unroll
  for (int i = 0; i < 3; ++i) {
    terms[i] = from_float<BFloat16>(value);
    value -= to_float(terms[i]);
  }
}

// The queries or the keys, and how the rows of their tiles map to them.
struct TokenAxis {
  SequenceTable table;
  int tokens, tile_size;
  bool of_keys;

  // A row's token, and the end of its sequence's.
  __device__ Interval<int> token_of(int row) const {
    if (!table.data) return {row, tokens};
    const auto first = of_keys ? &Sequence::first_key : &Sequence::first_query;
    const int own = table.index_at(row / tile_size, tile_size, first);
    const Sequence& sequence = table.data[own];
    return {row + table.shift(own, tile_size, first),
            of_keys ? sequence.end_of_cache : sequence.end_query};
  }
};

PK_INLINE TokenAxis query_axis(const Problem& p) {
  return {p.table, int(p.queries), p.tile_queries};
}

// A block owns one row tile of one head, with 8 lanes to a query. It writes their row terms, and
// clears their dq accumulator and semaphores.
template <typename T>
__global__ __launch_bounds__(kPrepareThreads) void prepare_kernel(const Problem p) {
  const unsigned heads = p.heads, row_tiles = p.dq_accumulator.row_tiles;
  const int head = blockIdx.x % heads, row_tile = blockIdx.x / heads % row_tiles;
  const int batch = blockIdx.x / heads / row_tiles, head_index = p.head_index(batch, head);
  const int row = row_tile * kMmaRows + threadIdx.x / kRowLanes;
  const auto [query, end] = query_axis(p).token_of(row);
  float delta = 0, lse = INFINITY;
  if (query < end) {
    lse = *address<float>(p.lse, batch, head, query);
    if (threadIdx.x % kRowLanes == 0) delta = -read_or_zero(p.dlse, batch, head, query);
#pragma unroll 2
    for (int feature = threadIdx.x % kRowLanes * 8; feature < p.value_size; feature += kSlab) {
      const auto out = Pack<T, 8>::load(address<T>(p.out, batch, query, head) + feature);
      const auto dout = Pack<T, 8>::load(address<T>(p.dout, batch, query, head) + feature);
#pragma unroll
      for (int i = 0; i < 8; ++i) delta += out[i] * dout[i];
    }
  }
  for (int slab = 0; slab < p.dq_accumulator.slabs; ++slab) {
    float* sums = p.dq_accumulator.fragment(head_index, row_tile * kMmaRows, slab * kSlab);
    for (int part : {0, kPrepareThreads}) Pack<float, 4>{}.store(sums + 4 * (part + threadIdx.x));
  }
  delta = sum_lanes(delta, kRowLanes);
  if (threadIdx.x % kRowLanes == 0) {
    const bool fully_masked = fabsf(lse) >= kMaskedRowLse;
    RowTerms row_terms{};
    split(fully_masked ? -1e30f : -lse / p.scale,
          row_terms.lse);  // Infinity times a zero would be NaN.
    split(fully_masked ? 0 : -delta, row_terms.delta);
    *reinterpret_cast<uint4*>(p.terms_of(head_index, row)) = bit_cast<uint4>(row_terms);
  }
  if (p.deterministic && row_tile < p.tiles && threadIdx.x < kMostReducers)
    p.semaphores[(int64_t{head_index} * p.tiles + row_tile) * kMostReducers + threadIdx.x] = 0;
  if (global_thread() == 0) *p.jobs_taken = 0;
}

struct Conversion {
  Accumulator sums;
  pk_tensor gradient;
  TokenAxis axis;
  int heads, parts;
  float factor;
  bool by_lane;
};

// gradient = factor * the sum of `parts` consecutive heads of the sums. A block owns one row tile
// of one head, and a thread 8 features of two rows.
template <typename T>
__global__ void convert_kernel(const Conversion c) {
  const unsigned heads = c.heads, row_tiles = c.sums.row_tiles;
  const int head = blockIdx.x % heads, row_tile = blockIdx.x / heads % row_tiles;
  const int batch = blockIdx.x / heads / row_tiles;
  const int row = threadIdx.x % 8, feature = threadIdx.x / 8 * 8;
  const float* from =
      c.sums.fragment((int64_t{batch} * heads + head) * c.parts, row_tile * kMmaRows, feature);
  const auto [token, end] = c.axis.token_of(row_tile * kMmaRows + row);
  float totals[4][4] = {};
  for (int part = 0; part < c.parts; ++part, from += c.sums.floats_per_head()) {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const auto four = Pack<float, 4>::load(from + 4 * (c.by_lane ? 4 * row + i : 8 * i + row));
#pragma unroll
      for (int j = 0; j < 4; ++j) totals[i][j] += four[j];
    }
  }
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    float values[8];
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const int lane = i / 2, element = 2 * half + i % 2;
      values[i] = c.factor * (c.by_lane ? totals[lane][element] : totals[element][lane]);
    }
    if (const int at = token + 8 * half; at < end)
      Pack<T, 8>::rounded(values).store(address<T>(c.gradient, batch, at, head) + feature);
  }
}

template <typename T>
int convert(const Problem& p, const Conversion& conversion, unsigned size,
            const pk_launch* context) {
  const int64_t blocks = p.batch * conversion.heads * conversion.sums.row_tiles;
  return launch(convert_kernel<T>, {blocks, size}, context, conversion);
}

Kernel choose_kernel(const pk_attention_params& p) {
#if PK_WGMMA
  if (uses_hopper(p.as_sm) && !has_extras(p)) {
    const bool is_wide = std::max(p.head_size, p.value_size) > 2 * kSlab;
    return is_wide ? wide_wgmma_kernel(p) : wgmma_kernel(p);
  }
#endif
  const int present = device_attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin);
  const int imitated = p.as_sm == 86 ? kSm86SharedBytes : kSm80SharedBytes;
  return mma_kernel(p, p.as_sm ? std::min(present, imitated) : present);
}

Problem divide(const pk_attention_params& params, const Kernel& kernel) {
  Problem p(params, kernel.tile_queries, kernel.block_keys);
  p.by_lane = kernel.by_lane;

  // Causal jobs average half the longest, so it takes two for each multiprocessor to even them out.
  const int64_t enough_jobs = 2 * multiprocessor_count();
  const int sharing = p.heads / p.key_heads;
  p.splits = 1;
  while (p.splits < sharing &&
         (sharing % p.splits || p.batch * p.key_heads * p.splits * p.blocks < enough_jobs)) {
    ++p.splits;
  }
  p.job_heads = sharing / p.splits;
  p.splits_per_batch = p.key_heads * p.splits;
  p.head_splits = p.batch * p.splits_per_batch;
  p.section_splits = lesser(p.head_splits, ceil_div(enough_jobs, p.blocks));
  return p;
}

void lay_out(Problem& p, int slabs, Workspace& workspace) {
  const auto sums = [&](int64_t heads, int rows) {
    Accumulator result{nullptr, rows / kMmaRows, slabs};
    result.data = workspace.take(heads * result.floats_per_head());
    return result;
  };
  const int64_t heads = p.batch * p.heads;
  p.dq_accumulator = sums(heads, p.tiles * p.tile_queries);
  p.dk_accumulator = sums(p.splits > 1 ? p.head_splits : 0, p.blocks * p.block_keys);
  p.dv_accumulator = sums(p.splits > 1 ? p.head_splits : 0, p.blocks * p.block_keys);
  p.row_terms = workspace.take<RowTerms>(heads * p.tiles * p.tile_queries);
  p.lay_out_table(workspace);
  p.lay_out_plans(workspace);
  p.spans = workspace.take<Span>(int64_t{p.plans} * p.blocks);
  p.jobs_taken = workspace.take<int>(1);
  p.semaphores = workspace.take<int>(p.deterministic ? heads * p.tiles * kMostReducers : 0);
}

template <typename T>
int run(const Problem& p, const Kernel& kernel, const pk_launch* context) {
  PK_RETURN_IF_FAILED(list_sequences(p, context));
  PK_RETURN_IF_FAILED(plan_blocks(p, context));
  PK_RETURN_IF_FAILED(launch(prepare_kernel<T>,
                             {p.batch * p.heads * p.dq_accumulator.row_tiles, kPrepareThreads},
                             context, p));
  PK_RETURN_IF_FAILED(kernel.launch(p, context));
  const Conversion dq{p.dq_accumulator, p.dq, query_axis(p), int(p.heads), 1, p.scale, p.by_lane};
  PK_RETURN_IF_FAILED(convert<T>(p, dq, p.head_size, context));
  if (p.splits == 1) return PK_OK;
  const TokenAxis keys{p.table, int(p.keys), p.block_keys, true};
  const Conversion dk{p.dk_accumulator, p.dk, keys, int(p.key_heads), p.splits, p.scale, p.by_lane};
  const Conversion dv{p.dv_accumulator, p.dv, keys, int(p.key_heads), p.splits, 1, p.by_lane};
  PK_RETURN_IF_FAILED(convert<T>(p, dk, p.head_size, context));
  return convert<T>(p, dv, p.value_size, context);
}

int clear_gradients(const pk_attention_params& p, const pk_launch* context) {
  PK_RETURN_IF_FAILED(
      copy_features({}, 0, p.dq, p.head_size, p.batch, p.queries, p.heads, context));
  PK_RETURN_IF_FAILED(
      copy_features({}, 0, p.dk, p.head_size, p.batch, p.keys, p.key_heads, context));
  return copy_features({}, 0, p.dv, p.value_size, p.batch, p.keys, p.key_heads, context);
}

}  // namespace

PK_EXPORT int pk_attention_backward_cuda(const pk_attention_params* params, pk_launch* launch) {
  if (!has_valid_dtypes(*params)) return PK_UNSUPPORTED_DTYPE;
  using Params = pk_attention_params;
  const Params given = with_defaults(*params);
  if (given.batch * given.heads * given.head_size == 0 || given.queries == 0 || given.keys == 0)
    return clear_gradients(given, launch);
  PK_RETURN_IF_FAILED(gpu_status(given));
  Workspace workspace(launch);
  const Staging staging(given,
                        {{&Params::q, given.queries, given.heads, given.head_size},
                         {&Params::k, given.keys, given.key_heads, given.head_size},
                         {&Params::v, given.keys, given.key_heads, given.value_size},
                         {&Params::out, given.queries, given.heads, given.value_size},
                         {&Params::dout, given.queries, given.heads, given.value_size},
                         {&Params::dq, given.queries, given.heads, given.head_size, true},
                         {&Params::dk, given.keys, given.key_heads, given.head_size, true},
                         {&Params::dv, given.keys, given.key_heads, given.value_size, true}},
                        workspace);
  const Kernel kernel = choose_kernel(staging.params);
  Problem p = divide(staging.params, kernel);
  lay_out(p, kernel.slabs, workspace);
  if (!workspace.fits()) return PK_NEEDS_WORKSPACE;
  PK_RETURN_IF_FAILED(staging.copy_in(launch));
  PK_RETURN_IF_FAILED((p.q.dtype == PK_FLOAT16 ? run<Half> : run<BFloat16>)(p, kernel, launch));
  return staging.copy_out(launch);
}

}  // namespace pk::attention
