// What every Paddle binding does: check arguments, allocate, choose the device, run a kernel.
#pragma once

#include <optional>

#include "common/binding/overlap.h"
#include "common/binding/tensors.h"
#include "pybind11/pybind11.h"

#ifdef PADDLE_WITH_CUDA
#define PK_KERNEL(name) name##_cpu, name##_cuda
#else
#define PK_KERNEL(name) name##_cpu, decltype (&name##_cpu)(nullptr)
#endif

namespace pk::binding {

int newest_architecture();  // That the kernels were built for; 90 is sm_90.

// One call of an operator, on the device of its first tensor. Undefined tensors are absent ones.
class Call {
 public:
  Call(const char* op, const char* name, const Tensor& first) : op_(op), first_name_(name) {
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
    if (!holds) fail(kValueError, op_, words...);
  }

  // Announces the one tensor of the caller's that the kernel writes. No tensor that is checked
  // after this may share its memory, except that one named `unless` may be the very same. It must
  // outlive the run.
  void overwrites(const char* name, const Tensor& tensor, const char* unless = "") {
    if (!tensor.defined() || tensor.numel() == 0) return;
    written_.emplace(Written{name, unless, const_cast<Tensor&>(tensor), Footprint(tensor)});
    require(!may_overlap_itself(written_->footprint), name,
            " is written in place, so its elements must not share memory");
  }

  Shape shape(const char* name, const Tensor& tensor, int rank) const {
    Shape actual = tensor.shape();
    require(actual.size() == rank, name, " must have ", rank, " axes, got shape ", actual);
    return actual;
  }

  // These check a tensor's dtype, shape and device, and return its view. An absent one passes.
  pk_tensor floats(const char* name, const Tensor& tensor, const Shape& shape) const {
    require_floats(name, tensor, shape);
    return view(tensor);
  }

  pk_tensor typed(const char* name, const Tensor& tensor, const Shape& shape,
                  DataType dtype) const {
    if (!tensor.defined()) return {};
    require_dtype(name, tensor, dtype);
    return checked(name, tensor, shape);
  }

  pk_tensor floats_or_bytes(const char* name, const Tensor& tensor, const Shape& shape) const {
    if (!tensor.defined()) return {};
    const int64_t dtype = dtype_code(tensor.dtype());
    if (dtype == PK_UINT8) return checked(name, tensor, shape);
    require(is_float(dtype), name, " must be bool, uint8, float32, float16 or bfloat16, got ",
            tensor.dtype());
    return floats(name, tensor, shape);
  }

  pk_tensor integers(const char* name, const Tensor& tensor, const Shape& shape) const {
    if (!tensor.defined()) return {};
    require(is_index(dtype_code(tensor.dtype())), name, " must be int32 or int64, got ",
            tensor.dtype());
    return checked(name, tensor, shape);
  }

  // For any number of axes.
  void require_floats(const char* name, const Tensor& tensor, const Shape& shape) const {
    if (!tensor.defined()) return;
    const DataType dtype = tensor.dtype();
    require(is_float(dtype_code(dtype)), name, " must be float32, float16 or bfloat16, got ",
            dtype);
    if (dtype == DataType::BFLOAT16) require_sm80(name, "bfloat16");
    require_shape(name, tensor, shape);
  }

  void require_dtype(const char* name, const Tensor& tensor, DataType dtype) const {
    if (tensor.defined())
      require(tensor.dtype() == dtype, name, " must be ", dtype, ", got ", tensor.dtype());
  }

  // And the device.
  void require_shape(const char* name, const Tensor& tensor, const Shape& shape) const {
    const auto& sizes = tensor.dims();
    if (!std::equal(shape.begin(), shape.end(), sizes.Get(), sizes.Get() + sizes.size()))
      require(false, name, " must have shape ", shape, ", got ", tensor.shape());
    if (tensor.numel() == 0) return;
    if (tensor.place() != place_) {
      require(false, name, " must be on ", place_.DebugString(), " like ", first_name_, ", got ",
              tensor.place().DebugString());
    }
    if (written_ && written_->name != name) require_apart(name, tensor);
  }

  void require_sm80(const char* name, const char* feature) const {
    require_architecture(80, name, feature);
  }

  void require_architecture(int least, const char* name, const char* feature) const {
#ifdef PADDLE_WITH_CUDA
    if (!on_gpu() || known_architecture_ >= least) return;
    const int device = place_.GetDeviceId();
    int major = 0, minor = 0;
    raise_on_failure(cudaDeviceGetAttribute(&major, cudaDevAttrComputeCapabilityMajor, device));
    raise_on_failure(cudaDeviceGetAttribute(&minor, cudaDevAttrComputeCapabilityMinor, device));
    require(10 * major + minor >= least && newest_architecture() >= least, name, " is ", feature,
            ", which needs sm_", least, " or newer; this GPU is sm_", major, minor,
            " and the kernels were built for sm_", newest_architecture());
    known_architecture_ = least;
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
    if (shape[step] == 1 || std::abs(model.strides()[channel]) >= std::abs(model.strides()[step])) {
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
    // Autograd then refuses a backward that needs the old values.
    if (written_) written_->tensor.bump_inplace_version();
    pk_launch launch{stream_, nullptr, 0};
    const auto launched = [&] {
      std::optional<pybind11::gil_scoped_release> released;
      if (!on_gpu() && PyGILState_Check()) released.emplace();
      return kernel(&params, &launch);
    };
    int status = launched();
    if (status == PK_NEEDS_WORKSPACE) {
      Tensor workspace = empty({launch.workspace_bytes}, DataType::UINT8);
      launch.workspace = workspace.data();
      status = launched();
    }
    raise_on_failure(status);
  }

 private:
  struct Written {
    std::string_view name, unless;
    Tensor& tensor;
    Footprint footprint;
  };

  pk_tensor checked(const char* name, const Tensor& tensor, const Shape& shape) const {
    require_shape(name, tensor, shape);
    return view(tensor);
  }

  void require_apart(const char* name, const Tensor& tensor) const {
    if (!overlap(written_->footprint, Footprint(tensor))) return;
    const Tensor& written = written_->tensor;
    const bool is_same = tensor.data() == written.data() && tensor.dtype() == written.dtype() &&
                         tensor.strides() == written.strides();
    require(is_same && written_->unless == name, written_->name,
            " is written in place, so it must not share memory with ", name);
  }

  void raise_on_failure(int status) const {
    if (status == PK_OK) return;
#ifdef PADDLE_WITH_CUDA
    if (status > 0) {
      cudaGetLastError();  // Or the next library to ask would take this error for its own.
      fail(kRuntimeError, op_,
           "the kernel failed: ", cudaGetErrorString(static_cast<cudaError_t>(status)));
    }
#endif
    if (status == PK_UNSUPPORTED_DTYPE)
      fail(kNotImplementedError, op_, "no kernel takes these dtypes");
    if (status == PK_UNSUPPORTED_LAYOUT)
      fail(kNotImplementedError, op_, "no kernel takes these sizes and strides");
    fail(kRuntimeError, op_, "the kernel failed with status ", status);
  }

  const char* op_;
  const char* first_name_;
  phi::Place place_;
  void* stream_ = nullptr;
  int previous_device_ = 0;
  mutable int known_architecture_ = 0;  // The GPU and the build have at least this.
  std::optional<Written> written_;
};

}  // namespace pk::binding
