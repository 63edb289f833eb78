// With a_t = exp(dt_t * A), dy = dout * silu(z) and g_t = dL/dh_t = dy_t * C_t + a_{t+1} * g_{t+1}:
//
//   w_t = g_t * a_t * h_{t-1}    dA = sum of w_t * dt_t    ddt_t = sum of w_t * A + u_t * g_t * B_t
//   dB_t = g_t * dt_t * u_t      dC_t = dy_t * h_t         du_t = sum of dt_t * g_t * B_t + D *
//   dy_t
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

template <typename T, typename Number>
struct BackwardShared {
  StepValues dt, dtu, dy;
  OctetSums<Number> warp_sums[2][kWarps];  // Octets alternate, which saves a barrier each.
  struct Stage {
    TileBuffer<T> u, delta, z, dout;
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

template <typename T, typename Number, typename Stage>
__device__ void share_output_gradient(const Block<T, Number>& block, Stage& stage,
                                      StepValues& shared_dy) {
  const OwnSteps<T> dout = block.own(block.pass.dout, stage.dout);
  const OwnSteps<T> z = block.own(block.pass.z, stage.z);
  float dy[kTileQuads];
#pragma unroll
  for (int quad = 0; quad < kTileQuads; ++quad) dy[quad] = dout[quad];
  if (block.pass.z.data) {
#pragma unroll
    for (int quad = 0; quad < kTileQuads; ++quad) dy[quad] *= silu(z[quad]);
  }
  block.share(dy, shared_dy);
}

// Summarises what each segment but the first does to the g that enters it from the right.
template <typename T, typename Number, bool kConstant>
__global__ __launch_bounds__(kThreads, kConstant ? 1 : kForwardResident) void scan_backward_summary(
    const Pass<Number> pass) {
  auto& [shared, stages] = SharedMemory<SummaryShared<T, Number>>::get();
  StepValues &shared_dt = shared.dt, &shared_dy = shared.dy;
  const Block<T, Number> block(pass, 1);
  const LaneStates<Number, kConstant> states(block);
  Number g[kLaneStates] = {}, total_decay[kLaneStates];
#pragma unroll
  for (int i = 0; i < kLaneStates; ++i) total_decay[i] = Number{1.f};

  const auto load = [&](int tile, auto& stage) {
    block.load(tile, stage.quads);
    block.load(tile, pass.delta, stage.delta);
    block.load(tile, pass.z, stage.z);
    block.load(tile, pass.dout, stage.dout);
  };
  block.template for_each_tile<-1>(stages, load, [&](int tile, auto& stage) {
    float own_dt[kTileQuads];
    block.step_sizes(tile, stage.delta, own_dt);
    share_output_gradient(block, stage, shared_dy);
    block.share(own_dt, shared_dt);
    __syncwarp();
#pragma unroll
    for (int quad = kTileQuads - 1; quad >= 0; --quad) {
      const Four<float> dt = shared_dt.quads[block.own_channel][quad];
      const Four<float> dy = shared_dy.quads[block.own_channel][quad];
      const Four<float> reset = stage.quads[quad].reset;
#pragma unroll
      for (int i = 0; i < kLaneStates; ++i) {
        const Four<Number> C = states.C(stage.quads[quad], i);
#pragma unroll
        for (int t = kQuadSteps - 1; t >= 0; --t) {
          g[i] =
              (conjugate(C[t]) * dy[t] + g[i]) * conjugate(decay(states.rate[i], dt[t], reset[t]));
        }
      }
    }
    block.accumulate_decay(shared_dt, stage.quads, states.rate, total_decay);
  });
  if (!block.active) return;
#pragma unroll
  for (int i = 0; i < kLaneStates; ++i) {
    block.summaries(block.segment)[states.index[i]] = {conjugate(total_decay[i]), g[i]};
  }
}

__device__ inline float from_lane(float value, int lane) {
  return __shfl_sync(cuda::kAllLanes, value, lane);
}

__device__ inline Complex from_lane(Complex value, int lane) {
  return {from_lane(value.re, lane), from_lane(value.im, lane)};
}

// One thread's backward pass over its segment.
template <typename T, typename Number, bool kConstant>
class Backward {
  using Shared = BackwardShared<T, Number>;
  using Stage = typename Shared::Stage;

