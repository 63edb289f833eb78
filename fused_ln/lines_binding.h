// The norm with all its options, on Paddle's tensors. Every norm operator is a case of it.
#pragma once

#include <numeric>
#include <optional>

#include "common/binding/call.h"
#include "fused_ln/norm.h"

namespace pk::binding {

struct NormOptions {
  bool centered;
  double epsilon, weight_offset;
  std::optional<int64_t> group_size;
  bool norm_before_gate;
};

// Reads tensors of one shape as (rows, width, groups). Leading axes become the rows and, unless the
// last axis is cut into groups, those from `split_` on become the groups.
class Lines {
 public:
  // Copies those of the inputs that cannot be read so.
  Lines(const Call& call, const NormOptions& options, std::initializer_list<Tensor*> inputs)
      : call_(call), shape_((*inputs.begin())->shape()), last_(shape_.size() - 1), split_(last_) {
    call.require(last_ >= 0, "x must have at least 1 axis, got a scalar");
    width_ = options.group_size.value_or(shape_[last_]);
    call.require(!options.group_size || (width_ > 0 && shape_[last_] % width_ == 0),
                 "group_size must divide the last axis of ", shape_[last_], ", got ", width_);
    has_groups_ = shape_[last_] > width_;
    const auto all_fit = [&] {
      return std::all_of(inputs.begin(), inputs.end(), [&](Tensor* t) { return fits(*t); });
    };
    while (!has_groups_ && split_ > 1 && !all_fit()) --split_;
    if (all_fit()) return;
    split_ = last_;
    for (Tensor* input : inputs) {
      if (!fits(*input)) *input = dense_copy(*input);
    }
  }

  pk_norm_params params(const NormOptions& options, const char* weight_name, In weight,
                        In bias) const {
    pk_norm_params p{};
    p.rows = size(0, split_);
    p.groups = has_groups_ ? shape_[last_] / width_ : size(split_, last_);
    p.width = width_;
    if (p.groups == 0) p.rows = 0;
    p.weights_per_group = has_groups_;
    p.centered = options.centered;
    p.epsilon = options.epsilon;
    p.scale_offset = options.weight_offset;
    p.gate_before_norm = !options.norm_before_gate;
    p.scale = weights(weight_name, weight);
    p.bias = weights("bias", bias);
    return p;
  }

  pk_tensor matrix(const char* name, const Tensor& tensor) const {
    call_.require_floats(name, tensor, shape_);
    const pk_tensor result = origin_of(tensor);
    if (!result.data) return result;
    const int64_t column = stride(tensor, last_, last_ + 1);
    return {result.data,
            result.dtype,
            {stride(tensor, 0, split_), column,
             has_groups_ ? width_ * column : stride(tensor, split_, last_)}};
  }

  pk_tensor weights(const char* name, const Tensor& tensor) const {
    pk_tensor result = call_.floats(name, tensor, {shape_[last_]});
    result.stride[1] = has_groups_ ? width_ * result.stride[0] : 0;
    return result;
  }

  const Shape& shape() const { return shape_; }

 private:
  int64_t size(int begin, int end) const {
    return std::accumulate(shape_.begin() + begin, shape_.begin() + end, int64_t{1},
                           std::multiplies());
  }

  // Of the innermost axis in the range that is longer than 1.
  int64_t stride(const Tensor& tensor, int begin, int end) const {
    while (end > begin && shape_[end - 1] == 1) --end;
    return end > begin ? tensor.strides()[end - 1] : 0;
  }

  bool merges(const Tensor& tensor, int begin, int end) const {
    for (int axis = begin; axis < end; ++axis) {
      if (shape_[axis] > 1 && size(axis + 1, end) > 1 &&
          tensor.strides()[axis] != stride(tensor, begin, end) * size(axis + 1, end))
        return false;
    }
    return true;
  }

  // A tensor of the wrong shape passes, to be refused by name.
  bool fits(const Tensor& tensor) const {
    if (!tensor.defined() || tensor.numel() == 0 || tensor.shape() != shape_) return true;
    const int64_t column = stride(tensor, last_, last_ + 1);
    return (column == 0 || column == 1) && merges(tensor, 0, split_) &&
           merges(tensor, split_, last_);
  }

