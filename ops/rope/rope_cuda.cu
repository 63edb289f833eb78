// The rotary embedding on the GPU (formula in rope.h).
//
// A thread owns one pack of features in kHeads heads of one token, and finds its factors once. The
// partners are in the same pack, or in the next lane's. A step's tokens are taken together, so its
// row of the table is read from memory once. Each thread also fetches a later step's packs into L2.
#include "common/cuda/divisor.cuh"
#include "common/cuda/launch.cuh"
#include "common/cuda/pack.cuh"
#include "ops/rope/rope_rotation.h"
#include "ops/rope/valid_dtypes.h"

namespace pk::rope {
namespace {

using namespace pk::cuda;

constexpr int kHeads = 8, kThreads = 128;
constexpr int64_t kBytesAhead = 3 << 20;  // About what is in flight at full bandwidth.

struct Rotated {
  pk_tensor t, y;
  int heads, groups;  // Group g has heads g, g + groups, and so on.
};

struct Problem : pk_rope_params {
  Rotated tensors[2];
  Divisor by_lanes, by_groups, by_batch;
  int steps_ahead;  // 0 for no prefetch.
};

// The hardware's sine and cosine are accurate to 4e-7 within half a turn of 0.
__device__ float within_half_a_turn(float angle) {
  constexpr double kTurn = 6.283185307179586;
  constexpr float kRoundedTurn = kTurn, kRestOfTurn = kTurn - kRoundedTurn;
  const float turns = rintf(angle * float{1 / kTurn});
  return fmaf(-turns, kRestOfTurn, fmaf(-turns, kRoundedTurn, angle));
}

template <int kCount, bool kPartnersInPack>
struct Factors {
  float own[kCount], cross[kCount];

  __device__ static int partner(int i) { return kPartnersInPack ? i ^ 1 : i; }

  // The two features are the first of this lane's pack, and of the one with its partners.
  __device__ void find(const Problem& p, int64_t position, int feature, int partner_feature) {
    const pk_tensor &cosines = p.angles.data ? p.angles : p.cos,
                    &sines = p.angles.data ? p.angles : p.sin;
    float sine[kCount];
    const auto load = [&](auto type) {
      using E = decltype(type);
      Pack<E, kCount>::load(address<E>(cosines, position, feature)).unpack(own);
      Pack<E, kCount>::load(address<E>(sines, position, p.transposed ? partner_feature : feature))
          .unpack(sine);
    };
    if (position < 0) {
#pragma unroll
      for (int i = 0; i < kCount; ++i) own[i] = sine[i] = NAN;
    } else if (cosines.dtype == PK_FLOAT32) {
      load(float{});
    } else {
      cosines.dtype == PK_FLOAT16 ? load(Half{}) : load(BFloat16{});
    }
    if (p.angles.data) {
#pragma unroll
      for (int i = 0; i < kCount; ++i) {
        own[i] = __cosf(within_half_a_turn(own[i]));
        sine[i] = __sinf(within_half_a_turn(sine[i]));
      }
    }
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      const bool is_later = kPartnersInPack ? i % 2 : feature > partner_feature;
      cross[i] = cross_factor(sine[i], sine[partner(i)], is_later, p.transposed);
    }
  }

