// The norm operators that fast_ln and fused_ln register. They differ in name and in the shape of
// their statistics.
#pragma once

#include "common/python.h"
#include "fused_ln/norm.h"
#include "paddle/phi/api/ext/op_meta_info.h"

namespace pk::binding {

struct NormOp {
  const char* name;
  bool centered;         // LayerNorm, as opposed to RMSNorm.
  bool flat_statistics;  // [rows], as opposed to x.shape[:-1].

  Shape statistics_shape(const Shape& x_shape) const {
    const Shape leading(x_shape.begin(), x_shape.end() - !x_shape.empty());
    return flat_statistics ? Shape{count(leading)} : leading;
  }

  Tensors forward(const Tensor& x, const Tensor& scale, const Tensor& bias, float epsilon) const {
    const Call call(name, "x", x);
    pk_norm_params p = inputs(call, x, scale);
    call.require(epsilon >= 0, "epsilon must not be negative, got ", epsilon);
    p.epsilon = epsilon;
    if (centered) call.shape("bias", bias);
    p.bias = call.typed("bias", bias, {p.width}, scale.dtype());
    const Tensor y = call.empty(x.shape(), scale.dtype());
    const Tensor invvar = call.empty(statistics_shape(x.shape()), DataType::FLOAT32);
    const Tensor mean = centered ? call.empty_like(invvar) : Tensor();
    p.y = with_strides(view(y), p.width, 1);
    p.mean = with_strides(view(mean), 1);
    p.invvar = with_strides(view(invvar), 1);
    call.run(PK_KERNEL(pk_norm_forward), p);
    return centered ? Tensors{y, mean, invvar} : Tensors{y, invvar};
  }

  Tensors backward(const Tensor& x, const Tensor& scale, const Tensor& mean, const Tensor& invvar,
                   const Tensor& dy) const {
    const Call call(name, "x", x);
    pk_norm_params p = inputs(call, x, scale);
    const auto statistic = [&](const char* argument, const Tensor& tensor) {
      if (!tensor.defined()) return pk_tensor{};
      call.require(tensor.numel() == p.rows, argument, " must hold one value for each of ", p.rows,
                   " rows, got shape ", tensor.shape());
      return with_strides(call.typed(argument, tensor, tensor.shape(), DataType::FLOAT32), 1);
    };
    p.mean = statistic("mean", mean);
    p.invvar = statistic("invvar", invvar);
    p.dy = with_strides(call.typed("dy", dy, x.shape(), scale.dtype()), p.width, 1);
    const Tensor dx = call.empty_like(x), dscale = call.empty_like(scale);
    const Tensor dbias = centered ? call.empty_like(scale) : Tensor();
    p.dx = with_strides(view(dx), p.width, 1);
    p.dscale = view(dscale);
    p.dbias = view(dbias);
    call.run(PK_KERNEL(pk_norm_backward), p);
    return centered ? Tensors{dx, dscale, dbias} : Tensors{dx, dscale};
  }

  // As a plain function too, which takes half the host time where no gradient is wanted.
  void define(pybind11::module_& module) const {
    module.def(
        name, [*this](const Tensor& x, const Tensor& scale, const Tensor& bias, float epsilon) {
          return forward(x.defined() && !is_dense(x) ? dense_copy(x) : x, scale, bias, epsilon);
        });
  }

 private:
  static bool is_dense(const Tensor& tensor) {
    int64_t stride = 1;
    for (int axis = tensor.dims().size() - 1; axis >= 0 && tensor.numel() > 0;
         stride *= tensor.dims()[axis--]) {
      if (tensor.dims()[axis] > 1 && tensor.strides()[axis] != stride) return false;
    }
    return true;
  }

  // -1, Paddle's mark for a size that a static graph does not know yet, is contagious.
  static int64_t count(const Shape& shape) {
    int64_t product = 1;
    for (const int64_t size : shape) product = size < 0 || product < 0 ? -1 : product * size;
    return product;
  }

  // Registered operators receive dense tensors, so any rank can be read as a matrix.
  static pk_tensor with_strides(pk_tensor tensor, int64_t row, int64_t column = 0) {
    return {tensor.data, tensor.dtype, {row, column}};
  }

