// Plans a scan on the GPU: segments, workspace, and the launches for each slice of states.
#pragma once

#include "selective_scan/scan_backward.cuh"
#include "selective_scan/scan_groups.cuh"

namespace pk::scan {

struct Segments {
  int count, tiles;
};

// Picks the split with the least estimated time, counted in tiles of one block. A summary costs
// `summary_cost` of the main kernel's time per tile.
inline Segments choose_segments(int64_t strips, int tiles, int resident, float summary_cost) {
  constexpr int kMostSegments = 128;
  constexpr float kStallsPerWave = 0.4f, kStartup = 1.5f, kExtraLaunch = 4.f;
  const int multiprocessors = cuda::multiprocessor_count();
  const auto time = [&](int segments, int each) {
    const int64_t busiest = ceil_div(strips * segments, multiprocessors);
    return (each + kStartup) * (busiest + kStallsPerWave * ceil_div(busiest, resident));
  };
  Segments best{1, tiles};
  float least = time(1, tiles);
  const int64_t most = lesser(lesser(kMostSegments, tiles), 16 * multiprocessors / (strips + 1));
  for (int wanted = 2; wanted <= most; ++wanted) {
    const int each = ceil_div(tiles, wanted), count = ceil_div(tiles, each);
    const float estimate = time(count, each) + summary_cost * time(count - 1, each) + kExtraLaunch;
    if (estimate < least) least = estimate, best = {count, each};
  }
  return best;
}

template <typename T, typename Number, bool kConstant>
class Plan {
 public:
  Plan(const pk_scan_params& p, pk_launch* context) : context_(context), workspace_(context) {
    pass_.p = p;
    pass_.group_strips = ceil_div(p.channels / p.groups, kStripChannels);
    pass_.strips = p.batch * p.groups * pass_.group_strips;
    pass_.tiles = ceil_div(p.length, kTileSteps);
    pass_.u = tiled(p.u, p.u);
    pass_.delta = tiled(p.delta, p.delta);
    pass_.z = tiled(p.z, p.z);
    pass_.checkpoints = static_cast<Number*>(p.checkpoints);
    quad_count_ = p.batch * p.groups * pass_.tiles * kTileQuads;
    pass_.quads = quads_ = workspace_.take<Quad<Number>>(quad_count_);
    forward_segments_ = choose_segments(pass_.strips, pass_.tiles, kForwardResident, 0.8f);
  }

  int forward() {
    const pk_scan_params& p = pass_.p;
    pass_.out = tiled(p.out, p.u);
    pass_.ungated = tiled(p.ungated, p.delta);
    take_summaries_and_carried(forward_segments_.count, 1);
    if (!workspace_.fits()) return PK_NEEDS_WORKSPACE;
    return for_each_slice([&] { return scan<true>(); });
  }

  int backward() {
    using Slots = ParameterSlots<Number, kConstant>;
    const pk_scan_params& p = pass_.p;
    pass_.dout = tiled(p.dout, p.dout);
    pass_.out = tiled(p.out, p.dout);
    pass_.du = tiled(p.du, p.u);
    pass_.ddelta = tiled(p.ddelta, p.delta);
    pass_.dz = tiled(p.dz, p.z);
    const Segments segments = choose_segments(pass_.strips, pass_.tiles, kBackwardResident, 0.3f);
    const int64_t rows = segments.count * p.batch, columns = Slots::kCount * p.channels;
    const int64_t checkpoints = p.batch * std::max(pass_.tiles - 1, 0) * p.channels * kSliceStates;
    const bool recomputes = !p.checkpoints && checkpoints > 0;
    if (recomputes) pass_.checkpoints = workspace_.take<Number>(checkpoints);
    pass_.step_sums = workspace_.take<OctetSums<Number>>(pass_.strips * pass_.tiles * kTileOctets);
    pass_.parameter_sums = workspace_.take(rows * columns);
    take_summaries_and_carried(std::max(segments.count, forward_segments_.count), 3);
    if (!workspace_.fits()) return PK_NEEDS_WORKSPACE;

    return for_each_slice([&] {
      if (recomputes) PK_RETURN_IF_FAILED(scan<false>());
      use(segments);
      PK_RETURN_IF_FAILED((run<SummaryShared<T, Number>>(
          scan_backward_summary<T, Number, kConstant>, segments.count - 1)));
      PK_RETURN_IF_FAILED(
          (run<BackwardShared<T, Number>>(scan_backward<T, Number, kConstant>, segments.count)));
      PK_RETURN_IF_FAILED(cuda::launch(add_step_sums<Number>,
                                       threads(quad_count_ * 2 * kSliceStates), context_, pass_));
      return cuda::sum_columns(pass_.parameter_sums, rows, columns, context_,
                               StoreParameterGradient<Number, kConstant>{p, pass_.first_state});
    });
  }

