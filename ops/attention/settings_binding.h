// What every attention binding takes from Paddle's flags and the environment.
#pragma once

#include "common/binding/imitation.h"
#include "ops/attention/attention.h"
#if __has_include("paddle/common/flags.h")
#include "paddle/common/flags.h"
#else
#include "paddle/phi/core/flags.h"
#endif

namespace pk::binding {

// `absent` if this Paddle has no such flag.
template <typename T>
T paddle_flag(const char* name, T absent) {
  const auto& flags = phi::GetExportedFlagInfoMap();
  const auto found = flags.find(name);
  return found == flags.end() ? absent : *static_cast<const T*>(found->second.value_ptr);
}

inline void read_gpu_settings(const Call& call, pk_attention_params& p) {
  call.require_sm80("this", "a tensor-core kernel");
  p.deterministic = paddle_flag("cudnn_deterministic", false);
  p.as_sm = imitated_sm(call, "PADDLE_KERNELS_ATTENTION_SM");
}

}  // namespace pk::binding
