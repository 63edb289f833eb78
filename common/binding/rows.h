// Tensors with any number of axes, for kernels that take a few axes of rows and one of columns.
#pragma once

#include <array>

#include "common/binding/tensors.h"

namespace pk::binding {

// A contiguous tensor, with its leading axes as rows.
inline pk_tensor as_matrix(In dense) {
  pk_tensor matrix = origin_of(dense);
  if (matrix.data) matrix.stride[0] = dense.shape().back(), matrix.stride[1] = 1;
  return matrix;
}

// Gives tensors that share their leading axes exactly kAxes of those. Axes are merged where every
// tensor's strides allow it; if too many are left, the tensors are copied.
template <int kAxes>
class Rows {
 public:
  Rows(const Shape& leading, Tensors given) : tensors_(std::move(given)), rank_(leading.size()) {
    if (merge(leading)) return;
    for (Tensor& tensor : tensors_) tensor = tensor.defined() ? contiguous(tensor) : tensor;
    merge(leading);
  }

  int64_t size(int axis) const { return sizes_[axis]; }

  // The tensor at this index of those given. A result must be contiguous.
  pk_tensor operator[](size_t index) const {
    const Tensor& tensor = tensors_[index];
    pk_tensor result = origin_of(tensor);
    if (!result.data) return result;
    for (int axis = 0; axis < kAxes; ++axis)
      result.stride[axis] = sizes_[axis] == 1 ? 0 : tensor.strides()[innermost_[axis]];
    if (tensor.dims().size() > rank_) result.stride[kAxes] = tensor.strides()[rank_];
    return result;
  }

 private:
  bool merge(const Shape& leading) {
    sizes_.fill(1);
    int group = kAxes;
    for (int axis = rank_ - 1; axis >= 0; --axis) {
      if (leading[axis] == 1) continue;
      const auto continues = [&](In t) {
        return !origin_of(t).data ||
               t.strides()[axis] == t.strides()[innermost_[group]] * sizes_[group];
      };
      if (group == kAxes || !std::all_of(tensors_.begin(), tensors_.end(), continues)) {
        if (--group < 0) return false;
        innermost_[group] = axis;
      }
      sizes_[group] *= leading[axis];
    }
    return true;
  }

  Tensors tensors_;
  const int rank_;
  std::array<int64_t, kAxes> sizes_;
  std::array<int, kAxes> innermost_{};  // Of the given axes that each one stands for.
};

}  // namespace pk::binding
