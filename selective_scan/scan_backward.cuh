// With a_t = exp(dt_t * A), dy = dout * silu(z) and g_t = dL/dh_t = dy_t * C_t + a_{t+1} * g_{t+1}:
//
//   w_t = g_t * a_t * h_{t-1}   dA = sum of w_t * dt_t   ddt_t = sum of w_t * A + u_t * g_t * B_t
//   dB_t = g_t * dt_t * u_t     dC_t = dy_t * h_t        du_t = sum of dt_t * g_t * B_t + D * dy_t
//
// A block takes its strip's tiles last to first. From a tile's checkpoint it finds h at the start
// of each octet; then, for each octet and state, it replays eight steps into registers and walks g
// back through them. y is computed again on the way, so the forward need not keep it.
//
// dB and dC are sums over channels. Four lanes with different channels hold the same four states,
// each rotated by one, so a running sum can be handed round them with one shuffle per term.
#pragma once

#include "selective_scan/scan_forward.cuh"

namespace pk::scan {

constexpr int kHeldA = kTileOctets, kHeldTotals = kHeldA + 1, kHeldSlots = kHeldTotals + 1;

template <typename T, typename Number, Form kForm>
struct BackwardShared {
  // Once an octet is done, its sums over states take the place of inputs that only it needed.
  StepValues dt, y;
  union {
    StepValues dtu, gB;
  };
  union {
    StepValues dy, wA;
  };
  OctetSums<Number> warp_sums[2][kWarps];  // Octets alternate, which saves a barrier each.
  // Each thread's h at the start of each octet, then its dA, then its dD and ddelta_bias so
  // far. Complex numbers would not fit here on sm_75.
  static constexpr bool kHolds = !kIsComplex<Number>;
  Four<Number> held[kHeldSlots][kHolds ? kThreads : 1];
  struct Stage {
    TileBuffer<T> u, delta, z, dout;
    Number checkpoint[kStripChannels * kSliceStates];
    Quad<Number> quads[kTileQuads];
  };
};

template <typename T, typename Number>
struct SummaryShared {
  StepValues dt, dy;
  struct Stage {
    TileBuffer<T> delta, z, dout;
    Quad<Number> quads[kTileQuads];
  };
};

template <typename T, typename Number, Form kForm, typename Stage>
__device__ void share_output_gradient(const Block<T, Number, kForm>& block, Stage& stage,
                                      StepValues& shared_dy) {
  OwnValues dy, z;
  block.read(kDout, stage.dout, dy);
  if (block.has(kZ)) {
    block.read(kZ, stage.z, z);
    FOR_OWN_STEPS(i) dy[i] *= silu(z[i]);
  }
  shared_dy.write(block.own_pairs, dy);
}

// Summarises what each segment but the first does to the g that enters it from the right.
template <typename T, typename Number, Form kForm>
__global__ __launch_bounds__(
    kThreads,
    kForm == Form::kConstant
        ? 1
        : kForwardResident) void scan_backward_summary(const __grid_constant__ Pass<Number> pass) {
  auto& shared = SharedMemory<SummaryShared<T, Number>>::get();
  const Block<T, Number, kForm> block(pass, shared.strip_tensors);
  const LaneStates<T, Number, kForm> states(block);
  Number g[kLaneStates] = {}, total_decay[kLaneStates];
  FOR_LANE_STATES(i) total_decay[i] = Number{1.f};
  bool restarted = false;

  const auto load = [&](int tile, auto& stage) {
    block.template copy<true, kDelta, kZ, kDout>(tile, &stage.delta);
    block.load_quads(tile, stage.quads);
  };
  const auto work = [&](int tile, auto& stage) {
    OwnValues own_dt;
    block.step_sizes(tile, stage.delta, own_dt);
    shared.work.dt.write(block.own_pairs, own_dt);
    share_output_gradient(block, stage, shared.work.dy);
    __syncwarp();
#pragma unroll
    for (int quad = kTileQuads - 1; quad >= 0; --quad) {
      const Four<float> dt = states.steps(shared.work.dt, quad);
      const Four<float> dy = states.steps(shared.work.dy, quad);
      const unsigned restarting = states.restarts(stage.quads[quad]);
      FOR_LANE_STATES(i) {
        const Four<Number> a = states.decays(dt, i);
        const Four<Number> C = states.C(stage.quads[quad], i);
#pragma unroll
        for (int t = kQuadSteps - 1; t >= 0; --t) {
          g[i] = (conjugate(C[t]) * dy[t] + g[i]) * conjugate(a[t]);
          if (restarting >> t & 1) g[i] = Number{};
        }
      }
    }
    restarted |= states.accumulate_decay(shared.work.dt, stage.quads, total_decay);
  };
  block.template for_each_tile<-1>(shared.stages, load, work, [](int, auto&) {});
  if (!states.active()) return;
  FOR_LANE_STATES(i)
  states.summary(block.segment, i) = {conjugate(total_decay[i]), g[i], restarted};
}

__device__ inline float from_lane(float value, int lane) {
  return __shfl_sync(cuda::kAllLanes, value, lane);
}

__device__ inline Complex from_lane(Complex value, int lane) {
  return {from_lane(value.re, lane), from_lane(value.im, lane)};
}

__device__ inline float from_neighbour(float value) {
  return __shfl_xor_sync(cuda::kAllLanes, value, 1);
}

__device__ inline Complex from_neighbour(Complex value) {
  return {from_neighbour(value.re), from_neighbour(value.im)};
}

// One thread's backward pass over its segment.
template <typename T, typename Number, Form kForm>
class Backward {
  static constexpr bool kConstant = kForm == Form::kConstant;
  using Shared = BackwardShared<T, Number, kForm>;
  using Stage = typename Shared::Stage;

