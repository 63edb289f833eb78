// swiglu and geglu. Without `up`, `gate` holds both, as the halves of its last axis.
#include "common/binding/cublas.h"
#include "common/binding/operator.h"
#include "common/binding/rows.h"
#include "ops/gated/gated.h"

namespace pk::binding {
namespace {

pk_tensor second_half(pk_tensor tensor, int64_t width) {
  const int64_t bytes = width * tensor.stride[3] * dtype_bytes(tensor.dtype);
  if (tensor.data) tensor.data = static_cast<char*>(tensor.data) + bytes;
  return tensor;
}

Tensors run(In gate, In up, In dy, int activation, bool leaves_y = false) {
  Call call(activation == PK_SILU ? "swiglu" : "geglu", "gate", gate);
  Shape shape = gate.shape();
  call.require(!shape.empty(), "gate must have at least 1 axis, got shape ", shape);
  call.require_floats("gate", gate, shape);
  call.require_dtype("up", up, gate.dtype());
  call.require_floats("up", up, shape);
  call.require(up.defined() || shape.back() % 2 == 0,
               "without up, gate's last axis must be even, got shape ", shape);
  const int64_t width = shape.back() /= up.defined() ? 1 : 2;
  call.require_dtype("dy", dy, gate.dtype());
  call.require_floats("dy", dy, shape);

  const Tensor first = dy.defined() ? call.empty_like(gate) : call.empty(shape, gate.dtype());
  const Tensor second = dy.defined() ? call.empty_like(up) : Tensor();
  const Rows<3> rows({shape.begin(), shape.end() - 1}, {gate, up, dy, first, second});
  pk_gated_params p{{rows.size(0), rows.size(1), rows.size(2), width}, activation, rows[0]};
  p.up = up.defined() ? rows[1] : second_half(p.gate, width);
  if (!dy.defined()) {
    p.y = rows[3];
    call.run(PK_KERNEL(pk_gated_forward), p);
    return {first};
  }
  p.dy = rows[2];
  if (leaves_y) call.overwrites("dy", dy), p.recomputed_y = p.dy;
  p.dgate = rows[3];
  p.dup = up.defined() ? rows[4] : second_half(p.dgate, width);
  call.run(PK_KERNEL(pk_gated_backward), p);
  return {first, second};
}

Tensors forward(In gate, In up, int activation) { return run(gate, up, Tensor(), activation); }
Tensors backward(In gate, In up, In dy, int activation) { return run(gate, up, dy, activation); }
Tensors backward_leaving_y(In gate, Optional up, In dy, int activation) {
  return run(gate, up, dy, activation, true);
}
Tensors halves_forward(In gate, int activation) {
  return run(gate, Tensor(), Tensor(), activation);
}
Tensors halves_backward(In gate, In dy, int activation) {
  return {run(gate, Tensor(), dy, activation)[0]};
}

Specs halved(const Specs& inputs, const AttributeOf&) {
  TensorSpec y = inputs[0];
  if (!y.shape.empty() && y.shape.back() > 0) y.shape.back() /= 2;
  return {y};
}

Schema schema(const char* name, const Names& inputs, Inference infer) {
  return {
      .name = name,
      .inputs = inputs,
      .attributes = {"activation"},
      .outputs = {"y"},
      .backward_inputs = joined(inputs, {Grad("y")}),
      .infer = infer,
  };
}

}  // namespace

PK_EXTENSION(module) {
  declare<forward, backward>(module, "gated",
                             schema("paddle_kernels_gated", {"gate", "up"}, like<0>));
  declare<halves_forward, halves_backward>(module, "gated_halves",
                                           schema("paddle_kernels_gated_halves", {"gate"}, halved));
  define(module, "backward_leaving_y", backward_leaving_y, {"gate", "up", "dy", "activation"});
  define(module, "try_add_product", try_add_product, {"sums", "a", "b", "transpose_y"});
}

}  // namespace pk::binding
