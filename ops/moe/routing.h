// Routing and its gradient (moe.h). A team of threads serves a token, with its scores in the
// workspace.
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

// A member of the team takes every Team::kSize-th index, from its rank on. Team::reduce and
// Team::sync also make the members' writes visible to each other.
template <typename Team>
struct Member : pk_moe_route_params {
  int64_t token, rank;
  float *scores, *keys;  // In the backward the keys are the scores' gradients.

  PK_INLINE void forward() const {
    score();
    for_own(expert_count, [&](int64_t e) { keys[e] = scores[e] + read_or_zero(bias, e); });
    Team::sync();
    if (groups && k) limit_to_top_groups(keys + expert_count);
    for (int64_t j = 0, e = -1; j < k; ++j) {
      e = next_best(keys, expert_count, e);
      if (rank == 0) *address<int32_t>(experts, token, j) = e;
    }
    Team::sync();
    const float total = divisor();
    for_own(k, [&](int64_t j) { write(scores[chosen(j)] / total, shares, token, j); });
  }

  PK_INLINE void backward() const {
    score();
    for_own(expert_count, [&](int64_t e) { keys[e] = 0; });
    const float total = divisor();
    const float through_total = sum(normalizes ? k : 0, [&](int64_t j) {
      return read(dshares, token, j) * (scores[chosen(j)] / total);
    });
    const float through_softmax = sum(k, [&](int64_t j) {
      const int64_t e = chosen(j);
      return (keys[e] = (read(dshares, token, j) - through_total) / total) * scores[e];
    });
    for_own(expert_count, [&](int64_t e) {
      const float rest = is_sigmoid ? keys[e] * (1 - scores[e]) : keys[e] - through_softmax;
      write(scores[e] * rest, dlogits, token, e);
    });
  }

 private:
  template <typename Body>
  PK_INLINE void for_own(int64_t count, const Body& body) const {
    for (int64_t i = rank; i < count; i += Team::kSize) body(i);
  }

  template <typename Term>
  PK_INLINE float sum(int64_t count, const Term& term) const {
    float total = 0;
    for_own(count, [&](int64_t i) { total += term(i); });
    return Team::reduce(total, [](float a, float b) { return a + b; });
  }

  // The index that follows `previous` in the order of `precedes`, or with -1 the first.
  PK_INLINE int64_t next_best(const float* values, int64_t count, int64_t previous) const {
    const auto better = [&](int64_t a, int64_t b) {
      return a < 0 || (b >= 0 && precedes(values, b, a)) ? b : a;
    };
    int64_t best = -1;
    for_own(count, [&](int64_t i) {
      if (previous < 0 || precedes(values, previous, i)) best = better(best, i);
    });
    return Team::reduce(best, better);
  }

  PK_INLINE int64_t chosen(int64_t j) const { return *address<int32_t>(experts, token, j); }

  PK_INLINE void score() const {
    float most = -INFINITY;
    for_own(expert_count,
            [&](int64_t e) { most = fmaxf(most, scores[e] = read(logits, token, e)); });
    most = Team::reduce(most, [](float a, float b) { return fmaxf(a, b); });
    const float total = sum(expert_count, [&](int64_t e) {
      return scores[e] = is_sigmoid ? 1 / (1 + expf(-scores[e])) : expf(scores[e] - most);
    });
    for_own(is_sigmoid ? 0 : expert_count, [&](int64_t e) { scores[e] /= total; });
    Team::sync();
  }

  PK_INLINE float divisor() const {
    const float total = sum(normalizes ? k : 0, [&](int64_t j) { return scores[chosen(j)]; });
    return normalizes ? total + kLeastTotal : 1;
  }

  PK_INLINE void limit_to_top_groups(float* merits) const {
    const int64_t size = expert_count / groups;
    for (int64_t group = 0; group < groups; ++group) {
      const float* own = keys + group * size;
      const int64_t best = next_best(own, size, -1);
      const float second = bias.data && size > 1 ? own[next_best(own, size, best)] : 0;
      if (rank == 0) merits[group] = own[best] + second;
    }
    Team::sync();
    int64_t last = -1;
    for (int64_t i = 0; i < top_groups; ++i) last = next_best(merits, groups, last);
    for_own(expert_count, [&](int64_t e) {
      if (precedes(merits, last, e / size)) keys[e] = bias.data ? 0 : -INFINITY;
    });
    Team::sync();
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
  using Team = typename Device::Team;
  const int64_t floats_each = 2 * p.expert_count + p.groups;
  float* scratch = device.workspace.take(p.tokens * floats_each);
  if (!device.workspace.fits()) return PK_NEEDS_WORKSPACE;
  const int64_t operations = p.expert_count * (32 + 8 * p.k);
  device.for_each(p.tokens * Team::kSize, operations, [=] PK_ON_DEVICE(int64_t index) {
    float* scores = scratch + index / Team::kSize * floats_each;
    const Member<Team> member{p, index / Team::kSize, index % Team::kSize, scores,
                              scores + p.expert_count};
    kIsBackward ? member.backward() : member.forward();
  });
  return device.status;
}

}  // namespace pk::moe
