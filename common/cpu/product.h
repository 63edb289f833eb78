// Products of fp32 matrices that fit in the caches.
#pragma once

#include "common/tensor.h"

namespace pk::cpu {

constexpr int64_t kVectorFloats = 8;

constexpr int64_t in_whole_vectors(int64_t count) {
  return ceil_div(count, kVectorFloats) * kVectorFloats;
}

// sums += left right. `sums` and `right` are dense, with `columns` in whole vectors.
struct Product {
  float* sums;
  const float *left, *right;
  int64_t rows, inner, columns;
  int64_t left_row_stride, left_inner_stride;

  void add() const {
    int64_t column = 0;
    for (; column + 2 * kVectorFloats <= columns; column += 2 * kVectorFloats) add_panel<2>(column);
    if (column < columns) add_panel<1>(column);
  }

  // Much slower, but a zero times a NaN or an infinity adds nothing.
  void add_skipping_zeros() const {
    for (int64_t row = 0; row < rows; ++row) {
      for (int64_t i = 0; i < inner; ++i) {
        const float a = left[row * left_row_stride + i * left_inner_stride];
        for (int64_t column = 0; a != 0 && column < columns; ++column) {
          const float b = right[i * columns + column];
          if (b != 0) sums[row * columns + column] += a * b;
        }
      }
    }
  }

 private:
  typedef float Vector __attribute__((vector_size(4 * kVectorFloats), aligned(4), may_alias));

  // Six rows of two vectors take 12 of AVX2's 16 registers.
  template <int kVectors>
  void add_panel(int64_t column) const {
    int64_t row = 0;
    for (; row + 6 <= rows; row += 6) add_block<6, kVectors>(row, column);
    for (; row + 4 <= rows; row += 4) add_block<4, kVectors>(row, column);
    for (; row < rows; ++row) add_block<1, kVectors>(row, column);
  }

  template <int kRows, int kVectors>
  void add_block(int64_t row, int64_t column) const {
    Vector totals[kRows * kVectors] = {};
    const float *a = left + row * left_row_stride, *b = right + column;
    for (int64_t i = 0; i < inner; ++i, a += left_inner_stride, b += columns) {
#pragma GCC unroll 12
      for (int j = 0; j < kRows * kVectors; ++j)
        totals[j] += a[j / kVectors * left_row_stride] * ((const Vector*)b)[j % kVectors];
    }
#pragma GCC unroll 12
    for (int j = 0; j < kRows * kVectors; ++j)
      ((Vector*)(sums + (row + j / kVectors) * columns + column))[j % kVectors] += totals[j];
  }
};

}  // namespace pk::cpu
