// What every Paddle binding does: check arguments, allocate, choose the device, run a kernel.
#pragma once

#include <algorithm>
#include <sstream>
#include <string>
#include <vector>

#include "common/tensor.h"
#include "paddle/common/ddim.h"
#include "paddle/common/exception.h"
#include "paddle/phi/api/include/api.h"
#include "paddle/phi/api/include/tensor.h"

#ifdef PADDLE_WITH_CUDA
#define PK_KERNEL(name) name##_cpu, name##_cuda
#else
#define PK_KERNEL(name) name##_cpu, decltype (&name##_cpu)(nullptr)
#endif

namespace pk::binding {

using paddle::DataType;
using paddle::Tensor;
using Shape = std::vector<int64_t>;
using Tensors = std::vector<Tensor>;

inline std::ostream& operator<<(std::ostream& stream, const Shape& shape) {
  stream << '[';
  for (size_t axis = 0; axis < shape.size(); ++axis) stream << (axis ? ", " : "") << shape[axis];
  return stream << ']';
}

// Paddle aborts the process if a registered operator throws anything but its own exceptions.
class Error : public common::PD_Exception {
 public:
  template <typename... Words>
  explicit Error(const char* op, const Words&... words) : PD_Exception("", "", 0, "") {
    std::ostringstream text;
    ((text << op << ": ") << ... << words);
    message_ = text.str();
  }
  const char* what() const noexcept override { return message_.c_str(); }

 private:
  std::string message_;
};

struct BadArgument : Error {
  using Error::Error;
};

inline int64_t dtype_code(DataType dtype) {
  switch (dtype) {
    case DataType::FLOAT32:
      return PK_FLOAT32;
    case DataType::FLOAT16:
      return PK_FLOAT16;
    case DataType::BFLOAT16:
      return PK_BFLOAT16;
    case DataType::COMPLEX64:
      return PK_COMPLEX64;
    case DataType::INT32:
      return PK_INT32;
    case DataType::INT64:
      return PK_INT64;
    case DataType::BOOL:
    case DataType::UINT8:
      return PK_UINT8;
    default:
      return -1;
  }
}

// An axis of size 1 gets stride 0: its real stride is arbitrary and would fail alignment tests.
inline pk_tensor view(const Tensor& tensor) {
  pk_tensor result{};
  if (!tensor.defined()) return result;
  result.dtype = dtype_code(tensor.dtype());
  if (tensor.numel() == 0) return result;
  result.data = const_cast<void*>(tensor.data());
  for (int axis = 0; axis < tensor.dims().size() && axis < 4; ++axis) {
    result.stride[axis] = tensor.dims()[axis] == 1 ? 0 : tensor.strides()[axis];
  }
  return result;
}

// The same elements, with an axis of size 1 before `axis`.
inline pk_tensor with_unit_axis(pk_tensor tensor, int axis) {
  for (int later = 3; later > axis; --later) tensor.stride[later] = tensor.stride[later - 1];
  tensor.stride[axis] = 0;
  return tensor;
}

// An undefined tensor if there is none.
inline Tensor or_absent(const paddle::optional<Tensor>& tensor) {
  return tensor ? *tensor : Tensor();
}

// Paddle's operators copy a view before they read it.
inline Tensor dense_copy(const Tensor& tensor) { return paddle::experimental::assign(tensor); }

// One call of an operator, on the device of its first tensor. Undefined tensors are absent ones.
class Call {
 public:
  Call(const char* op, const char* name, const Tensor& first) : op_(op), first_name_(name) {
    shape(name, first);
    place_ = first.place();
#ifdef PADDLE_WITH_CUDA
    if (on_gpu()) {
      raise_on_failure(cudaGetDevice(&previous_device_));
      if (previous_device_ != place_.GetDeviceId()) {
        raise_on_failure(cudaSetDevice(place_.GetDeviceId()));
      }
      stream_ = first.stream();
      return;
    }
#endif
    require(first.is_cpu(), name, " must be on the CPU or a CUDA GPU, got ", place_.DebugString());
  }

  Call(const Call&) = delete;

  ~Call() {
#ifdef PADDLE_WITH_CUDA
    if (on_gpu() && previous_device_ != place_.GetDeviceId()) cudaSetDevice(previous_device_);
#endif
  }

  bool on_gpu() const { return place_.GetType() == phi::AllocationType::GPU; }

  template <typename... Words>
  void require(bool holds, const Words&... words) const {
    if (!holds) throw BadArgument(op_, words...);
  }

  Shape shape(const char* name, const Tensor& tensor) const {
    require(tensor.defined(), name, " must be a tensor, got None");
    return tensor.shape();
  }

  Shape shape(const char* name, const Tensor& tensor, int rank) const {
    const Shape actual = shape(name, tensor);
    require(actual.size() == rank, name, " must have ", rank, " axes, got shape ", actual);
    return actual;
  }

  pk_tensor floats(const char* name, const Tensor& tensor, const Shape& shape) const {
    if (!tensor.defined()) return {};
    const DataType dtype = tensor.dtype();
    require(dtype == DataType::FLOAT32 || dtype == DataType::FLOAT16 || dtype == DataType::BFLOAT16,
            name, " must be float32, float16 or bfloat16, got ", dtype);
    if (dtype == DataType::BFLOAT16) require_sm80(name, "bfloat16");
    return checked(name, tensor, shape);
  }

