// The grouped products (products.h) with mma.sync. A thread block owns 128 rows by two panels of 64
// columns, which in a gated product are the same columns of `gate` and `up`. It steps along the
// inner dimension by 64, two steps behind its copies to shared memory.
#include "common/cuda/mma_sm80.cuh"
#include "ops/moe/device_cuda.cuh"

namespace pk::moe {
namespace {

using namespace pk::cuda;

constexpr int kWarps = 4, kThreads = kWarps * kWarp, kStages = 3;
constexpr int kPanel = 64, kStep = 64, kChunk = 8;

using Sums = WarpTile<kTileRows, kPanel, kWarps>;

// A factor, as it lies in memory. It is zero beyond its rows and columns.
struct OfRows {
  const SortedRows& from;
  int64_t first, rows, columns;

  __device__ pk_tensor row(int64_t index) const {
    const pk_tensor& t = from.tensor;
    return {advanced(t.data, from.source(first + index) * t.stride[0], t.dtype),
            t.dtype,
            {t.stride[1]}};
  }
  __device__ float at(int64_t index, int64_t column) const { return read(row(index), column); }
};

struct OfExpert {
  const Matrices& from;
  int64_t expert, rows, columns;

  __device__ pk_tensor row(int64_t index) const {
    if (from.bits) return {};
    const pk_tensor t = from.dense(expert);
    return {advanced(t.data, index * t.stride[0], t.dtype), t.dtype, {t.stride[1]}};
  }
  __device__ float at(int64_t index, int64_t column) const {
    return from.at(expert, index, column);
  }
};

// Chunks that are whole, dense and aligned are copied asynchronously, and others by element.
template <typename T, int kRows, int kColumns, typename Factor>
__device__ void copy(Tile<T, kRows, kColumns>& tile, const Factor& factor, int64_t first_row,
                     int64_t first_column) {
  constexpr int kChunks = kColumns / kChunk;
  const int within = threadIdx.x % kChunks * kChunk;
  const int64_t column = first_column + within;
  for (int down = threadIdx.x / kChunks; down < kRows; down += kThreads / kChunks) {
    char* to = tile.at(tile.offset(down, within));
    const int64_t index = first_row + down,
                  left = index < factor.rows ? factor.columns - column : 0;
    const pk_tensor row = left >= kChunk ? factor.row(index) : pk_tensor{};
    const uintptr_t from = reinterpret_cast<uintptr_t>(row.data) + column * sizeof(T);
    if (row.dtype == kDtype<T> && row.stride[0] == 1 && from % 16 == 0) {
      copy_async<16>(to, reinterpret_cast<const void*>(from));
      continue;
    }
#pragma unroll 1
    for (int i = 0; i < kChunk; ++i)
      reinterpret_cast<T*>(to)[i] = from_float<T>(i < left ? factor.at(index, column + i) : 0);
  }
}

template <typename T, bool kTransposesLeft>
struct Stage {
  std::conditional_t<kTransposesLeft, Tile<T, kStep, kTileRows>, Tile<T, kTileRows, kStep>> left;
  Tile<T, kPanel, kPanel> right[2];
};

// fill(stage, first of the inner dimension) starts a step's copies.
template <typename T, bool kTransposesLeft, bool kTransposesRight, typename Fill>
__device__ void multiply(Sums (&sums)[2], int64_t inner, const Fill& fill) {
  extern __shared__ __align__(1024) char shared[];
  auto* stages = reinterpret_cast<Stage<T, kTransposesLeft>*>(shared);
  const int64_t steps = ceil_div(inner, kStep);
  for (int64_t step = 1 - kStages; step < steps; ++step) {
    wait_for_batches<kStages - 2>();
    __syncthreads();  // This step's copies are visible, and the last step's stage is free.
    if (const int64_t ahead = step + kStages - 1; ahead < steps)
      fill(stages[ahead % kStages], ahead * kStep);
    commit_copies();
    if (step < 0) continue;
    auto& stage = stages[step % kStages];
#pragma unroll
    for (int panel = 0; panel < 2; ++panel)
      sums[panel].template add_product<T, kStep, kTransposesLeft, !kTransposesRight>(
          stage.left, stage.right[panel]);
  }
}

PK_INLINE int columns_per_block(const RowProduct& p) {
  return p.epilogue == Epilogue::kGated ? kPanel : 2 * kPanel;
}

__device__ __noinline__ void finish(const RowProduct& p, int64_t expert, int64_t row,
                                    int64_t column, float sum, float other) {
  if (column >= p.columns) return;
  sum += read_or_zero(p.bias, expert, column);
  write(sum, p.sums, row, column), write(other, p.sums, row, p.columns + column);
  if (p.epilogue == Epilogue::kSlope || p.epilogue == Epilogue::kAdded)
    other = read(p.other, row, column);
  write(finished(p.epilogue, p.activation, sum, other), p.out, row, column);
}

template <typename T, bool kTransposes>
__global__ __launch_bounds__(kThreads) void rows_kernel(const __grid_constant__ RowProduct p) {
  const int64_t across = ceil_div(p.columns, columns_per_block(p));
  const RowTile tile = p.schedule.tile(blockIdx.x / across);
  if (tile.count == 0) return;
  const bool is_gated = p.epilogue == Epilogue::kGated;
  const int64_t first = blockIdx.x % across * columns_per_block(p);
  Sums sums[2];
  multiply<T, false, kTransposes>(sums, p.inner, [&](auto& stage, int64_t inner) {
    copy(stage.left, OfRows{p.left, tile.first, tile.count, p.inner}, 0, inner);
    for (int panel = 0; panel < 2; ++panel) {
      const Matrices& weights = is_gated && panel ? p.up : p.right;
      const int64_t column = first + (is_gated ? 0 : panel * kPanel);
      if constexpr (kTransposes) {
        copy(stage.right[panel], OfExpert{weights, tile.expert, p.columns, p.inner}, column, inner);
      } else {
        copy(stage.right[panel], OfExpert{weights, tile.expert, p.inner, p.columns}, inner, column);
      }
    }
  });
  Sums::for_each([&](int part, int i, int row, int column) {
    const float sum = sums[0].sums[part][i], second = sums[1].sums[part][i];
    if (row >= tile.count) return;
    finish(p, tile.expert, tile.first + row, first + column, sum, second);
    if (!is_gated) finish(p, tile.expert, tile.first + row, first + kPanel + column, second, 0);
  });
}

template <typename T>
__global__ __launch_bounds__(kThreads) void weights_kernel(
    const __grid_constant__ WeightGradient p) {
  const int64_t down = ceil_div(p.inputs, kTileRows), across = ceil_div(p.outputs, 2 * kPanel);
  const int64_t expert = blockIdx.x / across / down, input = blockIdx.x / across % down * kTileRows;
  const int64_t output = blockIdx.x % across * 2 * kPanel;
  const int64_t first = p.schedule.starts[expert], rows = p.schedule.starts[expert + 1] - first;
  Sums sums[2];
  multiply<T, true, false>(sums, rows, [&](auto& stage, int64_t row) {
    copy(stage.left, OfRows{p.left, first, rows, p.inputs}, row, input);
    for (int panel = 0; panel < 2; ++panel)
      copy(stage.right[panel], OfRows{p.right, first, rows, p.outputs}, row,
           output + panel * kPanel);
  });
  const pk_tensor out = p.out.dense(expert);
  Sums::for_each([&](int part, int i, int row, int column) {
    const float sum = sums[0].sums[part][i], second = sums[1].sums[part][i];
    if (input + row >= p.inputs) return;
    if (output + column < p.outputs) write(sum, out, input + row, output + column);
    if (output + kPanel + column < p.outputs)
      write(second, out, input + row, output + kPanel + column);
  });
}

constexpr size_t kSharedBytes = kStages * sizeof(Stage<Half, false>);

}  // namespace

void Gpu::run_with_mma(const RowProduct& p) {
  const int64_t blocks = p.schedule.most_tiles() * ceil_div(p.columns, columns_per_block(p));
  status = dispatch_among<Half, BFloat16>(dtype_, [&](auto type) {
    using T = decltype(type);
    return launch(p.transposes_right ? rows_kernel<T, true> : rows_kernel<T, false>,
                  {blocks, kThreads, kSharedBytes}, context, p);
  });
}

void Gpu::run_with_mma(const WeightGradient& p) {
  const int64_t blocks =
      p.schedule.experts * ceil_div(p.inputs, kTileRows) * ceil_div(p.outputs, 2 * kPanel);
  status = dispatch_among<Half, BFloat16>(dtype_, [&](auto type) {
    return launch(weights_kernel<decltype(type)>, {blocks, kThreads, kSharedBytes}, context, p);
  });
}

}  // namespace pk::moe
