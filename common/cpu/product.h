// Products of fp32 matrices that fit in the caches.
#pragma once

#include "common/cpu/cpu.h"

namespace pk::cpu {

constexpr int64_t kVectorFloats = 8;

constexpr int64_t in_whole_vectors(int64_t count) {
  return ceil_div(count, kVectorFloats) * kVectorFloats;
}

// sums += left right. `sums` and `right` have dense rows, with `columns` in whole vectors.
struct Product {
  float* sums;
  const float *left, *right;
  int64_t rows, inner, columns;
  int64_t left_row_stride, left_inner_stride;
  int64_t pitch = columns;  // Of `sums` and `right`.

  template <int kLanes = kVectorFloats>
  void add() const {
    int64_t column = 0;
    for (; column + 2 * kLanes <= columns; column += 2 * kLanes) add_panel<kLanes, 2>(column);
    if (column < columns) add_panel<kLanes, 1>(column);
  }

  // Much slower, but a zero times a NaN or an infinity adds nothing.
  void add_skipping_zeros() const {
    for (int64_t row = 0; row < rows; ++row) {
      for (int64_t i = 0; i < inner; ++i) {
        const float a = left[row * left_row_stride + i * left_inner_stride];
        for (int64_t column = 0; a != 0 && column < columns; ++column) {
          const float b = right[i * pitch + column];
          if (b != 0) sums[row * pitch + column] += a * b;
        }
      }
    }
  }

 private:
  // Six rows of two vectors take 12 of AVX2's 16 registers.
  template <int kLanes, int kVectors>
  void add_panel(int64_t column) const {
    int64_t row = 0;
    for (; row + 6 <= rows; row += 6) add_block<kLanes, 6, kVectors>(row, column);
    for (; row + 4 <= rows; row += 4) add_block<kLanes, 4, kVectors>(row, column);
    for (; row < rows; ++row) add_block<kLanes, 1, kVectors>(row, column);
  }

  template <int kLanes, int kRows, int kVectors>
  void add_block(int64_t row, int64_t column) const {
    using Vector = typename Vectors<kLanes>::Floats;
    Vector totals[kRows * kVectors] = {};
    const float *a = left + row * left_row_stride, *b = right + column;
    for (int64_t i = 0; i < inner; ++i, a += left_inner_stride, b += pitch) {
#pragma GCC unroll 12
      for (int j = 0; j < kRows * kVectors; ++j)
        totals[j] += a[j / kVectors * left_row_stride] * ((const Vector*)b)[j % kVectors];
    }
#pragma GCC unroll 12
    for (int j = 0; j < kRows * kVectors; ++j)
      ((Vector*)(sums + (row + j / kVectors) * pitch + column))[j % kVectors] += totals[j];
  }
};

}  // namespace pk::cpu
