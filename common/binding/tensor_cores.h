// The check of an operator whose GPU kernels take only half precision.
#pragma once

#include "common/binding/call.h"

namespace pk::binding {

inline void require_tensor_core_input(const Call& call, In x) {
  call.require_floats("x", x, x.shape());
  call.require(!call.on_gpu() || x.dtype() != DataType::FLOAT32,
               "x must be float16 or bfloat16 on the GPU; use half precision or AMP");
  call.require_sm80("x", "multiplied on tensor cores");
}

}  // namespace pk::binding
