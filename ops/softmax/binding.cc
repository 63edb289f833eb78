#include "common/binding/operator.h"
#include "ops/softmax/softmax.h"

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

Tensor softmax(In x, Optional mask, float scale, bool causal) {
  const Call call(name_of(causal), "x", x);
  const Shape shape = x.shape();
  pk_softmax_params p = sizes(call, "x", shape, scale, causal);
  p.x = with_four_axes(call.floats("x", x, shape), shape.size());
  if (mask.defined()) {
    const Shape own = mask->shape();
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

Tensor softmax_gradient(In dy, In y, float scale, bool causal) {
  const Call call(name_of(causal), "y", y);
  const Shape shape = y.shape();
  pk_softmax_params p = sizes(call, "y", shape, scale, causal);
  p.y = with_four_axes(call.floats("y", y, shape), shape.size());
  p.dy = with_four_axes(call.typed("dy", dy, shape, y.dtype()), shape.size());
  const Tensor dx = call.empty_like(y);
  p.dx = with_four_axes(view(dx), shape.size());
  call.run(PK_KERNEL(pk_softmax_backward), p);
  return dx;
}

Tensors forward(In x, Optional mask, float scale, bool causal) {
  return {softmax(x, mask, scale, causal)};
}

Tensors backward(In y, In dy, float scale, bool causal) {
  return {softmax_gradient(dy, y, scale, causal)};
}

}  // namespace

PK_EXTENSION(module) {
  declare<forward, backward>(module, "softmax",
                             {
                                 .name = "paddle_kernels_softmax",
                                 .inputs = {"x", "mask"},
                                 .attributes = {"scale", "causal"},
                                 .outputs = {"y"},
                                 .backward_inputs = {"y", Grad("y")},
                                 .constants = {"mask"},
                                 .infer = like<0>,
                                 .gradients_like = {"y"},
                             });
  define(module, "forward", softmax, {"x", "mask", "scale", "causal"});
  define(module, "backward", softmax_gradient, {"dy", "y", "scale", "causal"});
}

}  // namespace pk::binding