  pk_tensor typed(const char* name, const Tensor& tensor, const Shape& shape,
                  DataType dtype) const {
    if (!tensor.defined()) return {};
    require(tensor.dtype() == dtype, name, " must be ", dtype, ", got ", tensor.dtype());
    return checked(name, tensor, shape);
  }

  pk_tensor floats_or_bytes(const char* name, const Tensor& tensor, const Shape& shape) const {
    if (!tensor.defined()) return {};
    const int64_t dtype = dtype_code(tensor.dtype());
    if (dtype == PK_UINT8) return checked(name, tensor, shape);
    require(dtype >= 0 && dtype <= PK_BFLOAT16, name,
            " must be bool, uint8, float32, float16 or bfloat16, got ", tensor.dtype());
    return floats(name, tensor, shape);
  }

  pk_tensor integers(const char* name, const Tensor& tensor, const Shape& shape) const {
    if (!tensor.defined()) return {};
    require(tensor.dtype() == DataType::INT32 || tensor.dtype() == DataType::INT64, name,
            " must be int32 or int64, got ", tensor.dtype());
    return checked(name, tensor, shape);
  }

  void require_sm80(const char* name, const char* feature) const {
#ifdef PADDLE_WITH_CUDA
    if (!on_gpu()) return;
    const int device = place_.GetDeviceId();
    int major = 0, minor = 0;
    raise_on_failure(cudaDeviceGetAttribute(&major, cudaDevAttrComputeCapabilityMajor, device));
    raise_on_failure(cudaDeviceGetAttribute(&minor, cudaDevAttrComputeCapabilityMinor, device));
    require(major >= 8 && PK_NEWEST_SM >= 80, name, " is ", feature,
            ", which needs sm_80 or newer; this GPU is sm_", major, minor,
            " and the kernels were built for sm_", PK_NEWEST_SM);
#endif
  }

  Tensor empty(const Shape& shape, DataType dtype) const {
    namespace api = paddle::experimental;
    if (std::count(shape.begin(), shape.end(), 0) == 0) return api::empty(shape, dtype, place_);
    // Paddle 2.6 rejects an operator's output that has no memory behind it.
    Shape strides(shape.size(), 1);
    for (int axis = shape.size() - 1; axis > 0; --axis)
      strides[axis - 1] = strides[axis] * shape[axis];
    return api::as_strided(api::empty({1}, dtype, place_), shape, strides, 0);
  }

  Tensor empty_like(const Tensor& model) const {
    return model.defined() ? empty(model.shape(), model.dtype()) : Tensor();
  }

  // Like a tensor whose last two axes are (channel, step), and channel-last if that is.
  Tensor empty_in_layout_of(const Tensor& model) const {
    if (!model.defined() || model.numel() == 0) return empty_like(model);
    Shape shape = model.shape();
    const int step = shape.size() - 1, channel = step - 1;
    if (shape[step] == 1 || model.strides()[channel] >= model.strides()[step]) {
      return empty_like(model);
    }
    std::vector<int> order;
    for (int axis = 0; axis <= step; ++axis) order.push_back(axis);
    std::swap(order[channel], order[step]);
    std::swap(shape[channel], shape[step]);
    return paddle::experimental::transpose(empty(shape, model.dtype()), order);
  }

  template <typename Params>
  void run(int (*cpu)(const Params*, pk_launch*), int (*cuda)(const Params*, pk_launch*),
           const Params& params) const {
    const auto kernel = on_gpu() ? cuda : cpu;
    pk_launch launch{stream_, nullptr, 0};
    int status = kernel(&params, &launch);
    if (status == PK_NEEDS_WORKSPACE) {
      Tensor workspace = empty({launch.workspace_bytes}, DataType::UINT8);
      launch.workspace = workspace.data();
      status = kernel(&params, &launch);
    }
    raise_on_failure(status);
  }

 private:
  pk_tensor checked(const char* name, const Tensor& tensor, const Shape& shape) const {
    const Shape actual = tensor.shape();
    require(actual == shape, name, " must have shape ", shape, ", got ", actual);
    if (tensor.numel() > 0 && tensor.place() != place_) {
      require(false, name, " must be on ", place_.DebugString(), " like ", first_name_, ", got ",
              tensor.place().DebugString());
    }
    return view(tensor);
  }

  void raise_on_failure(int status) const {
    if (status == PK_OK) return;
#ifdef PADDLE_WITH_CUDA
    if (status > 0) {
      cudaGetLastError();  // Or the next library to ask would take this error for its own.
      throw Error(op_, "the kernel failed: ", cudaGetErrorString(static_cast<cudaError_t>(status)));
    }
#endif
    throw Error(op_, "the kernel failed with status ", status);
  }

  const char* op_;
  const char* first_name_;
  phi::Place place_;
  void* stream_ = nullptr;
  int previous_device_ = 0;
};

}  // namespace pk::binding
