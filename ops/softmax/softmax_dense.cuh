// The softmax and its backward on whole rows that lie end to end, which is the usual case. Without
// strides or a causal rule to follow, these kernels start and finish sooner than the general ones.
//
// A block is (lanes, rows), and a row's lanes take its 16-byte packs in turn.
#pragma once

#include "common/functions.h"
#include "ops/softmax/softmax_lanes.cuh"

namespace pk::softmax::dense {

constexpr int kForwardPacks = 2;  // For each lane. The backward's have one.

template <typename M>
struct Mask {
  const M* data;
  Divisor by_queries, by_heads;
  int64_t strides[3];

  __device__ const M* row(uint64_t index) const {
    const unsigned query = by_queries.split(index), head = by_heads.split(index);
    return data + unsigned(index) * strides[0] + head * strides[1] + query * strides[2];
  }
};

template <typename T, typename M>
__global__ __launch_bounds__(kMostLanes) void forward_kernel(const T* x, T* y, unsigned rows,
                                                             int keys, float scale, Mask<M> mask) {
  constexpr int kCount = 16 / sizeof(T);
  constexpr bool kMasked = !std::is_same_v<M, NoMask>;
  using MaskPack = Pack<std::conditional_t<kMasked, M, T>, kCount>;
  const unsigned row = blockIdx.x * blockDim.y + threadIdx.y;
  const int key = threadIdx.x * kCount, step = blockDim.x * kCount;
  const int left = row < rows ? keys - key : 0;
  const int64_t first = int64_t{row} * keys + key;
  Pack<T, kCount> own_x[kForwardPacks]{};
  MaskPack own_mask[kForwardPacks]{};
#pragma unroll
  for (int k = 0; k < kForwardPacks; ++k) {
    if (k * step < left) own_x[k] = Pack<T, kCount>::load(x + first + k * step);
  }
  if constexpr (kMasked) {
    const M* from = mask.row(row) + key;
#pragma unroll
    for (int k = 0; k < kForwardPacks; ++k) {
      if (k * step < left) own_mask[k] = MaskPack::load(from + k * step);
    }
  }

  float values[kForwardPacks][kCount], largest = -INFINITY, sum = 0;
#pragma unroll
  for (int k = 0; k < kForwardPacks; ++k) {
    float of_pack = -INFINITY;
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      values[k][i] = own_x[k][i] * scale;
      if constexpr (std::is_same_v<M, uint8_t>) {
        if (own_mask[k].element(i)) values[k][i] = -INFINITY;
      } else if constexpr (kMasked) {
        values[k][i] += own_mask[k][i];
      }
      of_pack = fmaxf(of_pack, values[k][i]);
    }
    if (k * step < left) largest = fmaxf(largest, of_pack);
  }
  const float offset = pivot(largest_of_row(largest));
#pragma unroll
  for (int k = 0; k < kForwardPacks; ++k) {
    float of_pack = 0;
#pragma unroll
    for (float& value : values[k]) of_pack += value = power_of_two((value - offset) * kLog2E);
    if (k * step < left) sum += of_pack;
  }
  const float factor = reciprocal_or_zero(sum_over_row(sum));
#pragma unroll
  for (int k = 0; k < kForwardPacks; ++k) {
#pragma unroll
    for (float& value : values[k]) value *= factor;
    if (k * step < left) Pack<T, kCount>::rounded(values[k]).store(y + first + k * step);
  }
}

// Fetches into L2 as many elements as a block takes, a little ahead of it.
template <typename T>
__device__ void prefetch_ahead(const T* data, int64_t rows, int keys) {
#if PK_CLUSTERS && __CUDA_ARCH__ >= 900
  constexpr int kAhead = (1 << 20) / sizeof(T);
  const int count = blockDim.y * keys;
  const int64_t first = int64_t{blockIdx.x} * count + kAhead;
  if (first + count <= rows * keys) {
    asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(data + first),
                 "r"(count * int{sizeof(T)}));
  }
#endif
}

