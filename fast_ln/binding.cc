#include "fused_ln/norm_binding.h"

using namespace pk::binding;

constexpr NormOp kLayerNorm{"fast_ln", /*centered=*/true, /*flat_statistics=*/false};
constexpr NormOp kRmsNorm{"fast_rms_norm", /*centered=*/false, /*flat_statistics=*/true};

PK_REGISTER_LAYER_NORM(fast_ln, LayerNormOp<kLayerNorm>);
PK_REGISTER_RMS_NORM(fast_rms_norm, RmsNormOp<kRmsNorm>);

PYBIND11_MODULE(_native, module) {
  translate_errors();
  kLayerNorm.define(module);
  kRmsNorm.define(module);
}
