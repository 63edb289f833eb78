// The forward (scan.h) in one launch, for a prompt: few channels, or few steps.
//
// A block takes its channels through the length, a window at a time. A channel has kLanes lanes
// with 8 steps each. For each state, a lane finds what its steps do to it, the lanes scan that, and
// each goes through its steps again from the true state.
#include <cfloat>

#include "selective_scan/scan_segments.cuh"

namespace pk::scan {
namespace {

using namespace pk::cuda;

constexpr int kBlockThreads = 256, kOwn = 8, kStatesAtOnce = 4;

// A (batch, group, row, step) tensor, whose rows are channels or states.
struct Matrix {
  void* data;
  int64_t batch_stride, group_stride, row_stride, step_stride;
  bool by_rows, by_vectors;  // Whether the rows are the denser axis, and that can be packed.
};

struct Prompt {
  Matrix u, delta, z, B, C, out;
  pk_tensor A, D, delta_bias, initial_state, last_state;
  float* checkpoints;
  int channels, group_channels, length, states;
  bool uses_softplus;
};

template <typename T>
__device__ __noinline__ Pack<T, kOwn> gather(const T* from, int count, int64_t stride) {
  return Pack<T, kOwn>::gather(from, [&](int i) { return i < count; }, stride);
}

// A matrix's window in shared memory. It moves in runs of 8 elements along the denser axis.
template <typename T, int kRows, int kSteps>
struct alignas(16) Panel {
  using Values = Pack<T, kOwn>;
  static constexpr int kRuns = kRows * kSteps / kOwn, kEach = ceil_div(kRuns, kBlockThreads);
  static constexpr int kPitch = kSteps + kOwn;  // Against bank conflicts.
  T values[kRows][kPitch];

  // The window's first element, and how many of its rows and steps exist.
  struct Place {
    T* first;
    int rows, steps;
  };

  struct Run {
    int row, step;

    __device__ Run(const Matrix& m, int turn) {
      const unsigned index = turn * kBlockThreads + threadIdx.x;
      row = m.by_rows ? index / kSteps * kOwn : index / (kSteps / kOwn);
      step = m.by_rows ? index % kSteps : index % (kSteps / kOwn) * kOwn;
      // Two lanes then fill a sector of memory.
      if (m.by_rows && kRows > kOwn)
        row = (index / (2 * kSteps) * 2 + index % 2) * kOwn, step = index / 2 % kSteps;
    }

    __device__ int count(const Matrix& m, Place at) const {
      if (!m.data || row >= at.rows || step >= at.steps) return 0;
      return min(kOwn, m.by_rows ? at.rows - row : at.steps - step);
    }
    __device__ T* in(const Matrix& m, Place at) const {
      return at.first + row * m.row_stride + step * m.step_stride;
    }
  };

  __device__ static void load(Values (&to)[kEach], const Matrix& m, Place at) {
#pragma unroll
    for (int turn = 0; turn < kEach; ++turn) {
      const Run run(m, turn);
      const int count = run.count(m, at);
      to[turn] = count == kOwn && m.by_vectors ? Values::load(run.in(m, at))
                 : count ? gather(run.in(m, at), count, m.by_rows ? m.row_stride : m.step_stride)
                         : Values{};
    }
  }

  __device__ void fill(const Values (&from)[kEach], const Matrix& m) {
#pragma unroll
    for (int turn = 0; turn < kEach; ++turn) {
      const Run run(m, turn);
      if (kRuns < kBlockThreads && threadIdx.x >= kRuns) return;
      if (!m.by_rows) steps(run.row, run.step) = from[turn];
#pragma unroll
      for (int i = 0; m.by_rows && i < kOwn; ++i)
        values[run.row + i][run.step] = from[turn].element(i);
    }
  }

