// The norms' arithmetic on one pack of neighbouring columns. With n = (v - mean) * invvar and
// g = dy * scale, the backward is
//
//   dv = invvar * (g - mean(g) - n * mean(g * n)), without mean(g) for RMSNorm
//   dscale = sum over rows of dy * n,  dbias = sum over rows of dy
#pragma once

#include "fused_ln/norm_access.cuh"

namespace pk::norm {

struct Statistics {
  float mean, invvar;
};

template <typename K, typename T, int kCount>
__device__ Floats<kCount> with_offset(const Problem& p, const Pack<T, kCount>& scale) {
  Floats<kCount> result = floats(scale);
  if (!K::kPlain) FOR_EACH(i, kCount) result[i] += p.added_to_scale;
  return result;
}

// A line of one column must cancel to 0, but a fused multiply-add leaves the product's rounding.
template <int kCount>
__device__ float less_mean(float value, float mean) {
  return kCount == 1 ? __fsub_rn(value, mean) : value - mean;
}

template <typename K, int kCount = K::kVector>
class ForwardPack {
  using At = Place<K, kCount>;

 public:
  __device__ void load(const Problem& p, const At& at) {
    x_ = at.template load<kX>();
    if (K::kMayAdd && p.residual.data) residual_ = at.template load<kResidual>();
    if (K::is_gated(p)) gate_ = at.template load<kGate>();
  }

  __device__ void load_weights(const At& at, bool aligned) {
    scale_ = at.template load_weights<kScale>(aligned);
    bias_ = at.template load_weights<kBias>(aligned);
  }

  __device__ void share_weights(const ForwardPack& other) {
    scale_ = other.scale_, bias_ = other.bias_;
  }

  // Applies what comes before the norm.
  __device__ void prepare(const Problem& p, const At& at, bool stores_sum = true) {
    if (!K::kFused) return;
    v_ = floats(x_);
    if (K::kMayAdd && p.residual.data) {
      FOR_EACH(i, kCount) v_[i] += residual_[i];
      const auto sum = at.template rounded<kSum>(v_);
      if (stores_sum) at.template store<kSum>(sum);
      v_ = floats(sum);
    }
    if (K::gates_before(p)) FOR_EACH(i, kCount) v_[i] *= silu(gate_[i]);
  }

  __device__ float total() const {
    float sum = input(0);
    FOR_EACH(i, kCount - 1) sum += input(i + 1);
    return sum;
  }

  __device__ float squares_about(float mean) const {
    float sum = 0;
    FOR_EACH(i, kCount) sum += (input(i) - mean) * (input(i) - mean);
    return sum;
  }

  __device__ void store_output(const Problem& p, const At& at, Statistics line) const {
    Floats<kCount> y;
    FOR_EACH(i, kCount) y[i] = less_mean<kCount>(input(i), line.mean) * line.invvar;
    const auto normalized = at.template rounded<kY>(y);
    if (K::kPlain || (!K::gates_after(p) && p.added_to_scale == 0)) {
      return at.template store<kY>(normalized.multiply_add(scale_, bias_));
    }
    const auto scale = with_offset<K>(p, scale_);
    FOR_EACH(i, kCount) y[i] = (K::gates_after(p) ? y[i] : normalized[i]) * scale[i] + bias_[i];
    if (K::gates_after(p)) FOR_EACH(i, kCount) y[i] *= silu(gate_[i]);
    at.template store<kY>(y);
  }

 private:
  // Unpacking again at each use takes half the registers.
  __device__ float input(int i) const { return K::kFused ? v_[i] : x_[i]; }

  Values<K, kX, kCount> x_, gate_;
  Values<K, kResidual, kCount> residual_;
  Values<K, kScale, kCount> scale_, bias_;
  Floats<kCount> v_;
};

template <int kCount>
struct WeightSums {
  // Into a line of partials.
  __device__ void store(const Problem& p, float* to, bool aligned) const {
    const auto put = [&](const Floats<kCount>& sums, float* first) {
      if (aligned) return Pack<float, kCount>::rounded(sums.values).store(first);
      FOR_EACH(i, kCount) first[i] = sums[i];
    };
    put(dscale, to);
    if (p.dbias.data) put(dbias, to + p.width);
  }