  const Call& call_;
  const Shape shape_;
  const int last_;
  int split_;
  int64_t width_;
  bool has_groups_;
};

// What errors call the operator and its weight.
struct NormNames {
  const char *op, *weight;
};

// One fp32 value for each line, in any shape.
inline pk_tensor per_line(const Call& call, const pk_norm_params& p, const char* name, In tensor) {
  if (!tensor.defined()) return {};
  call.require(tensor.numel() == p.rows * p.groups, name, " must hold one value for each of ",
               p.rows * p.groups, " rows, got shape ", tensor.shape());
  call.require_dtype(name, tensor, DataType::FLOAT32);
  call.require_shape(name, tensor, tensor.shape());
  return {origin_of(tensor).data, PK_FLOAT32, {p.groups, 1}};
}

enum class Statistics { kNone, kFlat, kLikeRows };

// Returns y, the sum, the mean and invvar.
inline Tensors norm_forward(NormNames names, const NormOptions& options, Tensor x, In weight,
                            In bias, Tensor residual, Tensor gate, bool sum_in_fp32,
                            Statistics statistics) {
  const Call call(names.op, "x", x);
  call.require(options.epsilon >= 0, "epsilon must not be negative, got ", options.epsilon);
  const Lines lines(call, options, {&x, &residual, &gate});
  pk_norm_params p = lines.params(options, names.weight, weight, bias);
  p.x = lines.matrix("x", x);
  p.residual = lines.matrix("residual", residual);
  p.gate = lines.matrix("gate", gate);
  const DataType y_dtype = weight.defined() ? weight.dtype() : x.dtype();
  if (weight.defined()) call.require_dtype("bias", bias, y_dtype);
  const Tensor y = call.empty(lines.shape(), y_dtype);
  Tensor sum, mean, invvar;
  if (residual.defined()) {
    sum = call.empty(lines.shape(),
                     sum_in_fp32 || residual.dtype() != x.dtype() ? DataType::FLOAT32 : x.dtype());
  }
  if (statistics != Statistics::kNone) {
    const Shape rows(lines.shape().begin(), lines.shape().end() - 1);
    invvar = call.empty(statistics == Statistics::kFlat ? Shape{p.rows * p.groups} : rows,
                        DataType::FLOAT32);
    if (options.centered) mean = call.empty_like(invvar);
    p.mean = {origin_of(mean).data, PK_FLOAT32, {p.groups, 1}};
    p.invvar = {origin_of(invvar).data, PK_FLOAT32, {p.groups, 1}};
  }
  p.y = lines.matrix("y", y);
  p.sum = lines.matrix("sum", sum);
  call.run(PK_KERNEL(pk_norm_forward), p);
  return {y, sum, mean, invvar};
}

// `x` is the sum if there was a residual, and `bias` is only a model for its gradient. Returns dx,
// dweight, dbias, dresidual unless its dtype is undefined, and dgate.
inline Tensors norm_backward(NormNames names, const NormOptions& options, Tensor x, In weight,
                             In bias, Tensor gate, In mean, In invvar, Tensor dy, Tensor dsum,
                             DataType dx_dtype, DataType dresidual_dtype) {
  const Call call(names.op, "x", x);
  const Lines lines(call, options, {&x, &gate, &dy, &dsum});
  pk_norm_params p = lines.params(options, names.weight, weight, bias);
  p.mean = per_line(call, p, "mean", mean);
  p.invvar = per_line(call, p, "invvar", invvar);
  p.x = lines.matrix("x", x);
  p.gate = lines.matrix("gate", gate);
  if (weight.defined()) call.require_dtype("dy", dy, weight.dtype());
  p.dy = lines.matrix("dy", dy);
  p.dsum = lines.matrix("dsum", dsum);
  const Tensor dx = call.empty(lines.shape(), dx_dtype), dgate = call.empty_like(gate);
  const Tensor dweight = call.empty_like(weight), dbias = call.empty_like(bias);
  // Paddle adds to gradients in place, so x and the residual cannot share one.
  const Tensor dresidual = dresidual_dtype == DataType::UNDEFINED
                               ? Tensor()
                               : call.empty(lines.shape(), dresidual_dtype);
  p.dx = lines.matrix("dx", dx);
  p.dgate = lines.matrix("dgate", dgate);
  p.dresidual = lines.matrix("dresidual", dresidual);
  p.dscale = lines.weights("dweight", dweight);
  p.dbias = lines.weights("dbias", dbias);
  call.run(PK_KERNEL(pk_norm_backward), p);
  return {dx, dweight, dbias, dresidual, dgate};
}

}  // namespace pk::binding
