// Runs the pieces of elements.h on the CPU.
#include "common/cpu/cpu.h"
#include "ops/gemm/elements.h"

namespace pk::gemm {

using namespace pk::cpu;

PK_EXPORT int pk_quantize_weight_cpu(const pk_weight_only_params* params, pk_launch*) {
  PK_RETURN_IF_FAILED(status_of(*params));
  if (params->order.data) return PK_UNSUPPORTED_LAYOUT;
  const Problem p(*params);
  for_each(p.groups * p.tiles_across, 8 * kTileColumns * kLeastGroup, [&](int64_t index) {
    find_scales<kTileColumns>(p, index / p.tiles_across, index % p.tiles_across * kTileColumns);
  });
  for_each(p.tiles_across * p.tiles_down * kTileWords, 128, [&](int64_t word) {
    p.bits == 4 ? quantize_word<4>(p, word) : quantize_word<8>(p, word);
  });
  return PK_OK;
}

PK_EXPORT int pk_dequantize_weight_cpu(const pk_weight_only_params* params, pk_launch*) {
  PK_RETURN_IF_FAILED(status_of(*params));
  const Problem p(*params);
  for_each(p.tiles_across * p.tiles_down * kTileWords, 128, [&](int64_t word) {
    p.bits == 4 ? dequantize_word<4>(p, word) : dequantize_word<8>(p, word);
  });
  return PK_OK;
}

PK_EXPORT int pk_weight_only_backward_cpu(const pk_weight_only_params* params, pk_launch* launch) {
  PK_RETURN_IF_FAILED(status_of(*params));
  const Problem p(*params);
  const int64_t runs = ceil_div(p.tokens, kSummedTokens);
  Workspace workspace(launch);
  float* partial = workspace.take(runs * p.outputs);
  if (!workspace.fits()) return PK_NEEDS_WORKSPACE;
  for_each(runs * p.outputs, 16 * kSummedTokens, [&](int64_t index) {
    partial[index] = backward_run(p, index / p.outputs, index % p.outputs);
  });
  sum_columns(partial, runs, p.outputs,
              [&](int64_t column, float sum) { write(sum, p.dbias, column); });
  return PK_OK;
}

}  // namespace pk::gemm
