// One lane's share of the recurrence: four states of one channel.
//
// Shared memory serves a 16-byte read at double rate if lanes one or two apart read the same
// address. So lane bit 0 picks a channel (same B and C), and bit 1 a part of the states (same dt).
// Bits 2 and 3 pick the rest of the channel, and bit 4 the rest of the part.
#pragma once

#include <cfloat>

#include "selective_scan/scan_block.cuh"

#define FOR_LANE_STATES(i) _Pragma("unroll") for (int i = 0; i < kLaneStates; ++i)

namespace pk::scan {

// Rare inside the loop over tiles; inlined, their addresses would take registers from it.
template <typename Number>
__device__ __noinline__ Number read_state(const pk_tensor& tensor, unsigned b, int64_t c, int n) {
  return read_number<Number>(tensor, b, c, n);
}

template <typename Number>
__device__ __noinline__ void write_state(Number value, const pk_tensor& tensor, unsigned b,
                                         int64_t c, int i, int j = 0) {
  write_number(value, tensor, b, c, i, j);
}

// With kRotated, the four lanes that differ in bits 2 and 3 each start from a different one of
// their part's states. States that do not exist stay zero.
template <typename T, typename Number, Form kForm, bool kRotated = false>
class LaneStates {
  static constexpr bool kConstant = kForm == Form::kConstant;

 public:
  __device__ explicit LaneStates(const Block<T, Number, kForm>& block)
      : block_(block),
        pass_(block.pass),
        quads_(cuda::keep_in_register(StepValues::quad_offset(strip_channel()))),
        pairs_(cuda::keep_in_register(StepValues::pair_offset(strip_channel(), part()))) {
    const pk_scan_params& p = pass_.p;
    FOR_LANE_STATES(i) {
      rows_[i] = kRotated || i == 0 ? cuda::keep_in_register(index(i) * sizeof(Four<Number>))
                                    : rows_[0] + i * sizeof(Four<Number>);
      B_factor_[i] = C_factor_[i] = Number{};
      rate[i] = Number{-1e-30f};  // Decays by 1, as 0 would, but an infinite dt gives no NaN.
      if (!exists(i)) continue;
      rate[i] = read_number<Number>(p.A, channel(), state(i)) * kLog2E;
      // Steps past the end have a dt of 0, which must not meet an infinity.
      float& real = reinterpret_cast<float&>(rate[i]);
      if (real < -FLT_MAX) real = -FLT_MAX;
      if (kConstant) B_factor_[i] = channel_factor<Number>(p.B, p.B_constant, channel(), state(i));
      if (kConstant) C_factor_[i] = channel_factor<Number>(p.C, p.C_constant, channel(), state(i));
    }
  }

  __device__ static unsigned part() { return (threadIdx.x >> 1 & 1) | (threadIdx.x >> 3 & 2); }
  __device__ static unsigned strip_channel() {
    return threadIdx.x / cuda::kWarp * 8 + ((threadIdx.x & 1) | (threadIdx.x >> 1 & 6));
  }
  // Within the slice.
  __device__ static unsigned index(int i) {
    return part() * kLaneStates + (i + (kRotated ? threadIdx.x >> 2 : 0)) % kLaneStates;
  }

  __device__ bool active() const { return block_.kPlain || strip_channel() < block_.channels; }
  __device__ int64_t channel() const { return block_.first_channel + strip_channel(); }
  __device__ int state(int i) const { return pass_.first_state + index(i); }
  __device__ bool exists(int i) const { return active() && state(i) < pass_.p.states; }

  __device__ Number read(const pk_tensor& tensor, int i) const {
    return tensor.data && exists(i) ? read_state<Number>(tensor, block_.batch, channel(), state(i))
                                    : Number{};
  }

  __device__ void write(Number value, const pk_tensor& tensor, int i) const {
    if (tensor.data && exists(i)) write_state(value, tensor, block_.batch, channel(), state(i));
  }

  __device__ Summary<Number>& summary(int segment, int i) const {
    const int64_t row = (segment * pass_.p.batch + block_.batch) * pass_.p.channels + channel();
    return pass_.summaries[row * kSliceStates + index(i)];
  }

