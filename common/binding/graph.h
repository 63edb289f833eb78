// Registers a declared operator, and its gradient, for Paddle's graphs.
//
// A gradient operator must get and return every differentiable tensor. So an absent one is a
// placeholder, a zero of shape [1], and the operator's first attributes say which are present.
#pragma once

#include "common/binding/autograd_node.h"
#include "common/binding/schema.h"

namespace pk::binding {

using Attributes = std::vector<paddle::any>;

inline size_t position(const Names& names, const std::string& name) {
  return std::find(names.begin(), names.end(), name) - names.begin();
}

inline bool contains(const Names& names, const std::string& name) {
  return position(names, name) < names.size();
}

// Hands a function its arguments in order, and then zeros.
struct GraphArguments {
  Tensors tensors;
  const Attributes& attributes;
  size_t attribute, tensor = 0;

  template <typename T>
  T next() {
    if constexpr (kIsTensor<T>) {
      return tensor < tensors.size() ? T(tensors[tensor++]) : T();
    } else {
      return attribute < attributes.size() ? paddle::any_cast<T>(attributes[attribute++]) : T();
    }
  }
};

struct Signature {
  std::vector<bool> optional;  // These two have an entry for each parameter.
  Names attribute_types;
  std::function<Tensors(GraphArguments&)> call;
};

struct Declaration : Schema {
  Signature forward, backward;

  Names differentiable() const {
    return inputs_where([&](size_t i) { return backward.call && !contains(constants, inputs[i]); });
  }

  Names with_placeholders() const {
    return inputs_where(
        [&](size_t i) { return forward.optional[i] && contains(differentiable(), inputs[i]); });
  }

  size_t presence_attributes() const {
    return presence_mask.empty() ? with_placeholders().size() : 1;
  }

  Names registered_tensors(Names names) const {
    for (std::string& name : names) {
      const size_t i = position(inputs, name);
      if (i < inputs.size() && forward.optional[i] && !contains(differentiable(), name) &&
          !contains(required_in_graphs, name))
        name = paddle::Optional(name);
    }
    return names;
  }

  Names registered_attributes(const Signature& signature, size_t tensors) const {
    Names result;
    for (const std::string& input : with_placeholders())
      result.push_back("has_" + input + ": bool");
    if (!presence_mask.empty()) result = {presence_mask + ": int"};
    for (size_t i = 0; i < attributes.size() && tensors + i < signature.optional.size(); ++i)
      result.push_back(attributes[i] + ": " + signature.attribute_types[tensors + i]);
    return result;
  }

  Specs infer_outputs(const Specs& given, const Attributes& values) const {
    return infer(given, [&](const char* attribute) {
      const size_t i = presence_attributes() + position(attributes, attribute);
      if (i >= values.size()) return 0;
      const bool is_int = values[i].type() == typeid(int);
      return is_int ? paddle::any_cast<int>(values[i]) : int{paddle::any_cast<bool>(values[i])};
    });
  }

  Specs infer_gradients(const Specs& given) const {
    Specs result;
    for (const std::string& model : gradients_like.empty() ? differentiable() : gradients_like)
      result.push_back(given.at(position(backward_inputs, model)));
    return result;
  }

  Specs infer_results(bool is_backward, const Specs& given, const Attributes& values) const {
    return is_backward ? infer_gradients(given) : infer_outputs(given, values);
  }

  void run(bool is_backward, paddle::CustomOpKernelContext* context) const {
    const Attributes& values = context->Attrs();
    const Names &names = is_backward ? backward_inputs : inputs, optional = with_placeholders();
    GraphArguments arguments{{}, values, presence_attributes()};
    Specs specs;
    for (size_t i = 0; i < names.size(); ++i) {
      const Tensor& given = context->InputAt(context->InputRangeAt(i).first);
      const size_t flag = position(optional, names[i]);
      const bool is_absent =
          flag < optional.size() &&
          !(presence_mask.empty() ? paddle::any_cast<bool>(values[flag])
                                  : paddle::any_cast<int>(values[0]) >> flag & 1);
      arguments.tensors.push_back(is_absent ? Tensor() : given);
      specs.push_back(given.defined() ? TensorSpec{given.shape(), given.dtype()} : TensorSpec{});
    }
    Tensors results = (is_backward ? backward : forward).call(arguments);
    for (size_t i = 0; i < results.size(); ++i) {
      if (!results[i].defined()) {
        const DataType dtype = infer_results(is_backward, specs, values)[i].dtype;
        results[i] = paddle::experimental::full({1}, 0, dtype, results[0].place());
      }
      paddle::AssignTensorImpl(results[i], context->MutableOutputAt(i));
    }
  }

 private:
  template <typename Holds>
  Names inputs_where(const Holds& holds) const {
    Names result;
    for (size_t i = 0; i < inputs.size(); ++i) {
      if (holds(i)) result.push_back(inputs[i]);
    }
    return result;
  }
};

// One field of the results' specs, from that field of the inputs'.
template <typename Field>
std::vector<Field> infer_field(const Declaration& op, bool is_backward, Field TensorSpec::* field,
                               const std::vector<Field>& given, const Attributes& values) {
  Specs specs(std::max(op.inputs.size(), op.backward_inputs.size()));
  for (size_t i = 0; i < given.size(); ++i) specs[i].*field = given[i];
  std::vector<Field> result;
  for (const TensorSpec& spec : op.infer_results(is_backward, specs, values))
    result.push_back(spec.*field);
  return result;
}

// Paddle takes plain functions, so each declaration needs instances of its own.
template <const Declaration& kOp, bool kIsBackward>
void register_pass(std::string name, Names tensors, Names results) {
  paddle::OpMetaInfoBuilder builder(std::move(name), kIsBackward);
  builder.Inputs(kOp.registered_tensors(tensors))
      .Outputs(std::move(results))
      .Attrs(kOp.registered_attributes(kIsBackward ? kOp.backward : kOp.forward, tensors.size()))
      .SetKernelFn([](paddle::CustomOpKernelContext* context) { kOp.run(kIsBackward, context); })
      .SetInferShapeFn([](const auto& shapes, const auto&, const auto& values) {
        return infer_field(kOp, kIsBackward, &TensorSpec::shape, shapes, values);
      })
      .SetInferDtypeFn([](const auto& dtypes, const auto&, const auto& values) {
        return infer_field(kOp, kIsBackward, &TensorSpec::dtype, dtypes, values);
      });
  if (kOp.add_sharding_rule) kOp.add_sharding_rule(builder, kIsBackward);
}

template <const Declaration& kOp>
void register_for_graphs(const std::string& name) {
  register_pass<kOp, false>(name, kOp.inputs, kOp.outputs);
  if (!kOp.backward.call) return;
  Names gradients;
  for (const std::string& input : kOp.differentiable()) gradients.push_back(Grad(input));
  register_pass<kOp, true>(name, kOp.backward_inputs, gradients);
  // Without this, Paddle would take the gradients for constants.
  paddle::OpMetaInfoBuilder(std::string(name), 2)
      .Inputs({Grad(gradients[0])})
      .Outputs({Grad(Grad(kOp.outputs[0]))})
      .SetKernelFn(refuse_second_derivative);
}

}  // namespace pk::binding