 public:
  __device__ Backward(const Block<T, Number, kForm>& block, Shared& shared,
                      Four<Number>* local_held)
      : pass_(block.pass),
        p_(pass_.p),
        shared_(shared),
        local_held_(local_held),
        block_(block),
        states_(block),
        next_rotation_(cuda::keep_in_register(next_in_rotation())),
        own_slot_(cuda::keep_in_register(
            threadIdx.x / cuda::kWarp * sizeof(OctetSums<Number>) +
            OctetSums<Number>::slot(states_.index(kLaneStates - 1), threadIdx.x & 1) *
                sizeof(Four<Number>))),
        D_(block.own_parameter(p_.D)) {
    held(kHeldA) = {};
    totals() = {};
    FOR_LANE_STATES(i) g_[i] = states_.read(p_.dlast_state, i);
    for (int later = pass_.segments - 1; later > block.segment && states_.active(); --later) {
      FOR_LANE_STATES(i) g_[i] = states_.summary(later, i).apply(g_[i]);
    }
  }

  __device__ void run(Stage* stages) {
    const auto load = [&](int tile, Stage& stage) {
      block_.template copy<true, kU, kDelta, kZ, kDout>(tile, &stage.u);
      block_.load_quads(tile, stage.quads);
      if (tile > 0) {
        block_.load_dense(block_.checkpoint(tile), stage.checkpoint,
                          block_.channels * kSliceStates * sizeof(Number));
      } else {
        FOR_LANE_STATES(i)
        states_.in_checkpoint(stage.checkpoint, i) = states_.read(p_.initial_state, i);
      }
    };
    const auto store = [&](int tile, Stage& stage) {
      block_.template copy<false, kDu, kDdelta, kDz, kOut>(tile, &stage.u);
    };
    const int64_t end = (int64_t{block_.batch_group} * pass_.tiles + block_.end_tile) * kTileOctets;
    Two* step_sums =
        reinterpret_cast<Two*>(pass_.step_sums + end * pass_.group_strips + block_.group_strip) +
        threadIdx.x;
    const auto work = [&](int tile, Stage& stage) { run_tile(tile, stage, step_sums); };
    block_.template for_each_tile<-1>(stages, load, work, store);
    write_parameter_sums();
  }

