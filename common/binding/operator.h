// The one declaration of an operator. From it come the functions and the description that
// paddle_kernels/_runtime/operator.py uses in eager mode, and the operators that graphs hold.
//
//   Tensors forward(inputs..., attributes..., eager arguments...)     returns the outputs
//   Tensors backward(backward inputs..., the first of the same...)    returns a gradient for each
//                                                                     input that is no constant
//
// A tensor parameter is `In`, or `Optional` if it may be absent. A gradient that is `In` is zeros
// where its output was not used. An absent result is an undefined tensor.
#pragma once

#include "common/binding/autograd_node.h"
#include "common/binding/graph.h"

namespace pk::binding {

template <typename T>
constexpr const char* kAttributeType = std::is_same_v<T, bool>    ? "bool"
                                       : std::is_same_v<T, int>   ? "int"
                                       : std::is_same_v<T, float> ? "float"
                                                                  : "int64_t";

template <typename... Params>
Signature signature_of(Tensors (*body)(Params...)) {
  return {{kIsOptional<Params>...}, {kAttributeType<Params>...}, [body](GraphArguments& given) {
            // Braces evaluate their elements in order.
            return std::apply(
                body, std::tuple<std::decay_t<Params>...>{given.next<std::decay_t<Params>>()...});
          }};
}

// What Python is told.
inline pybind11::object describe(const Declaration& op) {
  using namespace pybind11::literals;
  std::map<std::string, bool> is_optional;
  for (size_t i = 0; i < op.backward_inputs.size(); ++i)
    is_optional[op.backward_inputs[i]] = op.backward.optional[i];
  return pybind11::module_::import("types").attr("SimpleNamespace")(
      "name"_a = op.name, "inputs"_a = op.inputs, "outputs"_a = op.outputs,
      "constants"_a = op.constants, "differentiable"_a = op.differentiable(),
      "overwritten"_a = op.overwritten, "backward_inputs"_a = op.backward_inputs,
      "is_optional_in_backward"_a = is_optional,
      "backward_option_count"_a = op.backward.optional.size() - op.backward_inputs.size(),
      "is_registered"_a = bool(op.infer), "takes_distributed"_a = op.takes_distributed,
      "registered_inputs"_a = op.registered_tensors(op.inputs),
      "registered_attributes"_a = op.registered_attributes(op.forward, op.inputs.size()),
      "with_placeholders"_a = op.with_placeholders(),
      "has_presence_mask"_a = !op.presence_mask.empty());
}

inline Names joined(Names names, const Names& more) {
  names.insert(names.end(), more.begin(), more.end());
  return names;
}

template <auto kForward>
Declaration declaration_of;

// Makes `module.<key>`. Graphs cannot hold an operator whose schema has no `infer`.
template <auto kForward, auto kBackward = nullptr>
void declare(pybind11::module_& module, const char* key, const Schema& schema) {
  Declaration& op = declaration_of<kForward>;
  op = {schema, signature_of(kForward)};
  const Names options = joined(op.attributes, op.eager_arguments);
  pybind11::object backward = pybind11::none();
  if constexpr (!std::is_null_pointer_v<decltype(kBackward)>) {
    op.backward = signature_of(kBackward);
    Names names = joined(op.backward_inputs, options);
    names.resize(op.backward.optional.size());
    backward = function(key, kBackward, names);
  }
  const pybind11::object described = describe(op);
  module.attr(key) = described;
  // A registered name has a prefix that errors do without.
  described.attr("forward") =
      function(op.infer ? key : op.name, kForward, joined(op.inputs, options));
  described.attr("backward") = backward;
  described.attr("register_as") =
      pybind11::cpp_function(register_for_graphs<declaration_of<kForward>>);
  if (op.infer) register_for_graphs<declaration_of<kForward>>(op.name);
}

}  // namespace pk::binding

// Opens the body of an extension's module, in which operators are declared.
#define PK_EXTENSION(module)                        \
  static void define_extension(pybind11::module_&); \
  PYBIND11_MODULE(_native, native) {                \
    pk::binding::translate_errors();                \
    pk::binding::define_autograd_node(native);      \
    define_extension(native);                       \
  }                                                 \
  static void define_extension(pybind11::module_& module)
