// The scan on the CPU. A task walks kLanes channels of one batch row through tiles of kSteps
// steps, one state at a time; vectors run across the channels.
//
// The backward first scans forward to keep h at the start of each tile, then takes the tiles last
// to first. With a_t = exp(dt_t * A) and g_t = dL/dh_t = dy_t * C_t + a_{t+1} * g_{t+1}:
//
//   w_t = g_t * a_t * h_{t-1}   dA = sum of w_t * dt_t   ddt_t = sum of w_t * A + u_t * g_t * B_t
//   dB_t = g_t * dt_t * u_t     dC_t = dy_t * h_t        du_t = sum of dt_t * g_t * B_t + D * dy_t
#include <algorithm>

#include "common/cpu/cpu.h"
#include "selective_scan/scan_numbers.h"
#include "selective_scan/valid_dtypes.h"

namespace pk::scan {
namespace {

constexpr int kLanes = 32, kSteps = 32;
static_assert(PK_SCAN_CHUNK % kSteps == 0);

template <typename Number>
using Lanes = Number[kLanes];
using Tile = Lanes<float>[kSteps];

#define FOR_LANES(c) _Pragma("omp simd") for (int c = 0; c < kLanes; ++c)

template <typename Number>
Number sum_of(Lanes<Number>& values) {
  for (int c = 0; c < kLanes / 2; ++c) values[c] += values[c + kLanes / 2];
  for (int c = 0; c < kLanes / 4; ++c) values[c] += values[c + kLanes / 4];
  for (int c = 0; c < kLanes / 8; ++c) values[c] += values[c + kLanes / 8];
  return (values[0] + values[1]) + (values[2] + values[3]);
}

// What a task keeps for each state.
template <typename Number>
struct StateLanes {
  Lanes<Number> rate, B, C, h, total_decay;
  Lanes<Number> g, dA, dB, dC;
};

// Sums that several tasks contribute to, for a later pass to add in a fixed order.
template <typename Number>
struct Partials {
  Number *dB_steps, *dC_steps;  // (batch, groups, strips, states, length)
  Number *dA, *dB, *dC;         // (batch, channels, states)
  float *dD, *dbias;            // (batch, channels)
};

int64_t strips_per_group(const pk_scan_params& p) {
  return ceil_div(p.channels / p.groups, kLanes);
}

template <typename Number>
class Strip {
 public:
  Strip(const pk_scan_params& p, int64_t task, StateLanes<Number>* states)
      : p_(p), task_(task), tiles_(ceil_div(p.length, kSteps)), states_(states) {
    const int64_t strips = strips_per_group(p), per_group = p.channels / p.groups;
    batch_ = task / strips / p.groups;
    group_ = task / strips % p.groups;
    first_ = group_ * per_group + task % strips * kLanes;
    channels_ = lesser(kLanes, (group_ + 1) * per_group - first_);
    cpu::load(cpu::line(p.D, 0, channels_, first_), D_);
    cpu::load(cpu::line(p.delta_bias, 0, channels_, first_), bias_);
    std::fill_n(states, p.states, StateLanes<Number>{});
    for_each_state([&](StateLanes<Number>& state, int64_t n, int c) {
      state.rate[c] = read_number<Number>(p.A, first_ + c, n) * kLog2E;
      state.B[c] = channel_factor<Number>(p.B, p.B_constant, first_ + c, n);
      state.C[c] = channel_factor<Number>(p.C, p.C_constant, first_ + c, n) * kOutputWeight<Number>;
      state.h[c] = read_number<Number>(p.initial_state, batch_, first_ + c, n);
      state.g[c] = read_number<Number>(p.dlast_state, batch_, first_ + c, n);
      state.total_decay[c] = Number{1.f};
    });
  }

  void forward() {
    for (int64_t tile = 0; tile < tiles_; ++tile) {
      load_tile(tile);
      for (int64_t n = 0; n < p_.states; ++n) advance(n, states_[n].h);
      store(p_.ungated, y_);
      load(p_.z, z_);
      store_output();
      const int64_t done = tile * kSteps + steps_;
      if (!p_.chunk_states.data || (done % PK_SCAN_CHUNK != 0 && done != p_.length)) continue;
      for_each_state([&](StateLanes<Number>& state, int64_t n, int c) {
        const int64_t chunk = (done - 1) / PK_SCAN_CHUNK;
        write_number(state.total_decay[c], p_.chunk_states, batch_, first_ + c, chunk, 2 * n);
        write_number(state.h[c], p_.chunk_states, batch_, first_ + c, chunk, 2 * n + 1);
      });
    }
    for_each_state([&](StateLanes<Number>& state, int64_t n, int c) {
      write_number(state.h[c], p_.last_state, batch_, first_ + c, n);
    });
  }

