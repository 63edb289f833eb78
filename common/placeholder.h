// A registered operator with a gradient gets and returns every tensor that is differentiable. An
// absent one is a zero of shape [1], and an attribute says that it is absent.
#pragma once

#include "common/binding.h"

namespace pk::binding {

inline Tensor given_if(bool is_given, const Tensor& tensor) { return is_given ? tensor : Tensor(); }

inline Shape shape_if(bool is_given, const Shape& shape) { return is_given ? shape : Shape{1}; }

inline Tensor placeholder(const Tensor& beside, DataType dtype = DataType::FLOAT32) {
  return paddle::experimental::full({1}, 0, dtype, beside.place());
}

// The first result is never absent.
inline Tensors with_placeholders(Tensors results) {
  for (Tensor& result : results) result = result.defined() ? result : placeholder(results[0]);
  return results;
}

}  // namespace pk::binding
