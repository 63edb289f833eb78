// What is said about an operator, beside its functions. See operator.h.
#pragma once

#include <functional>

#include "common/binding/python.h"
#include "paddle/phi/api/ext/op_meta_info.h"

namespace pk::binding {

using paddle::Grad;

// A graph asks for shapes and dtypes separately, so either may be missing. -1 is an unknown size.
struct TensorSpec {
  Shape shape;
  DataType dtype = DataType::UNDEFINED;
};
using Specs = std::vector<TensorSpec>;

// The outputs, given the inputs and the value of any bool or int attribute.
using AttributeOf = std::function<int(const char* attribute)>;
using Inference = Specs (*)(const Specs& inputs, const AttributeOf& attribute_of);

// Each output is like the input with that index.
template <int... kInput>
Specs like(const Specs& inputs, const AttributeOf&) {
  return {inputs[kInput]...};
}

// A graph has a zero of shape [1] for an absent output.
inline TensorSpec present_if(bool is_present, const TensorSpec& spec) {
  return {is_present ? spec.shape : Shape{1}, spec.dtype};
}

// Saved models refer to all these names, and to their order: once released they must not change.
struct Schema {
  std::string name;
  Names inputs, attributes, outputs;
  Names backward_inputs;  // Of the inputs, the outputs, and Grad(output).
  Names constants;        // Inputs and outputs that have no gradient.
  Inference infer = nullptr;

  // For each gradient, the backward input that it is like. By default that is its own input.
  Names gradients_like;
  // Graphs are told of each optional input with a gradient by an attribute has_<input>, or by a bit
  // of this one.
  std::string presence_mask;
  Names eager_arguments;     // In a graph they are zero or absent.
  Names required_in_graphs;  // Optional inputs that only eager mode may leave out.
  Names overwritten;         // Inputs that are changed in place.
  // Whether Paddle may run the registered operator on the parts of distributed tensors. It gathers
  // them first, unless add_sharding_rule gives it a rule.
  bool takes_distributed = false;
  void (*add_sharding_rule)(paddle::OpMetaInfoBuilder&, bool is_backward) = nullptr;
};

}  // namespace pk::binding