  __device__ void store(const Matrix& m, Place at) const {
    const Run run(m, 0);
    const T* from = &values[run.row][run.step];
    const int count = run.count(m, at);
    if (count == kOwn && m.by_vectors) {
      const auto all = [](int) { return true; };
      return (m.by_rows ? Values::gather(from, all, kPitch) : Values::load(from))
          .store(run.in(m, at));
    }
#pragma unroll 1
    for (int i = 0; i < count; ++i)
      run.in(m, at)[i * (m.by_rows ? m.row_stride : m.step_stride)] =
          from[i * (m.by_rows ? kPitch : 1)];
  }

  __device__ Values& steps(int row, int first) {
    return reinterpret_cast<Values&>(values[row][first]);
  }
};

template <typename T, int kLanes>
class PromptBlock {
  static constexpr int kChannels = kBlockThreads / kLanes, kWindow = kLanes * kOwn;
  static constexpr int kTiles = kWindow / kTileSteps, kTileLanes = kTileSteps / kOwn;
  using OfChannels = Panel<T, kChannels, kWindow>;
  using OfStates = Panel<T, kSliceStates, kWindow>;
  using Some = Pack<float, kStatesAtOnce>;
  using States = float[kChannels][kSliceStates + kStatesAtOnce];  // Against bank conflicts.

 public:
  struct Shared {
    OfChannels u, delta, z;
    OfStates B, C;
    alignas(16) States rates;
    struct alignas(16) {
      States states;
      float against_bank_conflicts[4];
    } ends[2][kTiles];  // After each tile of this window, and of the last.
  };

  __device__ PromptBlock(const Prompt& p, Shared& s)
      : p(p),
        s(s),
        batch(blockIdx.x / unsigned(p.channels / kChannels)),
        first_channel(blockIdx.x * kChannels - batch * p.channels),
        group(first_channel / unsigned(p.group_channels)),
        row(threadIdx.x / kLanes),
        part(threadIdx.x % kLanes) {}

  __device__ void run() {
    const int channel = first_channel + row;
    Pack<T, kOwn> u[1], delta[1], z[1], B[OfStates::kEach], C[OfStates::kEach];
    const auto load = [&](int first) {
      OfChannels::load(u, p.u, of_channels(p.u, first));
      OfChannels::load(delta, p.delta, of_channels(p.delta, first));
      OfChannels::load(z, p.z, of_channels(p.z, first));
      OfStates::load(B, p.B, of_states(p.B, first)), OfStates::load(C, p.C, of_states(p.C, first));
    };
    load(0);
    // Different lanes, so that they wait for memory together.
    const float own = read_or_zero(part == 0 ? p.D : part == 1 ? p.delta_bias : p.A, channel);
    const float D = __shfl_sync(kAllLanes, own, 0, kLanes);
    const float bias = __shfl_sync(kAllLanes, own, 1, kLanes);
#pragma unroll 1
    for (int n = part; n < kSliceStates; n += kLanes) {
      // Without a state, it decays by 1, as 0 would, but an infinite dt gives no NaN.
      const float rate = n < p.states ? read(p.A, channel, n) * kLog2E : -1e-30f;
      // Steps past the end have a dt of 0, which must not meet an infinity.
      s.rates[row][n] = rate < -FLT_MAX ? -FLT_MAX : rate;
      last_states(1)[n] = n < p.states ? read_or_zero(p.initial_state, batch, channel, n) : 0;
    }
    int parity = 1;
    for (int first = 0; first < p.length; first += kWindow) {
      s.u.fill(u, p.u), s.delta.fill(delta, p.delta), s.z.fill(z, p.z);
      s.B.fill(B, p.B), s.C.fill(C, p.C);
      __syncthreads();
      if (first + kWindow < p.length) load(first + kWindow);
      scan_window(p.length - first, parity ^= 1, D, bias);
      __syncthreads();
      s.u.store(p.out, of_channels(p.out, first)), save_checkpoints(first, parity);
      __syncthreads();
    }
#pragma unroll 1
    for (int n = part; p.last_state.data && n < p.states; n += kLanes)
      write(last_states(parity)[n], p.last_state, batch, channel, n);
  }

