// Lays out the GPU's workspace, sends it the tables of experts, and chooses each product's kernel.
#include "ops/moe/device_cuda.cuh"

namespace pk::moe {
namespace {

__global__ void upload_kernel(const __grid_constant__ TableParts tables) {
  tables.store(blockIdx.x);
}

int used_fields(const pk_expert* each, int64_t count) {
  int fields = 1;
  for (const pk_expert* own = each; own < each + count; ++own)
    fields = greater(fields, own->order ? 4 : own->zeros ? 3 : own->scales ? 2 : 1);
  return fields;
}

bool is_aligned(const void* pointer) { return reinterpret_cast<uintptr_t>(pointer) % 16 == 0; }

}  // namespace

Schedule Gpu::schedule(int64_t experts, int64_t rows, bool is_quantized_forward) {
  int tile_rows = kTileRows;
  if (is_hopper_ && is_quantized_forward) {
    quantized_rows_ = rows;
    // Most experts should need one tile, though some have more rows than the mean.
    if (rows <= 48 * experts) tile_rows = rows <= 3 * experts ? 8 : rows <= 12 * experts ? 16 : 64;
  }
  return Schedule::in(workspace, experts, rows, tile_rows);
}

void Gpu::admit(Matrices& m) {
  if (!m.each) return;
  const Table& table =
      tables_[table_count_++] = {m.each, workspace.take<pk_expert>(m.count), m.count};
  m.each = table.on_device;
  if (m.bits) quantized_inputs_ = greater(quantized_inputs_, m.inputs);
}

int Gpu::start(int64_t dtype, bool will_sort) {
  dtype_ = dtype;
  if (dtype != PK_FLOAT16 && dtype != PK_BFLOAT16) return PK_UNSUPPORTED_DTYPE;
  quantized_left_ = matrix_in(workspace, dtype, quantized_rows_, quantized_inputs_);
  if (!workspace.fits()) return PK_NEEDS_WORKSPACE;
  pack_tables();
  if (!will_sort) send_tables();
  return status;
}

void Gpu::send_tables() {
  if (status == PK_OK) status = cuda::launch(upload_kernel, {unsent_.count, 512}, context, unsent_);
  unsent_.count = 0;
}

void Gpu::pack_tables() {
  int words = 0;
  for (const Table& table : tables_) {
    const int16_t fields = used_fields(table.on_host, table.count);
    for (int64_t first = 0; first < table.count;) {
      if (words + fields > TableParts::kWords) send_tables(), words = 0;
      const int16_t count = lesser((TableParts::kWords - words) / fields, table.count - first);
      unsent_.parts[unsent_.count++] = {table.on_device + first, count, fields, int16_t(words)};
      for (int i = 0; i < count; ++i, ++first, words += fields)
        memcpy(unsent_.words + words, table.on_host + first, fields * sizeof(void*));
    }
  }
}

const pk_expert* Gpu::on_host(const Matrices& m) const {
  for (const Table& table : tables_) {
    if (table.count && table.on_device == m.each) return table.on_host;
  }
  return nullptr;
}

bool Gpu::are_aligned(const Matrices& m) const {
  const pk_expert* each = on_host(m);
  if (!each) return m.stacked.stride[0] * dtype_bytes(m.stacked.dtype) % 16 == 0;
  for (const pk_expert* own = each; own < each + m.count; ++own) {
    if (!is_aligned(own->values) || !is_aligned(own->scales) || !is_aligned(own->zeros))
      return false;
  }
  return true;
}

pk_tensor Gpu::aligned_example(const Matrices& m) const {
  if (m.bits || !are_aligned(m)) return {};
  Matrices host = m;
  host.each = const_cast<pk_expert*>(on_host(m));
  return host.dense(0);
}

void Gpu::run(const RowProduct& p) {
  if (status != PK_OK || p.schedule.rows * p.schedule.experts * p.columns == 0) return;
#if PK_WGMMA && PK_CLUSTERS
  if (is_hopper_ && (p.right.bits ? run_quantized(p) : run_with_wgmma(p))) return;
#endif
  p.epilogue == Epilogue::kWithUp ? run_in_two(*this, p) : run_with_mma(p);
}

void Gpu::run(const WeightGradient& p) {
  if (status != PK_OK || p.schedule.experts * p.inputs * p.outputs == 0) return;
#if PK_WGMMA && PK_CLUSTERS
  if (is_hopper_ && run_with_wgmma(p)) return;
#endif
  run_with_mma(p);
}

}  // namespace pk::moe
