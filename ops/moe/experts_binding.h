// An argument that holds a matrix for each expert.
#pragma once

#include "common/binding/python.h"
#include "ops/gemm/weight_binding.h"
#include "ops/moe/moe.h"

namespace pk::binding {

class Experts {
 public:
  Experts() = default;
  Experts(In stacked) : stacked_(stacked) {}

  // None, a stacked tensor, a list of matrices, or a list of quantised weights' kernel arguments.
  Experts(const Parameter& parameter, pybind11::handle given) {
    if (!pybind11::isinstance<pybind11::list>(given)) {
      stacked_ = parameter.convert<OptionalTensor>(given);
      return;
    }
    const Parameter item{parameter.op, "each item of " + parameter.name};
    for (const pybind11::handle own : given) {
      if (!pybind11::isinstance<pybind11::list>(own)) {
        matrices_.push_back(item.dense_tensor(own));
        continue;
      }
      const auto fields = pybind11::reinterpret_borrow<pybind11::list>(own);
      const auto optional = [&](int i) { return item.convert<OptionalTensor>(fields[i]); };
      quantized_.push_back({item.dense_tensor(fields[0]), item.dense_tensor(fields[1]), optional(2),
                            optional(3), item.convert<int64_t>(fields[4]),
                            item.convert<int>(fields[5]), item.convert<int>(fields[6])});
    }
  }

  bool defined() const { return stacked_.defined() || !matrices_.empty() || is_quantized(); }
  bool is_quantized() const { return !quantized_.empty(); }

  // (experts, inputs, outputs), going by the first of a list.
  Shape shape(const Call& call, const std::string& name) const {
    if (stacked_.defined()) return call.shape(name.c_str(), stacked_, 3);
    const In first = is_quantized() ? quantized_[0].scales : matrices_.at(0);
    const Shape own = call.shape((name + "[0]").c_str(), first, 2);
    return {count(), is_quantized() ? quantized_[0].inputs : own[0], own[1]};
  }

  // The result lives as long as this does.
  pk_experts checked(const Call& call, const std::string& name, const Shape& wanted) {
    if (!defined() || stacked_.defined()) return {call.floats(name.c_str(), stacked_, wanted)};
    call.require(count() == wanted[0], name, " must have ", wanted[0], " experts, got ", count());
    const Shape matrix{wanted[1], wanted[2]};
    each_.clear();
    return is_quantized() ? checked_quantized(call, name, matrix)
                          : checked_dense(call, name, matrix);
  }

  // Room for its gradient.
  Experts empty_like(const Call& call) const {
    Experts result(call.empty_like(stacked_));
    for (In matrix : matrices_) result.matrices_.push_back(call.empty_like(matrix));
    return result;
  }

  Tensors tensors() const { return stacked_.defined() ? Tensors{stacked_} : matrices_; }

 private:
  int64_t count() const { return matrices_.size() + quantized_.size(); }

  static std::string item(const std::string& name, size_t index) {
    return name + "[" + std::to_string(index) + "]";
  }

  pk_experts checked_dense(const Call& call, const std::string& name, const Shape& shape) {
    bool have_same_strides = true;
    for (size_t e = 0; e < matrices_.size(); ++e) {
      const std::string own = item(name, e);
      call.require_floats(own.c_str(), matrices_[e], shape);
      call.require_dtype(own.c_str(), matrices_[e], matrices_[0].dtype());
      have_same_strides &= matrices_[e].strides() == matrices_[0].strides();
    }
    for (Tensor& matrix : matrices_) {
      if (!have_same_strides) matrix = contiguous(matrix);
      each_.push_back({origin_of(matrix).data});
    }
    return {with_unit_axis(view(matrices_[0]), 0), each_.data()};
  }

  pk_experts checked_quantized(const Call& call, const std::string& name, const Shape& shape) {
    const QuantizedWeight& first = quantized_[0];
    for (size_t e = 0; e < quantized_.size(); ++e) {
      QuantizedWeight& w = quantized_[e];
      call.require_dtype("order", w.order, DataType::INT32);
      const pk_weight_only_params p = describe(call, w);
      const Shape own{p.inputs, p.outputs};
      call.require(own == shape, item(name, e), " must have shape ", shape, ", got ", own);
      call.require(w.bits == first.bits && w.group_size == first.group_size &&
                       w.scales.dtype() == first.scales.dtype(),
                   item(name, e), " must have the bits, group size and dtype of the first");
      const auto dense = [](Tensor& field) {
        return field.defined() ? origin_of(field = contiguous(field)).data : nullptr;
      };
      each_.push_back({p.codes.data, dense(w.scales), dense(w.zeros), dense(w.order)});
    }
    return {origin_of(first.scales), each_.data(), first.bits, first.group_size};
  }

  Tensor stacked_;
  Tensors matrices_;
  std::vector<QuantizedWeight> quantized_;
  std::vector<pk_expert> each_;
};

}  // namespace pk::binding
