// The two grouped products, which each device has a kernel for.
#pragma once

#include "ops/moe/matrices.h"
#include "ops/moe/schedule.h"

namespace pk::moe {

// A matrix whose rows are sorted by expert, or are gathered in that order as they are read.
struct SortedRows {
  pk_tensor tensor;
  const int64_t* token_of_row;

  PK_INLINE int64_t source(int64_t row) const { return token_of_row ? token_of_row[row] : row; }
};

enum class Epilogue {
  kActivated,  // activation(sum + bias)
  kGated,      // activation(sum) * (the same product with `up`)
  kSlope,      // activation'(sum + bias) * other
  kAdded,      // sum + other
  kWithUp,     // sum + (the next `inner` columns of `left`, times `up`)
};

PK_INLINE float finished(Epilogue epilogue, int64_t activation, float sum, float other) {
  if (epilogue == Epilogue::kAdded) return sum + other;
  const Activated activated = gemm::activated(activation, sum);
  if (epilogue == Epilogue::kActivated) return activated.value;
  return (epilogue == Epilogue::kGated ? activated.value : activated.slope) * other;
}

// out = epilogue(left right), where each row has its own expert's `right`.
struct RowProduct {
  Schedule schedule;
  int64_t inner, columns;
  SortedRows left;
  Matrices right;
  bool transposes_right;
  pk_tensor out;
  Epilogue epilogue;
  int64_t activation;
  pk_tensor bias;   // (experts, columns)
  pk_tensor other;  // Like `out`, and it may be `out`.
  Matrices up;
  pk_tensor sums;         // (rows, 2 columns), optional: gets a gated product's two sums.
  bool sums_are_scratch;  // Then a kernel may leave them unwritten.
};

// For kWithUp, where no kernel takes both products at once.
template <typename Device>
void run_in_two(Device& device, RowProduct p) {
  p.epilogue = Epilogue::kActivated;
  device.run(p);
  p.left.tensor = from_column(p.left.tensor, p.inner), p.right = p.up;
  p.epilogue = Epilogue::kAdded, p.other = p.out;
  device.run(p);
}

// out[e] = left^T right, over expert e's rows in order.
struct WeightGradient {
  Schedule schedule;
  int64_t inputs, outputs;
  SortedRows left, right;
  Matrices out;
};

}  // namespace pk::moe
