// How the GPU's threads share the softmax's rows, and read and write their part.
//
// A row's lanes take its 16-byte packs in turn, a few each at a time. Packs follow the result's
// alignment. A ragged row leaves a few elements at each end, which its first lanes take one each.
#pragma once

#include <algorithm>

#include "common/cuda/divisor.cuh"
#include "common/cuda/launch.cuh"
#include "common/cuda/pack.cuh"
#include "ops/softmax/softmax_row.h"

namespace pk::softmax {

using namespace pk::cuda;

constexpr int kMostLanes = 1024;

struct NoMask {};  // In place of a mask's element type.

// A block is (lanes, rows). Blocks go through a group of queries, then through the heads, so that a
// mask that the heads share is read from L2.
struct Problem : pk_softmax_params {
  Divisor by_group_blocks, by_heads, by_groups;
  int group_blocks;
  int rounds;  // More than 1 if the lanes cannot hold a row.
};

// A lane's elements in one round: those of kPacks packs and then, if ragged, one from each end.
template <typename T, int kOwnPacks, bool kRagged>
class Lane {
 public:
  static constexpr int kPacks = kOwnPacks, kCount = 16 / sizeof(T), kEnds = kRagged ? 2 : 0;
  static constexpr int kPacked = kPacks * kCount, kSize = kPacked + kEnds;
  // To move whole sectors, and to hold the ends.
  static constexpr int kLeastLanes = kRagged ? kCount : 2;

  template <typename E>
  struct Elements {
    Pack<E, kCount> packs[kPacks];
    E ends[2];

    __device__ E operator[](int n) const {
      return n < kPacked ? packs[n / kCount].element(n % kCount) : ends[n - kPacked];
    }
    __device__ float value(int n) const {
      return n < kPacked ? packs[n / kCount][n % kCount] : to_float(ends[n - kPacked]);
    }
  };

  __device__ Lane(const Problem& p, const pk_tensor& result, int round) {
    uint64_t index = blockIdx.x;
    const unsigned within = p.by_group_blocks.split(index), head = p.by_heads.split(index);
    const unsigned block = unsigned(p.by_groups.split(index)) * p.group_blocks + within;
    row_ = {unsigned(index), head, int64_t{block} * blockDim.y + threadIdx.y};
    result_ = static_cast<T*>(result.data) + row_.in(result);
    const bool exists = row_.query < p.queries;
    const int keys = exists ? p.keys : 0, lane = threadIdx.x;
    const int to_alignment = -reinterpret_cast<uintptr_t>(result_) / sizeof(T) % kCount;
    const int begin = kRagged ? min(to_alignment, keys) : 0;
    const int end = kRagged ? keys - (keys - begin) % kCount : keys;
    visible_ = exists ? row_.visible(p) : 0;
    first_ = begin + (round * kPacks * blockDim.x + lane) * kCount;
    packed_left_ = end - first_;
    visible_left_ = min(end, visible_) - first_;
    ends_[0] = round == 0 && lane < begin ? lane : kNoKey;
    ends_[1] = round == 0 && end + lane < keys ? end + lane : kNoKey;
  }

  __device__ bool is_visible(int n) const {
    return n < kPacked ? start(n / kCount) + n % kCount < visible_left_
                       : ends_[n - kPacked] < visible_;
  }

  // Only packs with a visible element are read.
  template <typename E>
  __device__ Elements<E> load(const pk_tensor& tensor) const {
    using Loaded = Pack<E, kCount>;
    const int64_t step = kRagged ? tensor.stride[3] : 1;
    const E* row = static_cast<const E*>(tensor.data) + row_.in(tensor);
    const E* from = row + first_ * step;
    Elements<E> own{};
    if (!kRagged || (step == 1 && reinterpret_cast<uintptr_t>(from) % alignof(Loaded) == 0)) {
#pragma unroll
      for (int k = 0; k < kPacks; ++k) {
        if (is_visible(k * kCount)) own.packs[k] = Loaded::load(from + start(k));
      }
    } else {
#pragma unroll
      for (int k = 0; k < kPacks; ++k) {
        if (is_visible(k * kCount))
          own.packs[k] = Loaded::gather(from + start(k) * step, [](int) { return true; }, step);
      }
    }
#pragma unroll
    for (int k = 0; k < kEnds; ++k) {
      if (is_visible(kPacked + k)) own.ends[k] = row[ends_[k] * step];
    }
    return own;
  }

  // `load`, with zeros for every element that is not visible.
  __device__ Elements<T> load_visible(const pk_tensor& tensor) const {
    Elements<T> own = load<T>(tensor);
#pragma unroll
    for (int k = 0; k < kPacks; ++k) {
      if (!is_visible(k * kCount) || is_visible((k + 1) * kCount - 1)) continue;
      auto words = bit_cast<Pack<uint32_t, 4>>(own.packs[k]);
      const int bits = (visible_left_ - start(k)) * 8 * sizeof(T);
#pragma unroll
      for (int i = 0; i < 4; ++i)
        words.words[i] &= ~__funnelshift_lc(0, ~0u, max(bits - 32 * i, 0));
      own.packs[k] = bit_cast<Pack<T, kCount>>(words);
    }
    return own;
  }

