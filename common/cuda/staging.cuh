// Copies of matrices whose rows a kernel cannot fetch 16 bytes at a time.
#pragma once

#include "common/tensor.h"

namespace pk::cuda {

inline bool has_aligned_rows(const pk_tensor& matrix, int64_t rows, int64_t columns) {
  return matrix.data && can_pack(matrix, 1, 16 / dtype_bytes(matrix.dtype)) &&
         (rows == 1 || matrix.stride[0] >= columns);
}

inline pk_tensor aligned_room(Workspace& workspace, int64_t dtype, int64_t rows, int64_t columns) {
  const int64_t pitch = ceil_div(columns * dtype_bytes(dtype), 16) * 16;
  return {workspace.take<char>(rows * pitch), dtype, {pitch / dtype_bytes(dtype), 1}};
}

// The matrix if it is absent, or has aligned rows of whole chunks in that dtype. Else room for it.
inline pk_tensor readable(Workspace& workspace, const pk_tensor& matrix, int64_t dtype,
                          int64_t rows, int64_t columns) {
  const bool is_whole = matrix.dtype == dtype && columns * dtype_bytes(dtype) % 16 == 0;
  return !matrix.data || (is_whole && has_aligned_rows(matrix, rows, columns))
             ? matrix
             : aligned_room(workspace, dtype, rows, columns);
}

}  // namespace pk::cuda