  template <typename T>
  __device__ Pack<T, kCount> rotate(Pack<T, kCount> t, Pack<T, kCount> partners) const {
    float y[kCount];
#pragma unroll
    for (int i = 0; i < kCount; ++i) y[i] = t[i] * own[i] + partners[partner(i)] * cross[i];
    return Pack<T, kCount>::rounded(y);
  }
};

template <typename T, int kCount>
__device__ Pack<T, kCount> of_next_lane(Pack<T, kCount> pack) {
  using Bits = std::conditional_t<sizeof(pack) == 2, uint16_t, uint32_t>;
#pragma unroll
  for (auto& word : pack.words) {
    const Bits bits = __shfl_xor_sync(kAllLanes, uint32_t{bit_cast<Bits>(word)}, 1);
    word = bit_cast<typename Pack<T, kCount>::Word>(bits);
  }
  return pack;
}

template <typename T, int kCount, bool kPartnersInPack>
__global__ __launch_bounds__(kThreads, 1) void rope_kernel(const __grid_constant__ Problem p) {
  uint64_t step = global_thread();
  const int lane = p.by_lanes.split(step), any_group = p.by_groups.split(step);
  const int64_t batch = p.by_batch.split(step);
  const bool is_other = any_group >= p.tensors[0].groups;
  const Rotated& tensor = p.tensors[is_other];
  const int group = any_group - is_other * p.tensors[0].groups;

  const bool is_rotary = lane * kCount < p.rotary;
  const auto feature_of = [&](int lane) {
    const bool is_split = is_rotary && !p.interleaved;
    return is_split ? lane / 2 * kCount + lane % 2 * int(p.rotary / 2) : lane * kCount;
  };
  const int feature = feature_of(lane);
  const bool exists = step < p.length && feature < p.features;
  const int heads_left = exists ? tensor.heads - group : 0;
  const auto for_each_head = [&](const pk_tensor& of, auto body) {
    T* at = address<T>(of, step, batch, group) + feature * (kCount == 1 ? of.stride[3] : 1);
    const int64_t stride = tensor.groups * of.stride[2];
#pragma unroll
    for (int h = 0; h < kHeads; ++h, at += stride) body(h, h * tensor.groups < heads_left, at);
  };

  Pack<T, kCount> packs[kHeads] = {};
  for_each_head(tensor.t, [&](int h, bool has_head, T* at) {
    if (has_head) packs[h] = Pack<T, kCount>::load(at);
  });
#if __CUDA_ARCH__ >= 900  // An older GPU's L2 may be too small.
  if (sizeof(packs[0]) == 16 && p.steps_ahead && step + p.steps_ahead < p.length) {
    for_each_head(tensor.t, [&](int, bool has_head, T* at) {
      if (has_head) prefetch_to_l2(at + p.steps_ahead * tensor.t.stride[0]);
    });
  }
#endif
  Factors<kCount, kPartnersInPack> factors{};
  if (exists && is_rotary)
    factors.find(p, position_of(p, step, batch), feature, feature_of(lane ^ !kPartnersInPack));
  for_each_head(tensor.y, [&](int h, bool has_head, T* at) {
    const auto partners = kPartnersInPack ? packs[h] : of_next_lane(packs[h]);
    if (is_rotary) packs[h] = factors.rotate(packs[h], partners);
    if (has_head) packs[h].store(at);
  });
}

bool can_use_packs(const pk_rope_params& p, int count) {
  bool can = p.rotary % (p.interleaved ? count : 2 * count) == 0 && p.features % count == 0;
  for (const pk_tensor* tensor : {&p.t, &p.y, &p.other_t, &p.other_y})
    can &= can_pack(*tensor, 3, count);
  for (const pk_tensor* table : {&p.angles, &p.cos, &p.sin}) can &= can_pack(*table, 1, count);
  return can;
}

template <typename T, int kCount>
int launch_rope(const pk_rope_params& params, const pk_launch* context) {
  Problem p{params};
  p.tensors[0] = {p.t, p.y, int(p.heads), int(ceil_div(p.heads, kHeads))};
  p.tensors[1] = {p.other_t, p.other_y, int(p.other_heads), int(ceil_div(p.other_heads, kHeads))};
  const int64_t lanes = 2 * ceil_div(p.features, 2 * kCount);
  const int64_t groups = p.tensors[0].groups + p.tensors[1].groups;
  p.by_lanes = lanes;
  p.by_groups = groups;
  p.by_batch = p.batch;
  const int64_t step_bytes = p.batch * (p.heads + p.other_heads) * p.features * sizeof(T);
  p.steps_ahead = step_bytes ? kBytesAhead / step_bytes : 0;
  const auto kernel =
      p.interleaved ? rope_kernel<T, kCount, (kCount > 1)> : rope_kernel<T, kCount, false>;
  return launch(kernel, {ceil_div(p.length * p.batch * groups * lanes, kThreads), kThreads},
                context, p);
}

}  // namespace

PK_EXPORT int pk_rope_cuda(const pk_rope_params* params, pk_launch* launch) {
  if (!has_valid_dtypes(*params)) return PK_UNSUPPORTED_DTYPE;
  const pk_rope_params& p = *params;
  if ((p.heads + p.other_heads) * p.features > INT_MAX / 2) return PK_UNSUPPORTED_LAYOUT;
  return dispatch(p.t.dtype, [&](auto type) {
    using T = decltype(type);
    constexpr int kWidest = 16 / sizeof(T);
    if (can_use_packs(p, kWidest)) return launch_rope<T, kWidest>(p, launch);
    return can_use_packs(p, 2) ? launch_rope<T, 2>(p, launch) : launch_rope<T, 1>(p, launch);
  });
}

}  // namespace pk::rope
