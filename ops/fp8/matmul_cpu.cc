// y = a b^T + bias on the CPU, with the GPU's arithmetic: exact products of the codes' values,
// whose sums are scaled after each 128. A task is one tile of y.
#include <algorithm>
#include <array>

#include "common/cpu/product.h"
#include "ops/fp8/formats.h"

namespace pk::fp8 {
namespace {

using namespace pk::cpu;

constexpr int64_t kTile = 192, kPitch = kTile + kWidestVector;

struct Panels {
  float left[kTile * kPitch], right[kBlock * kPitch], sums[kTile * kPitch], totals[kTile * kPitch];
  float right_scales[kTile];
};

class Factor {
 public:
  explicit Factor(const pk_fp8_matrix& m) : codes_(m.codes) {
    for (int code = 0; code < 256; ++code) values_[code] = Format::of(m.format).decoded(code);
  }

  void decode(int64_t row, int64_t first, int64_t count, float* to, int64_t step) const {
    const uint8_t* from = address<uint8_t>(codes_, row, first);
    for (int64_t i = 0; i < count; ++i) to[i * step] = values_[from[i * codes_.stride[1]]];
  }

 private:
  pk_tensor codes_;
  std::array<float, 256> values_;
};

}  // namespace

PK_EXPORT int pk_fp8_matmul_cpu(const pk_fp8_matmul_params* params, pk_launch* launch) {
  PK_RETURN_IF_FAILED(status_of(*params));
  const pk_fp8_matmul_params& p = *params;
  const int64_t across = ceil_div(p.columns, kTile), tasks = ceil_div(p.rows, kTile) * across;
  const int workers = worker_count(tasks, (p.rows / 4 + 4) * p.inner * p.columns);
  Workspace workspace(launch);
  Panels* scratch = workspace.take<Panels>(workers);
  if (!workspace.fits()) return PK_NEEDS_WORKSPACE;

  const Factor a(p.a), b(p.b);
  const int lanes = vector_floats();
  parallel_for(tasks, workers, [&](int64_t task, int worker) {
    Panels& s = scratch[worker];
    const int64_t top = task / across * kTile, rows = lesser(kTile, p.rows - top);
    const int64_t first = task % across * kTile, columns = lesser(kTile, p.columns - first);
    const int64_t padded = ceil_div(columns, kWidestVector) * kWidestVector;
    if (padded > columns) std::fill_n(s.right, kBlock * kPitch, 0.f);
    std::fill_n(s.totals, rows * kPitch, 0.f);
    for (int64_t strip = 0; strip * kBlock < p.inner; ++strip) {
      const int64_t start = strip * kBlock, inner = lesser(kBlock, p.inner - start);
      for (int64_t i = 0; i < rows; ++i) a.decode(top + i, start, inner, s.left + i * kPitch, 1);
      for (int64_t j = 0; j < columns; ++j) {
        b.decode(first + j, start, inner, s.right + j, kPitch);
        s.right_scales[j] = inverse_scale(p.b, first + j, strip);
      }
      std::fill_n(s.sums, rows * kPitch, 0.f);
      const Product product{s.sums, s.left, s.right, rows, inner, padded, kPitch, 1, kPitch};
      with_vectors(lanes, [&](auto kLanes) { product.add<kLanes>(); });
      for (int64_t i = 0; i < rows; ++i) {
        const float scale = inverse_scale(p.a, top + i, strip);
        for (int64_t j = 0; j < columns; ++j)
          s.totals[i * kPitch + j] += s.sums[i * kPitch + j] * (scale * s.right_scales[j]);
      }
    }
    load(line(p.bias, 0, columns, first), s.sums);
    for (int64_t i = 0; i < rows; ++i) {
      for (int64_t j = 0; p.bias.data && j < columns; ++j) s.totals[i * kPitch + j] += s.sums[j];
      for (int64_t j = 0; p.adds && j < columns; ++j)
        s.totals[i * kPitch + j] += read(p.y, top + i, first + j);
      store(line(p.y, 1, columns, top + i, first), s.totals + i * kPitch);
    }
  });
  return PK_OK;
}

}  // namespace pk::fp8
