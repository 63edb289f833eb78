// FP8 casts and products. Python makes a layer's passes from those; graphs get one operator, whose
// backward casts again.
#include "common/binding/imitation.h"
#include "common/binding/operator.h"
#include "common/binding/rows.h"
#include "ops/fp8/formats.h"

namespace pk::binding {
namespace {

constexpr int kFp8Architecture = 89;

// Codes with any number of leading axes, which count as rows.
struct Quantized {
  Tensor codes, inverse_scales;
  int format, scaling;
};

Shape leading_axes(const Call& call, const std::string& name, In tensor) {
  Shape shape = tensor.shape();
  call.require(!shape.empty(), name, " must have at least 1 axis, got shape ", shape);
  call.require_architecture(kFp8Architecture, name.c_str(), "for FP8");
  shape.pop_back();
  return shape;
}

Shape scales_shape(int scaling, int64_t rows, int64_t columns) {
  return {fp8::blocks_down(scaling, rows), fp8::blocks_across(scaling, columns)};
}

// The scales of a strip's rows are adjacent: written one to a sector, they slow a cast by a sixth.
Tensor empty_scales(const Call& call, int scaling, int64_t rows, int64_t columns) {
  const Shape shape = scales_shape(scaling, rows, columns);
  if (scaling != PK_BY_BLOCK || shape[0] <= 1 || shape[1] <= 1)
    return call.empty(shape, DataType::FLOAT32);
  return paddle::experimental::transpose(call.empty({shape[1], shape[0]}, DataType::FLOAT32),
                                         {1, 0});
}

class Operand {
 public:
  Operand(const Call& call, const std::string& name, const Quantized& q)
      : merged_(leading_axes(call, name, q.codes), {q.codes}),
        rows(merged_.size(0)),
        columns(q.codes.shape().back()) {
    const std::string data = name + "'s data", scales = name + "'s inverse_scales";
    call.require_dtype(data.c_str(), q.codes, DataType::UINT8);
    call.require_shape(data.c_str(), q.codes, q.codes.shape());
    const Shape shape = scales_shape(q.scaling, rows, columns);
    matrix = {merged_[0], call.typed(scales.c_str(), q.inverse_scales, shape, DataType::FLOAT32),
              q.format, q.scaling};
  }

 private:
  const Rows<1> merged_;

