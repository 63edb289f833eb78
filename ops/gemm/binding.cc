// weight_only_linear, and quantising and dequantising its weight.
#include "common/binding/cublas.h"
#include "common/binding/imitation.h"
#include "common/binding/operator.h"
#include "common/binding/rows.h"
#include "ops/gemm/weight_binding.h"

namespace pk::binding {
namespace {

namespace api = paddle::experimental;
using Params = pk_weight_only_params;

Tensor dequantized(const Call& call, Params p, DataType dtype) {
  const Tensor weight = call.empty({p.inputs, p.outputs}, dtype);
  p.weight = view(weight);
  call.run(PK_KERNEL(pk_dequantize_weight), p);
  return weight;
}

// One call of the operator, with the leading axes of x and dy merged.
class Linear {
 public:
  Linear(In x, In bias, In dy, QuantizedWeight weight, int activation)
      : call("weight_only_linear", "x", x), x(x), bias(bias), weight(std::move(weight)) {
    p = describe(call, this->weight);
    shape = x.shape();
    call.require(!shape.empty() && shape.back() == p.inputs, "x must have a last axis of ",
                 p.inputs, ", got shape ", shape);
    require_tensor_core_input(call, x);
    shape.back() = p.outputs;
    call.require_floats("dy", dy, shape);
    rows.emplace(Shape(shape.begin(), shape.end() - 1), Tensors{x, dy});
    p.tokens = rows->size(0), p.x = (*rows)[0], p.dy = (*rows)[1];
    p.bias = call.floats("bias", bias, {p.outputs});
    p.activation = activation, p.as_sm = imitated_gemm_sm(call);
  }

  Tensor forward(DataType dtype) const { return product(p, dtype); }

  Tensors backward() {
    // Paddle's CPU matmul has no half precision.
    const DataType dtype = call.on_gpu() ? x.dtype() : DataType::FLOAT32;
    Params plain = p;
    plain.activation = PK_EPILOGUE_NONE;
    const Tensor sums = p.activation ? product(plain, DataType::FLOAT32) : Tensor();
    const Tensor dsums = call.empty(shape, dtype), dbias = call.empty_like(bias);
    p.y = as_matrix(sums), p.dsums = as_matrix(dsums), p.dbias = view(dbias);
    call.run(PK_KERNEL(pk_weight_only_backward), p);
    if (x.numel() == 0) return {call.empty_like(x), dbias};
    if (p.outputs == 0) return {api::full(x.shape(), 0, x.dtype(), x.place()), dbias};
    const Tensor weight = dequantized(call, p, dtype);
    if (call.on_gpu()) {
      const Tensor rows = call.empty({p.tokens, p.inputs}, dtype);
      if (try_product(rows, api::reshape(dsums, {p.tokens, p.outputs}), weight, true, true))
        return {api::reshape(rows, x.shape()), dbias};
    }
    const Tensor dx = api::matmul(dsums, weight, false, true);
    return {dtype == x.dtype() ? dx : api::cast(dx, x.dtype()), dbias};
  }

 private:
  Tensor product(Params params, DataType dtype) const {
    const Tensor y = call.empty(shape, dtype);
    params.y = as_matrix(y);
    call.run(PK_KERNEL(pk_weight_only_forward), params);
    return y;
  }

  const Call call;
  In x, bias;
  QuantizedWeight weight;
  Shape shape;  // Of y.
  std::optional<Rows<1>> rows;
  Params p;
};

Tensors forward(In x, Optional bias, In codes, In scales, Optional zeros, Optional order,
                int64_t inputs, int bits, int group_size, int activation) {
  const QuantizedWeight weight{codes, scales, zeros, order, inputs, bits, group_size};
  return {Linear(x, bias, Tensor(), weight, activation).forward(x.dtype())};
}

Tensors backward(In x, Optional bias, In codes, In scales, Optional zeros, Optional order, In dy,
                 int64_t inputs, int bits, int group_size, int activation) {
  const QuantizedWeight weight{codes, scales, zeros, order, inputs, bits, group_size};
  return Linear(x, bias, dy, weight, activation).backward();
}

Specs infer(const Specs& inputs, const AttributeOf&) {
  TensorSpec y = inputs[0];
  if (const Shape& scales = inputs[3].shape; !y.shape.empty() && !scales.empty())
    y.shape.back() = scales.back();
  return {y};
}

Tensors quantize(In weight, int bits, int group_size, bool zero_point) {
  const Call call("quantize_weight", "weight", weight);
  const Shape shape = call.shape("weight", weight, 2);
  gemm::Problem p = sizes_of(call, shape[0], shape[1], bits, group_size);
  p.weight = call.floats("weight", weight, shape);
  call.require_sm80("weight", "for tensor cores");
  const Tensor codes = call.empty(codes_shape(p), DataType::INT32);
  const Tensor scales = call.empty({p.groups, p.outputs}, weight.dtype());
  const Tensor zeros = zero_point ? call.empty(scales.shape(), DataType::UINT8) : Tensor();
  p.codes = view(codes), p.scales = view(scales), p.zeros = view(zeros);
  call.run<Params>(PK_KERNEL(pk_quantize_weight), p);
  return {codes, scales, zeros};
}

Tensor dequantize(In codes, In scales, Optional zeros, Optional order, int64_t inputs, int bits,
                  int group_size) {
  const Call call("dequantize", "scales", scales);
  call.require_sm80("the weight", "for tensor cores");
  QuantizedWeight weight{codes, scales, zeros, order, inputs, bits, group_size};
  return dequantized(call, describe(call, weight), scales.dtype());
}

}  // namespace

PK_EXTENSION(module) {
  const Names weight{"codes", "scales", "zeros", "order"}, format{"inputs", "bits", "group_size"};
  const Names inputs = joined({"x", "bias"}, weight);
  declare<forward, backward>(module, "weight_only_linear",
                             {
                                 .name = "paddle_kernels_weight_only_linear",
                                 .inputs = inputs,
                                 .attributes = joined(format, {"activation"}),
                                 .outputs = {"y"},
                                 .backward_inputs = joined(inputs, {Grad("y")}),
                                 .constants = weight,
                                 .infer = infer,
                             });
  define(module, "quantize", quantize, {"weight", "bits", "group_size", "zero_point"});
  define(module, "dequantize", dequantize, joined(weight, format));
}

}  // namespace pk::binding
