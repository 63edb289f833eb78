// Paddle's tensors: their dtypes and layouts, and their form for the kernels.
#pragma once

#include <algorithm>

#include "common/binding/errors.h"
#include "common/tensor.h"
#include "paddle/common/ddim.h"
#include "paddle/phi/api/include/api.h"
#include "paddle/phi/api/include/tensor.h"

namespace pk::binding {

using paddle::DataType;
using paddle::Tensor;
using Tensors = std::vector<Tensor>;

// Converts to an undefined tensor if it is absent.
class OptionalTensor {
 public:
  OptionalTensor() = default;
  OptionalTensor(const Tensor& tensor) : tensor_(tensor) {}

  operator const Tensor&() const { return tensor_; }
  const Tensor* operator->() const { return &tensor_; }
  bool defined() const { return tensor_.defined(); }

 private:
  Tensor tensor_;
};

// A function's tensor arguments. Only the second kind can be None.
using In = const Tensor&;
using Optional = const OptionalTensor&;

// -1 for a dtype that no kernel knows.
inline int64_t dtype_code(DataType dtype) {
#define PK_ROW(code, T, bits, paddle) \
  if (dtype == DataType::paddle) return code;
  PK_FOR_EACH_DTYPE(PK_ROW)
#undef PK_ROW
  return dtype == DataType::BOOL ? PK_UINT8 : -1;
}

inline DataType paddle_dtype(int64_t dtype) {
#define PK_ROW(code, T, bits, paddle) \
  if (dtype == code) return DataType::paddle;
  PK_FOR_EACH_DTYPE(PK_ROW)
#undef PK_ROW
  return DataType::UNDEFINED;
}

// Without strides, for a binding that merges axes.
inline pk_tensor origin_of(In tensor) {
  if (!tensor.defined()) return {};
  return {tensor.numel() ? const_cast<void*>(tensor.data()) : nullptr, dtype_code(tensor.dtype())};
}

// An axis of size 1 gets stride 0: its real stride is arbitrary and would fail alignment tests.
inline pk_tensor view(In tensor) {
  pk_tensor result = origin_of(tensor);
  if (!result.data) return result;
  const auto &sizes = tensor.dims(), &strides = tensor.strides();
  if (sizes.size() > 4) fail(kValueError, "a kernel's tensor", "has over 4 axes: ", tensor.shape());
  for (int axis = 0; axis < sizes.size(); ++axis)
    result.stride[axis] = sizes[axis] == 1 ? 0 : strides[axis];
  return result;
}

// The same elements, with an axis of size 1 before `axis`.
inline pk_tensor with_unit_axis(pk_tensor tensor, int axis) {
  for (int later = 3; later > axis; --later) tensor.stride[later] = tensor.stride[later - 1];
  tensor.stride[axis] = 0;
  return tensor;
}

// Paddle's operators copy a view before they read it.
inline Tensor dense_copy(In tensor) { return paddle::experimental::assign(tensor); }

// Copies only a tensor that is not contiguous.
inline Tensor contiguous(In tensor) {
  int64_t stride = 1;
  for (int axis = tensor.dims().size() - 1; axis >= 0 && tensor.numel() > 0;
       stride *= tensor.dims()[axis--]) {
    if (tensor.dims()[axis] > 1 && tensor.strides()[axis] != stride) return dense_copy(tensor);
  }
  return tensor;
}

}  // namespace pk::binding