 private:
  // The lane whose rotation, which is its bits 2 and 3, is one more than this lane's.
  __device__ static unsigned next_in_rotation() {
    constexpr unsigned kRotationBits = 0b01100, kOtherBits = 0b10011;
    return (threadIdx.x & kOtherBits) | ((threadIdx.x + 4) & kRotationBits);
  }

  // Sums over this lane's states, for each step of an octet.
  struct StepSums {
    float y[kOctetSteps] = {}, wA[kOctetSteps] = {}, gB[kOctetSteps] = {};
  };

  // A thread's share of an OctetSums.
  struct alignas(2 * sizeof(Number)) Two {
    Number first, second;
  };
  static_assert(sizeof(OctetSums<Number>) == kThreads * sizeof(Two));

  __device__ Four<Number>& held(int index) {
    return Shared::kHolds ? at_byte<Four<Number>>(shared_.held[index], block_.own_vector)
                          : local_held_[index];
  }

  __device__ double2& totals() { return reinterpret_cast<double2&>(held(kHeldTotals)); }

  __device__ void run_tile(int tile, Stage& stage, Two*& step_sums) {
    Four<Number> h;
    FOR_LANE_STATES(i)
    h[i] = states_.active() ? states_.in_checkpoint(stage.checkpoint, i) : Number{};
    share_output_gradient(block_, stage, shared_.dy);
    block_.share_inputs(tile, stage, shared_);
    __syncwarp();
    Four<Number> found[kTileOctets] = {h};
#pragma unroll
    for (int octet = 1; octet < kTileOctets; ++octet) {
      states_.advance(stage, shared_, 2 * octet - 2, h);
      states_.advance(stage, shared_, 2 * octet - 1, h);
      found[octet] = h;
    }
#pragma unroll
    for (int octet = 0; octet < kTileOctets; ++octet) held(octet) = found[octet];
    const int octets = block_.octets_in(tile);
    step_sums -= (kTileOctets - octets) * pass_.group_strips * kThreads;
#pragma unroll 1
    for (int octet = octets - 1; octet >= 0; --octet) {
      const unsigned restarting = states_.restarts(stage.quads[2 * octet]) |
                                  states_.restarts(stage.quads[2 * octet + 1]) << kQuadSteps;
      const int steps = block_.steps_in(tile, octet);
      // Few octets have a restart or padding, so the others get code without the tests for them.
      const StepSums sums = kConstant || restarting || steps < kOctetSteps
                                ? run_octet(octet, stage, held(octet), restarting, steps)
                                : run_octet(octet, stage, held(octet), 0, kOctetSteps);
      const float2 y = states_.sum_over_parts(sums.y), wA = states_.sum_over_parts(sums.wA);
      const float2 gB = states_.sum_over_parts(sums.gB);
      __syncthreads();
      step_sums -= pass_.group_strips * kThreads;
      *step_sums = sum_over_warps(shared_.warp_sums[octet & 1]);
      states_.own_pair(shared_.y, octet) = y;
      states_.own_pair(shared_.wA, octet) = wA;
      states_.own_pair(shared_.gB, octet) = gB;
    }
    // Long sums go tile by tile, or their rounding would outgrow every other error.
    Four<Number> dA = held(kHeldA);
    FOR_LANE_STATES(i) dA[i] += dA_[i], dA_[i] = Number{};
    held(kHeldA) = dA;
    __syncwarp();
    write_step_gradients(tile, stage);
  }

