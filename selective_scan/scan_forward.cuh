// h_t = exp(dt_t * A) * h_{t-1} + dt_t * u_t * B_t,  y_t = sum over states of C_t * h_t + D * u_t
//
// A block walks one strip through one segment, four lanes to a channel with four states each in
// registers, so a decay costs one exponential and nothing is scanned in parallel. For each tile it
// computes dt, runs the recurrence, gates y into the tile that u came in, and copies that out.
//
// Several segments take two launches. The first scans segment 0, whose starting state is known,
// and summarises the middle ones; the second scans all but segment 0.
#pragma once

#include "selective_scan/scan_segments.cuh"
#include "selective_scan/scan_states.cuh"

namespace pk::scan {

// The sum over one part of the states.
struct PartOfY {
  StepValues values;
  char against_bank_conflicts[64];
};

template <typename T, typename Number>
struct ForwardShared {
  StepValues dt, dtu;
  PartOfY y[kChannelLanes];
  struct Stage {
    TileBuffer<T> u, delta, z;
    Quad<Number> quads[kTileQuads];
  };
};

template <typename T, typename Number, Form kForm, typename Stage>
__device__ void write_outputs(const Block<T, Number, kForm>& block, int tile, Stage& stage,
                              PartOfY* parts, float D) {
  OwnValues sums[1], u, z;
  OwnValues& y = sums[0];
  __syncwarp();
  parts[0].values.read(block.own_pairs, y);
#pragma unroll
  for (int part = 1; part < kChannelLanes; ++part) {
    OwnValues more;
    parts[part].values.read(block.own_pairs, more);
    FOR_OWN_STEPS(i) y[i] += more[i];
  }
  if (!block.carry(tile, sums)) return;
  block.read(kU, stage.u, u);
  FOR_OWN_STEPS(i) y[i] += D * u[i];
  if (block.has(kUngated)) block.write(kDelta, stage.delta, y);
  if (block.has(kZ)) {
    block.read(kZ, stage.z, z);
    FOR_OWN_STEPS(i) y[i] *= silu(z[i]);
  }
  block.write(kU, stage.u, y);
}

// Without kOutputs only the states are wanted: a summary, or checkpoints.
template <typename T, typename Number, Form kForm, bool kOutputs>
__device__ void scan_segment(const Pass<Number>& pass, bool summarizing) {
  auto& shared = SharedMemory<ForwardShared<T, Number>>::get();
  const pk_scan_params& p = pass.p;
  const Block<T, Number, kForm> block(pass, shared.strip_tensors);
  const LaneStates<T, Number, kForm> states(block);
  const bool writes_chunks = kOutputs && !block.kPlain && p.chunk_states.data;
  const float D = block.own_parameter(p.D);

  Four<Number> h{};
  Number total_decay[kLaneStates];
  bool restarted = false;
  FOR_LANE_STATES(i) {
    total_decay[i] = Number{1.f};
    if (block.segment == 0) h[i] = states.read(p.initial_state, i);
  }
  for (int earlier = 0; earlier < block.segment && !summarizing && states.active(); ++earlier) {
    FOR_LANE_STATES(i) {
      const Summary<Number> summary = states.summary(earlier, i);
      h[i] = summary.apply(h[i]);
      total_decay[i] = total_decay[i] * summary.decay;
    }
  }

  const unsigned own_y = cuda::keep_in_register(states.part() * sizeof(PartOfY) +
                                                StepValues::quad_offset(states.strip_channel()));
  const bool saves = pass.checkpoints && !summarizing && states.active();
  Number* checkpoint = &states.in_checkpoint(block.checkpoint(block.first_tile), 0);
  const auto load = [&](int tile, auto& stage) {
    if (kOutputs) block.template copy<true, kU, kDelta, kZ>(tile, &stage.u);
    if (!kOutputs) block.template copy<true, kU, kDelta>(tile, &stage.u);
    block.load_quads(tile, stage.quads);
  };
  const auto store = [&](int tile, auto& stage) {
    if (kOutputs) block.template copy<false, kOut, kUngated>(tile, &stage.u);
  };
  const auto work = [&](int tile, auto& stage) {
    if (saves && tile > 0) *reinterpret_cast<Four<Number>*>(checkpoint) = h;
    checkpoint += p.channels * kSliceStates;
    block.share_inputs(tile, stage, shared.work);
    __syncwarp();
    const auto run_octet = [&](int octet) {
      Four<float> y[2] = {};
      states.advance(stage, shared.work, 2 * octet, h, kOutputs ? y[0].values : nullptr);
      states.advance(stage, shared.work, 2 * octet + 1, h, kOutputs ? y[1].values : nullptr);
      if (kOutputs) shared.work.y[0].values.quad(2 * octet, own_y) = y[0];
      if (kOutputs) shared.work.y[0].values.quad(2 * octet + 1, own_y) = y[1];
    };
    // The outputs are written in both branches, so that a whole tile is one run of instructions.
    if (kOutputs && block.is_short(tile)) {
#pragma unroll 1
      for (int octet = 0; octet < block.octets_in(tile); ++octet) run_octet(octet);
      write_outputs(block, tile, stage, shared.work.y, D);
    } else {
#pragma unroll
      for (int octet = 0; octet < kTileOctets; ++octet) run_octet(octet);
      if (kOutputs) write_outputs(block, tile, stage, shared.work.y, D);
    }
    if (!summarizing && !writes_chunks) return;

    restarted |= states.accumulate_decay(shared.work.dt, stage.quads, total_decay);
    constexpr int kChunkTiles = PK_SCAN_CHUNK / kTileSteps;
    const bool ends_chunk = (tile + 1) % kChunkTiles == 0 || tile + 1 == pass.tiles;
    FOR_LANE_STATES(i) {
      if (!writes_chunks || !ends_chunk || !states.exists(i)) continue;
      const int chunk = tile / kChunkTiles, slot = 2 * states.state(i);
      write_state(total_decay[i], p.chunk_states, block.batch, states.channel(), chunk, slot);
      write_state(h[i], p.chunk_states, block.batch, states.channel(), chunk, slot + 1);
    }
  };
  block.template for_each_tile<1>(shared.stages, load, work, store);

  FOR_LANE_STATES(i) {
    // Segment 0 leaves its true state as the offset, so the others need no initial state.
    const bool leaves_summary = summarizing || (block.segment == 0 && pass.segments > 1);
    if (leaves_summary && states.active())
      states.summary(block.segment, i) = {total_decay[i], h[i], restarted};
    if (kOutputs && block.segment == pass.segments - 1) states.write(h[i], p.last_state, i);
  }
}

template <typename T, typename Number, Form kForm>
__global__ __launch_bounds__(
    kThreads, kForm == Form::kConstant
                  ? 1
                  : kForwardResident) void scan_forward(const __grid_constant__ Pass<Number> pass,
                                                        bool wants_outputs) {
  const bool summarizing = pass.first_segment == 0 && blockIdx.x >= pass.strips;
  if (wants_outputs && !summarizing) return scan_segment<T, Number, kForm, true>(pass, false);
  scan_segment<T, Number, kForm, false>(pass, summarizing);
}

}  // namespace pk::scan
