// The scan (ssd.h) and its gradients step by step, for heads whose products met a NaN or infinity.
// Those multiply by zero what a step must not see, which spreads it. These kernels overwrite their
// results, and return at once if there is no such head.
//
// In a sweep, a warp takes one channel's states along the length. For the gradients of B, C and the
// decays, a thread takes one state through a chunk, for each channel of a group's heads in turn.
#pragma once

#include "ops/mamba2/decays.cuh"

namespace pk::ssd {

constexpr int kStepwiseWarps = 16;

struct Stepwise {
  pk_ssd_params p;
  Chunks chunks;
  float* states;  // (batch, heads, head size, states)
  // Optional, as the sweeps leave them: each chunk's first state, and the gradient of its last.
  void* checkpoints[2];
  pk_tensor g;  // The gradient of y before its gate.
  HeadTerms* terms;

  __device__ pk_tensor checkpoint(int side, int64_t index, int64_t channel, int64_t n) const {
    const int64_t piece = chunks.piece(index, channel / kSlab, n / chunks.slice_states);
    const int64_t within = Rows<Half, 128>::offset(channel % kSlab, n % chunks.slice_states) / 2;
    Half* first = static_cast<Half*>(checkpoints[side]) + piece * kSlab * chunks.slice_states;
    return {checkpoints[side] ? first + within : nullptr, p.x.dtype};
  }
};

struct Step {
  float delta, decay;
  bool restarts;

  __device__ static Step at(const Stepwise& s, int64_t row, int64_t step, int64_t head) {
    if (step >= s.p.length) return {0, 1, false};
    const Chunks& c = s.chunks;
    const float delta = c.decays[c.index(row, step / kSteps, head)].delta[step % kSteps];
    const float rate = read(s.p.A, head) * kLog2E;
    return {delta, power_of_two(delta * rate), restarts_at(s.p, row, step)};
  }

  __device__ float kept(float state) const { return decay * (restarts ? 0 : state); }
  __device__ float passed_back(float gradient) const { return restarts ? 0 : decay * gradient; }
};

// Gives y, or in the backward dz. In reverse it gives dx.
template <bool kIsReverse>
__device__ void sweep_channel(const Stepwise& s, int64_t row, int64_t head, int64_t channel) {
  const pk_ssd_params& p = s.p;
  const pk_tensor &keys = kIsReverse ? p.C : p.B, &queries = kIsReverse ? p.B : p.C;
  const int64_t group = head / s.chunks.members();
  float* state = s.states + ((row * p.heads + head) * p.head_size + channel) * p.states;
  const auto for_states = [&](const auto& body) {
    for (int64_t n = lane(); n < p.states; n += kWarp) body(n);
  };
  for_states([&](int64_t n) {
    state[n] = read_or_zero(kIsReverse ? p.dlast : p.initial, row, head, channel, n);
  });
  for (int64_t turn = 0; turn < p.length; ++turn) {
    const int64_t t = kIsReverse ? p.length - 1 - turn : turn;
    if (turn == 0 || t % kSteps == kIsReverse * (kSteps - 1)) {
      const int64_t index = s.chunks.index(row, t / kSteps, head);
      for_states(
          [&](int64_t n) { write(state[n], s.checkpoint(kIsReverse, index, channel, n), 0); });
    }
    const Step step = Step::at(s, row, t, head);
    const float in = read(kIsReverse ? s.g : p.x, row, t, head, channel);
    float out = 0;
    for_states([&](int64_t n) {
      const float key = read(keys, row, t, group, n);
      const float now =
          kIsReverse ? state[n] + in * key : step.kept(state[n]) + step.delta * in * key;
      out += now * read(queries, row, t, group, n);
      state[n] = kIsReverse ? step.passed_back(now) : now;
    });
    out = sum_lanes(out) * (kIsReverse ? step.delta : 1);
    if (lane() > 0) continue;
    if (p.D.data) out += in * read(p.D, head, channel);
    const float gate = read_or_zero(p.z, row, t, head, channel);
    if (kIsReverse) {
      write(out, p.dx, row, t, head, channel);
    } else if (!s.terms) {
      write(p.z.data ? out * silu(gate) : out, p.y, row, t, head, channel);
    } else if (p.z.data) {
      const float gradient = read_or_zero(p.dy, row, t, head, channel);
      write(gradient * out * silu_slope(gate), p.dz, row, t, head, channel);
    }
  }
  if (!kIsReverse && s.terms) return;
  for_states(
      [&](int64_t n) { write(state[n], kIsReverse ? p.dinitial : p.last, row, head, channel, n); });
}

template <bool kIsBackward>
__global__ __launch_bounds__(kStepwiseWarps* kWarp) void stepwise_sweep_kernel(
    const __grid_constant__ Stepwise s) {
  if (!s.chunks.met_non_finite[blockIdx.x]) return;
  const int64_t row = blockIdx.x / s.p.heads, head = blockIdx.x % s.p.heads;
  for (int64_t channel = threadIdx.x / kWarp; channel < s.p.head_size; channel += kStepwiseWarps) {
    sweep_channel<false>(s, row, head, channel);
    if (kIsBackward) sweep_channel<true>(s, row, head, channel);
  }
}

// A block has a thread for each of a chunk's steps, and for each of as many states at a time.
class StepwiseGradients {
 public:
  struct Shared {
    Step steps[kSteps];
    float x[kSteps], g[kSteps];
    float dB[kSteps][kSteps], dC[kSteps][kSteps];  // (steps, states)
    float of_warps[kSteps / kWarp][2][kSteps];     // The gradients of delta and of delta A.
  };