 public:
  __device__ Backward(const Pass<Number>& pass, Shared& shared)
      : pass_(pass),
        p_(pass.p),
        shared_(shared),
        block_(pass),
        lane_(threadIdx.x % cuda::kWarp),
        states_(block_, lane_ >> 2 & 3),
        D_(block_.active ? read_or_zero(p_.D, block_.channel()) : 0.f) {
#pragma unroll
    for (int i = 0; i < kLaneStates; ++i)
      g_[i] = block_.read_state(p_.dlast_state, states_.index[i]);
    for (int later = pass.segments - 1; later > block_.segment && block_.active; --later) {
#pragma unroll
      for (int i = 0; i < kLaneStates; ++i) {
        const Summary<Number> summary = block_.summaries(later)[states_.index[i]];
        g_[i] = multiply_add(summary.decay, g_[i], summary.offset);
      }
    }
  }

  __device__ void run(Stage* stages) {
    const auto load = [&](int tile, Stage& stage) {
      block_.load(tile, stage.quads);
      block_.load(tile, pass_.u, stage.u);
      block_.load(tile, pass_.delta, stage.delta);
      block_.load(tile, pass_.z, stage.z);
      block_.load(tile, pass_.dout, stage.dout);
      if (tile > 0 && block_.active)
        cuda::prefetch_to_l2(block_.checkpoint(tile) + states_.index[0]);
    };
    block_.template for_each_tile<-1>(stages, load,
                                      [&](int tile, Stage& stage) { run_tile(tile, stage); });
    write_parameter_sums();
  }

 private:
  // Sums over this lane's states, for each step of an octet.
  struct StepSums {
    float y[kOctetSteps] = {}, wA[kOctetSteps] = {}, gB[kOctetSteps] = {};
  };

  __device__ void run_tile(int tile, Stage& stage) {
    Number starts[kTileOctets][kLaneStates];
#pragma unroll
    for (int i = 0; i < kLaneStates; ++i) {
      starts[0][i] = tile > 0 && block_.active
                         ? block_.checkpoint(tile)[states_.index[i]]
                         : block_.read_state(p_.initial_state, states_.index[i]);
    }
    block_.share_inputs(tile, stage.u, stage.delta, shared_.dt, shared_.dtu);
    share_output_gradient(block_, stage, shared_.dy);
    __syncwarp();
#pragma unroll
    for (int octet = 1; octet < kTileOctets; ++octet) {
#pragma unroll
      for (int i = 0; i < kLaneStates; ++i) starts[octet][i] = starts[octet - 1][i];
#pragma unroll
      for (int quad = 2 * octet - 2; quad < 2 * octet; ++quad) {
        states_.advance(stage.quads[quad], shared_.dt.quads[block_.own_channel][quad],
                        shared_.dtu.quads[block_.own_channel][quad], starts[octet]);
      }
    }
#pragma unroll 1
    for (int octet = kTileOctets - 1; octet >= 0; --octet) {
      const StepSums sums = run_octet(octet, stage, starts[kTileOctets - 1]);
      write_step_gradients(tile, octet, stage, sums);
      __syncthreads();
      write_octet_sums(tile, octet);
      // Shifting keeps `starts` in registers, which an index known only at run time would not.
#pragma unroll
      for (int k = kTileOctets - 1; k > 0; --k) {
#pragma unroll
        for (int i = 0; i < kLaneStates; ++i) starts[k][i] = starts[k - 1][i];
      }
    }
    if (pass_.carried_out) return;
    block_.store(tile, pass_.du, stage.u);
    block_.store(tile, pass_.ddelta, stage.delta);
    block_.store(tile, pass_.dz, stage.z);
    block_.store(tile, pass_.out, stage.dout);
  }

