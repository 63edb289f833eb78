// Tensors across pybind11, for entry points that must see views with their strides.
#pragma once

#include "common/binding.h"
#include "pybind11/pybind11.h"
#include "pybind11/stl.h"

// Declared here because, in GPU builds of Paddle 3, their header pulls in cuBLAS and cuSPARSE.
namespace paddle::pybind {
bool PyCheckTensor(PyObject* object);
Tensor& CastPyArg2Tensor(PyObject* object, Py_ssize_t position);
PyObject* ToPyObject(const Tensor& tensor, bool none_if_uninitialized);
}  // namespace paddle::pybind

// None is an undefined tensor and the reverse. Paddle's own caster turns empty tensors into None.
template <>
struct pybind11::detail::type_caster<paddle::Tensor> {
  PYBIND11_TYPE_CASTER(paddle::Tensor, _("paddle.Tensor"));

  bool load(handle source, bool) {
    if (source.is_none()) return true;
    if (!paddle::pybind::PyCheckTensor(source.ptr())) return false;
    value = paddle::pybind::CastPyArg2Tensor(source.ptr(), 0);
    return true;
  }

  static handle cast(const paddle::Tensor& tensor, return_value_policy, handle) {
    return tensor.defined() ? handle(paddle::pybind::ToPyObject(tensor, false)) : none().release();
  }
};

namespace pk::binding {

inline void translate_errors() {
  pybind11::register_local_exception_translator([](std::exception_ptr thrown) {
    try {
      std::rethrow_exception(thrown);
    } catch (const BadArgument& error) {
      PyErr_SetString(PyExc_ValueError, error.what());
    } catch (const Error& error) {
      PyErr_SetString(PyExc_RuntimeError, error.what());
    }
  });
}

}  // namespace pk::binding
