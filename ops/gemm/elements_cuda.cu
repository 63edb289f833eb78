// Runs the pieces of elements.h on the GPU, a thread for each.
#include "common/cuda/launch.cuh"
#include "common/cuda/reduce.cuh"
#include "ops/gemm/elements.h"

namespace pk::gemm {

using namespace pk::cuda;

PK_EXPORT int pk_quantize_weight_cuda(const pk_weight_only_params* params, pk_launch* launch) {
  PK_RETURN_IF_FAILED(status_of(*params));
  if (params->order.data) return PK_UNSUPPORTED_LAYOUT;
  const Problem p(*params);
  PK_RETURN_IF_FAILED(for_each(p.groups * p.outputs, launch, [p] __device__(int64_t index) {
    find_scales<1>(p, index / p.outputs, index % p.outputs);
  }));
  return for_each(p.tiles_across * p.tiles_down * kTileWords, launch, [p] __device__(int64_t word) {
    p.bits == 4 ? quantize_word<4>(p, word) : quantize_word<8>(p, word);
  });
}

PK_EXPORT int pk_dequantize_weight_cuda(const pk_weight_only_params* params, pk_launch* launch) {
  PK_RETURN_IF_FAILED(status_of(*params));
  const Problem p(*params);
  return for_each(p.tiles_across * p.tiles_down * kTileWords, launch, [p] __device__(int64_t word) {
    p.bits == 4 ? dequantize_word<4>(p, word) : dequantize_word<8>(p, word);
  });
}

PK_EXPORT int pk_weight_only_backward_cuda(const pk_weight_only_params* params, pk_launch* launch) {
  PK_RETURN_IF_FAILED(status_of(*params));
  const Problem p(*params);
  const int64_t runs = ceil_div(p.tokens, kSummedTokens);
  Workspace workspace(launch);
  float* partial = workspace.take(runs * p.outputs);
  if (!workspace.fits()) return PK_NEEDS_WORKSPACE;
  PK_RETURN_IF_FAILED(for_each(runs * p.outputs, launch, [p, partial] __device__(int64_t index) {
    partial[index] = backward_run(p, index / p.outputs, index % p.outputs);
  }));
  return sum_columns(partial, runs, p.outputs, launch,
                     [p] __device__(int64_t column, float sum) { write(sum, p.dbias, column); });
}

}  // namespace pk::gemm
