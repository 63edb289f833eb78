// The softmax: registered for graphs, and as functions that see views.
#include "common/python.h"
#include "fused_softmax/softmax.h"
#include "paddle/phi/api/ext/op_meta_info.h"

namespace pk::binding {
namespace {

// Missing leading axes have size 1.
pk_tensor with_four_axes(pk_tensor tensor, size_t rank) {
  for (; rank < 4; ++rank) tensor = with_unit_axis(tensor, 0);
  return tensor;
}

const char* name_of(bool causal) {
  return causal ? "scaled_causal_softmax" : "scaled_masked_softmax";
}

pk_softmax_params sizes(const Call& call, const char* name, Shape shape, float scale, bool causal) {
  call.require(shape.size() > causal && shape.size() <= 4, name, " must have ", 1 + causal,
               " to 4 axes, got shape ", shape);
  shape.insert(shape.begin(), 4 - shape.size(), 1);
  return {shape[0], shape[1], shape[2], shape[3], causal, scale};
}

Tensor forward(const Tensor& x, const Tensor& mask, float scale, bool causal) {
  const Call call(name_of(causal), "x", x);
  const Shape shape = x.shape();
  pk_softmax_params p = sizes(call, "x", shape, scale, causal);
  p.x = with_four_axes(call.floats("x", x, shape), shape.size());
  if (mask.defined()) {
    const Shape own = mask.shape();
    const auto fits = [](int64_t size, int64_t full) { return size == 1 || size == full; };
    call.require(
        own.size() <= shape.size() && std::equal(own.rbegin(), own.rend(), shape.rbegin(), fits),
        "mask must broadcast to ", shape, ", got ", own);
    p.mask = with_four_axes(call.floats_or_bytes("mask", mask, own), own.size());
  }
  const Tensor y = call.empty_like(x);
  p.y = with_four_axes(view(y), shape.size());
  call.run(PK_KERNEL(pk_softmax_forward), p);
  return y;
}

Tensor backward(const Tensor& dy, const Tensor& y, float scale, bool causal) {
  const Call call(name_of(causal), "y", y);
  const Shape shape = y.shape();
  pk_softmax_params p = sizes(call, "y", shape, scale, causal);
  call.shape("dy", dy);
  p.y = with_four_axes(call.floats("y", y, shape), shape.size());
  p.dy = with_four_axes(call.typed("dy", dy, shape, y.dtype()), shape.size());
  const Tensor dx = call.empty_like(y);
  p.dx = with_four_axes(view(dx), shape.size());
  call.run(PK_KERNEL(pk_softmax_backward), p);
  return dx;
}

Tensors forward_op(const Tensor& x, const paddle::optional<Tensor>& mask, float scale,
                   bool causal) {
  return {forward(x, or_absent(mask), scale, causal)};
}

Tensors backward_op(const Tensor& y, const Tensor& dy, float scale, bool causal) {
  return {backward(dy, y, scale, causal)};
}

std::vector<Shape> y_shape(const Shape& x, const paddle::optional<Shape>&) { return {x}; }
std::vector<DataType> y_dtype(const DataType& x, const paddle::optional<DataType>&) { return {x}; }
std::vector<Shape> dx_shape(const Shape& y, const Shape&) { return {y}; }
std::vector<DataType> dx_dtype(const DataType& y, const DataType&) { return {y}; }

}  // namespace
}  // namespace pk::binding

using namespace pk::binding;

// Saved models refer to these operator, input and output names: they must not change.
PD_BUILD_OP(paddle_kernels_softmax)
    .Inputs({"x", paddle::Optional("mask")})
    .Outputs({"y"})
    .Attrs({"scale: float", "causal: bool"})
    .SetKernelFn(PD_KERNEL(forward_op))
    .SetInferShapeFn(PD_INFER_SHAPE(y_shape))
    .SetInferDtypeFn(PD_INFER_DTYPE(y_dtype));

PD_BUILD_GRAD_OP(paddle_kernels_softmax)
    .Inputs({"y", paddle::Grad("y")})
    .Outputs({paddle::Grad("x")})
    .Attrs({"scale: float", "causal: bool"})
    .SetKernelFn(PD_KERNEL(backward_op))
    .SetInferShapeFn(PD_INFER_SHAPE(dx_shape))
    .SetInferDtypeFn(PD_INFER_DTYPE(dx_dtype));

PYBIND11_MODULE(_native, module) {
  using pybind11::arg;
  translate_errors();
  module.def("forward", pk::binding::forward, arg("x"), arg("mask"), arg("scale"), arg("causal"));
  module.def("backward", pk::binding::backward, arg("dy"), arg("y"), arg("scale"), arg("causal"));
}
