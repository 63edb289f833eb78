// The GPU's entry points, but for the cast.
#include "common/cuda/architecture.cuh"
#include "common/cuda/staging.cuh"
#include "ops/fp8/matmul.cuh"
#include "ops/fp8/steps.h"

namespace pk::fp8 {
namespace {

using cuda::Loops;

void stage_codes(Loops& loops, pk_tensor from, pk_tensor to, int64_t rows, int64_t inner) {
  if (from.data == to.data) return;
  loops.for_rows(rows, to.stride[0], [=] __device__(int64_t row, int64_t i) {
    *address<uint8_t>(to, row, i) = i < inner ? *address<uint8_t>(from, row, i) : 0;
  });
}

constexpr int kHistoryThreads = 1024;

// A block for each column. It moves the rows down from the last, a row for each thread at a time.
__global__ __launch_bounds__(kHistoryThreads) void advance_kernel(const pk_fp8_history_params p) {
  __shared__ int most;  // Positive floats are in the order of their bits.
  if (threadIdx.x == 0) most = 0;
  for (int64_t end = p.length; end > 0; end -= kHistoryThreads) {
    const int64_t row = end - 1 - threadIdx.x;
    const float amax = row >= 0 ? recorded_amax(p, row, blockIdx.x) : 0;
    __syncthreads();
    if (row >= 0 && row + 1 < p.length) write(amax, p.history, row + 1, blockIdx.x);
    if (row == 0) write(0, p.history, 0, blockIdx.x);
    atomicMax(&most, bit_cast<int>(amax));
  }
  __syncthreads();
  if (threadIdx.x == 0) update_scale(p, blockIdx.x, bit_cast<float>(most));
}

}  // namespace

PK_EXPORT int pk_fp8_matmul_cuda(const pk_fp8_matmul_params* params, pk_launch* context) {
  PK_RETURN_IF_FAILED(status_of(*params));
#if PK_FP8
  pk_fp8_matmul_params p = *params;
  if (p.rows * p.columns == 0) return PK_OK;
  Loops loops(context);
  p.a.codes = cuda::readable(loops.workspace, p.a.codes, PK_UINT8, p.rows, p.inner);
  p.b.codes = cuda::readable(loops.workspace, p.b.codes, PK_UINT8, p.columns, p.inner);
#if PK_WGMMA
  const bool uses_wgmma =
      cuda::uses_hopper(p.as_sm) && cuda::suits_wgmma(p.rows, p.inner, p.columns);
  float* scales = loops.workspace.take(uses_wgmma ? wgmma_scale_floats(p) : 0);
#endif
  if (!loops.workspace.fits()) return PK_NEEDS_WORKSPACE;
  stage_codes(loops, params->a.codes, p.a.codes, p.rows, p.inner);
  stage_codes(loops, params->b.codes, p.b.codes, p.columns, p.inner);
  PK_RETURN_IF_FAILED(loops.status);
#if PK_WGMMA
  if (uses_wgmma) return multiply_with_wgmma(p, scales, context);
#endif
  return multiply_with_mma(p, context);
#else
  return PK_UNSUPPORTED_DTYPE;
#endif
}

PK_EXPORT int pk_fp8_dequantize_cuda(const pk_fp8_cast_params* params, pk_launch* launch) {
  return dequantize<cuda::Loops>(*params, launch);
}

PK_EXPORT int pk_fp8_advance_cuda(const pk_fp8_history_params* params, pk_launch* launch) {
  PK_RETURN_IF_FAILED(status_of(*params));
  return cuda::launch(advance_kernel, {2, kHistoryThreads}, launch, *params);
}

}  // namespace pk::fp8