  // `starts` has room for (tiles, states) lanes.
  void backward(Lanes<Number>* starts, const Partials<Number>& partials) {
    for (int64_t tile = 0; tile < tiles_; ++tile) {
      load_tile(tile);
      for (int64_t n = 0; n < p_.states; ++n) {
        std::copy_n(states_[n].h, kLanes, starts[tile * p_.states + n]);
        if (tile + 1 < tiles_) advance(n, states_[n].h);
      }
    }
    for (int64_t tile = tiles_ - 1; tile >= 0; --tile) {
      load_tile(tile);
      load_output_gradient();
      for (int64_t n = 0; n < p_.states; ++n) {
        advance(n, starts[tile * p_.states + n]);
        retreat(n, partials);
      }
      store_input_gradients();
    }
    for_each_state([&](StateLanes<Number>& state, int64_t n, int c) {
      const int64_t at = (batch_ * p_.channels + first_ + c) * p_.states + n;
      partials.dA[at] = state.dA[c];
      partials.dB[at] = state.dB[c];
      partials.dC[at] = state.dC[c];
      write_number(state.g[c], p_.dinitial_state, batch_, first_ + c, n);
    });
    std::copy_n(dD_, channels_, partials.dD + batch_ * p_.channels + first_);
    std::copy_n(dbias_, channels_, partials.dbias + batch_ * p_.channels + first_);
  }

 private:
  template <typename Visit>
  void for_each_state(const Visit& visit) {
    for (int64_t n = 0; n < p_.states; ++n) {
      for (int c = 0; c < channels_; ++c) visit(states_[n], n, c);
    }
  }

  int64_t step_at(int t) const { return p_.reverse ? start_ - t : start_ + t; }

  cpu::Window window(const pk_tensor& tensor) const {
    return cpu::steps_by_channels(tensor, batch_, first_, channels_, start_, steps_,
                                  p_.reverse ? -1 : 1);
  }
  void load(const pk_tensor& from, Tile& to) { cpu::load(window(from), to[0], kLanes); }
  void store(const pk_tensor& to, const Tile& from) { cpu::store(window(to), from[0], kLanes); }

  void load_tile(int64_t tile) {
    start_ = p_.reverse ? p_.length - 1 - tile * kSteps : tile * kSteps;
    steps_ = lesser(kSteps, p_.length - tile * kSteps);
    load(p_.u, u_);
    load(p_.delta, delta_);
    for (int t = 0; t < steps_; ++t) {
      restarts_[t] = restarts_at(p_, batch_, step_at(t));
      FOR_LANES(c) dt_[t][c] = delta_[t][c] + bias_[c];
      if (p_.delta_softplus) FOR_LANES(c) dt_[t][c] = softplus(dt_[t][c]);
      FOR_LANES(c) y_[t][c] = D_[c] * u_[t][c];
    }
  }

  const Lanes<Number>& state_before(int t) const { return restarts_[t] ? kZeros : h_[t]; }

  // Takes h through the tile for state n, adding to y_ and leaving the history in a_ and h_.
  void advance(int64_t n, Lanes<Number>& h) {
    StateLanes<Number>& state = states_[n];
    std::copy_n(h, kLanes, h_[0]);
    for (int t = 0; t < steps_; ++t) {
      const Number B = B_[t] =
          step_factor<Number>(p_.B, p_.B_constant, batch_, group_, n, step_at(t));
      const Number C = C_[t] =
          step_factor<Number>(p_.C, p_.C_constant, batch_, group_, n, step_at(t));
      const Lanes<Number>& before = state_before(t);
      FOR_LANES(c) {
        a_[t][c] = decay(state.rate[c], dt_[t][c]);
        h_[t + 1][c] = a_[t][c] * before[c] + B * state.B[c] * (dt_[t][c] * u_[t][c]);
        y_[t][c] += real_product(C * state.C[c], h_[t + 1][c]);
      }
      if (p_.chunk_states.data) FOR_LANES(c) state.total_decay[c] = state.total_decay[c] * a_[t][c];
      if (restarts_[t]) std::fill_n(state.total_decay, kLanes, Number{});
    }
    std::copy_n(h_[steps_], kLanes, h);
  }

