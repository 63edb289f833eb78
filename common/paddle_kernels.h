// The C entry points of paddle-kernels. Link with libpaddle_kernels.so, which needs no framework.
#pragma once

// clang-format off: the shared types come first.
#include "common/api.h"
#include "fused_ln/norm.h"
#include "causal_conv1d/conv.h"
#include "selective_scan/scan.h"
#include "paddle_bwd_ops/attention.h"
#include "fused_softmax/softmax.h"
#include "fused_rope/rope.h"
// clang-format on
