// The registered operator that stands for any of ours in eager mode's autograd graph.
//
// It computes nothing. Its inputs and outputs are stand-ins that carry only autograd's edges, so
// Paddle copies no view for it, and its gradient operator calls
// paddle_kernels/_runtime/autograd.py.
#pragma once

#include <cstring>

#include "common/binding/python.h"
#include "paddle/phi/api/ext/op_meta_info.h"

namespace pk::binding {

inline void refuse_second_derivative(paddle::CustomOpKernelContext*) {
  fail(kNotImplementedError, "paddle_kernels", "its operators have no second derivative");
}

namespace node {

inline pybind11::handle python_backward;

// A zero on the CPU, with the tensor's dtype and its place in the autograd graph.
inline Tensor stand_in(In tensor) {
  Tensor result = paddle::experimental::empty({1}, tensor.dtype(), phi::CPUPlace());
  std::memset(result.data(), 0, phi::SizeOf(tensor.dtype()));
  result.set_autograd_meta(tensor.mutable_autograd_meta());
  return result;
}

// What a hook returns for a gradient that it took. Paddle wants it on the same device, and nothing
// reads it.
inline Tensor taken(In gradient) {
  Tensor result = paddle::experimental::empty({1}, gradient.dtype(), gradient.place());
  result.set_autograd_meta(gradient.mutable_autograd_meta());
  return result;
}

// Gives `target` the source's place in the autograd graph.
inline void take_history(pybind11::handle target, In source) {
  paddle::pybind::CastPyArg2Tensor(target.ptr(), 0)
      .set_autograd_meta(source.mutable_autograd_meta());
}

inline Tensors inputs_at(paddle::CustomOpKernelContext* context, int slot) {
  const auto [begin, end] = context->InputRangeAt(slot);
  return context->InputsBetween(begin, end);
}

// Paddle casts a gradient to its output's dtype, so these have those of the real outputs.
inline void forward(paddle::CustomOpKernelContext* context) {
  const Tensors outputs = inputs_at(context, 2);
  for (size_t i = 0; i < context->OutputRange().size(); ++i) {
    const Tensor& model = outputs[i < outputs.size() ? i : 0];
    paddle::AssignTensorImpl(model, context->MutableOutputAt(i));
  }
}

inline void backward(paddle::CustomOpKernelContext* context) {
  const pybind11::gil_scoped_acquire gil;
  try {
    const auto gradients =
        python_backward(context->AttrAt<int64_t>(0), inputs_at(context, 0)).cast<Tensors>();
    for (size_t i = 0; i < gradients.size(); ++i)
      paddle::AssignTensorImpl(gradients[i], context->MutableOutputAt(i));
  } catch (const pybind11::error_already_set& error) {
    const ErrorKind kind = error.matches(PyExc_ValueError)            ? kValueError
                           : error.matches(PyExc_NotImplementedError) ? kNotImplementedError
                           : error.matches(PyExc_MemoryError)         ? kMemoryError
                                                                      : kRuntimeError;
    throw Error(kind, kind == kRuntimeError ? error.what()
                                            : pybind11::str(error.value()).cast<std::string>());
  }
}

inline void register_as(const std::string& name, int outputs, pybind11::object function) {
  using paddle::Grad, paddle::Vec;
  python_backward = function.release();
  Names results, backward_inputs{Vec("saved")};
  for (int i = 0; i < outputs; ++i) {
    results.push_back("out" + std::to_string(i));
    backward_inputs.push_back(Grad(results.back()));
  }
  backward_inputs.push_back(Vec("inputs"));  // So that a second derivative leads back to them.
  paddle::OpMetaInfoBuilder(std::string(name), 0)
      .Inputs({Vec("inputs"), Vec("saved"), Vec("outputs")})
      .Outputs(std::move(results))
      .Attrs({"call: int64_t"})
      .SetKernelFn(forward);
  paddle::OpMetaInfoBuilder(std::string(name), 1)
      .Inputs(std::move(backward_inputs))
      .Outputs({Grad(Vec("inputs"))})
      .Attrs({"call: int64_t"})
      .SetKernelFn(backward);
  paddle::OpMetaInfoBuilder(std::string(name), 2)
      .Inputs({Grad(Grad(Vec("inputs")))})
      .Outputs({Grad(Grad("out0"))})
      .SetKernelFn(refuse_second_derivative);
}

}  // namespace node

inline void define_autograd_node(pybind11::module_& module) {
  module.def("register_autograd_node", node::register_as);
  module.def("stand_in", node::stand_in);
  module.def("taken", node::taken);
  module.def("take_history", node::take_history);
}

}  // namespace pk::binding
