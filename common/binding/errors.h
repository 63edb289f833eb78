// The bindings' errors. Each carries its kind, which selects the Python exception whether the call
// came through pybind11, autograd or a graph.
#pragma once

#include <sstream>
#include <string>
#include <vector>

// With CUDA on, this header needs those of cuBLAS and cuDNN, for parts that are not used here.
#pragma push_macro("PADDLE_WITH_CUDA")
#undef PADDLE_WITH_CUDA
#include "paddle/phi/core/enforce.h"
#pragma pop_macro("PADDLE_WITH_CUDA")

namespace pk::binding {

using Shape = std::vector<int64_t>;

inline std::ostream& operator<<(std::ostream& stream, const Shape& shape) {
  stream << '[';
  for (size_t axis = 0; axis < shape.size(); ++axis) stream << (axis ? ", " : "") << shape[axis];
  return stream << ']';
}

using ErrorKind = common::ErrorCode;
constexpr ErrorKind kValueError = ErrorKind::INVALID_ARGUMENT;
constexpr ErrorKind kNotImplementedError = ErrorKind::UNIMPLEMENTED;
constexpr ErrorKind kMemoryError = ErrorKind::RESOURCE_EXHAUSTED;
constexpr ErrorKind kRuntimeError = ErrorKind::PRECONDITION_NOT_MET;

// EnforceNotMet is in the first of these from Paddle 3, and in the second before.
namespace enforce {
using namespace common::enforce;
using namespace phi::enforce;
}  // namespace enforce

// Paddle aborts the process if a registered operator throws anything but its own exceptions.
class Error : public enforce::EnforceNotMet {
 public:
  Error(ErrorKind kind, const std::string& message)
      : EnforceNotMet(common::ErrorSummary(kind, message), "paddle-kernels", 0),
        message_(message) {}

  const char* what() const noexcept override { return message_.c_str(); }

 private:
  std::string message_;
};

template <typename... Words>
[[noreturn]] __attribute__((cold, noinline)) void fail(ErrorKind kind, const std::string& op,
                                                       const Words&... words) {
  std::ostringstream text;
  ((text << op << ": ") << ... << words);
  throw Error(kind, text.str());
}

}  // namespace pk::binding
