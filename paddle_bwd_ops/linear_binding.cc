// matmul_bwd and add_bwd, through Paddle's own gradient kernels on every device.
#include <algorithm>

#include "common/binding/operator.h"

// Paddle exports these but ships no header for them.
namespace paddle::experimental {
void matmul_grad(const Tensor& x, const Tensor& y, const Tensor& dout, bool transpose_x,
                 bool transpose_y, Tensor* dx, Tensor* dy);
void add_grad(const Tensor& x, const Tensor& y, const Tensor& dout, int axis, Tensor* dx,
              Tensor* dy);
}  // namespace paddle::experimental

namespace pk::binding {
namespace {

// Paddle's CPU kernels have no half precision.
Tensor computable(const Tensor& tensor) {
  const bool half = tensor.dtype() == DataType::FLOAT16 || tensor.dtype() == DataType::BFLOAT16;
  return half && tensor.is_cpu() ? contiguous(tensor).cast(DataType::FLOAT32) : contiguous(tensor);
}

Tensor as_dtype(const Tensor& tensor, DataType dtype) {
  return tensor.dtype() == dtype ? tensor : tensor.cast(dtype);
}

Tensor with_shape(const Tensor& tensor, const Shape& shape) {
  return tensor.shape() == shape ? tensor : paddle::experimental::reshape(tensor, shape);
}

Tensor zeros(const Call& call, const Shape& shape, const Tensor& model) {
  const bool empty = std::count(shape.begin(), shape.end(), 0);
  if (empty) return call.empty(shape, model.dtype());
  return paddle::experimental::full(shape, 0, model.dtype(), model.place());
}

// NumPy's rule. Sizes that do not match, and unknown ones, give -1.
Shape broadcast(Shape a, Shape b) {
  if (a.size() < b.size()) std::swap(a, b);
  b.insert(b.begin(), a.size() - b.size(), 1);
  for (size_t axis = 0; axis < a.size(); ++axis) {
    if (a[axis] != b[axis] && b[axis] != 1) a[axis] = a[axis] == 1 ? b[axis] : -1;
  }
  return a;
}

// Of two operands with at least two axes each.
Shape product_shape(const Shape& x, const Shape& y) {
  Shape shape = broadcast({x.begin(), x.end() - 2}, {y.begin(), y.end() - 2});
  shape.insert(shape.end(), {x.end()[-2], y.back()});
  return shape;
}

Tensors matmul_backward(const Tensor& x, const Tensor& y, const Tensor& dout, bool transpose_x,
                        bool transpose_y) {
  const Call call("matmul_bwd", "x", x);
  Shape left = x.shape(), right = y.shape();
  call.require(!left.empty() && !right.empty(), "x and y must have at least 1 axis, got shapes ",
               left, " and ", right);
  const bool x_is_vector = left.size() == 1, y_is_vector = right.size() == 1;
  if (x_is_vector) left.insert(left.begin(), 1);
  if (y_is_vector) right.push_back(1);
  if (transpose_x && !x_is_vector) std::swap(left.end()[-2], left.back());
  if (transpose_y && !y_is_vector) std::swap(right.end()[-2], right.back());
  Shape product = product_shape(left, right);
  call.require(left.back() == right.end()[-2] && !std::count(product.begin(), product.end(), -1),
               "x and y must be multipliable, got shapes ", x.shape(), " and ", y.shape());
  if (x_is_vector) product.erase(product.end() - 2);
  if (y_is_vector) product.pop_back();
  call.require_dtype("y", y, x.dtype());
  call.require_shape("y", y, y.shape());
  call.require_dtype("out_grad", dout, x.dtype());
  call.require_shape("out_grad", dout, product);
  if (x.numel() == 0 || y.numel() == 0)
    return {zeros(call, x.shape(), x), zeros(call, y.shape(), x)};
  Tensor dx, dy;
  // Paddle's gradient fails on some pairs of batched operands that differ in rank.
  const auto operand = [&](const Tensor& tensor) {
    Shape shape = tensor.shape();
    if (shape.size() > 2)
      shape.insert(shape.begin(), std::max(left.size(), right.size()) - shape.size(), 1);
    return with_shape(computable(tensor), shape);
  };
  paddle::experimental::matmul_grad(operand(x), operand(y), computable(dout), transpose_x,
                                    transpose_y, &dx, &dy);
  return {with_shape(as_dtype(dx, x.dtype()), x.shape()),
          with_shape(as_dtype(dy, y.dtype()), y.shape())};
}

Tensors add_backward(const Tensor& x, const Tensor& weight, const Tensor& bias, const Tensor& dout,
                     int axis) {
  const Call call("add_bwd", "out_grad", dout);
  call.require(x.dims().size() >= 2 && weight.dims().size() >= 2,
               "x and weight must have at least 2 axes, got shapes ", x.shape(), " and ",
               weight.shape());
  const Shape product = product_shape(x.shape(), weight.shape());
  // Paddle lines the operand with fewer axes up at `axis`, or at the end for -1.
  Shape longer = product, shorter = bias.shape();
  if (longer.size() < shorter.size()) std::swap(longer, shorter);
  const int spare = longer.size() - shorter.size();
  call.require(axis >= -1 && axis <= spare, "axis must be from -1 to ", spare, ", got ", axis);
  if (axis >= 0) shorter.resize(longer.size() - axis, 1);
  const Shape sum = broadcast(longer, shorter);
  call.require(!std::count(sum.begin(), sum.end(), -1), "bias must broadcast with x @ weight, ",
               product, ", got ", bias.shape());
  call.require_shape("out_grad", dout, sum);
  const auto is_complex = [](In tensor) {
    return tensor.dtype() == DataType::COMPLEX64 || tensor.dtype() == DataType::COMPLEX128;
  };
  call.require(is_complex(bias) == is_complex(dout),
               "bias and out_grad must both be real or both complex, got ", bias.dtype(), " and ",
               dout.dtype());
  if (dout.numel() == 0) return {zeros(call, product, dout), zeros(call, bias.shape(), bias)};
  // The gradient of a sum reads only the shapes of its operands.
  const Tensor gradient = computable(dout);
  Tensor dproduct, dbias;
  paddle::experimental::add_grad(product == sum ? gradient : call.empty(product, gradient.dtype()),
                                 call.empty(bias.shape(), gradient.dtype()), gradient, axis,
                                 &dproduct, &dbias);
  return {as_dtype(dproduct, dout.dtype()), as_dtype(dbias, bias.dtype())};
}

Specs infer_add(const Specs& inputs, const AttributeOf&) {
  const Shape &x = inputs[0].shape, &weight = inputs[1].shape;
  const bool are_matrices = x.size() >= 2 && weight.size() >= 2;  // If not, the call will say so.
  return {{are_matrices ? product_shape(x, weight) : x, inputs[3].dtype}, inputs[2]};
}

}  // namespace

void declare_linear(pybind11::module_& module) {
  declare<matmul_backward>(module, "matmul_bwd",
                           {
                               .name = "matmul_bwd",
                               .inputs = {"x", "y", "out_grad"},
                               .attributes = {"transpose_x", "transpose_y"},
                               .outputs = {"x_grad", "y_grad"},
                               .infer = like<0, 1>,
                               .takes_distributed = true,
                           });
  declare<add_backward>(module, "add_bwd",
                        {
                            .name = "add_bwd",
                            .inputs = {"x", "weight", "bias", "out_grad"},
                            .attributes = {"axis"},
                            .outputs = {"xw_grad", "bias_grad"},
                            .infer = infer_add,
                            .takes_distributed = true,
                        });
}

}  // namespace pk::binding