 public:
  const int64_t rows, columns;
  pk_fp8_matrix matrix;
};

// Makes what is cast from x: a norm if there is a weight, or SwiGLU of the last axis's halves.
struct Prologue {
  Tensor norm_weight, norm_bias;
  double epsilon, weight_offset;
  bool is_gated;
};

struct CastOptions {
  int format, scaling;
  bool keeps_rows = true, transposes = false, shows_infinities = true;
  Tensor scale, amax,
      bias;  // The sums over the rows are wanted if there is a bias, and are like it.
  Prologue prologue;
};

struct Casts {
  Quantized plain, transposed;
  Tensor sums, mean, invvar;
};

Casts cast(const char* op, const char* name, In x, const CastOptions& o) {
  const Call call(op, name, x);
  const Shape leading = leading_axes(call, name, x);
  call.require_floats(name, x, x.shape());
  const Rows<1> merged(leading, {x});
  pk_fp8_cast_params p{merged.size(0), x.shape().back(), merged[0]};
  Shape shape = x.shape();
  if (o.prologue.is_gated) {
    call.require(p.columns % 2 == 0, name, "'s last axis must be even, got shape ", shape);
    shape.back() = p.columns /= 2, p.up = p.x;
    if (p.x.data)
      p.up.data = static_cast<char*>(p.x.data) + p.columns * p.x.stride[1] * dtype_bytes(p.x.dtype);
  }
  const auto room = [&](const Shape& shape, int64_t rows, int64_t columns, pk_fp8_matrix& matrix) {
    const Quantized q{call.empty(shape, DataType::UINT8),
                      empty_scales(call, o.scaling, rows, columns), o.format, o.scaling};
    matrix = {as_matrix(q.codes), view(q.inverse_scales), o.format, o.scaling};
    return q;
  };
  Casts result{{}, {}, call.empty_like(o.bias)};
  if (o.keeps_rows) result.plain = room(shape, p.rows, p.columns, p.cast);
  if (o.transposes) result.transposed = room({p.columns, p.rows}, p.columns, p.rows, p.transposed);
  p.scale = call.typed("scale", o.scale, {}, DataType::FLOAT32);
  p.amax = call.typed("amax", o.amax, {}, DataType::FLOAT32);
  p.sums = call.floats("bias", result.sums, {p.columns});
  p.shows_infinities = o.shows_infinities;
  if (const Prologue& norm = o.prologue; norm.norm_weight.defined()) {
    p.norm_weight = call.floats("ln_weight", norm.norm_weight, {p.columns});
    p.norm_bias = call.floats("ln_bias", norm.norm_bias, {p.columns});
    result.invvar = call.empty({p.rows}, DataType::FLOAT32);
    if (norm.norm_bias.defined()) result.mean = call.empty_like(result.invvar);
    p.mean = view(result.mean), p.invvar = view(result.invvar);
    p.epsilon = norm.epsilon, p.weight_offset = norm.weight_offset;
  }
  call.run(PK_KERNEL(pk_fp8_cast), p);
  return result;
}

// a b^T + bias, with a's leading axes. It is added to `sums`, an earlier result, if there is one.
Tensor multiply(const char* op, const Quantized& a, const Quantized& b, In bias, DataType dtype,
                In sums = {}) {
  const Call call(op, "a", a.codes);
  const Operand left(call, "a", a), right(call, "b", b);
  call.require(left.columns == right.columns, "b must have ", left.columns, " rows, got ",
               right.columns);
  Shape shape = a.codes.shape();
  shape.back() = right.rows;
  const Tensor y = sums.defined() ? sums : call.empty(shape, dtype);
  call.require_floats("the result", y, shape);
  call.run(PK_KERNEL(pk_fp8_matmul),
           pk_fp8_matmul_params{left.rows, left.columns, right.rows, left.matrix, right.matrix,
                                call.floats("bias", bias, {right.rows}), as_matrix(y),
                                imitated_gemm_sm(call), sums.defined()});
  return y;
}

constexpr const char* kLinear = "fp8.linear";

void check_linear(In x, In weight, Optional bias, bool is_gated) {
  const Call call(kLinear, "x", x);
  leading_axes(call, "x", x);
  call.require_floats("x", x, x.shape());
  const int64_t outputs = call.shape("weight", weight, 2)[1];
  call.floats("weight", weight, {x.shape().back() / (1 + is_gated), outputs});
  call.floats("bias", bias, {outputs});
}

// As the recipes of paddle_kernels/fp8/recipes.py.
CastOptions for_input(bool by_blocks) { return {PK_E4M3, by_blocks ? PK_BY_BLOCK : PK_BY_TENSOR}; }
CastOptions for_weight(bool by_blocks) {
  return {PK_E4M3, by_blocks ? PK_BY_BLOCK_2D : PK_BY_TENSOR};
}

CastOptions transposed_alone(CastOptions options) {
  options.keeps_rows = false, options.transposes = true;
  return options;
}

Tensors forward(In x, In weight, Optional bias, bool by_blocks) {
  check_linear(x, weight, bias, false);
  const Casts w = cast(kLinear, "weight", weight, transposed_alone(for_weight(by_blocks)));
  return {multiply(kLinear, cast(kLinear, "x", x, for_input(by_blocks)).plain, w.transposed, bias,
                   x.dtype())};
}

Tensors backward(In x, In weight, Optional bias, In dy, bool by_blocks) {
  CastOptions options = for_input(by_blocks);
  options.format = by_blocks ? PK_E4M3 : PK_E5M2, options.transposes = true, options.bias = bias;
  const Casts gradient = cast(kLinear, "dy", dy, options);
  const Casts input = cast(kLinear, "x", x, transposed_alone(for_input(by_blocks)));
  const Casts w = cast(kLinear, "weight", weight, for_weight(by_blocks));
  return {multiply(kLinear, gradient.plain, w.plain, Tensor(), x.dtype()),
          multiply(kLinear, input.transposed, gradient.transposed, Tensor(), weight.dtype()),
          gradient.sums};
}

Specs infer(const Specs& inputs, const AttributeOf&) {
  TensorSpec y = inputs[0];
  if (!y.shape.empty() && !inputs[1].shape.empty()) y.shape.back() = inputs[1].shape.back();
  return {y};
}

Tensors python_cast(In x, int format, int scaling, bool keeps_rows, bool transposes,
                    bool shows_infinities, Optional scale, Optional amax, Optional bias,
                    Optional norm_weight, Optional norm_bias, double epsilon, double weight_offset,
                    bool is_gated) {
  const Prologue prologue{norm_weight, norm_bias, epsilon, weight_offset, is_gated};
  const auto [plain, transposed, sums, mean, invvar] = cast(
      "fp8.quantize", "x", x,
      {format, scaling, keeps_rows, transposes, shows_infinities, scale, amax, bias, prologue});
  return {
      plain.codes, plain.inverse_scales, transposed.codes, transposed.inverse_scales, sums, mean,
      invvar};
}

Tensor python_matmul(In a, In a_scales, int a_format, int a_scaling, In b, In b_scales,
                     int b_format, int b_scaling, int dtype, Optional bias, Optional sums) {
  return multiply("fp8.matmul", {a, a_scales, a_format, a_scaling},
                  {b, b_scales, b_format, b_scaling}, bias, paddle_dtype(dtype), sums);
}

Tensor dequantize(In codes, In inverse_scales, int format, int scaling, int dtype) {
  const Call call("fp8.dequantize", "data", codes);
  const Operand given(call, "Quantized", {codes, inverse_scales, format, scaling});
  const Tensor x = call.empty(codes.shape(), paddle_dtype(dtype));
  call.run(PK_KERNEL(pk_fp8_dequantize),
           pk_fp8_cast_params{given.rows, given.columns, as_matrix(x), given.matrix});
  return x;
}

void advance(In history, In scales) {
  const Call call("fp8", "amax_history", history);
  const int64_t length = call.shape("amax_history", history, 2)[0];
  call.run(PK_KERNEL(pk_fp8_advance),
           pk_fp8_history_params{
               length, call.typed("amax_history", history, {length, 2}, DataType::FLOAT32),
               call.typed("scales", scales, {2}, DataType::FLOAT32)});
}

}  // namespace

PK_EXTENSION(module) {
  const Names inputs{"x", "weight", "bias"};
  declare<forward, backward>(module, "linear",
                             {
                                 .name = "paddle_kernels_fp8_linear",
                                 .inputs = inputs,
                                 .attributes = {"by_blocks"},
                                 .outputs = {"y"},
                                 .backward_inputs = joined(inputs, {Grad("y")}),
                                 .infer = infer,
                             });
  module.attr("check_linear") = function(kLinear, check_linear, joined(inputs, {"is_gated"}));
  module.attr("cast") =
      function("fp8.quantize", python_cast,
               {"x", "format", "scaling", "keeps_rows", "transposes", "shows_infinities", "scale",
                "amax", "bias", "ln_weight", "ln_bias", "epsilon", "weight_offset", "is_gated"});
  module.attr("matmul") = function("fp8.matmul", python_matmul,
                                   {"a", "a_scales", "a_format", "a_scaling", "b", "b_scales",
                                    "b_format", "b_scaling", "dtype", "bias", "sums"});
  define(module, "dequantize", dequantize,
         {"data", "inverse_scales", "format", "scaling", "dtype"});
  define(module, "advance", advance, {"amax_history", "scales"});
}

}  // namespace pk::binding
