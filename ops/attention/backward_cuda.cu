// The attention backward's GPU entry point: chooses a kernel, lays out the workspace, and runs the
// passes before and after it.
#include <algorithm>
#include <cmath>

#include "common/cuda/pack.cuh"
#include "common/functions.h"
#include "ops/attention/backward_problem.cuh"
#include "ops/attention/layout.h"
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

// A block owns one row tile of one head, with 8 lanes to a query. It writes their row terms, and
// clears their dq accumulator and semaphores.
template <typename T>
__global__ __launch_bounds__(kPrepareThreads) void prepare_kernel(const Problem p) {
  const unsigned heads = p.heads, row_tiles = p.dq_accumulator.row_tiles;
  const int head = blockIdx.x % heads, row_tile = blockIdx.x / heads % row_tiles;
  const int batch = blockIdx.x / heads / row_tiles, head_index = p.head_index(batch, head);
  const int row = threadIdx.x / kRowLanes, query = row_tile * kMmaRows + row;
  float delta = 0, lse = INFINITY;
  if (query < p.queries) {
    lse = *address<float>(p.lse, batch, head, query);
#pragma unroll 2
    for (int feature = threadIdx.x % kRowLanes * 8; feature < p.head_size; feature += kSlab) {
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
    *reinterpret_cast<uint4*>(p.terms_of(head_index, query)) = bit_cast<uint4>(row_terms);
  }
  if (p.deterministic && row_tile < p.tiles && threadIdx.x < kMostReducers)
    p.semaphores[(int64_t{head_index} * p.tiles + row_tile) * kMostReducers + threadIdx.x] = 0;
  if (global_thread() == 0) *p.jobs_taken = 0;
}

struct Conversion {
  Accumulator sums;
  pk_tensor gradient;
  int heads, rows, head_size, parts;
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
    if (const int at = row_tile * kMmaRows + 8 * half + row; at < c.rows)
      Pack<T, 8>::rounded(values).store(address<T>(c.gradient, batch, at, head) + feature);
  }
}

template <typename T>
int convert(const Problem& p, const Accumulator& sums, const pk_tensor& gradient, int heads,
            int rows, int parts, float factor, const pk_launch* context) {
  const int head_size = p.head_size;
  return launch(convert_kernel<T>, {p.batch * heads * sums.row_tiles, unsigned(head_size)}, context,
                {sums, gradient, heads, rows, head_size, parts, factor, p.by_lane});
}

Kernel choose_kernel(const pk_attention_params& p) {
#if PK_WGMMA
  const bool hopper = device_attribute(cudaDevAttrComputeCapabilityMajor) == 9;
  if (hopper && !p.as_sm && p.head_size <= 2 * kSlab) return wgmma_kernel(p);
#endif
  const int present = device_attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin);
  const int imitated = p.as_sm == 80 ? kSm80SharedBytes : kSm86SharedBytes;
  return mma_kernel(p, p.as_sm ? std::min(present, imitated) : present);
}

Problem divide(const pk_attention_params& params, const Kernel& kernel) {
  Problem p{params};
  p.tile_queries = kernel.tile_queries;
  p.block_keys = kernel.block_keys;
  p.by_lane = kernel.by_lane;
  p.tiles = ceil_div(p.queries, p.tile_queries);
  p.blocks = ceil_div(p.keys, p.block_keys);
  p.scale = 1 / std::sqrt(static_cast<float>(p.head_size));
  p.scale_in_base_2 = p.scale * kLog2E;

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

  const int plans_per_batch = p.mask.stride[1] ? p.heads : p.row_bounds.data ? p.bound_heads : 1;
  p.plan_heads = p.heads / plans_per_batch;
  p.plan_batch_stride = p.mask.stride[0] || p.row_bounds.stride[0] ? plans_per_batch : 0;
  p.plans = p.plan_batch_stride ? p.batch * plans_per_batch : plans_per_batch;
  return p;
}

