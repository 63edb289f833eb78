// With n = (x - mean) * invvar and g = dy * scale:
//
//   dx = invvar * (g - mean(g) - n * mean(g * n)), without mean(g) for RMSNorm
//   dscale = sum over rows of dy * n,  dbias = sum over rows of dy
//
// A thread keeps the same columns while it visits many rows, and sums their dscale and dbias in
// registers. Each block writes one row of partial sums, which sum_columns adds in a fixed order.
#include "fused_ln/norm_rows.cuh"

namespace pk::cuda {
namespace {

constexpr int kMostThreads = 512, kBlockThreads = 256;

// 640 threads leave each 96 registers, with which two blocks of up to 320 share a multiprocessor.
template <int kPacks>
constexpr int kResidentThreads = kPacks == 2 ? 640 : kMostThreads;

struct RowStatistics {
  float mean, invvar;

  __device__ static RowStatistics load(const pk_norm_params& p, int64_t row) {
    return {p.mean.data ? *address<float>(p.mean, row) : 0.f, *address<float>(p.invvar, row)};
  }
};

// One pack of columns of one row.
template <typename X, typename Y, int kVector>
struct Columns {
  Pack<X, kVector> x;
  Pack<Y, kVector> dy;

  __device__ static Columns load(const X* x, const Y* dy) {
    return {Pack<X, kVector>::load(x), Pack<Y, kVector>::load(dy)};
  }

  __device__ float normalized(int i, RowStatistics row) const {
    return (x[i] - row.mean) * row.invvar;
  }

  // Adds to the row's sums of g and of g * n.
  __device__ void add_to_row(RowStatistics row, Pack<Y, kVector> scale, float (&sums)[2]) const {
#pragma unroll
    for (int i = 0; i < kVector; ++i) {
      const float g = dy[i] * scale[i];
      sums[0] += g;
      sums[1] += g * normalized(i, row);
    }
  }

  __device__ void add_to_columns(RowStatistics row, float* dscale, float* dbias) const {
#pragma unroll
    for (int i = 0; i < kVector; ++i) {
      dscale[i] += dy[i] * normalized(i, row);
      dbias[i] += dy[i];
    }
  }

