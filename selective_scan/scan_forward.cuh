// h_t = exp(dt_t * A) * h_{t-1} + dt_t * u_t * B_t,  y_t = sum over states of C_t * h_t + D * u_t
//
// A block walks one strip through one segment with the states in registers, so each decay costs
// one exponential and nothing is scanned in parallel. For each tile it computes dt, runs the
// recurrence, gates y into the tile that u came in, and copies that out.
//
// kConstant adds the per-channel factors of B and C. Without kOutputs only the states are wanted:
// a summary of each segment, or checkpoints.
#pragma once

#include "selective_scan/scan_block.cuh"

namespace pk::scan {

template <typename T, typename Number>
struct ForwardShared {
  StepValues dt, dtu;
  struct Stage {
    TileBuffer<T> u, delta, z;
    Quad<Number> quads[kTileQuads];
  };
};

// A lane's states.
template <typename Number, bool kConstant>
struct LaneStates {
  int index[kLaneStates];
  Number rate[kLaneStates], B_factor[kLaneStates], C_factor[kLaneStates];

  // The lane holds its part's states starting from `rotation`.
  template <typename T>
  __device__ LaneStates(const Block<T, Number>& block, int rotation = 0) {
#pragma unroll
    for (int i = 0; i < kLaneStates; ++i) {
      index[i] = block.part * kLaneStates + (i + rotation) % kLaneStates;
      rate[i] = block.rate(index[i]);
      if constexpr (kConstant) {
        B_factor[i] = block.constant(block.p.B, block.p.B_constant, index[i]);
        C_factor[i] = block.constant(block.p.C, block.p.C_constant, index[i]);
      }
    }
  }

  __device__ Four<Number> B(const Quad<Number>& quad, int i) const {
    return scaled(quad.B[index[i]], B_factor[i]);
  }

  __device__ Four<Number> C(const Quad<Number>& quad, int i) const {
    return scaled(quad.C[index[i]], C_factor[i]);
  }

  // Takes h through a quad and, if y is given, adds the lane's share of the outputs to it.
  __device__ void advance(const Quad<Number>& quad, Four<float> dt, Four<float> dtu, Number* h,
                          float* y = nullptr) const {
    const Four<float> reset = quad.reset;
#pragma unroll
    for (int i = 0; i < kLaneStates; ++i) {
      const Four<Number> b = B(quad, i), c = y ? C(quad, i) : Four<Number>{};
#pragma unroll
      for (int t = 0; t < kQuadSteps; ++t) {
        h[i] = multiply_add(decay(rate[i], dt[t], reset[t]), h[i], b[t] * dtu[t]);
        if (y) y[t] += real_product(c[t], h[i]);
      }
    }
  }

