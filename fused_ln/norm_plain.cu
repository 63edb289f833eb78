// y = scale * round((x - mean) * invvar) + bias for plain rows: one to a block, or four if narrow.
//
// For a few rows the time is all latency, a tenth of which would go to reading the general kernel's
// parameters and code. So this one has few of both.
#include "fused_ln/norm_lines.cuh"

namespace pk::norm {
namespace {

// RMSNorm of one row to a block reads only the first 48 bytes, which share a constant cache line.
template <typename T>
struct Rows {
  const T *x, *scale;
  T* y;
  float* invvar;
  int x_stride, width;
  float per_width, epsilon;
  const T* bias;
  float* mean;
  int count;
};

// Relaxed loads keep their order, whereas ptxas moves plain ones towards their first use.
template <bool kInOrder, typename T>
__device__ Pack<T, 16 / sizeof(T)> load(const T* from) {
  using Values = Pack<T, 16 / sizeof(T)>;
  if (!kInOrder) return Values::load(from);
  uint4 bits;
  asm volatile("ld.relaxed.cta.global.v4.b32 {%0, %1, %2, %3}, [%4];"
               : "=r"(bits.x), "=r"(bits.y), "=r"(bits.z), "=r"(bits.w)
               : "l"(from));
  return bit_cast<Values>(bits);
}

// Each call needs its own `warp_sums`.
template <int kWarps, int kCount>
__device__ void sum_block(float (&values)[kCount], Pack<float, kWarps> (&warp_sums)[kCount]) {
  FOR_EACH(v, kCount) values[v] = sum_lanes(values[v]);
  if (kWarps == 1) return;
  if (threadIdx.x % kWarp == 0)
    FOR_EACH(v, kCount) warp_sums[v].words[threadIdx.x / kWarp] = values[v];
  __syncthreads();
  FOR_EACH(v, kCount) {
    auto sums = floats(warp_sums[v]);
#pragma unroll
    for (int half = kWarps / 2; half > 0; half /= 2) FOR_EACH(i, half) sums[i] += sums[i + half];
    values[v] = sums[0];
  }
}

// LayerNorm's rows can share a block only without barriers, as some take a second pass.
constexpr int rows_in_block(int row_threads, bool centered) {
  return row_threads <= (centered ? 1 : 2) * kWarp ? 4 : 1;
}

template <typename T, int kThreads, int kPacks, bool kCentered>
__global__ __launch_bounds__(kThreads* rows_in_block(kThreads, kCentered)) void norm_forward_plain(
    const Rows<T> p) {
  constexpr int kCount = 16 / sizeof(T);
  using Values = Pack<T, kCount>;
  constexpr int kRows = rows_in_block(kThreads, kCentered);
  __shared__ Pack<float, kThreads / kWarp> warp_sums[kRows][2][1 + kCentered];
  const int own = kRows > 1 ? threadIdx.y : 0, row = blockIdx.x * kRows + own;
  if (kRows > 1 && row >= p.count) return;
  const auto column = [](int pack) -> int { return (pack * kThreads + threadIdx.x) * kCount; };
  // Threads past the end load the last pack again: with no branch, x need not wait for the weights.
  const auto loaded = [&](int pack) { return min(column(pack), p.width - kCount); };
  Values x[kPacks], scale[kPacks], bias[kPacks] = {};
  // Many weights would be loaded after the sum, unless x's last pack comes behind them. That order
  // gains nothing for the fewest rows, which get 256 threads, nor for a warp's row.
  constexpr bool kInOrder = kPacks * (1 + kCentered) > 2 && kThreads > kWarp && kThreads < 256;
  const auto load_x = [&](int k) { x[k] = load<kInOrder>(p.x + (row * p.x_stride + loaded(k))); };
  FOR_EACH(k, kPacks - kInOrder) load_x(k);
  FOR_EACH(k, kPacks) {
    scale[k] = load<kInOrder>(p.scale + loaded(k));
    if (kCentered) bias[k] = load<kInOrder>(p.bias + loaded(k));
  }
  if (kInOrder) load_x(kPacks - 1);
  float mean = 0, variance;
  // Moves `mean` to the row's own, and returns how far.
  const auto take_moments = [&](int call) {
    float sums[1 + kCentered] = {};
    FOR_EACH(k, kPacks) {
      float squares = 0, total = 0;
      FOR_EACH(i, kCount) squares += (x[k][i] - mean) * (x[k][i] - mean), total += x[k][i] - mean;
      sums[0] += column(k) < p.width ? squares : 0.f;
      if (kCentered) sums[kCentered] += column(k) < p.width ? total : 0.f;
    }
    sum_block(sums, warp_sums[own][call]);
    const float shift = kCentered ? sums[kCentered] * p.per_width : 0.f;
    variance = sums[0] * p.per_width - shift * shift;
    mean += shift;
    return shift;
  };
  // One pass loses at most a bit while the mean is within the spread. Otherwise go again about it.
  if (const float shift = take_moments(0); kCentered && !(shift * shift <= variance)) {
    take_moments(1);
    variance = variance < 0 ? 0.f : variance;
  }
  const float invvar = rsqrtf(variance + p.epsilon);
  // In a single wave, a last store of 4 bytes behind all of y would delay the kernel's end.
  constexpr bool kInvvarFirst = kThreads == kWarp && !kCentered;
  if (kInvvarFirst && threadIdx.x == 0 && p.invvar) p.invvar[row] = invvar;
  FOR_EACH(k, kPacks) {
    float normalized[kCount];
    FOR_EACH(i, kCount) normalized[i] = (x[k][i] - mean) * invvar;
    const Values y = Values::rounded(normalized).multiply_add(scale[k], bias[k]);
    if (column(k) < p.width) y.store(p.y + (row * p.width + column(k)));
  }
  if (threadIdx.x == 0 && kCentered && p.mean) p.mean[row] = mean;
  if (!kInvvarFirst && threadIdx.x == 0 && p.invvar) p.invvar[row] = invvar;
}

template <typename T, int kThreads, int kPacks = 1>
std::optional<int> run(const Problem& p, const pk_launch* context) {
  // With more packs, LayerNorm's biases leave too few rows in flight.
  if (kPacks > 5 && p.centered) return {};
  if (p.width > kPacks * kThreads * 16 / sizeof(T)) {
    if constexpr (kPacks < (kThreads == 128 ? 8 : 4))
      return run<T, kThreads, kPacks + 1>(p, context);
    return {};
  }
  const Rows<T> rows{address<T>(p.x, 0),
                     address<T>(p.scale, 0),
                     address<T>(p.y, 0),
                     address<float>(p.invvar, 0),
                     int(p.x.stride[0]),
                     int(p.width),
                     p.per_width,
                     p.added_to_variance,
                     address<T>(p.bias, 0),
                     address<float>(p.mean, 0),
                     int(p.rows)};
  const auto kernel = p.centered ? norm_forward_plain<T, kThreads, kPacks, kPacks <= 5>
                                 : norm_forward_plain<T, kThreads, kPacks, false>;
  const dim3 block(kThreads, rows_in_block(kThreads, p.centered));
  return launch(kernel, {ceil_div(p.rows, block.y), block}, context, rows);
}

}  // namespace

std::optional<int> forward_plain(const Problem& p, const pk_launch* context) {
  const auto is_near = [&](const pk_tensor& tensor) {
    return std::abs(tensor.stride[0]) * p.rows < INT_MAX / 2;
  };
  const auto is_dense = [&](const pk_tensor& tensor, int64_t width = 1) {
    return !tensor.data || p.rows == 1 || tensor.stride[0] == width;
  };
  if (!is_near(p.x) || !is_near(p.y) || !is_dense(p.y, p.width) || !is_dense(p.mean) ||
      !is_dense(p.invvar) || bool(p.bias.data) != bool(p.centered) || p.width == 0)
    return {};
  std::optional<int> status;
  dispatch(p.x.dtype, [&](auto type) {
    using T = decltype(type);
    if (!layout_for<Kind<Form::kPlain, T>>(p)) return PK_OK;
    const int64_t packs = p.width * sizeof(T) / 16;
    const int64_t each = ceil_div(p.rows, multiprocessor_count());  // Rows to a multiprocessor.
    const bool are_few = each <= 1, are_many = each > (p.centered ? 4 : 8);
    if (!are_few && (packs <= 64 || p.rows > INT_MAX / 2)) return PK_OK;
    // Few rows want short chains of instructions, and many want few thread blocks.
    // RMSNorm takes one warp for a row where that makes one wave of 32 warps and two would not.
    const bool suits_warps = packs <= 128 && (p.centered || (each > 16 && each <= 32));
    status = are_few && packs > 128     ? run<T, 256>(p, context)
             : are_many && suits_warps  ? run<T, kWarp>(p, context)
             : are_many && packs <= 192 ? run<T, 64>(p, context)
                                        : run<T, 128>(p, context);
    return PK_OK;
  });
  return status;
}

}  // namespace pk::norm
