// A matrix of 16-bit elements in shared memory, as TMA writes it and the tensor cores read it.
#pragma once

#include "common/copy.cuh"
#include "paddle_bwd_ops/attention_problem.cuh"

namespace pk::attention {

// Columns come in slabs of 64. Within each 8 rows, a row's 16-byte chunks are permuted by XOR with
// its number, so that neither a row nor a column of chunks has a bank conflict.
template <int kRows, int kColumns>
struct alignas(1024) Tile {
  static constexpr int kRowBytes = 2 * kSlab, kSlabBytes = kRows * kRowBytes;
  char slabs[ceil_div(kColumns, kSlab)][kSlabBytes];

  __device__ static unsigned offset(unsigned row, unsigned column) {
    return column / kSlab * kSlabBytes + row * kRowBytes + (column % kSlab * 2 ^ row % 8 * 16);
  }

  // The offset moved by whole groups of 8 rows, and by columns whose bits its own column lacks.
  // With constant steps, most of this goes into the instruction's immediate.
  __device__ static unsigned moved(unsigned offset, unsigned rows, unsigned columns) {
    return (offset ^ columns % kSlab * 2) + rows * kRowBytes + columns / kSlab * kSlabBytes;
  }

  __device__ char* at(unsigned offset) { return slabs[0] + offset; }
};

}  // namespace pk::attention
