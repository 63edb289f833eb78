// The convolution's CUDA entry points: they choose a layout's kernels and attend to the states.
#include "causal_conv1d/conv_filter.cuh"

namespace pk::cuda {
namespace {

template <typename Body>
int dispatch_layout(const pk_conv_params& p, const Body& body) {
  return is_channel_last(p.x, p.channels, p.length) ? body(ChannelLastConv{})
                                                    : body(ChannelFirstConv{});
}

}  // namespace

PK_EXPORT int pk_conv_forward_cuda(const pk_conv_params* params, pk_launch* launch) {
  const pk_conv_params p = *params;
  PK_RETURN_IF_FAILED(dispatch_layout(p, [&](auto layout) { return layout.forward(p, launch); }));
  if (!p.final_states.data) return PK_OK;
  return for_each(p.batch * p.channels, launch,
                  [=] __device__(int64_t row) { conv::write_final_states(p, row); });
}

PK_EXPORT int pk_conv_backward_cuda(const pk_conv_params* params, pk_launch* launch) {
  const pk_conv_params p = *params;
  const int64_t rows =
      p.batch * dispatch_layout(p, [&](auto layout) { return layout.backward_segments(p); });
  const int64_t columns = (p.width + 1) * p.channels;
  Workspace workspace(launch);
  float* partials = workspace.take(rows * columns);
  if (!workspace.fits()) return PK_NEEDS_WORKSPACE;

  PK_RETURN_IF_FAILED(
      dispatch_layout(p, [&](auto layout) { return layout.backward(p, partials, launch); }));
  PK_RETURN_IF_FAILED(
      sum_columns(partials, rows, columns, launch, [=] __device__(int64_t column, float sum) {
        conv::write_parameter_gradient(p, column, sum);
      }));
  if (!p.dinitial_states.data && !p.dfinal_states.data) return PK_OK;
  return for_each(p.batch * p.channels, launch,
                  [=] __device__(int64_t row) { conv::write_state_gradients(p, row); });
}

PK_EXPORT int pk_conv_update_cuda(const pk_conv_update_params* params, pk_launch* launch) {
  const pk_conv_update_params p = *params;
  return for_each(p.batch * p.channels, launch,
                  [=] __device__(int64_t row) { conv::update(p, row); });
}

}  // namespace pk::cuda