  Floats<kCount> dscale, dbias;
};

// A `Source` has load<kId>() for the inputs, like a Place.
template <typename K, int kCount = K::kVector>
class BackwardPack {
  using At = Place<K, kCount>;

 public:
  template <typename Source>
  __device__ void load(const Problem& p, const Source& source, Values<K, kScale, kCount> scale,
                       Statistics line) {
    n_ = floats(source.template load<kSaved>());
    dnormed_ = dy_ = floats(source.template load<kDy>());
    scale_ = with_offset<K>(p, scale);
    if (K::is_gated(p)) {
      gate_ = floats(source.template load<kGate>());
      FOR_EACH(i, kCount) sigmoid_[i] = sigmoid(gate_[i]);
      if (K::gates_before(p)) {
        FOR_EACH(i, kCount) n_[i] *= gate_[i] * sigmoid_[i];
      } else {
        FOR_EACH(i, kCount) dnormed_[i] *= gate_[i] * sigmoid_[i];
      }
    }
    FOR_EACH(i, kCount) {
      n_[i] = less_mean<kCount>(n_[i], line.mean) * line.invvar;
      g_[i] = dnormed_[i] * scale_[i];
    }
  }

  // Adds to the line's sums of g and of g * n.
  __device__ void add_to_line(float (&sums)[2]) const {
    FOR_EACH(i, kCount) sums[0] += g_[i], sums[1] += g_[i] * n_[i];
  }

  // What does not depend on the line's sums.
  __device__ void start_gradients(const Problem& p, const At& at, bool aligned_weights,
                                  WeightSums<kCount>& sums) const {
    FOR_EACH(i, kCount) sums.dscale[i] += dnormed_[i] * n_[i], sums.dbias[i] += dnormed_[i];
    if (!K::gates_after(p)) return;
    const auto bias = at.template load_weights<kBias>(aligned_weights);
    Floats<kCount> dgate;
    FOR_EACH(i, kCount)
    dgate[i] = dy_[i] * (n_[i] * scale_[i] + bias[i]) * silu_slope(gate_[i], sigmoid_[i]);
    at.template store<kDgate>(dgate);
  }

  // Takes only g and either n or the sigmoid from before, to keep little while the sums are taken.
  template <typename Source>
  __device__ void finish_gradients(const Problem& p, const At& at, const Source& source,
                                   Statistics line, const float (&sums)[2]) const {
    const float per_sum = -line.invvar * p.per_width;
    const float shift = p.centered ? sums[0] * per_sum : 0.f, per_n = sums[1] * per_sum;
    const auto dv = [&](int i, float n) {
      if (kCount == 1 && p.centered)
        return less_mean<1>(g_[i], sums[0] * p.per_width) * line.invvar + n * per_n;
      return g_[i] * line.invvar + (n * per_n + shift);
    };
    Floats<kCount> dx;
    if (!K::gates_before(p)) {
      FOR_EACH(i, kCount) dx[i] = dv(i, n_[i]);
    } else {
      auto x = source.template load<kSaved>();
      auto gate = source.template load<kGate>();
      x.keep_packed(), gate.keep_packed();
      Floats<kCount> dgate;
      FOR_EACH(i, kCount) {
        const float factor = gate[i] * sigmoid_[i];
        const float gradient = dv(i, less_mean<kCount>(x[i] * factor, line.mean) * line.invvar);
        dx[i] = gradient * factor;
        dgate[i] = gradient * x[i] * silu_slope(gate[i], sigmoid_[i]);
      }
      at.template store<kDgate>(dgate);
    }
    if (K::kMayAdd && p.dsum.data) {
      const auto dsum = source.template load<kDsum>();
      FOR_EACH(i, kCount) dx[i] += dsum[i];
    }
    at.template store<kDx>(dx);
    if (K::kMayAdd && p.dresidual.data) at.template store<kDresidual>(dx);
  }

 private:
  Floats<kCount> n_, g_, sigmoid_, scale_, gate_, dy_, dnormed_;
};

}  // namespace pk::norm
