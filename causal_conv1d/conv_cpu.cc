// The convolution on the CPU. A task walks kLanes channels of one batch row through tiles of
// steps; vectors run across the channels.
#include <algorithm>

#include "causal_conv1d/conv_states.h"
#include "causal_conv1d/valid_dtypes.h"
#include "common/cpu/cpu.h"

namespace pk::cpu {
namespace {

constexpr int kLanes = 32, kSteps = 64, kHalo = PK_CONV_MAX_WIDTH - 1;
using Lanes = float[kLanes];

class Strip {
 public:
  Strip(const pk_conv_params& p, int64_t task)
      : p_(p),
        batch_(task / ceil_div(p.channels, kLanes)),
        first_(task % ceil_div(p.channels, kLanes) * kLanes),
        channels_(lesser(kLanes, p.channels - first_)),
        kept_(p.width - 1) {
    for (int k = 0; k < p.width; ++k) load(line(p.weight, 0, channels_, first_, k), weight_[k]);
    load(line(p.bias, 0, channels_, first_), bias_);
  }

  void forward() {
    for (int64_t start = 0; start < p_.length; start += kSteps) {
      const int steps = lesser(kSteps, p_.length - start);
      convolve(start, steps);
      for (int t = 0; t < steps && p_.silu; ++t) {
        for (float& value : value_[t]) value = silu(value);
      }
      store(window(p_.out, start, steps), value_[0], kLanes);
    }
  }

  void backward(float* partials) {
    Lanes sums[PK_CONV_MAX_WIDTH + 1] = {};
    Lanes dy[kSteps + kHalo] = {};
    for (int64_t start = 0; start < p_.length; start += kSteps) {
      // dx also depends on the kept_ outputs that follow the tile.
      const int steps = lesser(kSteps, p_.length - start);
      const int outputs = lesser(steps + kept_, p_.length - start);
      load(window(p_.dout, start, outputs), dy[0], kLanes);
      convolve(start, outputs);
      for (int t = 0; t < outputs && p_.silu; ++t) {
        for (int c = 0; c < kLanes; ++c) dy[t][c] *= silu_slope(value_[t][c]);
      }
      Lanes dx[kHalo + kSteps + kHalo] = {}, tile_sums[PK_CONV_MAX_WIDTH + 1] = {};
      for (int t = 0; t < outputs; ++t) {
        for (int k = 0; k <= kept_; ++k) {
          if (!counts(start + t, k)) continue;
          for (int c = 0; c < kLanes; ++c) dx[t + k][c] += dy[t][c] * weight_[k][c];
          if (t >= steps) continue;
          for (int c = 0; c < kLanes; ++c) tile_sums[k][c] += dy[t][c] * x_[t + k][c];
        }
        if (t >= steps || is_padding(start + t)) continue;
        for (int c = 0; c < kLanes; ++c) tile_sums[p_.width][c] += dy[t][c];
      }
      store(window(p_.dx, start, steps), dx[kept_], kLanes);
      for (int k = 0; k <= p_.width; ++k) {
        for (int c = 0; c < kLanes; ++c) sums[k][c] += tile_sums[k][c];
      }
    }
    for (int k = 0; k <= p_.width; ++k) {
      std::copy_n(sums[k], channels_,
                  partials + (batch_ * (p_.width + 1) + k) * p_.channels + first_);
    }
  }

 private:
  Window window(const pk_tensor& tensor, int64_t start, int64_t steps) const {
    return steps_by_channels(tensor, batch_, first_, channels_, start, steps);
  }

  bool counts(int64_t t, int tap) const { return conv::tap_counts(p_, batch_, t, t - kept_ + tap); }
  bool is_padding(int64_t t) const { return !counts(t, kept_); }

  // Leaves the inputs from step start - kept_ in x_, and the outputs before activation in value_.
  void convolve(int64_t start, int steps) {
    load(start == 0 ? window(p_.initial_states, 0, kept_) : window(p_.x, start - kept_, kept_),
         x_[0], kLanes);
    load(window(p_.x, start, steps), x_[kept_], kLanes);
    for (int t = 0; t < steps; ++t) {
      const bool padding = is_padding(start + t);
      for (int c = 0; c < kLanes; ++c) value_[t][c] = padding ? 0.f : bias_[c];
      for (int k = 0; k <= kept_; ++k) {
        if (!counts(start + t, k)) continue;
        for (int c = 0; c < kLanes; ++c) value_[t][c] += weight_[k][c] * x_[t + k][c];
      }
    }
  }

  const pk_conv_params& p_;
  const int64_t batch_, first_;
  const int channels_, kept_;
  Lanes weight_[PK_CONV_MAX_WIDTH] = {}, bias_ = {};
  Lanes x_[kHalo + kSteps + kHalo] = {}, value_[kSteps + kHalo];
};

template <typename Body>
void for_each_strip(const pk_conv_params& p, const Body& body) {
  const int64_t tasks = p.batch * ceil_div(p.channels, kLanes);
  parallel_for(tasks, worker_count(tasks, 32 * p.batch * p.channels * p.length),
               [&](int64_t task, int) { body(Strip(p, task)); });
}

}  // namespace

PK_EXPORT int pk_conv_forward_cpu(const pk_conv_params* params, pk_launch*) {
  if (!has_valid_dtypes(*params)) return PK_UNSUPPORTED_DTYPE;
  const pk_conv_params& p = *params;
  for_each_strip(p, [](Strip&& strip) { strip.forward(); });
  if (p.final_states.data) {
    for_each(p.batch * p.channels, 32, [&](int64_t row) { conv::write_final_states(p, row); });
  }
  return PK_OK;
}

PK_EXPORT int pk_conv_backward_cpu(const pk_conv_params* params, pk_launch* launch) {
  if (!has_valid_dtypes(*params)) return PK_UNSUPPORTED_DTYPE;
  const pk_conv_params& p = *params;
  const int64_t columns = (p.width + 1) * p.channels;
  Workspace workspace(launch);
  float* partials = workspace.take(p.batch * columns);
  if (!workspace.fits()) return PK_NEEDS_WORKSPACE;

  for_each_strip(p, [&](Strip&& strip) { strip.backward(partials); });
  sum_columns(partials, p.batch, columns,
              [&](int64_t column, float sum) { conv::write_parameter_gradient(p, column, sum); });
  if (p.dinitial_states.data || p.dfinal_states.data) {
    for_each(p.batch * p.channels, 512, [&](int64_t row) { conv::write_state_gradients(p, row); });
  }
  return PK_OK;
}

PK_EXPORT int pk_conv_update_cpu(const pk_conv_update_params* params, pk_launch*) {
  if (!has_valid_dtypes(*params)) return PK_UNSUPPORTED_DTYPE;
  const pk_conv_update_params& p = *params;
  for_each(p.batch * p.channels, 128 * p.length, [&](int64_t row) { conv::update(p, row); });
  return PK_OK;
}

}  // namespace pk::cpu