  static pk_norm_params inputs(const Call& call, const Tensor& x, const Tensor& scale) {
    const Shape shape = x.shape();
    call.shape("scale", scale);
    call.require(!shape.empty(), "x must have at least 1 axis, got a scalar");
    pk_norm_params p{};
    p.width = shape.back();
    p.rows = count(Shape(shape.begin(), shape.end() - 1));
    p.x = with_strides(call.floats("x", x, shape), p.width, 1);
    p.scale = call.floats("scale", scale, {p.width});
    return p;
  }
};

void define_fusions(pybind11::module_& module);

// Paddle's registration macros take plain functions, with one parameter for each input.
template <const NormOp& kOp>
struct LayerNormOp {
  static Tensors forward(const Tensor& x, const Tensor& scale, const Tensor& bias, float epsilon) {
    return kOp.forward(x, scale, bias, epsilon);
  }
  static Tensors backward(const Tensor& x, const Tensor& scale, const Tensor& mean,
                          const Tensor& invvar, const Tensor& dy) {
    return kOp.backward(x, scale, mean, invvar, dy);
  }
  static std::vector<Shape> shapes(const Shape& x, const Shape&, const Shape&) {
    return {x, kOp.statistics_shape(x), kOp.statistics_shape(x)};
  }
  static std::vector<DataType> dtypes(DataType, DataType scale, DataType) {
    return {scale, DataType::FLOAT32, DataType::FLOAT32};
  }
  static std::vector<Shape> gradient_shapes(const Shape& x, const Shape& scale, const Shape&,
                                            const Shape&, const Shape&) {
    return {x, scale, scale};
  }
  static std::vector<DataType> gradient_dtypes(DataType x, DataType scale, DataType, DataType,
                                               DataType) {
    return {x, scale, scale};
  }
};

template <const NormOp& kOp>
struct RmsNormOp {
  static Tensors forward(const Tensor& x, const Tensor& scale, float epsilon) {
    return kOp.forward(x, scale, {}, epsilon);
  }
  static Tensors backward(const Tensor& x, const Tensor& scale, const Tensor& invvar,
                          const Tensor& dy) {
    return kOp.backward(x, scale, {}, invvar, dy);
  }
  static std::vector<Shape> shapes(const Shape& x, const Shape&) {
    return {x, kOp.statistics_shape(x)};
  }
  static std::vector<DataType> dtypes(DataType, DataType scale) {
    return {scale, DataType::FLOAT32};
  }
  static std::vector<Shape> gradient_shapes(const Shape& x, const Shape& scale, const Shape&,
                                            const Shape&) {
    return {x, scale};
  }
  static std::vector<DataType> gradient_dtypes(DataType x, DataType scale, DataType, DataType) {
    return {x, scale};
  }
};

}  // namespace pk::binding

// Saved models refer to these operator, input and output names: they must not change.
#define PK_REGISTER_LAYER_NORM(name, Op)                                         \
  PD_BUILD_OP(name)                                                              \
      .Inputs({"x", "scale", "bias"})                                            \
      .Outputs({"y", "mean", "invvar"})                                          \
      .Attrs({"epsilon: float"})                                                 \
      .SetKernelFn(PD_KERNEL(Op::forward))                                       \
      .SetInferShapeFn(PD_INFER_SHAPE(Op::shapes))                               \
      .SetInferDtypeFn(PD_INFER_DTYPE(Op::dtypes));                              \
  PD_BUILD_GRAD_OP(name)                                                         \
      .Inputs({"x", "scale", "mean", "invvar", paddle::Grad("y")})               \
      .Outputs({paddle::Grad("x"), paddle::Grad("scale"), paddle::Grad("bias")}) \
      .SetKernelFn(PD_KERNEL(Op::backward))                                      \
      .SetInferShapeFn(PD_INFER_SHAPE(Op::gradient_shapes))                      \
      .SetInferDtypeFn(PD_INFER_DTYPE(Op::gradient_dtypes))

#define PK_REGISTER_RMS_NORM(name, Op)                      \
  PD_BUILD_OP(name)                                         \
      .Inputs({"x", "scale"})                               \
      .Outputs({"y", "invvar"})                             \
      .Attrs({"epsilon: float"})                            \
      .SetKernelFn(PD_KERNEL(Op::forward))                  \
      .SetInferShapeFn(PD_INFER_SHAPE(Op::shapes))          \
      .SetInferDtypeFn(PD_INFER_DTYPE(Op::dtypes));         \
  PD_BUILD_GRAD_OP(name)                                    \
      .Inputs({"x", "scale", "invvar", paddle::Grad("y")})  \
      .Outputs({paddle::Grad("x"), paddle::Grad("scale")})  \
      .SetKernelFn(PD_KERNEL(Op::backward))                 \
      .SetInferShapeFn(PD_INFER_SHAPE(Op::gradient_shapes)) \
      .SetInferDtypeFn(PD_INFER_DTYPE(Op::gradient_dtypes))
