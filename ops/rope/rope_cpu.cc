// The rotary embedding on the CPU. A task is one token: it finds its factors once, for all heads.
#include <algorithm>

#include "common/cpu/cpu.h"
#include "ops/rope/rope_rotation.h"
#include "ops/rope/valid_dtypes.h"

namespace pk::cpu {
namespace {

// Calls body(a, b) for each feature and its later partner.
template <typename Body>
void for_each_pair(const pk_rope_params& p, const Body& body) {
  const int64_t pairs = p.rotary / 2;
  if (p.interleaved) {
    for (int64_t i = 0; i < pairs; ++i) body(2 * i, 2 * i + 1);
  } else {
    for (int64_t i = 0; i < pairs; ++i) body(i, i + pairs);
  }
}

void find_factors(const pk_rope_params& p, int64_t position, float* own, float* cross) {
  if (position < 0) {
    std::fill_n(own, p.rotary, NAN);
    std::fill_n(cross, p.rotary, NAN);
  } else if (p.angles.data) {
    load(line(p.angles, 1, p.rotary, position), own);
    for (int64_t i = 0; i < p.rotary; ++i) sincosf(own[i], cross + i, own + i);
  } else {
    load(line(p.cos, 1, p.rotary, position), own);
    load(line(p.sin, 1, p.rotary, position), cross);
  }
  for_each_pair(p, [&](int64_t a, int64_t b) {
    const float earlier = cross[a], later = cross[b];
    cross[a] = rope::cross_factor(earlier, later, false, p.transposed);
    cross[b] = rope::cross_factor(later, earlier, true, p.transposed);
  });
}

}  // namespace

PK_EXPORT int pk_rope_cpu(const pk_rope_params* params, pk_launch* launch) {
  if (!has_valid_dtypes(*params)) return PK_UNSUPPORTED_DTYPE;
  const pk_rope_params& p = *params;
  const int64_t tokens = p.length * p.batch, floats = 2 * p.rotary + p.features;
  const int workers = worker_count(tokens, 4 * tokens * (p.heads + p.other_heads) * p.features);
  const int64_t pitch = ceil_div(floats, 32) * 32;  // No two workers write to one cache line.
  Workspace workspace(launch);
  float* scratch = workspace.take(workers * pitch);
  if (!workspace.fits()) return PK_NEEDS_WORKSPACE;
  parallel_for(tokens, workers, [&](int64_t token, int worker) {
    const int64_t step = token / p.batch, batch = token % p.batch;
    float *own = scratch + worker * pitch, *cross = own + p.rotary, *values = cross + p.rotary;
    find_factors(p, rope::position_of(p, step, batch), own, cross);
    const auto rotate = [&](const pk_tensor& t, const pk_tensor& y, int64_t heads) {
      for (int64_t head = 0; head < heads; ++head) {
        load(line(t, 3, p.features, step, batch, head), values);
        for_each_pair(p, [&](int64_t a, int64_t b) {
          const float earlier = values[a], later = values[b];
          values[a] = earlier * own[a] + later * cross[a];
          values[b] = later * own[b] + earlier * cross[b];
        });
        store(line(y, 3, p.features, step, batch, head), values);
      }
    };
    rotate(p.t, p.y, p.heads);
    rotate(p.other_t, p.other_y, p.other_heads);
  });
  return PK_OK;
}

}  // namespace pk::cpu