  void store_output() {
    for (int t = 0; t < steps_ && p_.z.data; ++t) FOR_LANES(c) y_[t][c] *= silu(z_[t][c]);
    store(p_.out, y_);
  }

  void load_output_gradient() {
    load(p_.dout, dout_);
    load(p_.z, z_);
    for (int t = 0; t < steps_; ++t) {
      FOR_LANES(c) {
        dy_[t][c] = dout_[t][c];
        ddt_[t][c] = gB_[t][c] = 0;
      }
      if (p_.z.data) FOR_LANES(c) dy_[t][c] *= silu(z_[t][c]);
    }
  }

  // Takes g back through the tile for state n, using the history that advance left.
  void retreat(int64_t n, const Partials<Number>& partials) {
    StateLanes<Number>& state = states_[n];
    Lanes<Number> dA = {}, dB, dC;
    for (int t = steps_ - 1; t >= 0; --t) {
      const Number B = B_[t], C = C_[t];
      const bool restarts = restarts_[t];
      const Lanes<Number>& before = state_before(t);
      FOR_LANES(c) {
        const Number g = state.g[c] + conjugate(C * state.C[c]) * dy_[t][c];
        state.g[c] = restarts ? Number{} : g * conjugate(a_[t][c]);
        const Number w = state.g[c] * conjugate(before[c]);
        dA[c] += w * dt_[t][c];
        ddt_[t][c] += real_product(w, conjugate(state.rate[c]));
        gB_[t][c] += real_product(g, conjugate(B * state.B[c]));
        dB[c] = g * (dt_[t][c] * u_[t][c]);
        dC[c] = conjugate(h_[t + 1][c]) * (dy_[t][c] * kOutputWeight<Number>);
      }
      const int64_t at = (task_ * p_.states + n) * p_.length + step_at(t);
      collect(dB, p_.B_constant, state.dB, partials.dB_steps + at);
      collect(dC, p_.C_constant, state.dC, partials.dC_steps + at);
    }
    FOR_LANES(c) state.dA[c] += dA[c];
  }

  // A constant's gradient is summed over steps, a per-step one's over channels.
  static void collect(Lanes<Number>& terms, bool constant, Lanes<Number>& totals, Number* step) {
    if (constant) {
      FOR_LANES(c) totals[c] += terms[c];
    } else {
      *step = sum_of(terms);
    }
  }

  // Overwrites gB_ with du, ddt_ with ddelta and dy_ with dz.
  void store_input_gradients() {
    Lanes<float> dD = {}, dbias = {};
    for (int t = 0; t < steps_; ++t) {
      FOR_LANES(c) {
        ddt_[t][c] = ddt_[t][c] * kLn2 + gB_[t][c] * u_[t][c];
        gB_[t][c] = gB_[t][c] * dt_[t][c] + D_[c] * dy_[t][c];
        dD[c] += dy_[t][c] * u_[t][c];
      }
      if (p_.delta_softplus) FOR_LANES(c) ddt_[t][c] *= sigmoid(delta_[t][c] + bias_[c]);
      FOR_LANES(c) dbias[c] += ddt_[t][c];
      if (p_.z.data) FOR_LANES(c) dy_[t][c] = dout_[t][c] * y_[t][c] * silu_slope(z_[t][c]);
    }
    FOR_LANES(c) {
      dD_[c] += dD[c];
      dbias_[c] += dbias[c];
    }
    store(p_.du, gB_);
    store(p_.ddelta, ddt_);
    store(p_.dz, dy_);
    if (p_.out.data) store_output();
  }

