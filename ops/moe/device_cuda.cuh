// What the steps of routing.h, grouped.h and mlp.h run on, for the GPU.
#pragma once

#include <initializer_list>

#include "common/cuda/architecture.cuh"
#include "common/cuda/loops.cuh"
#include "common/cuda/pack.cuh"
#include "ops/moe/access.h"
#include "ops/moe/tables.cuh"

namespace pk::moe {

template <typename T>
struct PackAccess {
  static constexpr int kCount = 8;

  __device__ static auto load(const pk_tensor& matrix, int64_t row, int64_t column) {
    return cuda::Pack<T, kCount>::load(address<T>(matrix, row) + column);
  }
  __device__ static void store(const float* values, const pk_tensor& matrix, int64_t row,
                               int64_t column) {
    cuda::Pack<T, kCount>::rounded(values).store(address<T>(matrix, row) + column);
  }
};

// How many thread blocks, a multiple of `together`, should take the jobs in turn. When memory is
// the limit, fewer with equal shares beat a last round for only some.
__device__ inline unsigned with_equal_shares(unsigned jobs, unsigned together) {
  const unsigned rounds = max(1u, (jobs + gridDim.x - 1) / gridDim.x);
  return (jobs + together * rounds - 1) / (together * rounds) * together;
}

// A warp routes a token (routing.h).
struct WarpTeam {
  static constexpr int kSize = cuda::kWarp;

  template <typename T, typename Combine>
  __device__ static T reduce(T value, const Combine& combine) {
    __syncwarp();
    return cuda::warp_reduce(value, combine);
  }
  __device__ static void sync() { __syncwarp(); }
};

class Gpu : public cuda::Loops {
 public:
  using Team = WarpTeam;
  static constexpr bool kMultipliesElements = true;

  explicit Gpu(pk_launch* launch, int64_t as_sm = 0)
      : Loops(launch), is_hopper_(PK_WGMMA && PK_CLUSTERS && cuda::uses_hopper(as_sm)) {}

  // These come first, in this order. The start completes the workspace.
  Schedule schedule(int64_t experts, int64_t rows, bool is_quantized_forward);
  void admit(Matrices& m);
  int start(int64_t dtype, bool will_sort = false);

  void sort(const Sorting& sorting);
  void run(const RowProduct& product);
  void run(const WeightGradient& gradient);

  // Whether a weight's gradient is faster if its factors are gathered beforehand.
  bool wants_sorted_factors() const { return is_hopper_; }

  // Whether a gated product with quantised weights must be given `sums`.
  bool wants_quantized_sums() const { return is_hopper_; }

  // Calls body(access) with the widest access that suits all of the matrices.
  template <typename Body>
  void with_access(int64_t columns, std::initializer_list<pk_tensor> matrices, const Body& body) {
    bool packs = columns % 8 == 0;
    for (const pk_tensor& m : matrices) packs &= m.dtype == dtype_ && can_pack(m, 1, 8);
    if (!packs) return body(ElementAccess());
    dtype_ == PK_FLOAT16 ? body(PackAccess<Half>()) : body(PackAccess<BFloat16>());
  }

 private:
  struct Table {
    const pk_expert* on_host;
    pk_expert* on_device;
    int64_t count;
  };

  void pack_tables();  // Sends all but the last parts, which a sort can take along.
  void send_tables();
  const pk_expert* on_host(const Matrices& m) const;
  bool are_aligned(const Matrices& m) const;           // Every expert's, to 16 bytes.
  pk_tensor aligned_example(const Matrices& m) const;  // The first dense matrix, if they are.

  // These do nothing, and return false, unless the kernel takes these sizes, dtypes and strides.
  bool run_with_wgmma(const RowProduct& product);
  bool run_with_wgmma(const WeightGradient& gradient);
  bool run_quantized(const RowProduct& product);
  void run_with_mma(const RowProduct& product);
  void run_with_mma(const WeightGradient& gradient);

  const bool is_hopper_;
  int64_t dtype_ = 0;
  Table tables_[6] = {};  // An MLP's three weights, and their gradients.
  int table_count_ = 0;
  TableParts unsent_{};
  int64_t quantized_rows_ = 0, quantized_inputs_ = 0;
  pk_tensor quantized_left_{};
};

}  // namespace pk::moe
