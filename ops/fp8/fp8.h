// Casts to 8-bit floats, and products of those.
#pragma once

#include "common/api.h"

enum pk_fp8_format { PK_E4M3, PK_E5M2 };

// What shares a scale: the matrix, a row, 1 x 128 or 128 x 128 elements.
enum pk_fp8_scaling { PK_BY_TENSOR, PK_BY_ROW, PK_BY_BLOCK, PK_BY_BLOCK_2D };

// Each element is its code's value times its block's inverse scale.
typedef struct pk_fp8_matrix {
  pk_tensor codes;           // (rows, columns) uint8
  pk_tensor inverse_scales;  // (blocks down, blocks across) fp32
  int64_t format, scaling;
} pk_fp8_matrix;

// code = x scale, rounded to nearest even, and saturated. NaN stays NaN.
//
// scale = min(the format's largest / the block's amax, 2^126), or 1 if that amax is 0 or not
// finite. For blocks of 128 it is rounded down to a power of two.
typedef struct pk_fp8_cast_params {
  int64_t rows, columns;
  pk_tensor x;               // (rows, columns). Dequantising writes it.
  pk_fp8_matrix cast;        // Each of these two is optional.
  pk_fp8_matrix transposed;  // Of x^T, with blocks of its own.
  pk_tensor scale;           // One fp32, optional: replaces the formula's.
  pk_tensor amax;            // One fp32, optional: is raised to x's.
  pk_tensor sums;            // (columns), optional: gets x's sum over its rows.
  int64_t shows_infinities;  // Casts them to NaN, so that loss scaling notices an overflow.

  // With one of these, what is cast is first made from x, and rounded to x's dtype.
  pk_tensor up;           // Like x: silu(x) up.
  pk_tensor norm_weight;  // (columns): (x - mean) invvar (norm_weight + weight_offset) + norm_bias.
  pk_tensor norm_bias;    // (columns), optional.
  pk_tensor invvar;       // (rows) fp32, written: 1 / sqrt(the mean of (x - mean)^2 + epsilon).
  pk_tensor mean;         // (rows) fp32, written. If absent, it is 0.
  double epsilon, weight_offset;
} pk_fp8_cast_params;

// y = a b^T + bias. Each 128 of the inner dimension are scaled, and added up in fp32.
typedef struct pk_fp8_matmul_params {
  int64_t rows, inner, columns;
  pk_fp8_matrix a;  // (rows, inner)
  pk_fp8_matrix b;  // (columns, inner)
  pk_tensor bias;   // (columns), optional.
  pk_tensor y;      // (rows, columns)
  int64_t as_sm;    // If not 0, Hopper runs the kernel for sm_89, to test or time it.
  int64_t adds;     // Adds the result to y. It may be rounded to y's dtype first.
} pk_fp8_matmul_params;

// Delayed scaling. Each column's scale becomes that of the greatest amax in its history, and stays
// if that is 0. An amax that is not finite counts as 0. The rows then move down, and the first is
// 0.
typedef struct pk_fp8_history_params {
  int64_t length;
  pk_tensor history;  // (length, 2) fp32: of an input in E4M3, and of a gradient in E5M2.
  pk_tensor scales;   // (2) fp32
} pk_fp8_history_params;

PK_EXPORT int pk_fp8_cast_cpu(const pk_fp8_cast_params* params, pk_launch* launch);
PK_EXPORT int pk_fp8_cast_cuda(const pk_fp8_cast_params* params, pk_launch* launch);

// Writes x from `cast`. A finite value saturates at the largest of x's dtype.
PK_EXPORT int pk_fp8_dequantize_cpu(const pk_fp8_cast_params* params, pk_launch* launch);
PK_EXPORT int pk_fp8_dequantize_cuda(const pk_fp8_cast_params* params, pk_launch* launch);

PK_EXPORT int pk_fp8_advance_cpu(const pk_fp8_history_params* params, pk_launch* launch);
PK_EXPORT int pk_fp8_advance_cuda(const pk_fp8_history_params* params, pk_launch* launch);

// The GPU needs sm_89, and a build with CUDA 12.4.
PK_EXPORT int pk_fp8_matmul_cpu(const pk_fp8_matmul_params* params, pk_launch* launch);
PK_EXPORT int pk_fp8_matmul_cuda(const pk_fp8_matmul_params* params, pk_launch* launch);
