// The scan's CUDA entry points.
#include "selective_scan/scan_pass.cuh"
#include "selective_scan/valid_dtypes.h"

namespace pk::scan {

PK_EXPORT int pk_scan_forward_cuda(const pk_scan_params* params, pk_launch* launch) {
  if (!has_valid_dtypes(*params)) return PK_UNSUPPORTED_DTYPE;
  if (const auto status = forward_prompt(*params, launch)) return *status;
  return cuda::dispatch(params->u.dtype, [&](auto type) {
    return ScanFor<decltype(type)>::forward(*params, launch);
  });
}

PK_EXPORT int pk_scan_backward_cuda(const pk_scan_params* params, pk_launch* launch) {
  if (!has_valid_dtypes(*params)) return PK_UNSUPPORTED_DTYPE;
  return cuda::dispatch(params->u.dtype, [&](auto type) {
    return ScanFor<decltype(type)>::backward(*params, launch);
  });
}

PK_EXPORT int64_t pk_scan_checkpoint_floats_cuda(const pk_scan_params* params) {
  const pk_scan_params& p = *params;
  if (p.A.dtype == PK_COMPLEX64 || p.states > kSliceStates || p.length == 0) return 0;
  return p.batch * (ceil_div(p.length, kTileSteps) - 1) * p.channels * kSliceStates;
}

}  // namespace pk::scan
