// The rotary embedding on the GPU (formula in rope.h).
//
// A thread owns two packs of features, which hold each other's partners or their own, in kHeads
// heads of one token. It finds their factors once. Tokens are taken in the order of y's memory.
#include "common/launch.cuh"
#include "common/pack.cuh"
#include "fused_rope/rope_rotation.h"

#ifndef HEADS
#define HEADS 4
#endif
#ifndef TH
#define TH 128
#endif

namespace pk::rope {
namespace {

using namespace pk::cuda;

constexpr int kHeads = HEADS, kThreads = TH;

struct Rotated {
  pk_tensor t, y;
  int heads, groups;  // Group g has heads g, g + groups, and so on.
};

struct Problem : pk_rope_params {
  Rotated tensors[2];
  int rotary_columns, columns;  // A column is a thread's two packs.
  bool batch_first;
};

// The hardware's functions are accurate to 4e-7 within half a turn of 0.
__device__ void sine_and_cosine(float angle, float& sine, float& cosine) {
  constexpr double kTurn = 6.283185307179586;
  constexpr float kRoundedTurn = kTurn, kRestOfTurn = kTurn - kRoundedTurn;
  const float turns = rintf(angle * float{1 / kTurn});
  __sincosf(fmaf(-turns, kRestOfTurn, fmaf(-turns, kRoundedTurn, angle)), &sine, &cosine);
}

template <int kCount>
__device__ void load_table(float* to, const pk_tensor& table, int64_t position,
                           const int (&features)[2]) {
  const auto as = [&](auto type) {
    using E = decltype(type);
#pragma unroll
    for (int k = 0; k < 2; ++k)
      Pack<E, kCount>::load(address<E>(table, position, features[k])).unpack(to + k * kCount);
  };
  if (table.dtype == PK_FLOAT32) return as(float{});
  table.dtype == PK_FLOAT16 ? as(Half{}) : as(BFloat16{});
}

template <int kCount, bool kPartnersInPack>
struct Factors {
  float own[2 * kCount], cross[2 * kCount];

  __device__ static int partner(int i) { return i ^ (kPartnersInPack ? 1 : kCount); }

  __device__ Factors(const Problem& p, int64_t position, const int (&features)[2]) {
    if (position < 0) {
#pragma unroll
      for (int i = 0; i < 2 * kCount; ++i) own[i] = cross[i] = NAN;
    } else if (p.angles.data) {
      load_table<kCount>(own, p.angles, position, features);
#pragma unroll
      for (int i = 0; i < 2 * kCount; ++i) sine_and_cosine(own[i], cross[i], own[i]);
    } else {
      load_table<kCount>(own, p.cos, position, features);
      load_table<kCount>(cross, p.sin, position, features);
    }
#pragma unroll
    for (int i = 0; i < 2 * kCount; ++i) {
      if (i < partner(i)) to_cross_factors(cross[i], cross[partner(i)], p.transposed);
    }
  }

  template <typename T>
  __device__ void rotate(Pack<T, kCount> (&packs)[2]) const {
    const auto t = [&](int i) { return packs[i / kCount][i % kCount]; };
    float y[2 * kCount];
#pragma unroll
    for (int i = 0; i < 2 * kCount; ++i) y[i] = t(i) * own[i] + t(partner(i)) * cross[i];
    packs[0] = Pack<T, kCount>::rounded(y);
    packs[1] = Pack<T, kCount>::rounded(y + kCount);
  }
};

template <typename T, int kCount, bool kPartnersInPack>
__global__ __launch_bounds__(kThreads) void rope_kernel(const __grid_constant__ Problem p) {
  const unsigned per_token = (p.tensors[0].groups + p.tensors[1].groups) * p.columns;
  const uint64_t token = uint64_t(global_thread()) / per_token;
  if (token >= p.length * p.batch) return;
  const unsigned within = global_thread() - token * per_token;
  const int column = within % p.columns, any_group = within / p.columns;
  const bool is_other = any_group >= p.tensors[0].groups;
  const Rotated& tensor = p.tensors[is_other];
  const int group = any_group - is_other * p.tensors[0].groups;
  const uint64_t inner = p.batch_first ? p.length : p.batch;
  const int64_t step = p.batch_first ? token % inner : token / inner;
  const int64_t batch = p.batch_first ? token / inner : token % inner;

  const bool rotates = column < p.rotary_columns;
  const int first = (rotates ? column : column + p.rotary_columns) * kCount;
  int features[2] = {first,
                     first + (rotates ? p.rotary_columns : p.columns - p.rotary_columns) * kCount};
  if (kCount == 1 && p.interleaved) features[0] = 2 * column, features[1] = 2 * column + 1;

  const auto for_each_pack = [&](const pk_tensor& of, auto body) {
    T* head = address<T>(of, step, batch, group);
#pragma unroll
    for (int h = 0; h < kHeads; ++h, head += tensor.groups * of.stride[2]) {
#pragma unroll
      for (int k = 0; k < 2; ++k) {
        if (group + h * tensor.groups < tensor.heads && features[k] < p.features)
          body(h, k, head + features[k] * (kCount == 1 ? of.stride[3] : 1));
      }
    }
  };
  Pack<T, kCount> packs[kHeads][2] = {};
  for_each_pack(tensor.t, [&](int h, int k, T* at) { packs[h][k] = Pack<T, kCount>::load(at); });
  if (rotates) {
    const Factors<kCount, kPartnersInPack> factors(p, position_of(p, step, batch), features);
#pragma unroll
    for (int h = 0; h < kHeads; ++h) factors.rotate(packs[h]);
  }
  for_each_pack(tensor.y, [&](int h, int k, T* at) { packs[h][k].store(at); });
}

bool can_use_packs(const pk_rope_params& p, int count) {
  bool can = p.rotary % (2 * count) == 0 && p.features % count == 0;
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
  p.rotary_columns = p.rotary / (2 * kCount);
  p.columns = ceil_div(p.features, 2 * kCount);
  p.batch_first = p.y.stride[1] > p.y.stride[0];
  const int64_t per_token = int64_t{p.tensors[0].groups + p.tensors[1].groups} * p.columns;
  const auto kernel =
      p.interleaved ? rope_kernel<T, kCount, (kCount > 1)> : rope_kernel<T, kCount, false>;
  return launch(kernel, {ceil_div(p.length * p.batch * per_token, kThreads), kThreads}, context, p);
}

}  // namespace

PK_EXPORT int pk_rope_cuda(const pk_rope_params* params, pk_launch* launch) {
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