  // This lane's state i among 16 for each of the strip's channels.
  __device__ Number& in_checkpoint(Number* strip, int i) const {
    return at_byte<Number>(strip, quads_ * sizeof(Number) + rows_[i] / kQuadSteps);
  }

  __device__ Four<float> steps(StepValues& values, int quad) const {
    return values.quad(quad, quads_);
  }
  __device__ Four<Number> B(Quad<Number>& quad, int i) const {
    return scaled(quad.B, i, B_factor_[i]);
  }
  __device__ Four<Number> C(Quad<Number>& quad, int i) const {
    return scaled(quad.C, i, C_factor_[i]);
  }

  __device__ static unsigned restarts(const Quad<Number>& quad) {
    return kForm == Form::kPlain ? 0 : quad.restarts;
  }

  __device__ Four<Number> decays(Four<float> dt, int i) const {
    Four<Number> result;
#pragma unroll
    for (int t = 0; t < kQuadSteps; ++t) result[t] = decay(rate[i], dt[t]);
    return result;
  }

  // Takes h through a quad of the tile and, if y is given, adds this lane's share of the outputs.
  template <typename Stage, typename Shared>
  __device__ void advance(Stage& stage, Shared& shared, int quad, Four<Number>& h,
                          float* y = nullptr) const {
    const Four<float> dt = steps(shared.dt, quad), dtu = steps(shared.dtu, quad);
    const unsigned restarting = restarts(stage.quads[quad]);
    FOR_LANE_STATES(i) {
      const Four<Number> a = decays(dt, i), b = B(stage.quads[quad], i);
      const Four<Number> c = y ? C(stage.quads[quad], i) : Four<Number>{};
#pragma unroll
      for (int t = 0; t < kQuadSteps; ++t) {
        const Number input = b[t] * dtu[t];
        h[i] = restarting >> t & 1 ? input : multiply_add(a[t], h[i], input);
        if (y) y[t] += real_product(c[t], h[i]);
      }
    }
  }

  // Sums an octet's values over the channel's four lanes; each lane gets one pair of steps.
  __device__ static float2 sum_over_parts(const float (&steps)[kOctetSteps]) {
    const auto trade = [](float low, float high, int distance) {
      const bool keeps_high = threadIdx.x & distance;
      return (keeps_high ? high : low) +
             __shfl_xor_sync(cuda::kAllLanes, keeps_high ? low : high, distance);
    };
    const auto sum = [&](int t) {
      return trade(trade(steps[t], steps[t + 4], 16), trade(steps[t + 2], steps[t + 6], 16), 2);
    };
    return {sum(0), sum(1)};
  }

  __device__ float2& own_pair(StepValues& values, int octet) const {
    return values.pair(octet, pairs_);
  }

  // Multiplies `total` by each state's product of decays over a tile, and says whether a sequence
  // starts in it.
  __device__ bool accumulate_decay(StepValues& shared_dt, const Quad<Number>* quads,
                                   Number* total) const {
    OwnValues dt;
    shared_dt.read(pairs_, dt);
    float elapsed = 0;
    FOR_OWN_STEPS(i) elapsed += dt[i];
    for (const int distance : {2, 16})
      elapsed += __shfl_xor_sync(cuda::kAllLanes, elapsed, distance);
    const bool restarted = kForm != Form::kPlain &&
                           __any_sync(cuda::kAllLanes, restarts(quads[threadIdx.x % kTileQuads]));
    FOR_LANE_STATES(i) total[i] = restarted ? Number{} : total[i] * decay(rate[i], elapsed);
    return restarted;
  }

  Number rate[kLaneStates];  // A * log2(e)

 private:
  __device__ Four<Number> scaled(Four<Number>* rows, int i, Number factor) const {
    Four<Number> result = at_byte<Four<Number>>(rows, rows_[i]);
#pragma unroll
    for (int t = 0; t < kQuadSteps && kConstant; ++t) result[t] = result[t] * factor;
    return result;
  }

  const Block<T, Number, kForm>& block_;
  const Pass<Number>& pass_;
  const unsigned quads_, pairs_;  // Offsets into StepValues.
  unsigned rows_[kLaneStates];    // Offsets into a Quad's B and C.
  Number B_factor_[kLaneStates], C_factor_[kLaneStates];
};

}  // namespace pk::scan
