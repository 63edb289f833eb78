// The norm operators that fast_ln and fused_ln register. They differ in name and in the shape of
// their statistics.
#pragma once

#include "common/binding/operator.h"
#include "fused_ln/lines_binding.h"
#include "fused_ln/sharding_binding.h"

namespace pk::binding {

template <const char* kName, Statistics kStatistics>
struct PlainNorm {
  static constexpr NormNames kNames{kName, "scale"};

  static Tensors layer_norm(In x, In scale, In bias, float epsilon) {
    const Tensors results =
        norm_forward(kNames, {true, epsilon}, x, scale, bias, {}, {}, false, kStatistics);
    return {results[0], results[2], results[3]};
  }

  static Tensors rms_norm(In x, In scale, float epsilon) {
    const Tensors results =
        norm_forward(kNames, {false, epsilon}, x, scale, {}, {}, {}, false, kStatistics);
    return {results[0], results[3]};
  }

  static Tensors layer_norm_backward(In x, In scale, In mean, In invvar, In dy) {
    const Tensors d = norm_backward(kNames, {true}, x, scale, scale, {}, mean, invvar, dy, {},
                                    x.dtype(), DataType::UNDEFINED);
    return {d[0], d[1], d[2]};
  }

  static Tensors rms_norm_backward(In x, In scale, In invvar, In dy) {
    const Tensors d = norm_backward(kNames, {false}, x, scale, {}, {}, {}, contiguous(invvar), dy,
                                    {}, x.dtype(), DataType::UNDEFINED);
    return {d[0], d[1]};
  }

  template <bool kCentered>
  static Specs infer(const Specs& inputs, const AttributeOf&) {
    const Shape& x = inputs[0].shape;
    Shape rows(x.begin(), x.end() - !x.empty());
    if (kStatistics == Statistics::kFlat) {
      const bool is_known = !std::count(rows.begin(), rows.end(), -1);
      rows = {is_known ? std::accumulate(rows.begin(), rows.end(), int64_t{1}, std::multiplies())
                       : -1};
    }
    Specs outputs(2 + kCentered, {rows, DataType::FLOAT32});
    outputs[0] = {x, inputs[1].dtype};
    return outputs;
  }

  static void declare_layer_norm(pybind11::module_& module) {
    declare<layer_norm, layer_norm_backward>(
        module, kName,
        {
            .name = kName,
            .inputs = {"x", "scale", "bias"},
            .attributes = {"epsilon"},
            .outputs = {"y", "mean", "invvar"},
            .backward_inputs = {"x", "scale", "mean", "invvar", Grad("y")},
            .constants = {"mean", "invvar"},
            .infer = infer<true>,
            .gradients_like = {"x", "scale", "scale"},
            .takes_distributed = true,
            .add_sharding_rule = add_norm_sharding<true, kStatistics>,
        });
  }

  static void declare_rms_norm(pybind11::module_& module) {
    declare<rms_norm, rms_norm_backward>(
        module, kName,
        {
            .name = kName,
            .inputs = {"x", "scale"},
            .attributes = {"epsilon"},
            .outputs = {"y", "invvar"},
            .backward_inputs = {"x", "scale", "invvar", Grad("y")},
            .constants = {"invvar"},
            .infer = infer<false>,
            .takes_distributed = true,
            .add_sharding_rule = add_norm_sharding<false, kStatistics>,
        });
  }
};

}  // namespace pk::binding