bool lay_out(Problem& p, int slabs, pk_launch* context) {
  Workspace workspace(context);
  const auto sums = [&](int64_t heads, int rows) {
    Accumulator result{nullptr, rows / kMmaRows, slabs};
    result.data = workspace.take(heads * result.floats_per_head());
    return result;
  };
  const int64_t heads = p.batch * p.heads, blocks = int64_t{p.plans} * p.blocks;
  p.dq_accumulator = sums(heads, p.tiles * p.tile_queries);
  p.dk_accumulator = sums(p.splits > 1 ? p.head_splits : 0, p.blocks * p.block_keys);
  p.dv_accumulator = sums(p.splits > 1 ? p.head_splits : 0, p.blocks * p.block_keys);
  p.row_terms = workspace.take<RowTerms>(heads * p.tiles * p.tile_queries);
  p.hidden = workspace.take<Ranges>(blocks * p.block_keys);
  p.block_plans = workspace.take<BlockPlan>(blocks);
  p.jobs_taken = workspace.take<int>(1);
  p.semaphores = workspace.take<int>(p.deterministic ? heads * p.tiles * kMostReducers : 0);
  return workspace.fits();
}

template <typename T>
int run(const pk_attention_params& params, pk_launch* context) {
  const Kernel kernel = choose_kernel(params);
  Problem p = divide(params, kernel);
  if (!lay_out(p, kernel.slabs, context)) return PK_NEEDS_WORKSPACE;
  PK_RETURN_IF_FAILED(plan_blocks(p, context));
  PK_RETURN_IF_FAILED(launch(prepare_kernel<T>,
                             {p.batch * p.heads * p.dq_accumulator.row_tiles, kPrepareThreads},
                             context, p));
  PK_RETURN_IF_FAILED(kernel.launch(p, context));
  PK_RETURN_IF_FAILED(
      convert<T>(p, p.dq_accumulator, p.dq, p.heads, p.queries, 1, p.scale, context));
  if (p.splits == 1) return PK_OK;
  PK_RETURN_IF_FAILED(
      convert<T>(p, p.dk_accumulator, p.dk, p.key_heads, p.keys, p.splits, p.scale, context));
  return convert<T>(p, p.dv_accumulator, p.dv, p.key_heads, p.keys, p.splits, 1, context);
}

int clear(const pk_attention_params& p, pk_tensor gradient, int64_t rows, int64_t heads,
          const pk_launch* context) {
  const int64_t size = p.head_size;
  return for_each(p.batch * rows * heads * size, context, [=] __device__(int64_t i) {
    write(0, gradient, i / size / heads / rows, i / size / heads % rows, i / size % heads,
          i % size);
  });
}

}  // namespace

PK_EXPORT int pk_attention_backward_cuda(const pk_attention_params* params, pk_launch* launch) {
  if (!has_valid_dtypes(*params)) return PK_UNSUPPORTED_DTYPE;
  const pk_attention_params& p = *params;
  if (p.batch * p.heads * p.head_size == 0 || p.queries == 0 || p.keys == 0) {
    PK_RETURN_IF_FAILED(clear(p, p.dq, p.queries, p.heads, launch));
    PK_RETURN_IF_FAILED(clear(p, p.dk, p.keys, p.key_heads, launch));
    return clear(p, p.dv, p.keys, p.key_heads, launch);
  }
  const int64_t longest =
      std::max(p.queries, p.keys) + 128;  // Rows and row tiles are counted in int.
  if (p.head_size % 8 || p.head_size > 256 || longest > INT_MAX ||
      p.batch * p.heads * (longest / kMmaRows) > INT_MAX) {
    return PK_UNSUPPORTED_LAYOUT;
  }
  for (const pk_tensor* tensor : {&p.q, &p.k, &p.v, &p.out, &p.dout, &p.dq, &p.dk, &p.dv}) {
    if (tensor->dtype != p.q.dtype) return PK_UNSUPPORTED_DTYPE;
    if (!has_gpu_layout(*tensor)) return PK_UNSUPPORTED_LAYOUT;
  }
  if (PK_NEWEST_SM < 80 || device_attribute(cudaDevAttrComputeCapabilityMajor) < 8)
    return cudaErrorNoKernelImageForDevice;
  if (p.q.dtype == PK_FLOAT16) return run<Half>(p, launch);
  return p.q.dtype == PK_BFLOAT16 ? run<BFloat16>(p, launch) : PK_UNSUPPORTED_DTYPE;
}

}  // namespace pk::attention
