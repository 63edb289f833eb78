// The small kernels around the scan: before it, B and C are packed into fp32 quads, whatever their
// dtype, strides and kind; after its backward, the blocks' partial sums are added in a fixed order.
#pragma once

#include "selective_scan/scan_pass.cuh"

namespace pk::scan {

// The step in memory of a quad's k-th; negative for padding.
__device__ inline int64_t step_in_memory(const pk_scan_params& p, int64_t quad, int k) {
  const int64_t position = quad * kQuadSteps + k;
  return position >= p.length ? -1 : p.reverse ? p.length - 1 - position : position;
}

// A thread packs one state of one quad.
template <typename Number>
__global__ void pack_quads(const Pass<Number> pass, Quad<Number>* quads) {
  const pk_scan_params& p = pass.p;
  const int64_t index = cuda::global_thread() / kSliceStates, per_row = pass.tiles * kTileQuads;
  const int64_t row = index / per_row, b = row / p.groups, g = row - b * p.groups;
  if (b >= p.batch) return;
  const int n = threadIdx.x % kSliceStates, state = pass.first_state + n;
  Four<Number> B{}, C{};
  unsigned restarts = 0;
#pragma unroll
  for (int k = 0; k < kQuadSteps; ++k) {
    const int64_t t = step_in_memory(p, index - row * per_row, k);
    if (t < 0 || state >= p.states) continue;
    B[k] = step_factor<Number>(p.B, p.B_constant, b, g, state, t);
    C[k] = step_factor<Number>(p.C, p.C_constant, b, g, state, t) * kOutputWeight<Number>;
    if (n == 0) restarts |= restarts_at(p, b, t) << k;
  }
  quads[index].B[n] = B;
  quads[index].C[n] = C;
  if (n == 0) quads[index].restarts = restarts;
}

// A thread adds dB or dC of one state and one quad over the strips of a group.
template <typename Number>
__global__ void add_step_sums(const Pass<Number> pass) {
  const pk_scan_params& p = pass.p;
  const int64_t index = cuda::global_thread() / (2 * kSliceStates),
                per_row = pass.tiles * kTileQuads;
  const int64_t row = index / per_row, b = row / p.groups, g = row - b * p.groups;
  const bool is_dC = threadIdx.x % 2;
  const int n = threadIdx.x / 2 % kSliceStates, state = pass.first_state + n;
  const int slot = OctetSums<Number>::slot(n, is_dC);
  if (b >= p.batch || state >= p.states || (is_dC ? p.C_constant : p.B_constant)) return;
  if (step_in_memory(p, index - row * per_row, 0) < 0) return;
  const OctetSums<Number>* strips = pass.step_sums + index / 2 * pass.group_strips;
  Four<Number> total{};
#pragma unroll 8
  for (int strip = 0; strip < pass.group_strips; ++strip) {
    const Four<Number> more = strips[strip].quads[index % 2][slot];
#pragma unroll
    for (int k = 0; k < kQuadSteps; ++k) total[k] += more[k];
  }
#pragma unroll
  for (int k = 0; k < kQuadSteps; ++k) {
    const int64_t t = step_in_memory(p, index - row * per_row, k);
    if (t < 0) continue;
    if (is_dC) {
      write_step(total[k] * kOutputWeight<Number>, p.dC, b, g, state, t);
    } else {
      write_step(total[k], p.dB, b, g, state, t);
    }
  }
}

// Stores one column of the summed Pass::parameter_sums.
template <typename Number, Form kForm>
struct StoreParameterGradient {
  pk_scan_params p;
  int first_state;

  __device__ void operator()(int64_t column, float sum) const {
    using Slots = ParameterSlots<Number, kForm>;
    const int64_t slot = column / p.channels, c = column - slot * p.channels;
    if (slot == Slots::kD) return write(sum, p.dD, c);
    if (slot == Slots::kBias) return write(sum, p.ddelta_bias, c);
    const int within = int(slot - Slots::kA) % Slots::kPerTensor;
    const int state = first_state + within / Slots::kParts;
    const auto store = [&](const pk_tensor& gradient) {
      if constexpr (kIsComplex<Number>) {
        reinterpret_cast<float*>(address<Complex>(gradient, c, state))[within % 2] = sum;
      } else {
        write(sum, gradient, c, state);
      }
    };
    if (state >= p.states) return;
    if (slot < Slots::kB) return store(p.dA);
    if (slot < Slots::kC && p.B_constant) return store(p.dB);
    if (slot >= Slots::kC && p.C_constant) return store(p.dC);
  }
};

}  // namespace pk::scan
