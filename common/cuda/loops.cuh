// Loops for steps that are written once for both devices, as in common/cpu/loops.h. After a launch
// has failed, no other is made.
#pragma once

#include "common/cuda/reduce.cuh"

namespace pk::cuda {

// A warp for each row.
template <typename Terms, typename Store>
__global__ void sum_rows_kernel(int64_t rows, int64_t columns, Terms terms_of, Store store) {
  const int64_t row = global_thread() / kWarp;
  if (row >= rows) return;
  const auto term = terms_of(row);
  float total = 0;
  for (int64_t column = lane(); column < columns; column += kWarp) total += term(column);
  total = sum_lanes(total);
  if (lane() == 0) store(row, total);
}

template <typename Body>
struct ByElement {
  int64_t columns;
  Body body;

  __device__ void operator()(int64_t index) const { body(index / columns, index % columns); }
};

struct Loops {
  explicit Loops(pk_launch* launch) : workspace(launch), context(launch) {}

  Workspace workspace;
  pk_launch* context;
  int status = PK_OK;

  template <typename Body>
  void for_each(int64_t count, int64_t, const Body& body) {
    if (status == PK_OK) status = cuda::for_each(count, context, body);
  }

  template <typename Body>
  void for_rows(int64_t rows, int64_t columns, const Body& body) {
    for_each(rows * columns, 0, ByElement<Body>{columns, body});
  }

  template <typename Terms, typename Store>
  void sum_rows(int64_t rows, int64_t columns, const Terms& terms_of, const Store& store) {
    constexpr int kWarps = 4;
    if (status != PK_OK) return;
    status = launch(sum_rows_kernel<Terms, Store>, {ceil_div(rows, kWarps), kWarps * kWarp},
                    context, rows, columns, terms_of, store);
  }

  template <typename Store>
  void sum_columns(const float* matrix, int64_t rows, int64_t columns, const Store& store) {
    if (status == PK_OK) status = cuda::sum_columns(matrix, rows, columns, context, store);
  }
};

}  // namespace pk::cuda
