// Plans a scan on the GPU: segments, workspace, and the launches for each slice of states.
#pragma once

#include <algorithm>
#include <array>

#include "selective_scan/scan_backward.cuh"
#include "selective_scan/scan_groups.cuh"
#include "selective_scan/scan_segments.cuh"

namespace pk::scan {

using TiledTensors = std::array<Tiled, kTensorCount>;

// An output leaves through the tile that its `model` came in, and so takes that tile's orientation.
template <typename T>
Tiled tiled(const pk_scan_params& p, const pk_tensor& tensor, const pk_tensor& model) {
  constexpr int kVector = TileBuffer<T>::kVector;
  const bool channel_last = is_channel_last(model, p.channels, p.length);
  const int64_t step_stride = p.reverse ? -tensor.stride[2] : tensor.stride[2];
  const int64_t row_bytes = sizeof(T) * (channel_last ? step_stride : tensor.stride[1]);
  const bool aligned_groups = p.groups == 1 || p.channels / p.groups % kVector == 0;
  const bool vectors = can_pack(tensor, channel_last ? 1 : 2, kVector) &&
                       (channel_last ? aligned_groups : !p.reverse) &&
                       std::abs(row_bytes) < INT_MAX / kTileSteps;
  return {address<T>(tensor, 0, 0, p.reverse ? p.length - 1 : 0),
          tensor.stride[0],
          tensor.stride[1],
          step_stride,
          channel_last,
          tensor.data != nullptr,
          vectors ? static_cast<int>(row_bytes) : 0,
          static_cast<int>(sizeof(T) * kTileSteps * step_stride)};
}

// In the order of TensorId.
template <typename T>
TiledTensors tiled_tensors(const pk_scan_params& p, bool backward) {
  return {tiled<T>(p, p.u, p.u),           tiled<T>(p, p.delta, p.delta),
          tiled<T>(p, p.z, p.z),           tiled<T>(p, p.out, backward ? p.dout : p.u),
          tiled<T>(p, p.ungated, p.delta), tiled<T>(p, p.dout, p.dout),
          tiled<T>(p, p.du, p.u),          tiled<T>(p, p.ddelta, p.delta),
          tiled<T>(p, p.dz, p.z)};
}

inline bool is_plain(const pk_scan_params& p) {
  return p.states <= kSliceStates && p.channels / p.groups % kStripChannels == 0 &&
         p.delta_softplus && p.z.data && !p.ungated.data && !p.chunk_states.data;
}

template <typename T, typename Number, Form kForm>
class Plan {
 public:
  Plan(const pk_scan_params& p, const TiledTensors& tensors, pk_launch* context)
      : context_(context), workspace_(context) {
    pass_.p = p;
    std::copy(tensors.begin(), tensors.end(), pass_.tensors);
    pass_.vectors = std::all_of(tensors.begin(), tensors.end(), [](const Tiled& tensor) {
      return !tensor.present || tensor.row_bytes != 0;
    });
    pass_.group_channels = p.channels / p.groups;
    pass_.group_strips = ceil_div(pass_.group_channels, kStripChannels);
    pass_.strips = p.batch * p.groups * pass_.group_strips;
    pass_.tiles = ceil_div(p.length, kTileSteps);
    pass_.short_steps = p.length % kTileSteps;
    pass_.short_tile = pass_.short_steps ? pass_.tiles - 1 : -1;
    pass_.carries = p.states > kSliceStates;
    pass_.checkpoints = static_cast<Number*>(p.checkpoints);
    quad_count_ = p.batch * p.groups * pass_.tiles * kTileQuads;
    pass_.quads = quads_ = workspace_.take<Quad<Number>>(quad_count_);
    forward_segments_ = forward_segments(pass_.strips, pass_.tiles);
  }

  int forward() {
    const pk_scan_params& p = pass_.p;
    take_summaries_and_carried(forward_segments_.count, 1);
    if (!workspace_.fits()) return PK_NEEDS_WORKSPACE;
    return for_each_slice([&] { return scan(true); });
  }