template <typename T>
__global__ __launch_bounds__(kMostLanes) void backward_kernel(const T* y, const T* dy, T* dx,
                                                              int64_t rows, int keys, float scale) {
  constexpr int kCount = 16 / sizeof(T);
  using Packed = Pack<T, kCount>;
  const int64_t row = int64_t{blockIdx.x} * blockDim.y + threadIdx.y;
  const int key = threadIdx.x * kCount;
  const bool exists = row < rows && key < keys;
  const int64_t first = row * keys + key;
  if (threadIdx.y == 0 && threadIdx.x < 2) prefetch_ahead(threadIdx.x ? y : dy, rows, keys);
  Packed own_y{}, own_dy{};
  if (exists) own_y = Packed::load(y + first), own_dy = Packed::load(dy + first);
  float sum = 0, values[kCount];
#pragma unroll
  for (int i = 0; i < kCount; ++i) sum += weighted(own_y[i], own_dy[i]);
  const float mean = sum_over_row(sum);
#pragma unroll
  for (int i = 0; i < kCount; ++i) values[i] = weighted(scale * own_y[i], own_dy[i] - mean);
  if (exists)
    __stcs(reinterpret_cast<uint4*>(dx + first), bit_cast<uint4>(Packed::rounded(values)));
}

// For rows that are not ragged.
template <typename T>
bool serves(const pk_softmax_params& p, int most_packs) {
  const int64_t sizes[] = {p.batch, p.heads, p.queries};
  int64_t stride = p.keys;
  for (int axis = 2; axis >= 0; stride *= sizes[axis--]) {
    for (const pk_tensor* tensor : {&p.x, &p.y, &p.dy, &p.dx}) {
      if (tensor->data && sizes[axis] > 1 && tensor->stride[axis] != stride) return false;
    }
  }
  return !p.causal && p.keys * sizeof(T) <= 16 * most_packs &&
         p.batch * p.heads * p.queries <= INT_MAX;
}

template <typename T, typename M>
bool serves_forward(const pk_softmax_params& p) {
  // Rows go in order here, so a larger mask would leave L2 between the heads that share it.
  constexpr int kMostPacks = 512, kMostSharedBytes = 2 << 20;
  return serves<T>(p, kMostPacks) &&
         (!heads_share_mask(p) || p.queries * p.keys * sizeof(M) <= kMostSharedBytes);
}

template <typename T>
bool serves_backward(const pk_softmax_params& p) {
  return serves<T>(p, kMostLanes);
}

template <typename T, typename M>
int launch_forward(const pk_softmax_params& p, const pk_launch* context) {
  constexpr int kBlockThreads = 128;
  const int64_t rows = p.batch * p.heads * p.queries;
  const int packs = p.keys * sizeof(T) / 16;
  const dim3 block = block_of_rows(ceil_div(packs, kForwardPacks), 2, kBlockThreads);
  const int64_t* strides = p.mask.stride;
  const Mask<M> mask{static_cast<const M*>(p.mask.data),
                     Divisor(p.queries),
                     Divisor(p.heads),
                     {strides[0], strides[1], strides[2]}};
  return launch(forward_kernel<T, M>, {ceil_div(rows, int64_t{block.y}), block}, context,
                static_cast<const T*>(p.x.data), static_cast<T*>(p.y.data), rows, p.keys, p.scale,
                mask);
}

template <typename T>
int launch_backward(const pk_softmax_params& p, const pk_launch* context) {
  const int64_t rows = p.batch * p.heads * p.queries;
  // Memory moves best when each block takes a long run of it.
  const dim3 block = block_of_rows(p.keys * sizeof(T) / 16, 2, kMostLanes);
  return launch(backward_kernel<T>, {ceil_div(rows, int64_t{block.y}), block}, context,
                static_cast<const T*>(p.y.data), static_cast<const T*>(p.dy.data),
                static_cast<T*>(p.dx.data), rows, p.keys, p.scale);
}

}  // namespace pk::softmax::dense
