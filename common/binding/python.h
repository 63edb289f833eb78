// Functions for Python, which see views with their strides and name an argument that they refuse.
#pragma once

#include <array>

#include "common/binding/call.h"
#include "pybind11/pybind11.h"
#include "pybind11/stl.h"

// Declared here because, in GPU builds of Paddle 3, their header pulls in cuBLAS and cuSPARSE.
namespace paddle::pybind {
bool PyCheckTensor(PyObject* object);
Tensor& CastPyArg2Tensor(PyObject* object, Py_ssize_t position);
PyObject* ToPyObject(const Tensor& tensor, bool none_if_uninitialized);
}  // namespace paddle::pybind

// An undefined result is None. Paddle's own caster would turn empty tensors into None too.
template <>
struct pybind11::detail::type_caster<paddle::Tensor> {
  PYBIND11_TYPE_CASTER(paddle::Tensor, _("paddle.Tensor"));

  bool load(handle source, bool) {
    if (!paddle::pybind::PyCheckTensor(source.ptr())) return false;
    value = paddle::pybind::CastPyArg2Tensor(source.ptr(), 0);
    return true;
  }

  static handle cast(const paddle::Tensor& tensor, return_value_policy, handle) {
    return tensor.defined() ? handle(paddle::pybind::ToPyObject(tensor, false)) : none().release();
  }
};

namespace pk::binding {

using Names = std::vector<std::string>;

template <typename T>
constexpr bool kIsOptional = std::is_same_v<std::decay_t<T>, OptionalTensor>;
template <typename T>
constexpr bool kIsTensor = kIsOptional<T> || std::is_same_v<std::decay_t<T>, Tensor>;

struct Parameter {
  std::string op, name;

  [[noreturn]] void refuse(const char* expected, pybind11::handle given) const {
    const auto type = pybind11::type::handle_of(given).attr("__name__").cast<std::string>();
    throw pybind11::type_error(op + ": " + name + " must be " + expected + ", got " + type);
  }

  [[noreturn]] void refuse_none() const {
    const auto arguments = pybind11::module_::import("paddle_kernels._runtime.arguments");
    PyErr_SetString(arguments.attr("MissingArgumentError").ptr(),
                    (op + ": " + name + " must be a tensor, got None").c_str());
    throw pybind11::error_already_set();
  }

  const Tensor& dense_tensor(pybind11::handle given) const {
    if (given.is_none()) refuse_none();
    if (!paddle::pybind::PyCheckTensor(given.ptr())) refuse("a tensor", given);
    const Tensor& tensor = paddle::pybind::CastPyArg2Tensor(given.ptr(), 0);
    if (tensor.defined() && !tensor.is_dense_tensor()) {
      fail(kNotImplementedError, op, name, " must be a dense tensor, got a ",
           tensor.is_dist_tensor() ? "distributed" : "sparse", " one");
    }
    if (!tensor.defined() || (!tensor.initialized() && tensor.numel() != 0))
      fail(kValueError, op, name, " must hold data, got a tensor without memory");
    return tensor;
  }

  template <typename T>
  decltype(auto) convert(pybind11::handle given) const {
    if constexpr (kIsOptional<T>) {
      return given.is_none() ? OptionalTensor() : OptionalTensor(dense_tensor(given));
    } else if constexpr (kIsTensor<T>) {
      return dense_tensor(given);
    } else {
      pybind11::detail::make_caster<T> caster;
      // A tensor converts to a number, but would then lose its gradient.
      const bool is_learned = std::is_floating_point_v<T> && !PyFloat_Check(given.ptr()) &&
                              paddle::pybind::PyCheckTensor(given.ptr()) &&
                              !given.attr("stop_gradient").cast<bool>();
      if (is_learned || !caster.load(given, true)) {
        refuse(std::is_same_v<T, bool>       ? "a bool"
               : std::is_floating_point_v<T> ? "a number"
                                             : "an integer",
               given);
      }
      return T(pybind11::detail::cast_op<T>(caster));
    }
  }
};

template <typename>
using Handle = pybind11::handle;

// A last parameter that is an optional tensor may be left out.
template <bool kHasDefault>
auto keyword(const std::string& name) {
  if constexpr (kHasDefault) {
    return pybind11::arg(name.c_str()) = pybind11::none();
  } else {
    return pybind11::arg(name.c_str());
  }
}

template <typename Result, typename... Params, size_t... kIndex>
pybind11::object function(const std::string& op, Result (*body)(Params...), const Names& names,
                          std::index_sequence<kIndex...>) {
  constexpr size_t kCount = sizeof...(Params);
  if (names.size() != kCount) throw std::logic_error(op + ": each parameter needs one name");
  const std::array<Parameter, kCount> parameters{Parameter{op, names[kIndex]}...};
  return pybind11::cpp_function(
      [=](Handle<Params>... given) {
        return body(parameters[kIndex].template convert<std::decay_t<Params>>(given)...);
      },
      pybind11::name(op.c_str()),
      keyword < kIsOptional<Params> && kIndex + 1 == kCount > (names[kIndex])...);
}

template <typename Result, typename... Params>
pybind11::object function(const std::string& op, Result (*body)(Params...), const Names& names) {
  return function(op, body, names, std::index_sequence_for<Params...>());
}

// A plain function, of which autograd and graphs know nothing.
template <typename Body>
void define(pybind11::module_& module, const char* name, Body body, const Names& names) {
  module.attr(name) = function(name, body, names);
}

inline void translate_errors() {
  pybind11::register_local_exception_translator([](std::exception_ptr thrown) {
    try {
      std::rethrow_exception(thrown);
    } catch (const Error& error) {
      PyErr_SetString(error.code() == kValueError            ? PyExc_ValueError
                      : error.code() == kNotImplementedError ? PyExc_NotImplementedError
                                                             : PyExc_RuntimeError,
                      error.what());
    }
  });
}

}  // namespace pk::binding
