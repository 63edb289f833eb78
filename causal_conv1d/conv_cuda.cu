// The convolution's CUDA entry points: they choose a layout's kernels and attend to the states.
#include "causal_conv1d/conv_filter.cuh"
#include "causal_conv1d/valid_dtypes.h"

namespace pk::cuda {
namespace {

template <typename Body>
int dispatch_layout(const pk_conv_params& p, const Body& body) {
  bool steps_adjacent = p.length > 1;
  for (const pk_tensor& tensor : {p.x, p.out, p.dout, p.dx}) {
    steps_adjacent &= !tensor.data || tensor.stride[2] == 1;
  }
  if (!steps_adjacent) return body(ChannelLastConv{});
  return DenseRowsConv::serves(p) ? body(DenseRowsConv{}) : body(ChannelFirstConv{});
}

}  // namespace

int sum_parameter_gradients(const pk_conv_params& p, const float* partials, int64_t rows,
                            const pk_launch* context) {
  return sum_columns(partials, rows, (p.width + 1) * p.channels, context,
                     [=] __device__(int64_t column, float sum) {
                       conv::write_parameter_gradient(p, column, sum);
                     });
}

PK_EXPORT int pk_conv_forward_cuda(const pk_conv_params* params, pk_launch* launch) {
  if (!has_valid_dtypes(*params)) return PK_UNSUPPORTED_DTYPE;
  const pk_conv_params p = *params;
  const auto forward = [&](auto layout) { return layout.forward(p, launch); };
  const std::optional<int> plain = forward_plain(p, launch);
  PK_RETURN_IF_FAILED(plain ? *plain : dispatch_layout(p, forward));
  if (!p.final_states.data) return PK_OK;
  return for_each(p.batch * p.channels, launch,
                  [=] __device__(int64_t row) { conv::write_final_states(p, row); });
}

PK_EXPORT int pk_conv_backward_cuda(const pk_conv_params* params, pk_launch* launch) {
  if (!has_valid_dtypes(*params)) return PK_UNSUPPORTED_DTYPE;
  const pk_conv_params p = *params;
  PK_RETURN_IF_FAILED(dispatch_layout(p, [&](auto layout) { return layout.backward(p, launch); }));
  if (!p.dinitial_states.data && !p.dfinal_states.data) return PK_OK;
  return for_each(p.batch * p.channels, launch,
                  [=] __device__(int64_t row) { conv::write_state_gradients(p, row); });
}

}  // namespace pk::cuda
