// The setting that runs an older GPU's kernels on a newer one, to test them.
#pragma once

#include <cstdlib>

#include "common/binding/call.h"

namespace pk::binding {

// For the field `as_sm`: 0 unless the environment variable is set.
inline int imitated_sm(const Call& call, const char* variable) {
  const char* setting = std::getenv(variable);
  if (!setting) return 0;
  const std::string chosen = setting;
  call.require(chosen == "80" || chosen == "86", variable, " must be 80 or 86, got ", chosen);
  return std::stoi(chosen);
}

inline int imitated_gemm_sm(const Call& call) {
  return imitated_sm(call, "PADDLE_KERNELS_GEMM_SM");
}

}  // namespace pk::binding