 private:
  __device__ T* window_in(const Matrix& m, int first) const {
    return static_cast<T*>(m.data) + batch * m.batch_stride + first * m.step_stride;
  }
  __device__ typename OfChannels::Place of_channels(const Matrix& m, int first) const {
    return {window_in(m, first) + first_channel * m.row_stride, kChannels, p.length - first};
  }
  __device__ typename OfStates::Place of_states(const Matrix& m, int first) const {
    return {window_in(m, first) + group * m.group_stride, p.states, p.length - first};
  }
  __device__ float* last_states(int parity) const { return s.ends[parity][kTiles - 1].states[row]; }

  // Leaves the results in u's place.
  __device__ void scan_window(int steps, int parity, float D, float bias) const {
    float dt[kOwn], dtu[kOwn], y[kOwn], total = 0;
    const auto u = s.u.steps(row, part * kOwn), delta = s.delta.steps(row, part * kOwn);
#pragma unroll
    for (int i = 0; i < kOwn; ++i) dt[i] = delta[i] + bias;
    if (p.uses_softplus) {
#pragma unroll
      for (float& own : dt) own = softplus(own);
    }
#pragma unroll
    for (int i = 0; i < kOwn; ++i) {
      dt[i] = part * kOwn + i < steps ? dt[i] : 0;
      total += dt[i], dtu[i] = dt[i] * u[i], y[i] = D * u[i];
    }
#pragma unroll 1
    for (int first = 0; first < kSliceStates; first += kStatesAtOnce) {
      const Some rates = Some::load(s.rates[row] + first);
      const Some starts = Some::load(last_states(!parity) + first);
      float decays[kStatesAtOnce][kOwn], inputs[kStatesAtOnce][kOwn], decay[kStatesAtOnce];
      Some ends;
#pragma unroll
      for (int n = 0; n < kStatesAtOnce; ++n) {
        const auto B = s.B.steps(first + n, part * kOwn);
        float& end = ends.words[n] = part ? 0 : starts[n];
#pragma unroll
        for (int i = 0; i < kOwn; ++i) {
          decays[n][i] = power_of_two(dt[i] * rates[n]), inputs[n][i] = dtu[i] * B[i];
          end = decays[n][i] * end + inputs[n][i];
        }
        decay[n] = power_of_two(total * rates[n]);
      }
#pragma unroll
      for (int distance = 1; distance < kLanes; distance *= 2) {
#pragma unroll
        for (int n = 0; n < kStatesAtOnce; ++n) {
          const float earlier = __shfl_up_sync(kAllLanes, ends[n], distance);
          if (part >= distance) ends.words[n] += decay[n] * earlier;
          // A lane that gets another channel's decay has no further use for its own.
          if (2 * distance < kLanes) decay[n] *= __shfl_up_sync(kAllLanes, decay[n], distance);
        }
      }
#pragma unroll
      for (int n = 0; n < kStatesAtOnce; ++n) {
        const auto C = s.C.steps(first + n, part * kOwn);
        const float before = __shfl_up_sync(kAllLanes, ends[n], 1);
        float h = part ? before : starts[n];
#pragma unroll
        for (int i = 0; i < kOwn; ++i) h = decays[n][i] * h + inputs[n][i], y[i] += h * C[i];
      }
      if (part % kTileLanes == kTileLanes - 1)
        reinterpret_cast<Some&>(s.ends[parity][part / kTileLanes].states[row][first]) = ends;
    }
    if (p.z.data) {
      const auto z = s.z.steps(row, part * kOwn);
#pragma unroll
      for (int i = 0; i < kOwn; ++i) y[i] *= silu(z[i]);
    }
    s.u.steps(row, part * kOwn) = Pack<T, kOwn>::rounded(y);
  }

  // A thread has four states.
  __device__ void save_checkpoints(int first, int parity) const {
    const int own_tile = threadIdx.x / (4 * kChannels), within = threadIdx.x % (4 * kChannels);
    const int saved = (p.length - 1) / kTileSteps, tile = first / kTileSteps + own_tile;
    if (!p.checkpoints || tile >= saved) return;
    const int64_t channel = (int64_t{batch} * saved + tile) * p.channels + first_channel;
    Pack<float, 4>::rounded(s.ends[parity][own_tile].states[within / 4] + within % 4 * 4)
        .store(p.checkpoints + channel * kSliceStates + 4 * within);
  }

