// What the steps of routing.h, grouped.h and mlp.h run on, for the GPU.
#pragma once

#include <algorithm>

#include "common/cuda/loops.cuh"
#include "ops/moe/products.h"

namespace pk::moe {

// Part of a table of experts. It travels as a kernel's argument, which a CUDA graph records, and
// must fit in 4 KB.
struct TablePart {
  static constexpr int64_t kExperts = 120;
  pk_expert* to;
  pk_expert from[kExperts];

  __device__ void operator()(int64_t index) const { to[index] = from[index]; }
};

class Gpu : public cuda::Loops {
 public:
  static constexpr bool kMultipliesElements = true;

  using Loops::Loops;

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

 private:
  struct Table {
    const pk_expert* on_host;
    pk_expert* on_device;
    int64_t count;
  };

  int64_t dtype_ = 0;
  Table tables_[6] = {};  // An MLP's three weights, and their gradients.
  int table_count_ = 0;
};

}  // namespace pk::moe