  __device__ Pack<X, kVector> dx(RowStatistics row, Pack<Y, kVector> scale, float2 means) const {
    float values[kVector];
#pragma unroll
    for (int i = 0; i < kVector; ++i) {
      values[i] = row.invvar * (dy[i] * scale[i] - means.x - normalized(i, row) * means.y);
    }
    return Pack<X, kVector>::rounded(values);
  }
};

__device__ float2 row_means(const pk_norm_params& p, const float (&sums)[2], float per_width) {
  return {p.mean.data ? sums[0] * per_width : 0.f, sums[1] * per_width};
}

// Adds up the block's rows of threads and writes one pack of partial sums.
template <int kVector>
__device__ void write_partial(float (&sums)[kVector], float* partial, bool wanted) {
  __shared__ float staged[kVector][kBlockThreads];
  if (blockDim.y > 1) {
    __syncthreads();
#pragma unroll
    for (int i = 0; i < kVector; ++i) staged[i][threadIdx.y * blockDim.x + threadIdx.x] = sums[i];
    __syncthreads();
    for (int half = 1 << (31 - __clz(blockDim.y - 1)); half > 0; half /= 2) {
      if (threadIdx.y < half && threadIdx.y + half < blockDim.y) {
        const int self = threadIdx.y * blockDim.x + threadIdx.x;
#pragma unroll
        for (int i = 0; i < kVector; ++i) {
          staged[i][self] = sums[i] += staged[i][self + half * blockDim.x];
        }
      }
      __syncthreads();
    }
  }
  if (wanted && threadIdx.y == 0) Pack<float, kVector>::rounded(sums).store(partial);
}

// A row fits the registers of its threads, so x and dy are read once. The grid is persistent.
template <typename X, typename Y, int kVector, int kPacks>
__global__ __launch_bounds__(kResidentThreads<kPacks>) void norm_backward_resident(
    pk_norm_params p, float per_width, float* partials) {
  const auto column = [](int pack) -> int { return (pack * blockDim.x + threadIdx.x) * kVector; };
  const auto scale = [&](int pack) {
    return Pack<Y, kVector>::load(address<Y>(p.scale, 0) + column(pack));
  };
  const int64_t stride = int64_t{gridDim.x} * blockDim.y;
  float dscale[kPacks][kVector] = {}, dbias[kPacks][kVector] = {};
  RowSum row_sum;
  for (int64_t first = int64_t{blockIdx.x} * blockDim.y; first < p.rows; first += stride) {
    const int64_t row = first + threadIdx.y;
    const int width = row < p.rows ? p.width : 0;
    const RowStatistics statistics = RowStatistics::load(p, lesser(row, p.rows - 1));
    Columns<X, Y, kVector> columns[kPacks];
#pragma unroll
    for (int k = 0; k < kPacks; ++k) {
      if (column(k) >= width) break;
      columns[k] =
          columns[k].load(address<X>(p.x, row) + column(k), address<Y>(p.dy, row) + column(k));
    }
    if (row + stride < p.rows) {
      prefetch_to_l2(address<float>(p.invvar, row + stride));
      if (p.mean.data) prefetch_to_l2(address<float>(p.mean, row + stride));
#pragma unroll
      for (int k = 0; k < kPacks; ++k) {
        if (column(k) >= width) break;
        prefetch_to_l2(address<X>(p.x, row + stride) + column(k));
        prefetch_to_l2(address<Y>(p.dy, row + stride) + column(k));
      }
    }
    float sums[2] = {};
#pragma unroll
    for (int k = 0; k < kPacks; ++k) {
      if (column(k) >= width) break;
      columns[k].add_to_row(statistics, scale(k), sums);
      columns[k].add_to_columns(statistics, dscale[k], dbias[k]);
    }
    row_sum(sums);
    const float2 means = row_means(p, sums, per_width);
#pragma unroll
    for (int k = 0; k < kPacks; ++k) {
      if (column(k) >= width) break;
      columns[k].dx(statistics, scale(k), means).store(address<X>(p.dx, row) + column(k));
    }
  }
  float* partial = partials + blockIdx.x * p.width * (p.dbias.data ? 2 : 1);
#pragma unroll
  for (int k = 0; k < kPacks; ++k) {
    write_partial(dscale[k], partial + column(k), column(k) < p.width);
    if (p.dbias.data) write_partial(dbias[k], partial + p.width + column(k), column(k) < p.width);
  }
}

// Any width, stride and alignment, first pass: the two means of each row.
template <typename X, typename Y, int kVector>
__global__ void norm_backward_rows(pk_norm_params p, float per_width, float2* means) {
  const int64_t row = int64_t{blockIdx.x} * blockDim.y + threadIdx.y;
  float sums[2] = {};
  if (row < p.rows) {
    const RowStatistics statistics = RowStatistics::load(p, row);
#pragma unroll 4
    for (int64_t column = threadIdx.x * kVector; column < p.width; column += blockDim.x * kVector) {
      Columns<X, Y, kVector>::load(address<X>(p.x, row, column), address<Y>(p.dy, row, column))
          .add_to_row(statistics, Pack<Y, kVector>::load(address<Y>(p.scale, column)), sums);
    }
  }
  RowSum()(sums);
  if (row < p.rows && threadIdx.x == 0) means[row] = row_means(p, sums, per_width);
}

// Second pass: a block owns a strip of columns in one of `bands` interleaved sets of rows.
template <typename X, typename Y, int kVector>
__global__ void norm_backward_columns(pk_norm_params p, const float2* means, int bands,
                                      float* partials) {
  const int strips = gridDim.x / bands, band = blockIdx.x / strips;
  const int64_t column = (int64_t{blockIdx.x % strips} * blockDim.x + threadIdx.x) * kVector;
  float dscale[kVector] = {}, dbias[kVector] = {};
  if (column < p.width) {
    const auto scale = Pack<Y, kVector>::load(address<Y>(p.scale, column));
    for (int64_t row = band * blockDim.y + threadIdx.y; row < p.rows; row += bands * blockDim.y) {
      const RowStatistics statistics = RowStatistics::load(p, row);
      const auto columns =
          Columns<X, Y, kVector>::load(address<X>(p.x, row, column), address<Y>(p.dy, row, column));
      columns.add_to_columns(statistics, dscale, dbias);
      columns.dx(statistics, scale, means[row]).store(address<X>(p.dx, row, column));
    }
  }
  float* partial = partials + band * p.width * (p.dbias.data ? 2 : 1) + column;
  write_partial(dscale, partial, column < p.width);
  if (p.dbias.data) write_partial(dbias, partial + p.width, column < p.width);
}

int64_t partial_columns(const pk_norm_params& p) { return p.width * (p.dbias.data ? 2 : 1); }

int sum_partials(const pk_norm_params& p, const float* partials, int64_t rows,
                 const pk_launch* context) {
  return sum_columns(partials, rows, partial_columns(p), context,
                     [=] __device__(int64_t column, float sum) {
                       if (column < p.width) return write(sum, p.dscale, column);
                       write(sum, p.dbias, column - p.width);
                     });
}

template <typename X, typename Y, int kVector, int kPacks>
int backward_resident(const pk_norm_params& p, pk_launch* context) {
  const auto kernel = norm_backward_resident<X, Y, kVector, kPacks>;
  const dim3 block = row_block(ceil_div(p.width / kVector, kPacks), kBlockThreads);
  int resident = 0;
  PK_RETURN_IF_FAILED(
      cudaOccupancyMaxActiveBlocksPerMultiprocessor(&resident, kernel, block.x * block.y, 0));
  const int64_t blocks = lesser(ceil_div(p.rows, block.y), resident * multiprocessor_count());
  Workspace workspace(context);
  float* partials = workspace.take(blocks * partial_columns(p));
  if (!workspace.fits()) return PK_NEEDS_WORKSPACE;
  PK_RETURN_IF_FAILED(launch(kernel, {blocks, block}, context, p, 1.0 / p.width, partials));
  return sum_partials(p, partials, blocks, context);
}

template <typename X, typename Y, int kVector>
int backward_streaming(const pk_norm_params& p, pk_launch* context) {
  const int64_t packs = p.width / kVector;
  const dim3 rows = row_block(lesser(ceil_div(packs, 8), kMostThreads), kBlockThreads);
  const dim3 strip = row_block(lesser(packs, 2 * kWarp), kBlockThreads);
  const int64_t strips = ceil_div(packs, strip.x);
  const int bands = lesser(ceil_div(p.rows, strip.y), ceil_div(8 * multiprocessor_count(), strips));
  Workspace workspace(context);
  float2* means = workspace.take<float2>(p.rows);
  float* partials = workspace.take(bands * partial_columns(p));
  if (!workspace.fits()) return PK_NEEDS_WORKSPACE;
  PK_RETURN_IF_FAILED(launch(norm_backward_rows<X, Y, kVector>, {ceil_div(p.rows, rows.y), rows},
                             context, p, 1.0 / p.width, means));
  PK_RETURN_IF_FAILED(launch(norm_backward_columns<X, Y, kVector>, {strips * bands, strip}, context,
                             p, means, bands, partials));
  return sum_partials(p, partials, bands, context);
}

template <typename X, typename Y, int kVector>
int backward(const pk_norm_params& p, pk_launch* context) {
  if constexpr (kVector > 1) {
    const int64_t packs = p.width / kVector;
    if (packs <= 2 * kResidentThreads<2>) return backward_resident<X, Y, kVector, 2>(p, context);
    if (packs <= 4 * kResidentThreads<4>) return backward_resident<X, Y, kVector, 4>(p, context);
  }
  return backward_streaming<X, Y, kVector>(p, context);
}

}  // namespace

PK_EXPORT int pk_norm_backward_cuda(const pk_norm_params* params, pk_launch* launch) {
  if (params->width == 0) return PK_OK;
  return dispatch_norm(*params, [&](auto x, auto y, auto vector) {
    return backward<decltype(x), decltype(y), vector()>(*params, launch);
  });
}

}  // namespace pk::cuda