  __device__ StepSums run_octet(int octet, const Stage& stage, const Number* start) {
    const Quad<Number>* quads = stage.quads + 2 * octet;
    Four<float> dt[2], dtu[2], dy[2], reset[2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      dt[half] = shared_.dt.quads[block_.own_channel][2 * octet + half];
      dtu[half] = shared_.dtu.quads[block_.own_channel][2 * octet + half];
      dy[half] = shared_.dy.quads[block_.own_channel][2 * octet + half];
      reset[half] = quads[half].reset;
    }
    const int next_rotation = (lane_ & ~12) | ((lane_ + 4) & 12);
    StepSums sums;
    Number dB[kOctetSteps] = {}, dC[kOctetSteps] = {};
#pragma unroll
    for (int i = 0; i < kLaneStates; ++i) {
      const Four<Number> B[] = {states_.B(quads[0], i), states_.B(quads[1], i)};
      const Four<Number> C[] = {states_.C(quads[0], i), states_.C(quads[1], i)};
      Number a[kOctetSteps], h[kOctetSteps + 1] = {start[i]};
#pragma unroll
      for (int t = 0; t < kOctetSteps; ++t) {
        const int half = t / 4, k = t % 4;
        a[t] = decay(states_.rate[i], dt[half][k], reset[half][k]);
        h[t + 1] = multiply_add(a[t], h[t], B[half][k] * dtu[half][k]);
        sums.y[t] += real_product(C[half][k], h[t + 1]);
        if (i > 0) dC[t] = from_lane(dC[t], next_rotation);
        dC[t] += conjugate(h[t + 1]) * dy[half][k];
        if (kConstant) dC_[i] += conjugate(h[t + 1]) * dy[half][k];
      }
#pragma unroll
      for (int t = kOctetSteps - 1; t >= 0; --t) {
        const int half = t / 4, k = t % 4;
        const Number g = conjugate(C[half][k]) * dy[half][k] + g_[i];
        g_[i] = g * conjugate(a[t]);
        const Number w = g_[i] * conjugate(h[t]);
        dA_[i] += w * dt[half][k];
        sums.wA[t] += real_product(w, conjugate(states_.rate[i]));
        sums.gB[t] += real_product(g, conjugate(B[half][k]));
        if (i > 0) dB[t] = from_lane(dB[t], next_rotation);
        dB[t] += g * dtu[half][k];
        if (kConstant) dB_[i] += g * dtu[half][k];
      }
    }
    // Neighbouring lanes hold the warp's two halves of each sum: one finishes dB, the other dC.
    const bool takes_dC = lane_ & 1;
    OctetSums<Number>& mine = shared_.warp_sums[octet & 1][threadIdx.x / cuda::kWarp];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      Four<Number> total;
#pragma unroll
      for (int k = 0, t = 4 * half; k < kQuadSteps; ++k, ++t) {
        total[k] = (takes_dC ? dC[t] : dB[t]) + from_lane(takes_dC ? dB[t] : dC[t], lane_ ^ 1);
      }
      mine.quads[half][2 * states_.index[kLaneStates - 1] + takes_dC] = total;
    }
    return sums;
  }

  // Finishes this thread's two own steps. Each gradient replaces its input in the tile, and the
  // output replaces dout.
  __device__ void write_step_gradients(int tile, int octet, Stage& stage, const StepSums& sums) {
    const OwnSteps<T> u = block_.own(pass_.u, stage.u), z = block_.own(pass_.z, stage.z);
    const OwnSteps<T> delta = block_.own(pass_.delta, stage.delta);
    const OwnSteps<T> dout = block_.own(pass_.dout, stage.dout);
    float y[2], wA[2], gB[2], inputs[2], ddelta[2], du[2];
    const auto for_both = [&](auto body) { body(0, 2 * octet), body(1, 2 * octet + 1); };
    for_both([&](int half, int) {
      y[half] = block_.sum_own_step(sums.y + 4 * half);
      wA[half] = block_.sum_own_step(sums.wA + 4 * half);
      gB[half] = block_.sum_own_step(sums.gB + 4 * half);
    });
    if (pass_.carried_in) {
      for_both([&](int half, int quad) {
        const float* earlier = pass_.carried_in + 3 * block_.carried_index(tile, quad);
        y[half] += earlier[0], wA[half] += earlier[1], gB[half] += earlier[2];
      });
    }
    if (pass_.carried_out) {
      for_both([&](int half, int quad) {
        float* later = pass_.carried_out + 3 * block_.carried_index(tile, quad);
        later[0] = y[half], later[1] = wA[half], later[2] = gB[half];
      });
      return;
    }
    for_both([&](int half, int quad) {
      const float dt = shared_.dt.quads[block_.own_channel][quad][block_.part];
      const float dy = shared_.dy.quads[block_.own_channel][quad][block_.part];
      inputs[half] = u[quad];
      y[half] += D_ * inputs[half];
      du[half] = gB[half] * dt + D_ * dy;
      ddelta[half] = wA[half] * kLn2 + gB[half] * inputs[half];
      dD_ += dy * inputs[half];
    });
    if (p_.delta_softplus) {
      for_both([&](int half, int quad) { ddelta[half] *= sigmoid(delta[quad] + block_.bias); });
    }
    if (pass_.z.data) {
      float dz[2];
      for_both([&](int half, int quad) {
        const float gate = z[quad];
        dz[half] = dout[quad] * y[half] * silu_slope(gate);
        y[half] *= silu(gate);
      });
      for_both([&](int half, int quad) { z.set(quad, dz[half]); });
    }
    const int steps = block_.steps_in(tile);
    for_both([&](int half, int quad) {
      if (!block_.is_padding(steps, quad)) dbias_ += ddelta[half];
      u.set(quad, du[half]);
      delta.set(quad, ddelta[half]);
      if (pass_.out.data) dout.set(quad, y[half]);
    });
  }

