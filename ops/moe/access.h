// How an elementwise step reads and writes its rows, and the copy that gathers them.
#pragma once

#include "ops/moe/products.h"

namespace pk::moe {

// For any dtype and strides. The GPU also has one for aligned packs (device_cuda.cuh).
struct ElementAccess {
  static constexpr int kCount = 1;

  struct Value {
    float value;
    PK_INLINE float operator[](int) const { return value; }
  };

  PK_INLINE static Value load(const pk_tensor& matrix, int64_t row, int64_t column) {
    return {read(matrix, row, column)};
  }
  PK_INLINE static void store(const float* values, const pk_tensor& matrix, int64_t row,
                              int64_t column) {
    write(values[0], matrix, row, column);
  }
};

template <typename Access, typename Device>
void copy_sorted(Device& device, const Schedule& s, SortedRows from, int64_t columns,
                 pk_tensor to) {
  const int64_t* used = s.starts + s.experts;
  device.for_rows(s.rows, columns / Access::kCount, [=] PK_ON_DEVICE(int64_t row, int64_t index) {
    if (row >= *used) return;
    const auto loaded = Access::load(from.tensor, from.source(row), index * Access::kCount);
    float values[Access::kCount];
    PK_UNROLL
    for (int i = 0; i < Access::kCount; ++i) values[i] = loaded[i];
    Access::store(values, to, row, index * Access::kCount);
  });
}

template <typename Device>
SortedRows copy_sorted(Device& device, const Schedule& s, SortedRows from, int64_t columns,
                       pk_tensor to) {
  device.with_access(columns, {from.tensor, to}, [&](auto access) {
    copy_sorted<decltype(access)>(device, s, from, columns, to);
  });
  return {to};
}

}  // namespace pk::moe