  int backward() {
    using Slots = ParameterSlots<Number, kForm>;
    const pk_scan_params& p = pass_.p;
    const Segments segments = backward_segments(pass_.strips, pass_.tiles);
    const int64_t rows = segments.count * p.batch, columns = Slots::kCount * p.channels;
    const int64_t checkpoints = p.batch * std::max(pass_.tiles - 1, 0) * p.channels * kSliceStates;
    const bool recomputes = !p.checkpoints && checkpoints > 0;
    if (recomputes) pass_.checkpoints = workspace_.take<Number>(checkpoints);
    pass_.step_sums = workspace_.take<OctetSums<Number>>(pass_.strips * pass_.tiles * kTileOctets);
    pass_.parameter_sums = workspace_.take(rows * columns);
    take_summaries_and_carried(std::max(segments.count, forward_segments_.count), 3);
    if (!workspace_.fits()) return PK_NEEDS_WORKSPACE;

    return for_each_slice([&] {
      if (recomputes) PK_RETURN_IF_FAILED(scan(false));
      use(segments);
      PK_RETURN_IF_FAILED((run<SummaryShared<T, Number>>(scan_backward_summary<T, Number, kForm>, 1,
                                                         segments.count)));
      PK_RETURN_IF_FAILED((run<BackwardShared<T, Number, kForm>>(scan_backward<T, Number, kForm>, 0,
                                                                 segments.count)));
      PK_RETURN_IF_FAILED(cuda::launch(add_step_sums<Number>,
                                       threads(quad_count_ * 2 * kSliceStates), context_, pass_));
      return cuda::sum_columns(pass_.parameter_sums, rows, columns, context_,
                               StoreParameterGradient<Number, kForm>{p, pass_.first_state});
    });
  }

 private:
  void take_summaries_and_carried(int segments, int carried_each) {
    const pk_scan_params& p = pass_.p;
    const int64_t states = p.batch * p.channels * kSliceStates;
    const int64_t elements = pass_.strips * pass_.tiles * kStripChannels * kTileSteps;
    pass_.summaries = workspace_.take<Summary<Number>>(segments > 1 ? segments * states : 0);
    pass_.carried = workspace_.take(pass_.carries ? carried_each * elements : 0);
  }

  template <typename Body>
  int for_each_slice(const Body& body) {
    cudaFuncAttributes compiled;  // The code that runs may be for an older GPU than this one.
    PK_RETURN_IF_FAILED(cudaFuncGetAttributes(&compiled, scan_forward<T, Number, kForm>));
    sm_ = compiled.ptxVersion;
    for (int first = 0; first < pass_.p.states; first += kSliceStates) {
      pass_.first_state = first;
      PK_RETURN_IF_FAILED(cuda::launch(pack_quads<Number>, threads(quad_count_ * kSliceStates),
                                       context_, pass_, quads_));
      PK_RETURN_IF_FAILED(body());
    }
    return PK_OK;
  }

  int scan(bool wants_outputs) {
    using Shared = ForwardShared<T, Number>;
    const auto kernel = scan_forward<T, Number, kForm>;
    use(forward_segments_);
    PK_RETURN_IF_FAILED(run<Shared>(kernel, 0, std::max(1, pass_.segments - 1), wants_outputs));
    return run<Shared>(kernel, 1, pass_.segments, wants_outputs);
  }

  void use(Segments segments) {
    pass_.segments = segments.count;
    pass_.segment_tiles = segments.tiles;
  }

  // Launches segments `first` up to `end`.
  template <typename Shared, typename Kernel, typename... Args>
  int run(Kernel kernel, int first, int end, Args... args) {
    pass_.first_segment = first;
    const cuda::Grid grid{pass_.strips * (end - first), kThreads, SharedMemory<Shared>::bytes(sm_)};
    return cuda::launch(kernel, grid, context_, pass_, args...);
  }

  static cuda::Grid threads(int64_t count) { return {ceil_div(count, kThreads), kThreads}; }

  pk_launch* context_;
  Workspace workspace_;
  Pass<Number> pass_{};
  Segments forward_segments_;
  int64_t quad_count_;
  Quad<Number>* quads_;
  int sm_ = 0;
};

// Complex scans are rare enough to share the kernels for constant B and C.
template <typename T, typename Body>
int with_plan(const pk_scan_params& p, bool backward, pk_launch* context, const Body& body) {
  const TiledTensors tensors = tiled_tensors<T>(p, backward);
  if (p.A.dtype == PK_COMPLEX64)
    return body(Plan<T, Complex, Form::kConstant>(p, tensors, context));
  if (p.B_constant || p.C_constant)
    return body(Plan<T, float, Form::kConstant>(p, tensors, context));
  if (!is_plain(p)) return body(Plan<T, float, Form::kFlexible>(p, tensors, context));
  if (p.seq_idx.data) return body(Plan<T, float, Form::kPlainPacked>(p, tensors, context));
  return body(Plan<T, float, Form::kPlain>(p, tensors, context));
}

template <typename T>
int ScanFor<T>::forward(const pk_scan_params& p, pk_launch* context) {
  return with_plan<T>(p, false, context, [](auto plan) { return plan.forward(); });
}

template <typename T>
int ScanFor<T>::backward(const pk_scan_params& p, pk_launch* context) {
  return with_plan<T>(p, true, context, [](auto plan) { return plan.backward(); });
}

}  // namespace pk::scan
