// y = scale * round((x - mean) * invvar) + bias. The variance is taken about the mean, in a pass
// of its own, so it stays accurate when the mean dwarfs the spread.
#include "fused_ln/norm_rows.cuh"

namespace pk::cuda {
namespace {

constexpr int kMostThreads = 1024, kPacks = 4;

template <typename X, int kVector>
__device__ float sum_of(Pack<X, kVector> x) {
  float sum = 0;
#pragma unroll
  for (int i = 0; i < kVector; ++i) sum += x[i];
  return sum;
}

template <typename X, int kVector>
__device__ float squares_about(float mean, Pack<X, kVector> x) {
  float sum = 0;
#pragma unroll
  for (int i = 0; i < kVector; ++i) sum += (x[i] - mean) * (x[i] - mean);
  return sum;
}

template <typename X, typename Y, int kVector>
__device__ Pack<Y, kVector> normalize(Pack<X, kVector> x, float mean, float invvar, const Y* scale,
                                      const Y* bias, bool has_bias) {
  using Out = Pack<Y, kVector>;
  const Out scales = Out::load(scale), biases = has_bias ? Out::load(bias) : Out{};
  float values[kVector];
#pragma unroll
  for (int i = 0; i < kVector; ++i) values[i] = (x[i] - mean) * invvar;
  const Out normalized = Out::rounded(values);
#pragma unroll
  for (int i = 0; i < kVector; ++i) values[i] = normalized[i] * scales[i] + biases[i];
  return Out::rounded(values);
}

__device__ void save_statistics(const pk_norm_params& p, int64_t row, float mean, float invvar) {
  if (threadIdx.x > 0) return;
  if (p.mean.data) *address<float>(p.mean, row) = mean;
  *address<float>(p.invvar, row) = invvar;
}

// Each thread keeps kPacks packs of its row in registers, so x is read once.
template <typename X, typename Y, int kVector>
__global__ __launch_bounds__(kMostThreads) void norm_forward_resident(pk_norm_params p,
                                                                      float per_width,
                                                                      float epsilon) {
  const int64_t row = int64_t{blockIdx.x} * blockDim.y + threadIdx.y;
  const int width = row < p.rows ? p.width : 0;
  const auto column = [](int pack) -> int { return (pack * blockDim.x + threadIdx.x) * kVector; };
  Pack<X, kVector> x[kPacks] = {};
#pragma unroll
  for (int k = 0; k < kPacks; ++k) {
    if (column(k) < width) x[k] = Pack<X, kVector>::load(address<X>(p.x, row) + column(k));
  }
  RowSum row_sum;
  float mean = 0, squares = 0;
  if (p.mean.data) {
#pragma unroll
    for (int k = 0; k < kPacks; ++k) mean += sum_of(x[k]);
    mean = row_sum(mean) * per_width;
  }
#pragma unroll
  for (int k = 0; k < kPacks; ++k) squares += column(k) < width ? squares_about(mean, x[k]) : 0.f;
  const float invvar = rsqrtf(row_sum(squares) * per_width + epsilon);
  if (row < p.rows) save_statistics(p, row, mean, invvar);
#pragma unroll
  for (int k = 0; k < kPacks; ++k) {
    if (column(k) >= width) break;
    normalize(x[k], mean, invvar, address<Y>(p.scale, 0) + column(k),
              address<Y>(p.bias, 0) + column(k), p.bias.data)
        .store(address<Y>(p.y, row) + column(k));
  }
}

// Any width, stride and alignment: each pass reads the row again, mostly from cache.
template <typename X, typename Y, int kVector>
__global__ __launch_bounds__(kMostThreads) void norm_forward_streaming(pk_norm_params p,
                                                                       float per_width,
                                                                       float epsilon) {
  const int64_t row = int64_t{blockIdx.x} * blockDim.y + threadIdx.y;
  const auto for_each_pack = [&](auto visit) {
    const int64_t width = row < p.rows ? p.width : 0;
#pragma unroll 4
    for (int64_t column = threadIdx.x * kVector; column < width; column += blockDim.x * kVector) {
      visit(Pack<X, kVector>::load(address<X>(p.x, row, column)), column);
    }
  };
  RowSum row_sum;
  float mean = 0, squares = 0;
  if (p.mean.data) {
    for_each_pack([&](auto x, int64_t) { mean += sum_of(x); });
    mean = row_sum(mean) * per_width;
  }
  for_each_pack([&](auto x, int64_t) { squares += squares_about(mean, x); });
  const float invvar = rsqrtf(row_sum(squares) * per_width + epsilon);
  if (row < p.rows) save_statistics(p, row, mean, invvar);
  for_each_pack([&](auto x, int64_t column) {
    normalize(x, mean, invvar, address<Y>(p.scale, column), address<Y>(p.bias, column), p.bias.data)
        .store(address<Y>(p.y, row, column));
  });
}

template <typename X, typename Y, int kVector>
int forward(const pk_norm_params& p, const pk_launch* context) {
  const int64_t packs = p.width / kVector;
  const auto run = [&](auto kernel, int packs_per_thread) {
    const dim3 block = row_block(lesser(ceil_div(packs, packs_per_thread), kMostThreads), 256);
    return launch(kernel, {ceil_div(p.rows, block.y), block}, context, p,
                  1.0 / std::max<int64_t>(p.width, 1), p.epsilon);
  };
  if constexpr (kVector > 1) {
    if (packs <= kPacks * kMostThreads) return run(norm_forward_resident<X, Y, kVector>, kPacks);
  }
  return run(norm_forward_streaming<X, Y, kVector>, 8);
}

}  // namespace

PK_EXPORT int pk_norm_forward_cuda(const pk_norm_params* params, pk_launch* launch) {
  return dispatch_norm(*params, [&](auto x, auto y, auto vector) {
    return forward<decltype(x), decltype(y), vector()>(*params, launch);
  });
}

}  // namespace pk::cuda
