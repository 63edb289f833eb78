// The norm with all its options, as plain functions: they read views in place, and cost the least
// host time.
#include <numeric>
#include <optional>

#include "fused_ln/norm_binding.h"

namespace pk::binding {
namespace {

struct Options {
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
  Lines(const Call& call, const Options& options, std::initializer_list<Tensor*> inputs)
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

  pk_norm_params params(const Options& options, const Tensor& weight, const Tensor& bias) const {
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
    p.scale = weights("weight", weight);
    p.bias = weights("bias", bias);
    return p;
  }

  pk_tensor matrix(const char* name, const Tensor& tensor) const {
    pk_tensor result = call_.floats(name, tensor, shape_);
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
    return stride(tensor, last_, last_ + 1) <= 1 && merges(tensor, 0, split_) &&
           merges(tensor, split_, last_);
  }

  const Call& call_;
  const Shape shape_;
  const int last_;
  int split_;
  int64_t width_;
  bool has_groups_;
};

// The rows of `statistics` are invvar and, for LayerNorm, the mean.
void set_statistics(pk_norm_params& p, const Tensor& statistics) {
  p.invvar = {view(statistics).data, PK_FLOAT32, {p.groups, 1}};
  if (!p.centered || !p.invvar.data) return;
  p.mean = p.invvar;
  p.mean.data = static_cast<float*>(p.invvar.data) + p.rows * p.groups;
}

Shape statistics_shape(const pk_norm_params& p) { return {1 + p.centered, p.rows * p.groups}; }

const char* name_of(const Options& options) { return options.centered ? "layer_norm" : "rms_norm"; }

// Returns y, the sum and the statistics.
Tensors forward(const Options& options, Tensor x, const Tensor& weight, const Tensor& bias,
                Tensor residual, Tensor gate, bool sum_in_fp32, bool saves_statistics) {
  const Call call(name_of(options), "x", x);
  call.require(options.epsilon >= 0, "epsilon must not be negative, got ", options.epsilon);
  const Lines lines(call, options, {&x, &residual, &gate});
  pk_norm_params p = lines.params(options, weight, bias);
  p.x = lines.matrix("x", x);
  p.residual = lines.matrix("residual", residual);
  p.gate = lines.matrix("gate", gate);
  const DataType y_dtype = weight.defined() ? weight.dtype() : x.dtype();
  if (weight.defined()) call.typed("bias", bias, weight.shape(), y_dtype);
  const Tensor y = call.empty(lines.shape(), y_dtype);
  Tensor sum, statistics;
  if (residual.defined()) {
    sum = call.empty(lines.shape(),
                     sum_in_fp32 || residual.dtype() != x.dtype() ? DataType::FLOAT32 : x.dtype());
  }
  if (saves_statistics) statistics = call.empty(statistics_shape(p), DataType::FLOAT32);
  p.y = lines.matrix("y", y);
  p.sum = lines.matrix("sum", sum);
  set_statistics(p, statistics);
  call.run(PK_KERNEL(pk_norm_forward), p);
  return {y, sum, statistics};
}

// `x` is the sum if there was a residual. The dtypes, of dx and dresidual, are pk_dtype; the second
// is negative if that gradient is not wanted. Returns dx, dweight, dbias, dresidual and dgate.
Tensors backward(const Options& options, Tensor x, const Tensor& weight, const Tensor& bias,
                 Tensor gate, const Tensor& statistics, Tensor dy, Tensor dsum, int dx_dtype,
                 int dresidual_dtype) {
  constexpr DataType kFloats[] = {DataType::FLOAT32, DataType::FLOAT16, DataType::BFLOAT16};
  const Call call(name_of(options), "x", x);
  call.shape("dy", dy);
  call.shape("statistics", statistics);
  call.require(dx_dtype >= 0 && std::max(dx_dtype, dresidual_dtype) <= PK_BFLOAT16,
               "gradients must be of a float dtype");
  const Lines lines(call, options, {&x, &gate, &dy, &dsum});
  pk_norm_params p = lines.params(options, weight, bias);
  call.typed("statistics", statistics, statistics_shape(p), DataType::FLOAT32);
  set_statistics(p, statistics);
  p.x = lines.matrix("x", x);
  p.gate = lines.matrix("gate", gate);
  p.dy = lines.matrix("dy", dy);
  p.dsum = lines.matrix("dsum", dsum);
  const Tensor dx = call.empty(lines.shape(), kFloats[dx_dtype]), dgate = call.empty_like(gate);
  const Tensor dweight = call.empty_like(weight), dbias = call.empty_like(bias);
  // Paddle adds to gradients in place, so x and the residual cannot share one.
  const Tensor dresidual =
      dresidual_dtype < 0 ? Tensor() : call.empty(lines.shape(), kFloats[dresidual_dtype]);
  p.dx = lines.matrix("dx", dx);
  p.dgate = lines.matrix("dgate", dgate);
  p.dresidual = lines.matrix("dresidual", dresidual);
  p.dscale = lines.weights("dweight", dweight);
  p.dbias = lines.weights("dbias", dbias);
  call.run(PK_KERNEL(pk_norm_backward), p);
  return {dx, dweight, dbias, dresidual, dgate};
}

using OptionsTuple = std::tuple<bool, double, double, std::optional<int64_t>, bool>;

template <typename... Args>
auto taking_a_tuple(Tensors (*function)(const Options&, Args...)) {
  return [function](const OptionsTuple& options, Args... args) {
    return function(std::apply([](auto... fields) { return Options{fields...}; }, options),
                    args...);
  };
}

}  // namespace

void define_fusions(pybind11::module_& module) {
  module.def("norm_forward", taking_a_tuple(&forward));
  module.def("norm_backward", taking_a_tuple(&backward));
}

}  // namespace pk::binding
