// The cast (fp8.h) on the CPU. A strip is 128 columns of a row. It finds each strip's amax, reduces
// those to blocks, and then encodes.
#include "common/cpu/loops.h"
#include "common/functions.h"
#include "ops/fp8/formats.h"

namespace pk::fp8 {
namespace {

// Keeps NaN, unlike fmaxf. Both must be magnitudes.
float greater_magnitude(float a, float b) {
  const uint32_t x = bit_cast<uint32_t>(a), y = bit_cast<uint32_t>(b);
  return bit_cast<float>(x > y ? x : y);
}

// One direction of a cast.
struct Cast {
  pk_tensor x;
  pk_fp8_matrix out;
  int64_t rows, columns, strips;
  float *of_strips, *of_rows, *scales;

  static Cast in(Workspace& workspace, pk_tensor x, pk_fp8_matrix out, int64_t rows,
                 int64_t columns) {
    Cast c{x, out, rows, columns, ceil_div(columns, kBlock)};
    c.of_strips = workspace.take(rows * c.strips), c.of_rows = workspace.take(rows);
    c.scales = workspace.take(c.blocks());
    return c;
  }

  int64_t across() const { return blocks_across(out.scaling, columns); }
  int64_t blocks() const { return blocks_down(out.scaling, rows) * across(); }

  static float greatest(const float* values, int64_t count, int64_t step = 1) {
    float most = 0;
    for (int64_t i = 0; i < count; ++i) most = greater_magnitude(most, values[i * step]);
    return most;
  }

  void measure(int64_t row, int64_t strip) const {
    float most = 0;
    for (int64_t i = strip * kBlock; i < lesser(columns, (strip + 1) * kBlock); ++i)
      most = greater_magnitude(most, fabsf(read(x, row, i)));
    of_strips[row * strips + strip] = most;
  }

  float amax_of(int64_t down, int64_t strip) const {
    if (out.scaling == PK_BY_TENSOR) return greatest(of_rows, rows);
    if (out.scaling == PK_BY_ROW) return of_rows[down];
    const int64_t height = out.scaling == PK_BY_BLOCK ? 1 : kBlock, first = down * height;
    return greatest(of_strips + first * strips + strip, lesser(height, rows - first), strips);
  }

  void choose_scale(int64_t block, const pk_tensor& given) const {
    const int64_t down = block / across(), strip = block % across();
    scales[block] = given.data ? read(given, 0) : scale_of_block(out, amax_of(down, strip));
    *address<float>(out.inverse_scales, down, strip) = 1 / scales[block];
  }

  void encode(int64_t row, int64_t strip, bool shows_infinities) const {
    const Cast c = *this;  // No store can alias this copy.
    const Format format = Format::of(out.format);
    const float scale =
        scales[block_down(out.scaling, row) * across() + (has_blocks(out.scaling) ? strip : 0)];
    for (int64_t i = strip * kBlock; i < lesser(c.columns, (strip + 1) * kBlock); ++i) {
      const float value = read(c.x, row, i);
      const bool is_shown = shows_infinities && fabsf(value) == INFINITY;
      *address<uint8_t>(c.out.codes, row, i) = is_shown ? kNan : format.encoded(value * scale);
    }
  }
};

void run(cpu::Loops& loops, const Cast& c, const pk_fp8_cast_params& p) {
  const pk_tensor given = p.scale, amax = p.amax;
  const bool shows = p.shows_infinities;
  // Neighbouring indices are neighbouring rows, which in a transposition share cache lines.
  const int64_t count = c.rows * c.strips;
  loops.for_each(count, 4 * kBlock, [=](int64_t i) { c.measure(i % c.rows, i / c.rows); });
  loops.for_each(c.rows, c.strips, [=](int64_t row) {
    c.of_rows[row] = c.greatest(c.of_strips + row * c.strips, c.strips);
  });
  loops.for_each(amax.data ? 1 : 0, 0, [=](int64_t) {
    write(greater_magnitude(read(amax, 0), c.greatest(c.of_rows, c.rows)), amax, 0);
  });
  if (!c.out.inverse_scales.data) return;
  loops.for_each(c.blocks(), 32, [=](int64_t block) { c.choose_scale(block, given); });
  loops.for_each(count, 16 * kBlock, [=](int64_t i) { c.encode(i % c.rows, i / c.rows, shows); });
}

void make_row(const pk_fp8_cast_params& p, int64_t row, const pk_tensor& made) {
  if (p.up.data) {
    for (int64_t i = 0; i < p.columns; ++i)
      write(silu(read(p.x, row, i)) * read(p.up, row, i), made, row, i);
    return;
  }
  double sum = 0, squares = 0;
  for (int64_t i = 0; p.mean.data && i < p.columns; ++i) sum += read(p.x, row, i);
  const float mean = sum / p.columns, offset = p.weight_offset;
  for (int64_t i = 0; i < p.columns; ++i) squares += std::pow(read(p.x, row, i) - mean, 2);
  const float invvar = 1 / std::sqrt(squares / p.columns + p.epsilon);
  write(mean, p.mean, row), write(invvar, p.invvar, row);
  for (int64_t i = 0; i < p.columns; ++i) {
    const float normalized = (read(p.x, row, i) - mean) * invvar;
    write(normalized * (read(p.norm_weight, i) + offset) + read_or_zero(p.norm_bias, i), made, row,
          i);
  }
}

}  // namespace

PK_EXPORT int pk_fp8_cast_cpu(const pk_fp8_cast_params* params, pk_launch* launch) {
  const pk_fp8_cast_params& p = *params;
  PK_RETURN_IF_FAILED(status_of(p));
  cpu::Loops loops(launch);
  const bool is_made = p.up.data || p.norm_weight.data;
  const int64_t made_bytes = is_made ? p.rows * p.columns * dtype_bytes(p.x.dtype) : 0;
  const pk_tensor made{loops.workspace.take<char>(made_bytes), p.x.dtype, {p.columns, 1}};
  const pk_tensor x = is_made ? made : p.x, sums = p.sums,
                  swapped{x.data, x.dtype, {x.stride[1], x.stride[0]}};
  const Cast plain = Cast::in(loops.workspace, x, p.cast, p.rows, p.columns);
  const Cast transposed = Cast::in(loops.workspace, swapped, p.transposed, p.columns, p.rows);
  if (!loops.workspace.fits()) return PK_NEEDS_WORKSPACE;
  loops.for_each(is_made ? p.rows : 0, 16 * p.columns,
                 [&](int64_t row) { make_row(p, row, made); });
  const bool transposes = p.transposed.inverse_scales.data;
  if (transposes) run(loops, transposed, p);
  if (p.cast.inverse_scales.data || !transposes) run(loops, plain, p);
  const int64_t rows = p.rows;
  loops.for_each(sums.data ? p.columns : 0, rows, [=](int64_t column) {
    double total = 0;
    for (int64_t row = 0; row < rows; ++row) total += read(x, row, column);
    write(total, sums, column);
  });
  return loops.status;
}

}  // namespace pk::fp8