  static constexpr Lanes<Number> kZeros = {};
  const pk_scan_params& p_;
  const int64_t task_, tiles_;
  StateLanes<Number>* const states_;
  int64_t batch_, group_, first_, start_ = 0;
  int channels_, steps_ = 0;
  // Lanes past the last channel stay zero in the loaded tiles, and so add nothing to any sum.
  Lanes<float> D_ = {}, bias_ = {}, dD_ = {}, dbias_ = {};
  Tile u_ = {}, delta_ = {}, z_ = {}, dout_ = {};
  Tile dt_, y_, dy_, ddt_, gB_;
  Lanes<Number> a_[kSteps], h_[kSteps + 1];
  Number B_[kSteps], C_[kSteps];
  bool restarts_[kSteps];
};

struct Tasks {
  explicit Tasks(const pk_scan_params& p)
      : count(p.batch * p.groups * strips_per_group(p)),
        workers(cpu::worker_count(count, 16 * p.batch * p.channels * p.length * p.states)) {}
  int64_t count;
  int workers;
};

template <typename Number>
Number strided_sum(const Number* first, int64_t count, int64_t stride) {
  Number sum{};
  for (int64_t i = 0; i < count; ++i) sum += first[i * stride];
  return sum;
}

template <typename Number>
void add_partials(const pk_scan_params& p, const Partials<Number>& partials) {
  const int64_t parameters = p.channels * p.states;
  cpu::for_each(parameters, 8 * p.batch, [&](int64_t i) {
    const int64_t c = i / p.states, n = i % p.states;
    write_number(strided_sum(partials.dA + i, p.batch, parameters), p.dA, c, n);
    if (p.B_constant) write_number(strided_sum(partials.dB + i, p.batch, parameters), p.dB, c, n);
    if (p.C_constant) write_number(strided_sum(partials.dC + i, p.batch, parameters), p.dC, c, n);
    if (n > 0) return;
    write(strided_sum(partials.dD + c, p.batch, p.channels), p.dD, c);
    write(strided_sum(partials.dbias + c, p.batch, p.channels), p.ddelta_bias, c);
  });
  const int64_t strips = strips_per_group(p), per_strip = p.states * p.length;
  cpu::for_each(p.batch * p.groups * per_strip, 64 + 2 * strips, [&](int64_t i) {
    const int64_t row = i / per_strip, within = i % per_strip;
    const auto add = [&](const Number* steps, const pk_tensor& gradient) {
      write_step(strided_sum(steps + row * strips * per_strip + within, strips, per_strip),
                 gradient, row / p.groups, row % p.groups, within / p.length, within % p.length);
    };
    if (!p.B_constant) add(partials.dB_steps, p.dB);
    if (!p.C_constant) add(partials.dC_steps, p.dC);
  });
}

}  // namespace

PK_EXPORT int pk_scan_forward_cpu(const pk_scan_params* params, pk_launch* launch) {
  if (!has_valid_dtypes(*params)) return PK_UNSUPPORTED_DTYPE;
  const pk_scan_params& p = *params;
  return dispatch_number(p, [&](auto number) {
    using Number = decltype(number);
    const Tasks tasks(p);
    Workspace workspace(launch);
    auto* states = workspace.take<StateLanes<Number>>(tasks.workers * p.states);
    if (!workspace.fits()) return PK_NEEDS_WORKSPACE;
    cpu::parallel_for(tasks.count, tasks.workers, [&](int64_t task, int worker) {
      Strip<Number>(p, task, states + worker * p.states).forward();
    });
    return PK_OK;
  });
}

PK_EXPORT int pk_scan_backward_cpu(const pk_scan_params* params, pk_launch* launch) {
  if (!has_valid_dtypes(*params)) return PK_UNSUPPORTED_DTYPE;
  const pk_scan_params& p = *params;
  return dispatch_number(p, [&](auto number) {
    using Number = decltype(number);
    const Tasks tasks(p);
    const int64_t starts_each = ceil_div(p.length, kSteps) * p.states;
    const int64_t steps = tasks.count * p.states * p.length, rows = p.batch * p.channels;
    Workspace workspace(launch);
    auto* states = workspace.take<StateLanes<Number>>(tasks.workers * p.states);
    auto* starts = workspace.take<Lanes<Number>>(tasks.workers * starts_each);
    const Partials<Number> partials{workspace.take<Number>(p.B_constant ? 0 : steps),
                                    workspace.take<Number>(p.C_constant ? 0 : steps),
                                    workspace.take<Number>(rows * p.states),
                                    workspace.take<Number>(rows * p.states),
                                    workspace.take<Number>(rows * p.states),
                                    workspace.take(rows),
                                    workspace.take(rows)};
    if (!workspace.fits()) return PK_NEEDS_WORKSPACE;
    cpu::parallel_for(tasks.count, tasks.workers, [&](int64_t task, int worker) {
      Strip<Number>(p, task, states + worker * p.states)
          .backward(starts + worker * starts_each, partials);
    });
    add_partials(p, partials);
    return PK_OK;
  });
}

}  // namespace pk::scan
