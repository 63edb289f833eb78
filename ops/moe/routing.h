// Routing and its gradient (moe.h). One thread serves a token, with its scores in the workspace.
#pragma once

#include "common/tensor.h"
#include "ops/moe/moe.h"

namespace pk::moe {

constexpr float kLeastTotal = 1e-20f;

// A strict order of all the indices, whatever their values.
PK_INLINE bool precedes(const float* values, int64_t a, int64_t b) {
  const float x = values[a], y = values[b];
  if (x != x || y != y) return x != x && (y == y || a < b);
  return x > y || (x == y && a < b);
}

// The index that follows `previous` in that order, or with -1 the first.
PK_INLINE int64_t next_best(const float* values, int64_t count, int64_t previous) {
  int64_t best = -1;
  for (int64_t i = 0; i < count; ++i) {
    if ((best < 0 || precedes(values, i, best)) && (previous < 0 || precedes(values, previous, i)))
      best = i;
  }
  return best;
}

struct Router : pk_moe_route_params {
  float* scratch;

  PK_INLINE int64_t floats_per_token() const { return 2 * expert_count + groups; }

  PK_INLINE void forward(int64_t token) const {
    float *scores = scored(token), *keys = scores + expert_count;
    for (int64_t e = 0; e < expert_count; ++e) keys[e] = scores[e] + read_or_zero(bias, e);
    if (groups && k) limit_to_top_groups(keys, keys + expert_count);
    for (int64_t j = 0, e = -1; j < k; ++j)
      *address<int32_t>(experts, token, j) = e = next_best(keys, expert_count, e);
    const float total = divisor(token, scores);
    for (int64_t j = 0; j < k; ++j) write(scores[chosen(token, j)] / total, shares, token, j);
  }

  PK_INLINE void backward(int64_t token) const {
    float *scores = scored(token), *dscores = scores + expert_count;
    const float total = divisor(token, scores);
    float through_total = 0, through_softmax = 0;
    for (int64_t j = 0; normalizes && j < k; ++j)
      through_total += read(dshares, token, j) * (scores[chosen(token, j)] / total);
    for (int64_t e = 0; e < expert_count; ++e) dscores[e] = 0;
    for (int64_t j = 0; j < k; ++j) {
      const int64_t e = chosen(token, j);
      dscores[e] = (read(dshares, token, j) - through_total) / total;
      through_softmax += dscores[e] * scores[e];
    }
    for (int64_t e = 0; e < expert_count; ++e) {
      const float rest = is_sigmoid ? dscores[e] * (1 - scores[e]) : dscores[e] - through_softmax;
      write(scores[e] * rest, dlogits, token, e);
    }
  }

 private:
  PK_INLINE int64_t chosen(int64_t token, int64_t j) const {
    return *address<int32_t>(experts, token, j);
  }

  PK_INLINE float* scored(int64_t token) const {
    float *scores = scratch + token * floats_per_token(), most = -INFINITY, total = 0;
    for (int64_t e = 0; e < expert_count; ++e)
      most = fmaxf(most, scores[e] = read(logits, token, e));
    for (int64_t e = 0; e < expert_count; ++e)
      total += scores[e] = is_sigmoid ? 1 / (1 + expf(-scores[e])) : expf(scores[e] - most);
    for (int64_t e = 0; !is_sigmoid && e < expert_count; ++e) scores[e] /= total;
    return scores;
  }

  PK_INLINE float divisor(int64_t token, const float* scores) const {
    float total = 0;
    for (int64_t j = 0; normalizes && j < k; ++j) total += scores[chosen(token, j)];
    return normalizes ? total + kLeastTotal : 1;
  }

  PK_INLINE void limit_to_top_groups(float* keys, float* merits) const {
    const int64_t size = expert_count / groups;
    for (int64_t group = 0; group < groups; ++group) {
      const float* own = keys + group * size;
      const int64_t best = next_best(own, size, -1);
      merits[group] = own[best] + (bias.data && size > 1 ? own[next_best(own, size, best)] : 0);
    }
    int64_t last = -1;
    for (int64_t i = 0; i < top_groups; ++i) last = next_best(merits, groups, last);
    for (int64_t group = 0; group < groups; ++group) {
      if (!precedes(merits, last, group)) continue;
      for (int64_t i = 0; i < size; ++i) keys[group * size + i] = bias.data ? 0 : -INFINITY;
    }
  }
};

inline bool has_valid_sizes(const pk_moe_route_params& p) {
  if (p.k < 0 || p.k > p.expert_count) return false;
  if (p.groups == 0) return p.top_groups == 0;
  return p.top_groups > 0 && p.top_groups <= p.groups && p.expert_count % p.groups == 0 &&
         p.k <= p.expert_count / p.groups * p.top_groups;
}

template <typename Device, bool kIsBackward>
int route(const pk_moe_route_params& p, pk_launch* launch) {
  if (!are_floats(p.logits, p.dlogits, p.bias, p.shares, p.dshares) || !are_of(PK_INT32, p.experts))
    return PK_UNSUPPORTED_DTYPE;
  if (!has_valid_sizes(p)) return PK_UNSUPPORTED_LAYOUT;
  Device device(launch);
  Router router{p};
  router.scratch = device.workspace.take(p.tokens * router.floats_per_token());
  if (!device.workspace.fits()) return PK_NEEDS_WORKSPACE;
  device.for_each(p.tokens, p.expert_count * (32 + 8 * p.k), [=] PK_ON_DEVICE(int64_t token) {
    kIsBackward ? router.backward(token) : router.forward(token);
  });
  return device.status;
}

}  // namespace pk::moe