  const Prompt& p;
  Shared& s;
  const int batch, first_channel, group, row, part;
};

template <typename T, int kLanes>
__global__ __launch_bounds__(kBlockThreads,
                             2) void scan_forward_prompt(const __grid_constant__ Prompt p) {
  __shared__ typename PromptBlock<T, kLanes>::Shared shared;
  PromptBlock<T, kLanes>(p, shared).run();
}

Matrix of_groups(const pk_tensor& t) {
  const bool by_rows = t.stride[3] != 1, by_vectors = can_pack(t, by_rows ? 2 : 3, kOwn);
  return {t.data, t.stride[0], t.stride[1], t.stride[2], t.stride[3], by_rows, by_vectors};
}

Matrix ungrouped(const pk_tensor& t) {
  return of_groups({t.data, t.dtype, {t.stride[0], 0, t.stride[1], t.stride[2]}});
}

// The lanes for a channel that should take the least time, or 0 if scan_forward.cuh would take
// less. Times are an H100's, in us.
int choose_lanes(const pk_scan_params& p) {
  const int64_t group_channels = p.channels / p.groups;
  const int64_t strips = p.batch * p.groups * ceil_div(group_channels, kStripChannels);
  float least = 8 + 0.61f * forward_segments(strips, ceil_div(p.length, kTileSteps)).time;
  int best = 0;
  for (const int lanes : {4, 8, 16, 32}) {
    const int channels = kBlockThreads / lanes;
    const int64_t busiest = ceil_div(p.batch * p.channels / channels, multiprocessor_count());
    const float window = (2.6f + 0.014f * lanes) * busiest + 0.9f * (busiest % 2);
    const float time = 1 + 2 * ceil_div(busiest, 2) + ceil_div(p.length, lanes * kOwn) * window;
    if (group_channels % channels == 0 && time < least) least = time, best = lanes;
  }
  return best;
}

}  // namespace

std::optional<int> forward_prompt(const pk_scan_params& p, const pk_launch* context) {
  const bool is_served = p.u.data && p.u.dtype != PK_FLOAT32 &&
                         are_of(p.u.dtype, p.delta, p.z, p.B, p.C, p.out) &&
                         p.A.dtype != PK_COMPLEX64 && !p.B_constant && !p.C_constant &&
                         !p.reverse && !p.seq_idx.data && !p.ungated.data && !p.chunk_states.data &&
                         p.states > 0 && p.states <= kSliceStates && p.length > 0 &&
                         p.length < 1 << 30 && p.batch * p.channels < 1 << 24;
  const int lanes = is_served ? choose_lanes(p) : 0;
  if (!lanes) return {};
  const Prompt prompt{ungrouped(p.u),
                      ungrouped(p.delta),
                      ungrouped(p.z),
                      of_groups(p.B),
                      of_groups(p.C),
                      ungrouped(p.out),
                      p.A,
                      p.D,
                      p.delta_bias,
                      p.initial_state,
                      p.last_state,
                      static_cast<float*>(p.checkpoints),
                      int(p.channels),
                      int(p.channels / p.groups),
                      int(p.length),
                      int(p.states),
                      bool(p.delta_softplus)};
  using Second = std::conditional_t<kHasBFloat16, BFloat16, Half>;
  return dispatch_among<Half, Second>(p.u.dtype, [&](auto type) {
    using T = decltype(type);
    const auto kernel = lanes == 4    ? scan_forward_prompt<T, 4>
                        : lanes == 8  ? scan_forward_prompt<T, 8>
                        : lanes == 16 ? scan_forward_prompt<T, 16>
                                      : scan_forward_prompt<T, 32>;
    return launch(kernel, {p.batch * p.channels * lanes / kBlockThreads, kBlockThreads}, context,
                  prompt);
  });
}

}  // namespace pk::scan
