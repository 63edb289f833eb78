// Loops for steps that are written once for both devices. common/cuda/loops.cuh has the same.
#pragma once

#include "common/cpu/cpu.h"

namespace pk::cpu {

struct Loops {
  explicit Loops(pk_launch* launch) : workspace(launch) {}

  Workspace workspace;
  int status = PK_OK;

  template <typename Body>
  void for_each(int64_t count, int64_t operations_each, const Body& body) {
    cpu::for_each(count, operations_each, body);
  }

  template <typename Body>
  void for_rows(int64_t rows, int64_t columns, const Body& body) {
    for_whole_rows(rows, columns, [&](int64_t row) {
      const Body own = body;  // No store can alias this copy, so its fields stay in registers.
      for (int64_t column = 0; column < columns; ++column) own(row, column);
    });
  }

  // store(row, the sum of terms_of(row)(column))
  template <typename Terms, typename Store>
  void sum_rows(int64_t rows, int64_t columns, const Terms& terms_of, const Store& store) {
    for_whole_rows(rows, columns, [&](int64_t row) { store(row, sum_of(columns, terms_of(row))); });
  }

  template <typename Store>
  void sum_columns(const float* matrix, int64_t rows, int64_t columns, const Store& store) {
    cpu::sum_columns(matrix, rows, columns, store);
  }

 protected:
  template <typename Body>
  static void for_whole_rows(int64_t rows, int64_t columns, const Body& body) {
    parallel_for(rows, worker_count(rows, 32 * rows * columns),
                 [&](int64_t row, int) { body(row); });
  }
};

}  // namespace pk::cpu
