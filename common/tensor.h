// Element access to a pk_tensor whose dtype is known only at run time, and workspace layout.
#pragma once

#include <cmath>
#include <type_traits>

#include "common/dtypes.h"

namespace pk {

template <typename T>
PK_INLINE constexpr T ceil_div(T count, int64_t divisor) {
  return (count + divisor - 1) / divisor;
}

PK_INLINE constexpr int64_t lesser(int64_t a, int64_t b) { return a < b ? a : b; }
PK_INLINE constexpr int64_t greater(int64_t a, int64_t b) { return a > b ? a : b; }

// Entry points refuse other dtypes with these, before they read anything. Absent tensors pass.
template <typename... Tensors>
bool are_floats(const Tensors&... tensors) {
  return ((!tensors.data || is_float(tensors.dtype)) && ...);
}

template <typename... Tensors>
bool are_indices(const Tensors&... tensors) {
  return ((!tensors.data || is_index(tensors.dtype)) && ...);
}

template <typename... Tensors>
bool are_of(int64_t dtype, const Tensors&... tensors) {
  return ((!tensors.data || tensors.dtype == dtype) && ...);
}

PK_INLINE int64_t offset(const pk_tensor& tensor, int64_t i, int64_t j = 0, int64_t k = 0,
                         int64_t l = 0) {
  return i * tensor.stride[0] + j * tensor.stride[1] + k * tensor.stride[2] + l * tensor.stride[3];
}

template <typename T, typename... Index>
PK_INLINE T* address(const pk_tensor& tensor, Index... index) {
  return static_cast<T*>(tensor.data) + offset(tensor, index...);
}

// NaN if the tensor is not of a float dtype.
template <typename... Index>
PK_INLINE float read(const pk_tensor& tensor, Index... index) {
  if (tensor.dtype == PK_FLOAT32) return *address<float>(tensor, index...);
  if (tensor.dtype != PK_FLOAT16 && tensor.dtype != PK_BFLOAT16) return NAN;
  const uint16_t bits = *address<uint16_t>(tensor, index...);
  return tensor.dtype == PK_FLOAT16 ? to_float(Half{bits}) : to_float(BFloat16{bits});
}

template <typename... Index>
PK_INLINE float read_or_zero(const pk_tensor& tensor, Index... index) {
  return tensor.data ? read(tensor, index...) : 0.f;
}

template <typename... Index>
PK_INLINE int64_t read_integer(const pk_tensor& tensor, Index... index) {
  return tensor.dtype == PK_INT32 ? *address<int32_t>(tensor, index...)
                                  : *address<int64_t>(tensor, index...);
}

// Does nothing if the tensor is absent, or not of a float dtype.
template <typename... Index>
PK_INLINE void write(float value, const pk_tensor& tensor, Index... index) {
  if (!tensor.data) return;
  if (tensor.dtype == PK_FLOAT32) {
    *address<float>(tensor, index...) = value;
  } else if (tensor.dtype == PK_FLOAT16 || tensor.dtype == PK_BFLOAT16) {
    *address<uint16_t>(tensor, index...) = tensor.dtype == PK_FLOAT16
                                               ? from_float<Half>(value).bits
                                               : from_float<BFloat16>(value).bits;
  }
}

// The slot of a state pool that a batch row uses, or -1 if its index points outside the pool.
PK_INLINE int64_t pool_slot(const pk_tensor& indices, int64_t row, int64_t slots) {
  const int64_t slot = indices.data ? read_integer(indices, row) : row;
  return slot >= 0 && slot < slots ? slot : -1;
}

// Whether the channels of a (batch, channel, step) tensor lie closer together than its steps.
inline bool is_channel_last(const pk_tensor& tensor, int64_t channels, int64_t length) {
  return channels > 1 && (length == 1 || tensor.stride[1] < tensor.stride[2]);
}

// Whether packs of `count` elements along `axis` are dense and aligned. Absent tensors pass.
inline bool can_pack(const pk_tensor& tensor, int axis, int count) {
  if (!tensor.data) return true;
  const int64_t bytes = dtype_bytes(tensor.dtype);
  if (bytes == 0) return false;
  const int64_t alignment = lesser(bytes * count, 16);
  bool packs = reinterpret_cast<uintptr_t>(tensor.data) % alignment == 0;
  for (int other = 0; other < 4; ++other) {
    const int64_t stride = tensor.stride[other];
    packs &= other == axis ? stride == 1 : stride * bytes % alignment == 0;
  }
  return packs;
}

// Hands out pieces of the caller's workspace. They may be used only if fits() then returns true.
class Workspace {
 public:
  explicit Workspace(pk_launch* launch) : launch_(launch) {}

  template <typename T = float>
  T* take(int64_t count) {
    const uintptr_t piece = reinterpret_cast<uintptr_t>(launch_->workspace) + used_;
    used_ += ceil_div<int64_t>(count * sizeof(T), kAlignment) * kAlignment;
    return reinterpret_cast<T*>(piece);
  }

  // If the workspace is too small, tells the caller the size that is needed.
  bool fits() const {
    if (used_ <= launch_->workspace_bytes) return true;
    launch_->workspace_bytes = used_;
    return false;
  }

 private:
  static constexpr int64_t kAlignment = 256;
  pk_launch* launch_;
  int64_t used_ = 0;
};

}  // namespace pk

#define PK_RETURN_IF_FAILED(call)                 \
  do {                                            \
    if (const int status = (call)) return status; \
  } while (false)
