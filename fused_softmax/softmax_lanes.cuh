// How the GPU's threads share the softmax's rows, and read and write their part.
//
// A row's lanes take its 16-byte packs in turn, a few each at a time. Packs follow the result's
// alignment, so a row that starts off it has a partial pack at each end. What is partial, or lies
// otherwise in an input, is moved element by element.
#pragma once

#include "common/launch.cuh"
#include "common/pack.cuh"
#include "fused_softmax/softmax_row.h"

namespace pk::softmax {

using namespace pk::cuda;

constexpr int kMostLanes = 1024;

// A block is (lanes, rows). Blocks go through a band of queries, then through the heads, so that a
// mask that the heads share is read from L2.
struct Problem : pk_softmax_params {
  unsigned band_blocks, bands;
  int rounds;  // More than 1 if the lanes cannot hold a row.
};

template <typename T>
class Lane {
 public:
  static constexpr int kCount = 16 / sizeof(T);

  __device__ Lane(const Problem& p, const pk_tensor& result) {
    const unsigned heads = p.heads, within = blockIdx.x % p.band_blocks;
    const unsigned outer = blockIdx.x / p.band_blocks, band = outer / heads % p.bands;
    row_ = {outer / heads / p.bands, outer % heads,
            (int64_t{band} * p.band_blocks + within) * blockDim.y + threadIdx.y};
    const bool exists = row_.query < p.queries;
    keys_ = exists ? p.keys : 0;
    visible_ = exists ? row_.visible(p) : 0;
    result_ = static_cast<T*>(result.data) + row_.in(result);
    first_ = threadIdx.x * kCount - reinterpret_cast<uintptr_t>(result_) / sizeof(T) % kCount;
  }

  // Packs are counted through all rounds.
  __device__ bool is_whole(int pack) const { return lies_before(pack, visible_); }
  __device__ bool is_hidden(int pack) const { return key(pack) >= visible_; }
  __device__ bool is_visible(int pack, int i) const { return unsigned(key(pack) + i) < visible_; }

  // What is not visible is zero.
  template <typename E>
  __device__ Pack<E, kCount> load(const pk_tensor& tensor, int pack) const {
    using Loaded = Pack<E, kCount>;
    const int64_t step = tensor.stride[3];
    const E* from = static_cast<const E*>(tensor.data) + row_.in(tensor) + key(pack) * step;
    if (is_whole(pack) && step == 1 && reinterpret_cast<uintptr_t>(from) % alignof(Loaded) == 0)
      return Loaded::load(from);
    if (is_hidden(pack)) return {};
    return Loaded::gather(from, [&](int i) { return is_visible(pack, i); }, step);
  }

  __device__ void store(int pack, const float* values) const {
    T* to = result_ + key(pack);
    if (lies_before(pack, keys_)) return Pack<T, kCount>::rounded(values).store(to);
    if (key(pack) >= keys_) return;
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      if (unsigned(key(pack) + i) < keys_) to[i] = from_float<T>(values[i]);
    }
  }

 private:
  __device__ int key(int pack) const { return first_ + pack * int(blockDim.x) * kCount; }
  __device__ bool lies_before(int pack, int end) const {
    return key(pack) >= 0 && key(pack) + kCount <= end;
  }

  Row row_;
  T* result_;
  int first_, keys_, visible_;
};

// Combines the values of a row's lanes, for each of them. Call it once for each Combine in a
// kernel.
template <typename Combine>
__device__ float over_row(float value, Combine combine) {
  __shared__ float of_warps[kMostLanes / kWarp];
#pragma unroll
  for (int distance = kWarp / 2; distance > 0; distance /= 2) {
    if (distance < blockDim.x) value = combine(value, __shfl_xor_sync(kAllLanes, value, distance));
  }
  if (blockDim.x <= kWarp) return value;
  const int warps = blockDim.x / kWarp;
  float* own = of_warps + threadIdx.y * warps;
  if (threadIdx.x % kWarp == 0) own[threadIdx.x / kWarp] = value;
  __syncthreads();
  value = own[0];
  for (int warp = 1; warp < warps; ++warp) value = combine(value, own[warp]);
  return value;
}

__device__ inline float sum_over_row(float value) {
  return over_row(value, [](float a, float b) { return a + b; });
}

using Kernel = void (*)(Problem);

// `held` serves rows of one round, and `streamed` longer ones, which it reads twice.
inline int launch_on_rows(Kernel held, Kernel streamed, int lane_packs,
                          const pk_softmax_params& params, const pk_tensor& result,
                          const pk_launch* context) {
  int kBlockThreads = 128, kBandQueries = 64;
  constexpr int kLineLanes = 8;
  if (auto* e = getenv("TH")) kBlockThreads = atoi(e);  // TUNE
  if (auto* e = getenv("BQ")) kBandQueries = atoi(e);   // TUNE
  Problem p{params};
  if (p.batch * p.heads * p.queries * p.keys == 0) return PK_OK;
  if (p.keys > 1 << 30 || (p.keys > 1 && result.stride[3] != 1)) return PK_UNSUPPORTED_LAYOUT;
  const int count = 16 / dtype_bytes(result.dtype);
  const int packs = ceil_div(p.keys + (can_pack(result, 3, count) ? 0 : count - 1), count);
  p.rounds = ceil_div(packs, lane_packs * kMostLanes);
  const int needed = ceil_div(packs, lane_packs * p.rounds);
  int lanes = 1;
  while (lanes < needed || lanes < lesser(packs, kLineLanes)) lanes += lesser(lanes, kWarp);
  const int rows = lanes < kBlockThreads ? kBlockThreads / lanes : 1;

  const int64_t blocks = ceil_div(p.queries, rows);
  const bool shares_mask = p.mask.data && p.mask.stride[1] == 0 && p.mask.stride[2] != 0;
  p.bands = shares_mask ? ceil_div(blocks, ceil_div(kBandQueries, rows)) : 1;
  p.band_blocks = ceil_div(blocks, p.bands);
  return launch(p.rounds == 1 ? held : streamed,
                {p.batch * p.bands * p.heads * p.band_blocks, dim3(lanes, rows)}, context, p);
}

}  // namespace pk::softmax