 private:
  __device__ static Four<Number> scaled(Four<Number> steps, const Number& factor) {
    if constexpr (kConstant) {
#pragma unroll
      for (int t = 0; t < kQuadSteps; ++t) steps[t] = steps[t] * factor;
    }
    return steps;
  }
};

// Turns the sums over this slice's states into outputs, or carries them to the next slice.
template <typename T, typename Number, typename Stage>
__device__ void write_outputs(const Block<T, Number>& block, int tile, Stage& stage, float D,
                              float (&y)[kTileQuads]) {
  const Pass<Number>& pass = block.pass;
  if (pass.carried_in) {
#pragma unroll
    for (int quad = 0; quad < kTileQuads; ++quad)
      y[quad] += pass.carried_in[block.carried_index(tile, quad)];
  }
  if (pass.carried_out) {
#pragma unroll
    for (int quad = 0; quad < kTileQuads; ++quad)
      pass.carried_out[block.carried_index(tile, quad)] = y[quad];
    return;
  }
  const OwnSteps<T> u = block.own(pass.u, stage.u), z = block.own(pass.z, stage.z);
#pragma unroll
  for (int quad = 0; quad < kTileQuads; ++quad) y[quad] += D * u[quad];
  if (pass.ungated.data) {
#pragma unroll
    for (int quad = 0; quad < kTileQuads; ++quad)
      block.own(pass.delta, stage.delta).set(quad, y[quad]);
  }
  if (pass.z.data) {
#pragma unroll
    for (int quad = 0; quad < kTileQuads; ++quad) y[quad] *= silu(z[quad]);
  }
#pragma unroll
  for (int quad = 0; quad < kTileQuads; ++quad) u.set(quad, y[quad]);
  __syncthreads();
  block.store(tile, pass.out, stage.u);
  block.store(tile, pass.ungated, stage.delta);
}

constexpr int kForwardResident = 5;

template <typename T, typename Number, bool kConstant, bool kOutputs>
__global__ __launch_bounds__(kThreads, kConstant ? 1 : kForwardResident) void scan_forward(
    const Pass<Number> pass) {
  auto& [shared, stages] = SharedMemory<ForwardShared<T, Number>>::get();
  StepValues &dt = shared.dt, &dtu = shared.dtu;
  const pk_scan_params& p = pass.p;
  const Block<T, Number> block(pass);
  const LaneStates<Number, kConstant> states(block);
  const bool summarizing = !kOutputs && pass.summarizing;
  const bool writes_chunks = kOutputs && p.chunk_states.data;
  const float D = block.active ? read_or_zero(p.D, block.channel()) : 0.f;

  Four<Number> h{};
  Number total_decay[kLaneStates];
#pragma unroll
  for (int i = 0; i < kLaneStates; ++i) {
    total_decay[i] = Number{1.f};
    if (!summarizing) h[i] = block.read_state(p.initial_state, states.index[i]);
  }
  if (!summarizing && block.active) {
    for (int earlier = 0; earlier < block.segment; ++earlier) {
#pragma unroll
      for (int i = 0; i < kLaneStates; ++i) {
        const Summary<Number> summary = block.summaries(earlier)[states.index[i]];
        h[i] = multiply_add(summary.decay, h[i], summary.offset);
        total_decay[i] = total_decay[i] * summary.decay;
      }
    }
  }

  const auto load = [&](int tile, auto& stage) {
    block.load(tile, stage.quads);
    block.load(tile, pass.u, stage.u);
    block.load(tile, pass.delta, stage.delta);
    if (kOutputs && !pass.carried_out) block.load(tile, pass.z, stage.z);
  };
  block.template for_each_tile<1>(stages, load, [&](int tile, auto& stage) {
    if (pass.checkpoints && !summarizing && tile > 0 && block.active) {
      reinterpret_cast<Four<Number>*>(block.checkpoint(tile))[block.part] = h;
    }
    block.share_inputs(tile, stage.u, stage.delta, dt, dtu);
    __syncwarp();
    float y[kTileQuads];
#pragma unroll
    for (int quad = 0; quad < kTileQuads; ++quad) {
      float sums[kQuadSteps] = {};
      states.advance(stage.quads[quad], dt.quads[block.own_channel][quad],
                     dtu.quads[block.own_channel][quad], h.values, kOutputs ? sums : nullptr);
      if (kOutputs) y[quad] = block.sum_own_step(sums);
    }
    if (kOutputs) write_outputs(block, tile, stage, D, y);
    if (!summarizing && !writes_chunks) return;

    block.accumulate_decay(dt, stage.quads, states.rate, total_decay);
    constexpr int kChunkTiles = PK_SCAN_CHUNK / kTileSteps;
    const bool ends_chunk = (tile + 1) % kChunkTiles == 0 || tile + 1 == pass.tiles;
#pragma unroll
    for (int i = 0; i < kLaneStates; ++i) {
      if (!writes_chunks || !ends_chunk || !block.has(states.index[i])) continue;
      const int chunk = tile / kChunkTiles, slot = 2 * (pass.first_state + states.index[i]);
      write_number(total_decay[i], p.chunk_states, block.batch, block.channel(), chunk, slot);
      write_number(h[i], p.chunk_states, block.batch, block.channel(), chunk, slot + 1);
    }
  });

#pragma unroll
  for (int i = 0; i < kLaneStates; ++i) {
    if (summarizing && block.active) {
      block.summaries(block.segment)[states.index[i]] = {total_decay[i], h[i]};
    }
    if (kOutputs && block.segment == pass.segments - 1) {
      block.write_state(h[i], p.last_state, states.index[i]);
    }
  }
}

}  // namespace pk::scan