  __device__ StepwiseGradients(const Stepwise& s, Shared& shared)
      : s(s),
        p(s.p),
        shared(shared),
        group(blockIdx.x % p.groups),
        chunk(blockIdx.x / p.groups % s.chunks.count),
        row(blockIdx.x / p.groups / s.chunks.count),
        first(chunk * kSteps),
        steps(s.chunks.steps_in(chunk)) {}

  __device__ void run() {
    const int64_t first_head = group * s.chunks.members(), end = first_head + s.chunks.members();
    bool is_needed = false;
    for (int64_t head = first_head + threadIdx.x; head < end; head += kSteps)
      is_needed |= s.chunks.met_non_finite[row * p.heads + head];
    if (!__syncthreads_or(is_needed)) return;
    for (int64_t n = threadIdx.x; n - threadIdx.x < greater(1, p.states); n += kSteps) {
      for (int t = 0; t < kSteps; ++t) shared.dB[t][threadIdx.x] = shared.dC[t][threadIdx.x] = 0;
      for (int64_t head = first_head; head < end; ++head) add_head(head, n), add_decays(head, n);
      for (int t = 0; t < steps && n < p.states; ++t) {
        write(shared.dB[t][threadIdx.x], p.dB, row, first + t, group, n);
        write(shared.dC[t][threadIdx.x], p.dC, row, first + t, group, n);
      }
    }
  }

 private:
  __device__ void add_head(int64_t head, int64_t n) {
    const int own = threadIdx.x;
    const int64_t index = s.chunks.index(row, chunk, head);
    float before[kSteps], dinput[kSteps] = {}, dexponent[kSteps] = {};
    const bool exists = n < p.states;
    const auto selected = [&](const pk_tensor& selection, int t) {
      return read(selection, row, first + t, group, n);
    };
    __syncthreads();
    shared.steps[own] = Step::at(s, row, first + own, head);
    for (int64_t channel = 0; channel < p.head_size; ++channel) {
      __syncthreads();
      shared.x[own] = own < steps ? read(p.x, row, first + own, head, channel) : 0;
      shared.g[own] = own < steps ? read(s.g, row, first + own, head, channel) : 0;
      __syncthreads();
      if (!exists) continue;
      float state = read(s.checkpoint(0, index, channel, n), 0);
      for (int t = 0; t < steps; ++t) {
        before[t] = shared.steps[t].kept(state);
        state = before[t] + shared.steps[t].delta * shared.x[t] * selected(p.B, t);
        shared.dC[t][own] += shared.g[t] * state;
      }
      float dstate = read(s.checkpoint(1, index, channel, n), 0);
      for (int t = steps - 1; t >= 0; --t) {
        dstate += shared.g[t] * selected(p.C, t);
        dinput[t] += dstate * shared.x[t], dexponent[t] += dstate * before[t];
        dstate = shared.steps[t].passed_back(dstate);
      }
    }
    for (int t = 0; t < steps; ++t) {
      if (exists) shared.dB[t][own] += shared.steps[t].delta * dinput[t];
      const float ddelta = sum_lanes(exists ? dinput[t] * selected(p.B, t) : 0);
      const float total = sum_lanes(dexponent[t]);
      if (lane() > 0) continue;
      shared.of_warps[own / kWarp][0][t] = ddelta, shared.of_warps[own / kWarp][1][t] = total;
    }
    __syncthreads();
  }

  // The first warp adds these states' terms to the earlier ones', which wait in the chunk's decays.
  __device__ void add_decays(int64_t head, int64_t n) {
    if (threadIdx.x >= kWarp) return;
    const HeadsChunk at(s.chunks, s.chunks.index(row, chunk, head));
    float* earlier[] = {s.chunks.decays[at.index].from_start, s.chunks.decays[at.index].to_end};
    HeadTerms sums{};
    for (int t = lane(); t < steps; t += kWarp) {
      for (int i = 0; i < 2; ++i) {
        earlier[i][t] =
            (n < kSteps ? 0 : earlier[i][t]) + shared.of_warps[0][i][t] + shared.of_warps[1][i][t];
      }
      differentiate_delta(p, at, t, earlier[0][t], earlier[1][t], sums);
    }
    const float dA = sum_lanes(sums.dA), ddt_bias = sum_lanes(sums.ddt_bias);
    if (lane() == 0) s.terms[at.index].dA = dA, s.terms[at.index].ddt_bias = ddt_bias;
  }

  const Stepwise& s;
  const pk_ssd_params& p;
  Shared& shared;
  const int64_t group, chunk, row, first;
  const int steps;
};

static __global__ __launch_bounds__(kSteps) void stepwise_gradients_kernel(
    const __grid_constant__ Stepwise s) {
  __shared__ StepwiseGradients::Shared shared;
  StepwiseGradients(s, shared).run();
}

inline int redo_stepwise(const Stepwise& s, const pk_launch* context) {
  const Chunks& c = s.chunks;
  if (c.of_all_heads() == 0) return PK_OK;
  const auto sweep = s.terms ? stepwise_sweep_kernel<true> : stepwise_sweep_kernel<false>;
  PK_RETURN_IF_FAILED(launch(sweep, {c.batch * c.heads, kStepwiseWarps * kWarp}, context, s));
  if (!s.terms) return PK_OK;
  return launch(stepwise_gradients_kernel, {c.batch * c.count * c.groups, kSteps}, context, s);
}

}  // namespace pk::ssd
