// Casting, dequantising and delayed scaling (fp8.h), for either device's loops. A strip is 128
// columns of a row. A cast finds each strip's amax, reduces those to blocks, and then encodes.
#pragma once

#include <cfloat>

#include "ops/fp8/formats.h"

namespace pk::fp8 {

inline int status_of(const pk_fp8_cast_params& p) {
  if (!are_floats(p.x, p.sums) || !are_of(PK_FLOAT32, p.scale, p.amax)) return PK_UNSUPPORTED_DTYPE;
  PK_RETURN_IF_FAILED(status_of(p.cast));
  return status_of(p.transposed);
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

  PK_INLINE int64_t across() const { return blocks_across(out.scaling, columns); }
  PK_INLINE int64_t blocks() const { return blocks_down(out.scaling, rows) * across(); }

  PK_INLINE static float greatest(const float* values, int64_t count, int64_t step = 1) {
    float most = 0;
    for (int64_t i = 0; i < count; ++i) most = greater_magnitude(most, values[i * step]);
    return most;
  }

  PK_INLINE void measure(int64_t row, int64_t strip) const {
    float most = 0;
    for (int64_t i = strip * kBlock; i < lesser(columns, (strip + 1) * kBlock); ++i)
      most = greater_magnitude(most, fabsf(read(x, row, i)));
    of_strips[row * strips + strip] = most;
  }

  PK_INLINE float amax_of(int64_t down, int64_t strip) const {
    if (out.scaling == PK_BY_TENSOR) return greatest(of_rows, rows);
    if (out.scaling == PK_BY_ROW) return of_rows[down];
    const int64_t height = out.scaling == PK_BY_BLOCK ? 1 : kBlock, first = down * height;
    return greatest(of_strips + first * strips + strip, lesser(height, rows - first), strips);
  }

  PK_INLINE void choose_scale(int64_t block, const pk_tensor& given) const {
    const int64_t down = block / across(), strip = block % across();
    float scale = Format::of(out.format).scale_for(amax_of(down, strip));
    if (has_blocks(out.scaling)) scale = bit_cast<float>(bit_cast<uint32_t>(scale) & 0x7f800000);
    scales[block] = given.data ? read(given, 0) : scale;
    *address<float>(out.inverse_scales, down, strip) = 1 / scales[block];
  }

  PK_INLINE void encode(int64_t row, int64_t strip, bool shows_infinities) const {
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

template <typename Loops>
void run(Loops& loops, const Cast& c, const pk_fp8_cast_params& p) {
  const pk_tensor given = p.scale, amax = p.amax;
  const bool shows = p.shows_infinities;
  // Neighbouring indices are neighbouring rows, which in a transposition share cache lines.
  const int64_t count = c.rows * c.strips;
  loops.for_each(count, 4 * kBlock,
                 [=] PK_ON_DEVICE(int64_t i) { c.measure(i % c.rows, i / c.rows); });
  loops.for_each(c.rows, c.strips, [=] PK_ON_DEVICE(int64_t row) {
    c.of_rows[row] = c.greatest(c.of_strips + row * c.strips, c.strips);
  });
  loops.for_each(amax.data ? 1 : 0, 0, [=] PK_ON_DEVICE(int64_t) {
    write(greater_magnitude(read(amax, 0), c.greatest(c.of_rows, c.rows)), amax, 0);
  });
  if (!c.out.inverse_scales.data) return;
  loops.for_each(c.blocks(), 32, [=] PK_ON_DEVICE(int64_t block) { c.choose_scale(block, given); });
  loops.for_each(count, 16 * kBlock,
                 [=] PK_ON_DEVICE(int64_t i) { c.encode(i % c.rows, i / c.rows, shows); });
}

template <typename Loops>
int cast(const pk_fp8_cast_params& p, pk_launch* launch) {
  PK_RETURN_IF_FAILED(status_of(p));
  Loops loops(launch);
  const pk_tensor x = p.x, sums = p.sums, swapped{x.data, x.dtype, {x.stride[1], x.stride[0]}};
  const Cast plain = Cast::in(loops.workspace, x, p.cast, p.rows, p.columns);
  const Cast transposed = Cast::in(loops.workspace, swapped, p.transposed, p.columns, p.rows);
  if (!loops.workspace.fits()) return PK_NEEDS_WORKSPACE;
  const bool transposes = p.transposed.inverse_scales.data;
  if (transposes) run(loops, transposed, p);
  if (p.cast.inverse_scales.data || !transposes) run(loops, plain, p);
  const int64_t rows = p.rows;
  loops.for_each(sums.data ? p.columns : 0, rows, [=] PK_ON_DEVICE(int64_t column) {
    double total = 0;
    for (int64_t row = 0; row < rows; ++row) total += read(x, row, column);
    write(total, sums, column);
  });
  return loops.status;
}

template <typename Loops>
int dequantize(const pk_fp8_cast_params& p, pk_launch* launch) {
  PK_RETURN_IF_FAILED(status_of(p));
  Loops loops(launch);
  const pk_tensor x = p.x;
  const pk_fp8_matrix m = p.cast;
  const float most = x.dtype == PK_FLOAT16 ? 65504 : x.dtype == PK_BFLOAT16 ? 0x1.fep127f : FLT_MAX;
  loops.for_rows(p.rows, p.columns, [=] PK_ON_DEVICE(int64_t row, int64_t column) {
    const float code = Format::of(m.format).decoded(*address<uint8_t>(m.codes, row, column));
    const float inverse = inverse_scale(m, row, column / kBlock), value = code * inverse;
    const bool overflows = fabsf(value) > most && fabsf(code) + fabsf(inverse) < INFINITY;
    write(overflows ? copysignf(most, value) : value, x, row, column);
  });
  return loops.status;
}

template <typename Loops>
int advance(const pk_fp8_history_params& p, pk_launch* launch) {
  if (!are_of(PK_FLOAT32, p.history, p.scales)) return PK_UNSUPPORTED_DTYPE;
  Loops loops(launch);
  loops.for_each(2, p.length, [=] PK_ON_DEVICE(int64_t column) {
    float most = 0, earlier = 0;
    for (int64_t row = 0; row < p.length; ++row) {
      const float stored = read(p.history, row, column), amax = stored < INFINITY ? stored : 0;
      write(earlier, p.history, row, column);
      most = fmaxf(most, earlier = amax);
    }
    if (most > 0) write(Format::of(column ? PK_E5M2 : PK_E4M3).scale_for(most), p.scales, column);
  });
  return loops.status;
}

}  // namespace pk::fp8
