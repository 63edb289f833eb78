// The grouped products (products.h) on the CPU. A task is one tile of the result. It copies panels
// of both factors as fp32, which is also where rows are gathered, and multiplies those in cache.
#include <algorithm>

#include "common/cpu/product.h"
#include "ops/moe/device_cpu.h"

namespace pk::moe {
namespace {

using namespace pk::cpu;

constexpr int64_t kTileColumns = 256, kPanelInner = 128;
constexpr int64_t kRowsAhead = 8;
// Rows that are a power of two apart would compete for the same sets of the cache.
constexpr int64_t kPitch = kTileColumns + kWidestVector, kLeftPitch = kPanelInner + kWidestVector;
static_assert(kTileRows == kPanelInner, "a left panel is read in both directions");

struct Panels {
  alignas(64) float left[kTileRows * kLeftPitch];
  float right[kPanelInner * kPitch];
  float sums[2][kTileRows * kPitch];
};

struct Span {
  int64_t first, count;
};

Span piece(int64_t index, int64_t size, int64_t total) {
  return {index * size, lesser(size, total - index * size)};
}

void load_rows(const SortedRows& from, Span rows, Span columns, float* to, int64_t pitch) {
  for (int64_t i = 0; i < rows.count; ++i)
    load(line(from.tensor, 1, columns.count, from.source(rows.first + i), columns.first),
         to + i * pitch);
}

Window window(const pk_tensor& matrix, Span rows, Span columns) {
  return {matrix,        offset(matrix, rows.first, columns.first),
          rows.count,    matrix.stride[0],
          columns.count, matrix.stride[1]};
}

void load_weights(const Matrices& from, int64_t expert, bool transposes, Span inner, Span columns,
                  float* to) {
  if (from.bits == 0) {
    pk_tensor matrix = from.dense(expert);
    if (transposes) std::swap(matrix.stride[0], matrix.stride[1]);
    if (matrix.stride[1] != 1) return load(window(matrix, inner, columns), to, kPitch);
    // Each row's run is too short for the processor's own prefetching.
    const int64_t bytes = columns.count * dtype_bytes(matrix.dtype);
    for (int64_t i = 0; i < inner.count; ++i) {
      const int64_t ahead = offset(matrix, inner.first + i + kRowsAhead, columns.first);
      const uintptr_t start = uintptr_t(matrix.data) + ahead * dtype_bytes(matrix.dtype);
      for (int64_t byte = 0; byte < bytes; byte += 64)
        __builtin_prefetch(reinterpret_cast<const void*>(start + byte), 0, 2);
      load(line(matrix, 1, columns.count, inner.first + i, columns.first), to + i * kPitch);
    }
    return;
  }
  for (int64_t column = 0; column < columns.count; ++column) {  // Only a backward comes here.
    for (int64_t i = 0; i < inner.count; ++i)
      to[i * kPitch + column] = from.at(expert, columns.first + column, inner.first + i);
  }
}

// sums += left right
void add_product(int lanes, Panels& panels, float* sums, int64_t rows, int64_t inner,
                 int64_t columns, bool transposes_left) {
  const int64_t padded = ceil_div(columns, kWidestVector) * kWidestVector;
  for (int64_t i = 0; i < inner; ++i)  // What lay there could be subnormal, and so slow.
    std::fill(panels.right + i * kPitch + columns, panels.right + i * kPitch + padded, 0.f);
  const int64_t down = transposes_left ? 1 : kLeftPitch, along = transposes_left ? kLeftPitch : 1;
  const Product product{sums, panels.left, panels.right, rows, inner, padded, down, along, kPitch};
  with_vectors(lanes, [&](auto kLanes) { product.add<kLanes>(); });
}

// `other` holds a gated product's second sums, and is otherwise scratch. Both are one row.
void finish_row(const RowProduct& p, int64_t expert, int64_t row, Span columns, float* sums,
                float* other) {
  const auto [first, count] = columns;
  if (p.bias.data) {
    load(line(p.bias, 1, count, expert, first), other);
    for (int64_t i = 0; i < count; ++i) sums[i] += other[i];
  }
  store(line(p.sums, 1, count, row, first), sums);
  store(line(p.sums, 1, count, row, p.columns + first), other);
  if (p.epilogue == Epilogue::kSlope || p.epilogue == Epilogue::kAdded)
    load(line(p.other, 1, count, row, first), other);
  // With both as constants, the loop has no branch and is vectorised.
  const auto apply = [&, count = count](Epilogue epilogue, int64_t activation) {
    if (p.epilogue != epilogue || p.activation != activation) return;
    for (int64_t i = 0; i < count; ++i) sums[i] = finished(epilogue, activation, sums[i], other[i]);
  };
#pragma GCC unroll 16
  for (int form = 0; form < 16; ++form) apply(Epilogue(form / 4), form % 4);
  store(line(p.out, 1, count, row, first), sums);
}

pk_weight_only_params product_with(const Matrices& m, const pk_expert& own, int64_t rows) {
  pk_weight_only_params p{rows, m.inputs, m.outputs, m.bits, m.group_size};
  p.codes = {own.values, PK_INT32};
  p.scales = {own.scales, m.stacked.dtype, {m.outputs, 1}};
  p.zeros = {own.zeros, PK_UINT8, {m.outputs, 1}};
  p.order = {own.order, PK_INT32, {1}};
  return p;
}

}  // namespace

void Cpu::admit(Matrices& m) {
  if (m.bits == 0) return;
  quantized_inputs_ = std::max(quantized_inputs_, m.inputs);
  quantized_outputs_ = std::max(quantized_outputs_, m.outputs);
  const pk_weight_only_params largest = product_with(m, {}, kTileRows);
  pk_launch query{nullptr, nullptr, -1};
  pk_weight_only_forward_cpu(&largest, &query);
  quantized_launch_.workspace_bytes =
      std::max(quantized_launch_.workspace_bytes, query.workspace_bytes);
}

int Cpu::start(int64_t, bool) {
  workers_ = worker_count(INT32_MAX, INT64_MAX);
  panels_ = reinterpret_cast<float*>(workspace.take<Panels>(workers_ + 1));
  quantized_left_ = workspace.take(kTileRows * quantized_inputs_);
  quantized_sums_ = workspace.take(2 * kTileRows * quantized_outputs_);
  quantized_launch_.workspace = workspace.take<char>(quantized_launch_.workspace_bytes);
  return workspace.fits() ? PK_OK : PK_NEEDS_WORKSPACE;
}

template <typename Task>
static void for_each_tile(int64_t tiles, int64_t operations, int most_workers, float* scratch,
                          const Task& task) {
  const uintptr_t start = ceil_div(reinterpret_cast<uintptr_t>(scratch), 64) * 64;
  parallel_for(
      tiles, std::min(most_workers, worker_count(tiles, operations)),
      [&](int64_t index, int worker) { task(index, reinterpret_cast<Panels*>(start)[worker]); });
}

void Cpu::run(const RowProduct& p) {
  if (p.epilogue == Epilogue::kWithUp) return run_in_two(*this, p);
  const int factors = p.epilogue == Epilogue::kGated ? 2 : 1, lanes = vector_floats();
  if (p.right.bits && !p.transposes_right) return run_quantized(p);
  const Schedule& s = p.schedule;
  const int64_t across = ceil_div(p.columns, kTileColumns), tiles = s.first_tiles[s.experts];
  const int64_t operations = (s.starts[s.experts] / 4 + 2 * tiles) * p.inner * p.columns;
  for_each_tile(tiles * across, operations, workers_, panels_, [&](int64_t task, Panels& panels) {
    const auto [expert, first, rows] = s.tile(task / across);
    const Span columns = piece(task % across, kTileColumns, p.columns);
    for (auto& sums : panels.sums) std::fill_n(sums, rows * kPitch, 0.f);
    for (int64_t step = 0; step * kPanelInner < p.inner; ++step) {
      const Span inner = piece(step, kPanelInner, p.inner);
      load_rows(p.left, {first, rows}, inner, panels.left, kLeftPitch);
      for (int i = 0; i < factors; ++i) {
        load_weights(i ? p.up : p.right, expert, p.transposes_right, inner, columns, panels.right);
        add_product(lanes, panels, panels.sums[i], rows, inner.count, columns.count, false);
      }
    }
    for (int64_t i = 0; i < rows; ++i)
      finish_row(p, expert, first + i, columns, panels.sums[0] + i * kPitch,
                 panels.sums[1] + i * kPitch);
  });
}

// One tile of rows after another, each with the threads of weight_only_linear.
void Cpu::run_quantized(const RowProduct& p) {
  const Schedule& s = p.schedule;
  const bool has_own_up = p.epilogue == Epilogue::kGated && p.up.first_output == 0;
  const int64_t pitch = p.right.outputs;
  float* const second = quantized_sums_ + (p.up.first_output ? p.columns : kTileRows * pitch);
  for (int64_t index = 0; p.columns && index < s.first_tiles[s.experts]; ++index) {
    const RowTile tile = s.tile(index);
    load_rows(p.left, {tile.first, tile.count}, {0, p.inner}, quantized_left_, p.inner);
    for (int i = 0; i <= has_own_up && status == PK_OK; ++i) {
      const Matrices& m = i ? p.up : p.right;
      pk_weight_only_params product = product_with(m, m.each[tile.expert], tile.count);
      product.x = {quantized_left_, PK_FLOAT32, {p.inner, 1}};
      product.y = {i ? second : quantized_sums_, PK_FLOAT32, {pitch, 1}};
      status = pk_weight_only_forward_cpu(&product, &quantized_launch_);
    }
    for_whole_rows(tile.count, p.columns / 4, [&](int64_t i) {
      finish_row(p, tile.expert, tile.first + i, {0, p.columns}, quantized_sums_ + i * pitch,
                 second + i * pitch);
    });
  }
}

void Cpu::run(const WeightGradient& p) {
  const Schedule& s = p.schedule;
  const int64_t down = ceil_div(p.inputs, kTileRows), across = ceil_div(p.outputs, kTileColumns);
  const int64_t operations = (s.starts[s.experts] / 4 + s.experts) * p.inputs * p.outputs;
  const int lanes = vector_floats();
  const int64_t tiles = s.experts * down * across;
  for_each_tile(tiles, operations, workers_, panels_, [&](int64_t task, Panels& panels) {
    const int64_t expert = task / across / down, end = s.starts[expert + 1];
    const Span inputs = piece(task / across % down, kTileRows, p.inputs);
    const Span outputs = piece(task % across, kTileColumns, p.outputs);
    std::fill_n(panels.sums[0], inputs.count * kPitch, 0.f);
    for (int64_t first = s.starts[expert]; first < end; first += kPanelInner) {
      const Span rows{first, lesser(kPanelInner, end - first)};
      load_rows(p.left, rows, inputs, panels.left, kLeftPitch);
      load_rows(p.right, rows, outputs, panels.right, kPitch);
      add_product(lanes, panels, panels.sums[0], inputs.count, rows.count, outputs.count, true);
    }
    const pk_tensor out = p.out.dense(expert);
    store(window(out, inputs, outputs), panels.sums[0], kPitch);
  });
}

}  // namespace pk::moe
