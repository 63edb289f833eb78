#pragma once

#include "common/tensor.h"

namespace pk::attention {

// Dense features, rows aligned to 16 bytes, and for TMA no negative stride.
inline bool has_gpu_layout(const pk_tensor& tensor) {
  const int64_t* stride = tensor.stride;
  return can_pack(tensor, 3, 8) && stride[0] >= 0 && stride[1] >= 0 && stride[2] >= 0;
}

}  // namespace pk::attention