  // Writes value(n) as element n of the result.
  template <typename Value>
  __device__ void store(Value value) const {
#pragma unroll
    for (int k = 0; k < kPacks; ++k) {
      float values[kCount];
#pragma unroll
      for (int i = 0; i < kCount; ++i) values[i] = value(k * kCount + i);
      if (start(k) < packed_left_)
        Pack<T, kCount>::rounded(values).store(result_ + first_ + start(k));
    }
#pragma unroll
    for (int k = 0; k < kEnds; ++k) {
      if (ends_[k] != kNoKey) result_[ends_[k]] = from_float<T>(value(kPacked + k));
    }
  }

 private:
  static constexpr int kNoKey = INT_MAX;

  __device__ int start(int pack) const { return pack * blockDim.x * kCount; }  // From `first_`.

  Row row_;
  T* result_;
  int first_, packed_left_, visible_left_;
  int visible_, ends_[2];
};

// Combines the values of a row's lanes, for each of them. Call it once for each Combine in a
// kernel.
template <typename Combine>
__device__ float over_row(float value, float neutral, Combine combine) {
  __shared__ float of_warps[kMostLanes / kWarp];
  const auto over_warp = [&](int lanes) {
#pragma unroll
    for (int distance = kWarp / 2; distance > 0; distance /= 2) {
      const float other = __shfl_xor_sync(kAllLanes, value, distance);
      if (distance < lanes) value = combine(value, other);
    }
  };
  over_warp(blockDim.x);
  if (blockDim.x <= kWarp) return value;
  const int warps = blockDim.x / kWarp, lane = threadIdx.x % kWarp;
  float* own = of_warps + threadIdx.y * warps;
  if (lane == 0) own[threadIdx.x / kWarp] = value;
  __syncthreads();
  value = lane < warps ? own[lane] : neutral;
  over_warp(kWarp);
  return value;
}

__device__ inline float sum_over_row(float value) {
  return over_row(value, 0, [](float a, float b) { return a + b; });
}

__device__ inline float largest_of_row(float value) {
  return over_row(value, -INFINITY, [](float a, float b) { return fmaxf(a, b); });
}

inline bool heads_share_mask(const pk_softmax_params& p) {
  return p.mask.data && p.mask.stride[1] == 0 && p.mask.stride[2] != 0;
}

// Whether any row is not a whole number of dense, aligned packs.
template <typename T>
bool is_ragged(const pk_softmax_params& p) {
  constexpr int kCount = 16 / sizeof(T);
  bool packs = p.keys % kCount == 0;
  for (const pk_tensor* tensor : {&p.x, &p.mask, &p.y, &p.dy, &p.dx})
    packs &= can_pack(*tensor, 3, kCount);
  return !packs;
}

// A row gets whole warps or an equal share of one, and short rows fill a block of `threads`.
inline dim3 block_of_rows(int needed_lanes, int least_lanes, int threads) {
  int lanes = least_lanes;
  while (lanes < needed_lanes) lanes += lesser(lanes, kWarp);
  return dim3(lanes, std::max(threads / lanes, 1));
}

using Kernel = void (*)(Problem);

// `held` serves rows of one round, and `streamed` longer ones, which it reads twice.
template <typename Lane>
int launch_on_rows(Kernel held, Kernel streamed, const pk_softmax_params& params,
                   const pk_tensor& result, const pk_launch* context) {
  constexpr int kBlockThreads = 128, kGroupQueries = 256;
  Problem p{params};
  if (p.batch * p.heads * p.queries * p.keys == 0) return PK_OK;
  if (p.keys > 1 << 30 || (p.keys > 1 && result.stride[3] != 1)) return PK_UNSUPPORTED_LAYOUT;
  const int packs = std::max<int>(p.keys / Lane::kCount, 1);
  p.rounds = ceil_div(packs, Lane::kPacks * kMostLanes);
  const int needed = ceil_div(packs, Lane::kPacks * p.rounds);
  const dim3 block = block_of_rows(needed, Lane::kLeastLanes, kBlockThreads);
  const int rows = block.y;

  const int64_t blocks = ceil_div(p.queries, rows);
  const int64_t groups = heads_share_mask(p) ? ceil_div(blocks, ceil_div(kGroupQueries, rows)) : 1;
  p.by_group_blocks = p.group_blocks = ceil_div(blocks, groups);
  p.by_heads = p.heads;
  p.by_groups = groups;
  return launch(p.rounds == 1 ? held : streamed,
                {p.batch * groups * p.heads * p.group_blocks, block}, context, p);
}

}  // namespace pk::softmax
