// The GPU's two kernels for the product. It must have tokens and outputs.
#pragma once

#include "ops/gemm/problem.h"

namespace pk::gemm {

int forward_with_mma(const Problem& p, pk_launch* launch);
int forward_with_wgmma(const Problem& p, pk_launch* launch);

}  // namespace pk::gemm
