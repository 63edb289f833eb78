// The grouped product with quantised weights on Hopper, by ops/gemm/product_sm90.cuh. If experts
// have few rows, and no order, that gathers them and applies a gate. Otherwise both are other
// kernels.
#if PK_CLUSTERS
#include "common/cuda/staging.cuh"
#include "ops/gemm/product_sm90.cuh"
#include "ops/moe/device_cuda.cuh"

namespace pk::moe {
namespace {

using namespace pk::gemm::hopper;

struct OfExperts : Product {
  static constexpr bool kGathers = true;

  Schedule schedule;
  const pk_expert* each;
  pk_tensor bias;
  int scale_dtype, first_output;
  SortedRows left;
  const pk_expert*
      each_up;  // If the product applies the gate. `outputs` then counts both weights'.
  int first_of_up;

  __device__ const uint16_t* row_of(int row) const {
    return address<uint16_t>(left.tensor, left.source(row));
  }

  template <int kColumns>
  __device__ int blocks() const {
    return with_equal_shares(schedule.first_tiles[schedule.experts] * ceil_div(outputs, kColumns),
                             1);
  }

  template <int, int kColumns>
  __device__ Job job(unsigned index) const {
    const unsigned across = ceil_div(outputs, kColumns);
    const RowTile tile = schedule.tile(index / across);
    const pk_expert own = each[tile.expert], up = (each_up ? each_up : each)[tile.expert];
    const int first_column = index % across * (each_up ? kColumns / 2 : kColumns);
    const pk_tensor own_bias{advanced(bias.data, tile.expert * bias.stride[0], bias.dtype),
                             bias.dtype,
                             {bias.stride[1]}};
    return {own.values,   own.scales,      own.zeros,       {own.scales, scale_dtype, {1}},
            own_bias,     int(tile.first), int(tile.count), first_column,
            first_output, up.values,       up.scales,       up.zeros,
            first_of_up};
  }
};

template <typename T, int kBits>
int multiply(OfExperts p, const pk_launch* context) {
  const auto with_shape = [&](auto shape) {
    using S = decltype(shape);
    p.jobs = p.schedule.most_tiles() * ceil_div(p.outputs, S::kColumns), p.splits = 1;
    return launch_product<T, S>(p, p.left.tensor, p.schedule.rows, context);
  };
  if (p.schedule.tile_rows == 8) {
    return p.each_up ? with_shape(Shape<kBits, 8, 2, 1, 1024 / kBits, 2, true>())
                     : with_shape(Shape<kBits, 8, 2, 1, 1024 / kBits, 2>());
  }
  if (p.each_up) return with_shape(Shape<kBits, 16, 2, 1, 1024 / kBits, 2, true>());
  if (p.schedule.tile_rows == 16) return with_shape(Shape<kBits, 16, 2, 1, 1024 / kBits, 2>());
  if (p.schedule.tile_rows == 64) return with_shape(Shape<kBits, 64, 2, 1, 128, 2>());
  return with_shape(Shape<kBits, kTileRows, 2, 1, 128>());
}

template <typename Access>
void gate(Gpu& gpu, const RowProduct& p, pk_tensor sums) {
  const pk_tensor out = p.out;
  const int64_t width = p.columns, activation = p.activation;
  const int64_t* used = p.schedule.starts + p.schedule.experts;
  gpu.for_rows(p.schedule.rows, width / Access::kCount, [=] __device__(int64_t row, int64_t index) {
    if (row >= *used) return;
    const int64_t column = index * Access::kCount;
    const auto first = Access::load(sums, row, column),
               up = Access::load(sums, row, width + column);
    float values[Access::kCount];
#pragma unroll
    for (int i = 0; i < Access::kCount; ++i)
      values[i] = finished(Epilogue::kGated, activation, first[i], up[i]);
    Access::store(values, out, row, column);
  });
}

void gather_in_order(Gpu& gpu, const RowProduct& p, const pk_expert* each, pk_tensor to) {
  const Schedule s = p.schedule;
  const SortedRows from = p.left;
  const int64_t inputs = p.inner;
  gpu.for_rows(s.most_tiles() * s.tile_rows, inputs, [=] __device__(int64_t slot, int64_t index) {
    const RowTile tile = s.tile(slot / s.tile_rows);
    if (slot % s.tile_rows >= tile.count) return;
    const int64_t row = tile.first + slot % s.tile_rows;
    const auto* order = static_cast<const int32_t*>(each[tile.expert].order);
    const int64_t input = order ? order[index] : index;
    const bool exists = input >= 0 && input < inputs;
    write(exists ? read(from.tensor, from.source(row), input) : NAN, to, row, index);
  });
}

bool can_gate_at_once(const RowProduct& p) {
  const Matrices &gate = p.right, &up = p.up;
  return p.schedule.tile_rows <= 16 && p.columns % kWgmmaRows == 0 && p.sums_are_scratch &&
         gate.bits == up.bits && gate.group_size == up.group_size &&
         gate.stacked.dtype == up.stacked.dtype && !gate.ranks && !up.ranks;
}

}  // namespace

bool Gpu::run_quantized(const RowProduct& p) {
  const bool is_gated = p.epilogue == Epilogue::kGated, has_own_up = is_gated && !p.up.first_output;
  const auto is_readable = [&](const Matrices& m) {
    return are_aligned(m) && m.outputs % 16 == 0 && (!m.group_size || m.stacked.dtype == dtype_);
  };
  const int64_t rows = p.schedule.rows;
  const int64_t most_jobs = p.schedule.most_tiles() * ceil_div(p.right.outputs, kWgmmaRows);
  if (!quantized_rows_ || p.inner % 8 || (!is_gated && p.epilogue != Epilogue::kActivated) ||
      !is_readable(p.right) || (has_own_up && !is_readable(p.up)) ||
      !suits_wgmma(greater(rows, most_jobs), p.inner, p.right.outputs)) {
    return false;
  }
  const pk_tensor sums = p.sums;
  const bool is_readable_left = p.left.tensor.dtype == dtype_ &&
                                has_aligned_rows(p.left.tensor, rows, p.inner) &&
                                (!p.left.token_of_row || p.schedule.tile_rows <= 16);
  const bool gates_after = is_gated && !can_gate_at_once(p);
  for (int i = 0; i <= (has_own_up && gates_after); ++i) {
    const Matrices& m = i ? p.up : p.right;
    if (m.ranks) {
      gather_in_order(*this, p, m.each, quantized_left_);
    } else if (!is_readable_left && (i == 0 || p.right.ranks)) {
      copy_sorted(*this, p.schedule, p.left, p.inner, quantized_left_);
    }
    const gemm::Problem sizes({0, m.inputs, m.outputs, m.bits, m.group_size});
    OfExperts product{{}, p.schedule, m.each, p.bias, int(m.stacked.dtype), int(i * p.columns)};
    product.left = m.ranks || !is_readable_left ? SortedRows{quantized_left_} : p.left;
    product.describe(sizes, m.outputs, m.outputs);
    product.y = gates_after ? sums : p.out, product.activation = gates_after ? 0 : p.activation;
    if (is_gated && !gates_after) {
      product.each_up = p.up.each, product.first_of_up = p.up.first_output;
      product.outputs = 2 * p.columns;
    }
    product.reads_once = p.schedule.tile_rows < kTileRows;
    if (status != PK_OK) return true;
    status = dispatch_among<Half, BFloat16>(dtype_, [&](auto type) {
      using T = decltype(type);
      return (m.bits == 4 ? multiply<T, 4> : multiply<T, 8>)(product, context);
    });
  }
  if (gates_after)
    with_access(p.columns, {sums, p.out},
                [&](auto access) { gate<decltype(access)>(*this, p, sums); });
  return true;
}

}  // namespace pk::moe
#endif