  // Adds the warps' dB and dC, two numbers for each thread.
  __device__ void write_octet_sums(int tile, int octet) const {
    struct alignas(2 * sizeof(Number)) Two {
      Number first, second;
    };
    static_assert(sizeof(OctetSums<Number>) == kThreads * sizeof(Two));
    Two total = reinterpret_cast<const Two*>(&shared_.warp_sums[octet & 1][0])[threadIdx.x];
#pragma unroll
    for (int warp = 1; warp < kWarps; ++warp) {
      const Two more =
          reinterpret_cast<const Two*>(&shared_.warp_sums[octet & 1][warp])[threadIdx.x];
      total.first += more.first;
      total.second += more.second;
    }
    const int64_t row = (int64_t{block_.batch_group} * pass_.tiles + tile) * kTileOctets + octet;
    reinterpret_cast<Two*>(pass_.step_sums + row * pass_.group_strips +
                           block_.group_strip)[threadIdx.x] = total;
  }

  __device__ void write_parameter_sums() const {
    using Slots = ParameterSlots<Number, kConstant>;
    const float dD = block_.sum_over_parts(dD_), dbias = block_.sum_over_parts(dbias_);
    if (!block_.active) return;
    const int64_t row = block_.segment * p_.batch + block_.batch;
    float* slots = pass_.parameter_sums + row * Slots::kCount * p_.channels + block_.channel();
    const auto put = [&](int slot, auto value) {
      const auto* parts = reinterpret_cast<const float*>(&value);
#pragma unroll
      for (int k = 0; k < sizeof(value) / sizeof(float); ++k)
        slots[(slot + k) * p_.channels] = parts[k];
    };
    if (block_.part == 0) put(Slots::kD, dD), put(Slots::kBias, dbias);
#pragma unroll
    for (int i = 0; i < kLaneStates; ++i) {
      const int slot = states_.index[i] * Slots::kParts;
      put(Slots::kA + slot, dA_[i]);
      if (kConstant)
        put(Slots::kB + slot, dB_[i]), put(Slots::kC + slot, dC_[i] * kOutputWeight<Number>);
      if (block_.segment == 0) block_.write_state(g_[i], p_.dinitial_state, states_.index[i]);
    }
  }

  const Pass<Number>& pass_;
  const pk_scan_params& p_;
  Shared& shared_;
  const Block<T, Number> block_;
  const int lane_;
  const LaneStates<Number, kConstant> states_;
  const float D_;
  Number g_[kLaneStates];  // Already multiplied by the decay of the step that it came from.
  Number dA_[kLaneStates] = {}, dB_[kLaneStates] = {}, dC_[kLaneStates] = {};
  float dD_ = 0, dbias_ = 0;
};

constexpr int kBackwardResident = 3;

template <typename T, typename Number, bool kConstant>
__global__ __launch_bounds__(kThreads, kConstant ? 1 : kBackwardResident) void scan_backward(
    const Pass<Number> pass) {
  auto& [shared, stages] = SharedMemory<BackwardShared<T, Number>>::get();
  Backward<T, Number, kConstant>(pass, shared).run(stages);
}

}  // namespace pk::scan