  // Bit t of `restarting` says that step t starts a new sequence. Those from `steps` on are
  // padding, whose dt of 0 would turn an infinity into NaN.
  __device__ __forceinline__ StepSums run_octet(int octet, Stage& stage, Four<Number> start,
                                                unsigned restarting, int steps) {
    Quad<Number>* quads = stage.quads + 2 * octet;
    Four<float> dt[2], dtu[2], dy[2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      dt[half] = states_.steps(shared_.dt, 2 * octet + half);
      dtu[half] = states_.steps(shared_.dtu, 2 * octet + half);
      dy[half] = states_.steps(shared_.dy, 2 * octet + half);
    }
    StepSums sums;
    Number dB[kOctetSteps] = {}, dC[kOctetSteps] = {};
#pragma unroll
    for (int i = 0; i < kLaneStates; ++i) {
      const Four<Number> B[] = {states_.B(quads[0], i), states_.B(quads[1], i)};
      const Four<Number> C[] = {states_.C(quads[0], i), states_.C(quads[1], i)};
      const Four<Number> a[] = {states_.decays(dt[0], i), states_.decays(dt[1], i)};
      Number h[kOctetSteps + 1] = {start[i]};
#pragma unroll
      for (int t = 0; t < kOctetSteps; ++t) {
        const int half = t / 4, k = t % 4;
        if (restarting >> t & 1) h[t] = Number{};
        h[t + 1] = multiply_add(a[half][k], h[t], B[half][k] * dtu[half][k]);
        sums.y[t] += real_product(C[half][k], h[t + 1]);
        if (i > 0) dC[t] = from_lane(dC[t], next_rotation_);
        dC[t] += conjugate(h[t + 1]) * dy[half][k];
        if (kConstant) dC_[i] += conjugate(h[t + 1]) * dy[half][k];
      }
#pragma unroll
      for (int t = kOctetSteps - 1; t >= 0; --t) {
        const int half = t / 4, k = t % 4;
        const bool exists = t < steps;
        const Number g = conjugate(C[half][k]) * dy[half][k] + g_[i];
        if (exists) g_[i] = restarting >> t & 1 ? Number{} : g * conjugate(a[half][k]);
        const Number w = g_[i] * conjugate(h[t]);
        if (exists) dA_[i] += w * dt[half][k];
        sums.wA[t] += real_product(w, conjugate(states_.rate[i]));
        sums.gB[t] += real_product(g, conjugate(B[half][k]));
        if (i > 0) dB[t] = from_lane(dB[t], next_rotation_);
        dB[t] += g * dtu[half][k];
        if (kConstant) dB_[i] += g * dtu[half][k];
      }
    }
    // Neighbouring lanes hold the warp's two halves of each sum: one finishes dB, the other dC.
    const bool takes_dC = threadIdx.x & 1;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      Four<Number> total;
#pragma unroll
      for (int k = 0, t = 4 * half; k < kQuadSteps; ++k, ++t) {
        total[k] = (takes_dC ? dC[t] : dB[t]) + from_neighbour(takes_dC ? dB[t] : dC[t]);
      }
      at_byte<Four<Number>>(shared_.warp_sums[octet & 1][0].quads[half], own_slot_) = total;
    }
    return sums;
  }

  // Each gradient replaces its input in the tile, and the output replaces dout.
  __device__ void write_step_gradients(int tile, Stage& stage) {
    OwnValues sums[3];
    auto& [y, wA, gB] = sums;
    shared_.y.read(block_.own_pairs, y);
    shared_.wA.read(block_.own_pairs, wA);
    shared_.gB.read(block_.own_pairs, gB);
    if (!block_.carry(tile, sums)) return;

    OwnValues u, dy, dt, values;
    float dD = 0, dbias = 0;
    block_.read(kU, stage.u, u);
    block_.read(kDout, stage.dout, dy);
    shared_.dt.read(block_.own_pairs, dt);
    FOR_OWN_STEPS(i) y[i] += D_ * u[i];
    if (block_.has(kZ)) {
      block_.read(kZ, stage.z, values);
      FOR_OWN_STEPS(i) {
        const float z = values[i];
        values[i] = dy[i] * y[i] * silu_slope(z);
        dy[i] *= silu(z);
        y[i] *= silu(z);
      }
      block_.write(kZ, stage.z, values);
    }
    if (block_.has(kOut)) block_.write(kDout, stage.dout, y);
    FOR_OWN_STEPS(i) {
      values[i] = gB[i] * dt[i] + D_ * dy[i];
      wA[i] = wA[i] * kLn2 + gB[i] * u[i];
      dD += dy[i] * u[i];
    }
    block_.write(kU, stage.u, values);
    OwnValues& ddelta = wA;
    if (block_.uses_softplus()) {
      block_.read(kDelta, stage.delta, values);
      FOR_OWN_STEPS(i) ddelta[i] *= sigmoid(values[i] + block_.bias);
    }
    block_.zero_padding(tile, ddelta);
    FOR_OWN_STEPS(i) dbias += ddelta[i];
    totals() = {totals().x + dD, totals().y + dbias};
    block_.write(kDelta, stage.delta, ddelta);
  }

