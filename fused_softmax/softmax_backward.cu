// dx = scale * y * (dy - sum of y * dy). A row's lanes (softmax_lanes.cuh) hold y and dy in
// registers. A row that is too long for that is read once for the sum, and again for dx. Whole rows
// that lie end to end, the usual case, have a kernel without strides, which starts sooner.
#include "fused_softmax/softmax_lanes.cuh"

namespace pk::softmax {
namespace {

template <typename T, typename Own>
struct Inputs {
  const Own lane;
  const typename Own::template Elements<T> y, dy;

  __device__ Inputs(const Problem& p, int round)
      : lane(p, p.dx, round), y(lane.template load<T>(p.y)), dy(lane.template load<T>(p.dy)) {}

  __device__ float product() const {
    float sum = 0;
#pragma unroll
    for (int n = 0; n < Own::kSize; ++n) {
      if (lane.is_visible(n)) sum += y.value(n) * dy.value(n);
    }
    return sum;
  }

  __device__ void store_dx(float mean, float scale) const {
    lane.store(
        [&](int n) { return lane.is_visible(n) ? scale * y.value(n) * (dy.value(n) - mean) : 0; });
  }
};

template <typename Held>
__global__ __launch_bounds__(kMostLanes) void held_backward_kernel(const Problem p) {
  const Held inputs(p, 0);
  inputs.store_dx(sum_over_row(inputs.product()), p.scale);
}

template <typename Held>
__global__ __launch_bounds__(kMostLanes) void streamed_backward_kernel(const Problem p) {
  float sum = 0;
  for (int round = 0; round < p.rounds; ++round) sum += Held(p, round).product();
  const float mean = sum_over_row(sum);
  for (int round = p.rounds - 1; round >= 0; --round)  // What was read last is likeliest in L2.
    Held(p, round).store_dx(mean, p.scale);
}

// A block is (lanes, rows), and each lane has one pack.
template <typename T>
__global__ __launch_bounds__(kMostLanes) void dense_backward_kernel(const T* y, const T* dy, T* dx,
                                                                    int64_t rows, int keys,
                                                                    float scale) {
  constexpr int kCount = 16 / sizeof(T);
  using Packed = Pack<T, kCount>;
  const int64_t row = int64_t{blockIdx.x} * blockDim.y + threadIdx.y;
  const int key = threadIdx.x * kCount;
  const bool exists = row < rows && key < keys;
  const int64_t first = row * keys + key;
  Packed own_y{}, own_dy{};
  if (exists) own_y = Packed::load(y + first), own_dy = Packed::load(dy + first);
  float sum = 0, values[kCount];
#pragma unroll
  for (int i = 0; i < kCount; ++i) sum += own_y[i] * own_dy[i];
  const float mean = sum_over_row(sum);
#pragma unroll
  for (int i = 0; i < kCount; ++i) values[i] = scale * own_y[i] * (own_dy[i] - mean);
  if (exists)
    __stcs(reinterpret_cast<uint4*>(dx + first), bit_cast<uint4>(Packed::rounded(values)));
}

bool rows_are_end_to_end(const pk_softmax_params& p) {
  const int64_t sizes[] = {p.batch, p.heads, p.queries};
  int64_t stride = p.keys;
  for (int axis = 2; axis >= 0; stride *= sizes[axis--]) {
    for (const pk_tensor* tensor : {&p.y, &p.dy, &p.dx}) {
      if (sizes[axis] > 1 && tensor->stride[axis] != stride) return false;
    }
  }
  return true;
}

template <typename T>
int launch_dense_backward(const pk_softmax_params& p, int packs, const pk_launch* context) {
  const int64_t rows = p.batch * p.heads * p.queries;
  // Memory moves best when each block takes a long run of it.
  const dim3 block = block_of_rows(packs, 2, kMostLanes);
  return launch(dense_backward_kernel<T>, {ceil_div(rows, int64_t{block.y}), block}, context,
                static_cast<const T*>(p.y.data), static_cast<const T*>(p.dy.data),
                static_cast<T*>(p.dx.data), rows, p.keys, p.scale);
}

template <typename T, bool kRagged>
int launch_backward(const pk_softmax_params& p, const pk_launch* context) {
  using Own = Lane<T, 2, kRagged>;
  return launch_on_rows<Own>(held_backward_kernel<Inputs<T, Own>>,
                             streamed_backward_kernel<Inputs<T, Own>>, p, p.dx, context);
}

}  // namespace

PK_EXPORT int pk_softmax_backward_cuda(const pk_softmax_params* params, pk_launch* launch) {
  const pk_softmax_params& p = *params;
  return dispatch(p.dx.dtype, [&](auto type) {
    using T = decltype(type);
    if (is_ragged<T>(p)) return launch_backward<T, true>(p, launch);
    const int64_t packs = p.keys * sizeof(T) / 16;
    if (!p.causal && packs <= kMostLanes && rows_are_end_to_end(p))
      return launch_dense_backward<T>(p, packs, launch);
    return launch_backward<T, false>(p, launch);
  });
}

}  // namespace pk::softmax
