// Sums of the partial results of blocks, in a fixed order.
#pragma once

#include "common/cuda/launch.cuh"

namespace pk::cuda {

constexpr int kSumThreads = 256, kSumRows = 8, kSumBlocks = 64;

// A block owns blockDim.x packs of kCount columns; the blockDim.y threads of a pack take its rows
// in turn.
template <int kCount, typename Store>
__global__ __launch_bounds__(kSumThreads) void sum_columns_kernel(const float* matrix, int64_t rows,
                                                                  int64_t columns, Store store) {
  struct alignas(4 * kCount) Sums {
    float values[kCount];
  };
  __shared__ Sums staged[kSumThreads];
  Sums own{};
  const int64_t first = global_thread() * kCount;
  for (int64_t row = threadIdx.y; row < rows && first < columns; row += kSumRows * blockDim.y) {
    Sums loaded[kSumRows] = {};
#pragma unroll
    for (int k = 0; k < kSumRows; ++k) {
      if (row + k * blockDim.y < rows)
        loaded[k] =
            *reinterpret_cast<const Sums*>(matrix + (row + k * blockDim.y) * columns + first);
    }
#pragma unroll
    for (int i = 0; i < kSumRows * kCount; ++i)
      own.values[i % kCount] += loaded[i / kCount].values[i % kCount];
  }
  const int thread = threadIdx.y * blockDim.x + threadIdx.x, block_columns = blockDim.x * kCount;
  staged[thread] = own;
  __syncthreads();
  for (int index = thread; index < block_columns; index += kSumThreads) {
    const int64_t column = int64_t{blockIdx.x} * block_columns + index;
    if (column >= columns) return;
    float sum = 0;
#pragma unroll 8
    for (int row = 0; row < blockDim.y; ++row)
      sum += reinterpret_cast<float*>(staged)[row * block_columns + index];
    store(column, sum);
  }
}

// Calls store(column, sum) with the sum of each column of a dense matrix, added in a fixed order.
// The time is mostly latency, so a thread gets no more rows than it can load at once, and fewer if
// that leaves too few blocks.
template <typename Store>
int sum_columns(const float* matrix, int64_t rows, int64_t columns, const pk_launch* context,
                const Store& store) {
  const bool packs = columns % 4 == 0;
  const int64_t wide = ceil_div(columns, packs ? 4 : 1);
  int per_column = 1;
  while (per_column < (packs ? 64 : 32) && per_column < rows &&
         (per_column * kSumRows < rows || wide * per_column < kSumThreads * kSumBlocks)) {
    per_column *= 2;
  }
  const dim3 block(kSumThreads / per_column, per_column);
  return launch(packs ? sum_columns_kernel<4, Store> : sum_columns_kernel<1, Store>,
                {ceil_div(wide, block.x), block}, context, matrix, rows, columns, store);
}

}  // namespace pk::cuda