  __device__ Two sum_over_warps(OctetSums<Number>* warps) const {
    const unsigned offset = block_.own_vector * sizeof(Two) / 16;
    Two total = at_byte<Two>(warps, offset);
#pragma unroll
    for (int warp = 1; warp < kWarps; ++warp) {
      const Two more = at_byte<Two>(warps + warp, offset);
      total.first += more.first;
      total.second += more.second;
    }
    return total;
  }

  __device__ void write_parameter_sums() {
    using Slots = ParameterSlots<Number, kForm>;
    const int64_t row = block_.segment * p_.batch + block_.batch;
    float* slots = pass_.parameter_sums + row * Slots::kCount * p_.channels + block_.first_channel;
    const auto put = [&](int slot, int channel, auto value) {
      const auto* parts = reinterpret_cast<const float*>(&value);
#pragma unroll
      for (int k = 0; k < sizeof(value) / sizeof(float); ++k) {
        if (channel < block_.channels) slots[(slot + k) * p_.channels + channel] = parts[k];
      }
    };
    const float dD = cuda::sum_lanes(totals().x, kChannelLanes),
                dbias = cuda::sum_lanes(totals().y, kChannelLanes);
    if (own_pair() == 0) put(Slots::kD, own_channel(), dD), put(Slots::kBias, own_channel(), dbias);
    FOR_LANE_STATES(i) {
      const int slot = states_.index(i) * Slots::kParts, channel = states_.strip_channel();
      put(Slots::kA + slot, channel, held(kHeldA)[i]);
      if (kConstant) put(Slots::kB + slot, channel, dB_[i]);
      if (kConstant) put(Slots::kC + slot, channel, dC_[i] * kOutputWeight<Number>);
      if (block_.segment == 0) states_.write(g_[i], p_.dinitial_state, i);
    }
  }

  const Pass<Number>& pass_;
  const pk_scan_params& p_;
  Shared& shared_;
  Four<Number>* local_held_;
  const Block<T, Number, kForm>& block_;
  const LaneStates<T, Number, kForm, true> states_;
  const unsigned next_rotation_;  // The lane whose running sums this one takes over.
  const unsigned own_slot_;       // Offset into warp_sums.
  const float D_;
  Number g_[kLaneStates];  // Already multiplied by the decay of the step that it came from.
  Number dA_[kLaneStates] = {}, dB_[kLaneStates] = {}, dC_[kLaneStates] = {};
};

template <typename T, typename Number, Form kForm>
__global__ __launch_bounds__(
    kThreads,
    kForm == Form::kConstant
        ? 1
        : kBackwardResident) void scan_backward(const __grid_constant__ Pass<Number> pass) {
  auto& shared = SharedMemory<BackwardShared<T, Number, kForm>>::get();
  const Block<T, Number, kForm> block(pass, shared.strip_tensors);
  Four<Number> local_held[kHeldSlots];
  Backward<T, Number, kForm>(block, shared.work, local_held).run(shared.stages);
}

}  // namespace pk::scan
