// What the steps of routing.h, grouped.h and mlp.h run on, for the GPU. After a launch has failed,
// no other is made.
#pragma once

#include <algorithm>

#include "common/cuda/launch.cuh"
#include "ops/moe/products.h"

namespace pk::moe {

// A warp for each row.
template <typename Terms, typename Store>
__global__ void sum_rows_kernel(int64_t rows, int64_t columns, Terms terms_of, Store store) {
  const int64_t row = cuda::global_thread() / cuda::kWarp;
  if (row >= rows) return;
  const auto term = terms_of(row);
  float total = 0;
  for (int64_t column = cuda::lane(); column < columns; column += cuda::kWarp)
    total += term(column);
  total = cuda::sum_lanes(total);
  if (cuda::lane() == 0) store(row, total);
}

template <typename Body>
struct ByElement {
  int64_t columns;
  Body body;

  __device__ void operator()(int64_t index) const { body(index / columns, index % columns); }
};

// Part of a table of experts. It travels as a kernel's argument, which a CUDA graph records, and
// must fit in 4 KB.
struct TablePart {
  static constexpr int64_t kExperts = 120;
  pk_expert* to;
  pk_expert from[kExperts];

  __device__ void operator()(int64_t index) const { to[index] = from[index]; }
};

class Gpu {
 public:
  static constexpr bool kMultipliesElements = true;

  explicit Gpu(pk_launch* launch) : workspace(launch), launch_(launch) {}

  Workspace workspace;
  int status = PK_OK;

  void admit(Matrices& m) {
    if (!m.each) return;
    const Table& table =
        tables_[table_count_++] = {m.each, workspace.take<pk_expert>(m.count), m.count};
    m.each = table.on_device;
  }

  int start(int64_t dtype) {
    dtype_ = dtype;
    if (dtype != PK_FLOAT16 && dtype != PK_BFLOAT16) return PK_UNSUPPORTED_DTYPE;
    if (!workspace.fits()) return PK_NEEDS_WORKSPACE;
    for (const Table& table : tables_) {
      for (int64_t first = 0; first < table.count; first += TablePart::kExperts) {
        const int64_t count = lesser(TablePart::kExperts, table.count - first);
        TablePart part{table.on_device + first};
        std::copy_n(table.on_host + first, count, part.from);
        for_each(count, 0, part);
      }
    }
    return status;
  }

  void run(const RowProduct& product);
  void run(const WeightGradient& gradient);

  template <typename Body>
  void for_each(int64_t count, int64_t, const Body& body) {
    if (status == PK_OK) status = cuda::for_each(count, launch_, body);
  }

  template <typename Body>
  void for_rows(int64_t rows, int64_t columns, const Body& body) {
    for_each(rows * columns, 0, ByElement<Body>{columns, body});
  }

  template <typename Terms, typename Store>
  void sum_rows(int64_t rows, int64_t columns, const Terms& terms_of, const Store& store) {
    constexpr int kWarps = 4;
    if (status != PK_OK) return;
    status =
        cuda::launch(sum_rows_kernel<Terms, Store>, {ceil_div(rows, kWarps), kWarps * cuda::kWarp},
                     launch_, rows, columns, terms_of, store);
  }

 private:
  struct Table {
    const pk_expert* on_host;
    pk_expert* on_device;
    int64_t count;
  };

  pk_launch* launch_;
  int64_t dtype_ = 0;
  Table tables_[6] = {};  // An MLP's three weights, and their gradients.
  int table_count_ = 0;
};

}  // namespace pk::moe