 private:
  // An output leaves through the tile that `model` came in, and so takes that tile's orientation.
  Tiled tiled(const pk_tensor& tensor, const pk_tensor& model) const {
    constexpr int kVector = TileBuffer<T>::kVector;
    const pk_scan_params& p = pass_.p;
    const bool channel_last = is_channel_last(model, p.channels, p.length);
    const int across = channel_last ? 1 : 2, down = 3 - across;
    const int64_t extent = channel_last ? p.channels / p.groups : p.length;
    return {tensor.data,         tensor.stride[0],
            tensor.stride[1],    tensor.stride[2],
            tensor.stride[down], tensor.stride[across],
            channel_last,        extent % kVector == 0 && cuda::can_pack(tensor, across, kVector)};
  }

  void take_summaries_and_carried(int segments, int carried_each) {
    const pk_scan_params& p = pass_.p;
    const int64_t states = p.batch * p.channels * kSliceStates;
    const int64_t elements = pass_.strips * pass_.tiles * kStripChannels * kTileSteps;
    pass_.summaries = workspace_.take<Summary<Number>>(segments > 1 ? segments * states : 0);
    carried_ = workspace_.take(p.states > kSliceStates ? carried_each * elements : 0);
  }

  template <typename Body>
  int for_each_slice(const Body& body) {
    for (int first = 0; first < pass_.p.states; first += kSliceStates) {
      pass_.first_state = first;
      pass_.carried_in = first > 0 ? carried_ : nullptr;
      pass_.carried_out = first + kSliceStates < pass_.p.states ? carried_ : nullptr;
      PK_RETURN_IF_FAILED(cuda::launch(pack_quads<Number>, threads(quad_count_ * kSliceStates),
                                       context_, pass_, quads_));
      PK_RETURN_IF_FAILED(body());
    }
    return PK_OK;
  }

  template <bool kOutputs>
  int scan() {
    using Shared = ForwardShared<T, Number>;
    use(forward_segments_);
    pass_.summarizing = true;
    PK_RETURN_IF_FAILED(run<Shared>(scan_forward<T, Number, kConstant, false>, pass_.segments - 1));
    pass_.summarizing = false;
    return run<Shared>(scan_forward<T, Number, kConstant, kOutputs>, pass_.segments);
  }

  void use(Segments segments) {
    pass_.segments = segments.count;
    pass_.segment_tiles = segments.tiles;
  }

  template <typename Shared>
  int run(void (*kernel)(Pass<Number>), int segments) const {
    if (segments == 0) return PK_OK;
    cudaFuncAttributes compiled;  // Which architecture's code runs decides the number of stages.
    PK_RETURN_IF_FAILED(cudaFuncGetAttributes(&compiled, kernel));
    const size_t bytes = SharedMemory<Shared>::bytes(compiled.ptxVersion);
    return cuda::launch(kernel, {pass_.strips * segments, kThreads, bytes}, context_, pass_);
  }

  static cuda::Grid threads(int64_t count) { return {ceil_div(count, kThreads), kThreads}; }

  pk_launch* context_;
  Workspace workspace_;
  Pass<Number> pass_{};
  Segments forward_segments_;
  int64_t quad_count_;
  Quad<Number>* quads_;
  float* carried_;
};

// Complex scans are rare enough to share the kernels for constant B and C.
template <typename T, typename Body>
int with_plan(const pk_scan_params& p, pk_launch* context, const Body& body) {
  if (p.A.dtype == PK_COMPLEX64) return body(Plan<T, Complex, true>(p, context));
  if (p.B_constant || p.C_constant) return body(Plan<T, float, true>(p, context));
  return body(Plan<T, float, false>(p, context));
}

template <typename T>
int ScanFor<T>::forward(const pk_scan_params& p, pk_launch* context) {
  return with_plan<T>(p, context, [](auto plan) { return plan.forward(); });
}

template <typename T>
int ScanFor<T>::backward(const pk_scan_params& p, pk_launch* context) {
  return with_plan<T>(p, context, [](auto plan) { return plan.backward(); });
}

}  // namespace pk::scan
