#include "fused_ln/norm_binding.h"

using namespace pk::binding;

constexpr NormOp kLayerNorm{"fused_ln", /*centered=*/true, /*flat_statistics=*/true};
constexpr NormOp kRmsNorm{"fused_rms_norm", /*centered=*/false, /*flat_statistics=*/false};

PK_REGISTER_LAYER_NORM(fused_ln, LayerNormOp<kLayerNorm>);
PK_REGISTER_RMS_NORM(fused_rms_norm, RmsNormOp<kRmsNorm>);

// invvar already holds epsilon.
static Tensors rms_norm_gradient(const Tensor& x, const Tensor& scale, const Tensor& invvar,
                                 const Tensor& dy, float /*epsilon*/) {
  return kRmsNorm.backward(x, scale, {}, invvar, dy);
}

PD_BUILD_OP(fused_rms_norm_grad_func)
    .Inputs({"x", "scale", "invvar", "dy"})
    .Outputs({"dx", "d_scale"})
    .Attrs({"epsilon: float"})
    .SetKernelFn(PD_KERNEL(rms_norm_gradient))
    .SetInferShapeFn(PD_INFER_SHAPE(RmsNormOp<kRmsNorm>::gradient_shapes))
    .SetInferDtypeFn(PD_INFER_DTYPE(RmsNormOp<kRmsNorm>::gradient_dtypes));

PYBIND11_MODULE(_native, module) {
  translate_errors();
  kLayerNorm.define(module);
  kRmsNorm.define(module);
  define_fusions(module);
}
