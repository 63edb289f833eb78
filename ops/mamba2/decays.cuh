// The work along a head's chunk, by one warp with two steps in each lane: the decays before the
// products, and after them the gradients of dt, A and dt_bias.
#pragma once

#include "ops/mamba2/gradients.cuh"

namespace pk::ssd {

static_assert(kSteps == 2 * kWarp);

// The sum of the earlier lanes' values, or in reverse of the later ones'.
template <bool kIsReverse>
__device__ float sum_before(float value) {
  const int place = kIsReverse ? kWarp - 1 - lane() : lane();
  const auto shifted = [&](int distance) {
    const float other = kIsReverse ? __shfl_down_sync(kAllLanes, value, distance)
                                   : __shfl_up_sync(kAllLanes, value, distance);
    return place >= distance ? other : 0;
  };
#pragma unroll
  for (int distance = 1; distance < kWarp; distance *= 2) value += shifted(distance);
  return shifted(1);
}

struct HeadsChunk {
  int64_t index, row, first_step, head;

  __device__ HeadsChunk(const Chunks& c, int64_t index) : index(index) {
    const unsigned of_rows = unsigned(index) / unsigned(c.heads);
    head = index - of_rows * c.heads, row = of_rows / unsigned(c.count);
    first_step = (of_rows - row * c.count) * kSteps;
  }
};

__device__ inline void make_decays(const pk_ssd_params& p, const Chunks& c, HeadsChunk at) {
  const float rate = read(p.A, at.head) * kLog2E;
  float deltas[2], exponents[2];
  uint64_t cuts = 0;
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    const int64_t step = at.first_step + i * kWarp + lane();
    const bool exists = step < p.length;
    deltas[i] = exists ? delta_at(p, at.row, step, at.head).value : 0;
    const float exponent = deltas[i] * rate;
    const bool is_cut =
        exists && (exponent < -126 || (restarts_at(p, at.row, step) && exponent < INFINITY));
    cuts |= uint64_t{__ballot_sync(kAllLanes, is_cut)} << i * kWarp;
    const float own = is_cut || !exists ? 0 : exponent;
    exponents[i] = sum_before<false>(own) + own;
  }
  exponents[1] += __shfl_sync(kAllLanes, exponents[0], kWarp - 1);
  const float at_end = __shfl_sync(kAllLanes, exponents[1], kWarp - 1);
  if (at.first_step + lane() == 0) c.met_non_finite[at.row * c.heads + at.head] = false;
  Decays& decays = c.decays[at.index];
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    const int step = i * kWarp + lane();
    const uint64_t so_far = cuts << (kSteps - 1 - step), later = cuts >> step >> 1;
    decays.exponent[step] = exponents[i], decays.delta[step] = deltas[i];
    decays.from_start[step] = so_far ? 0 : power_of_two(exponents[i]);
    decays.to_end[step] = later ? 0 : power_of_two(at_end - exponents[i]);
    decays.first[step] = so_far ? step - __clzll(so_far) : -1;
    decays.last[step] = later ? step + __ffsll(later) - 1 : kSteps;
  }
}

// What a chunk adds to the gradients that are sums over all steps.
struct HeadTerms {
  float dA, ddt_bias, dD;
};

// Writes a step's ddt from the gradients of its delta, as the factor of x, and of its delta A.
__device__ inline void differentiate_delta(const pk_ssd_params& p, HeadsChunk at, int step,
                                           float ddelta, float dexponent, HeadTerms& sums) {
  const Delta delta = delta_at(p, at.row, at.first_step + step, at.head);
  const float ddt = delta.slope == 0 ? 0 : (ddelta + dexponent * read(p.A, at.head)) * delta.slope;
  sums.dA += dexponent * delta.value, sums.ddt_bias += ddt;
  write(ddt, p.ddt, at.row, at.first_step + step, at.head);
}

// A step's decay is a factor of every term from an earlier step, or the first state, to this or a
// later step, or the last state.
__device__ inline HeadTerms differentiate_decays(const pk_ssd_params& p, const ChunkGradients& g,
                                                 HeadsChunk at) {
  const Chunks& c = g.chunks;
  const Decays& decays = c.decays[at.index];
  float taken[2] = {}, given[2] = {}, ddelta[2] = {}, through = 0;
  for (int64_t piece = 0; piece < c.slabs * c.slices; ++piece) {
    const StepTerms& terms = g.terms[c.piece(at.index, 0, 0) + piece];
    if (lane() < 2 * kWarps) through += terms.through[lane()];
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const int step = 2 * lane() + i;
      taken[i] += terms.within[0][step] - terms.within[1][step] + terms.carried[0][step];
      given[i] += terms.carried[1][step] * decays.delta[step];
      ddelta[i] += terms.carried[1][step] + terms.ddelta[step];
    }
  }
  const float shared = sum_before<true>(taken[0] + taken[1]) + taken[1] +
                       sum_before<false>(given[0] + given[1]) + sum_lanes(through);
  // Every input and state is a factor of one of these terms.
  if (!isfinite(shared + ddelta[0] + ddelta[1]))
    c.met_non_finite[at.row * c.heads + at.head] = true;
  HeadTerms sums{};
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    const int step = 2 * lane() + i;
    if (at.first_step + step >= p.length) continue;
    const float dexponent = decays.first[step] == step ? 0 : shared + (i ? given[0] : taken[0]);
    differentiate_delta(p, at, step, ddelta[i], dexponent, sums);
  }
  for (int64_t channel = lane(); g.dskip && channel < p.head_size; channel += kWarp)
    sums.dD += g.dskip[at.index * p.head_size + channel];
  return {sum_lanes(sums.dA), sum_lanes(sums.ddt_bias), sum_lanes(sums.dD)};
}

}  // namespace pk::ssd
