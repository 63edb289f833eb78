// The cast (fp8.h) on the GPU: code = x scale, in both directions, with x's amax and column sums.
//
// A thread block owns 128 x 128 elements, and each thread keeps 8 x 8 of them in registers, so it
// has 8 neighbouring bytes for either direction. Scales of blocks, and given ones, take that one
// pass. Those of the tensor or of rows need a pass before it, which only measures.
#include "common/cuda/loops.cuh"
#include "ops/fp8/square.cuh"

namespace pk::fp8 {
namespace {

struct Amaxes {
  unsigned of_lines[2][kBlock], of_block;

  template <typename Own>
  __device__ void measure(const Own& square, int line_scaling, bool measures_block) {
    of_lines[threadIdx.x / kBlock][threadIdx.x % kBlock] = 0;
    if (threadIdx.x == 0) of_block = 0;
    __syncthreads();
    if (square.p.uses(0, line_scaling)) square.template measure_lines<0>(of_lines[0]);
    if (square.p.uses(1, line_scaling)) square.template measure_lines<1>(of_lines[1]);
    if (measures_block) square.measure_all(&of_block);
    __syncthreads();
  }
};

// Blocks on a multiprocessor. With more, they would spill registers.
template <typename T, Source kSource, bool kIsWhole>
constexpr int kResident = sizeof(T) > 2                                          ? 1
                          : kSource == kPlain || (kSource == kGated && kIsWhole) ? 4
                                                                                 : 3;

template <typename T, Source kSource, bool kIsWhole>
__global__ __launch_bounds__(kThreads, (kResident<T, kSource, kIsWhole>)) void measure_kernel(
    const __grid_constant__ Problem p) {
  __shared__ Amaxes amaxes;
  const int own = kSource == kNormalized ? square_or_statistics<T>(p) : blockIdx.x;
  if (own < 0) return;
  const Square<T, kSource, kIsWhole> square(p, own);
  amaxes.measure(square, PK_BY_ROW, p.of_tensor);
  const int axis = threadIdx.x / kBlock, line = threadIdx.x % kBlock;
  const int64_t index = int64_t{axis ? square.block[1] : square.block[0]} * kBlock + line;
  if (p.of_lines[axis] && index < p.size(axis))
    atomicMax(p.of_lines[axis] + index, amaxes.of_lines[axis][line]);
  if (threadIdx.x == 0 && p.of_tensor) atomicMax(p.of_tensor, amaxes.of_block);
}

// The scale of one of a block's lines, whose inverse it stores if no other line or block does.
__device__ float choose_scale(const Problem& p, int axis, int block, int strip, int line,
                              const Amaxes& amaxes) {
  const pk_fp8_matrix& out = p.output(axis);
  const int64_t index = int64_t{block} * kBlock + line;
  const bool exists = index < p.size(axis),
             has_lines = out.scaling == PK_BY_ROW || out.scaling == PK_BY_BLOCK;
  float scale = 1;
  if (p.scale.data) {
    scale = read(p.scale, 0);
  } else {
    const unsigned amax = out.scaling == PK_BY_TENSOR  ? *p.of_tensor
                          : out.scaling == PK_BY_ROW   ? (exists ? p.of_lines[axis][index] : 0)
                          : out.scaling == PK_BY_BLOCK ? amaxes.of_lines[axis][line]
                                                       : amaxes.of_block;
    scale = scale_of_block(out, bit_cast<float>(amax));
  }
  const bool is_first_down =
      has_lines || (line == 0 && (out.scaling != PK_BY_TENSOR || block == 0));
  const bool is_first_across =
      has_blocks(out.scaling) ? int64_t{strip} * kBlock < p.size(1 - axis) : strip == 0;
  if (is_first_down && is_first_across && (exists || out.scaling == PK_BY_TENSOR))
    *address<float>(out.inverse_scales, block_down(out.scaling, index), strip) = 1 / scale;
  return scale;
}

template <typename T, Source kSource, bool kIsWhole>
__global__ __launch_bounds__(kThreads, (kResident<T, kSource, kIsWhole>)) void cast_kernel(
    const __grid_constant__ Problem p) {
  __shared__ Amaxes amaxes;
  __shared__ float scales[2][kBlock], sums[kThreads / kWarp / 2][kBlock];
  // The blocks that were measured last may still be in L2.
  const int own =
      kSource == kNormalized && p.lead ? square_or_statistics<T>(p) : gridDim.x - 1 - blockIdx.x;
  if (own < 0) return;
  Square<T, kSource, kIsWhole> square(p, own);
  const bool measures_block = p.amax.data || p.uses(0, PK_BY_BLOCK_2D) || p.uses(1, PK_BY_BLOCK_2D);
  if (measures_block || p.uses(0, PK_BY_BLOCK) || p.uses(1, PK_BY_BLOCK))
    amaxes.measure(square, PK_BY_BLOCK, measures_block);
  const int axis = threadIdx.x / kBlock, line = threadIdx.x % kBlock;
  const int down = square.block[0], across = square.block[1];
  if (p.output(axis).inverse_scales.data)
    scales[axis][line] =
        choose_scale(p, axis, axis ? across : down, axis ? down : across, line, amaxes);
  if (p.sums.data) square.sum_columns(sums);
  __syncthreads();
  if (p.shows_infinities) square.show_infinities();
  if (p.shares_codes) {
    square.template encode<0, true>(scales[0]);
  } else {
    if (p.cast.inverse_scales.data) square.template encode<0>(scales[0]);
    if (p.transposed.inverse_scales.data) square.template encode<1>(scales[1]);
  }
  if (const int64_t column = int64_t{across} * kBlock + line;
      p.sums.data && axis && column < p.columns)
    p.partial_sums[down * p.columns + column] =
        sums[0][line] + sums[1][line] + sums[2][line] + sums[3][line];
  if (threadIdx.x == 0 && p.amax.data)
    atomicMax(static_cast<unsigned*>(p.amax.data), amaxes.of_block);
}

template <typename T, Source kSource, bool kIsWhole>
int run_passes(Problem p, int64_t down, bool measures, pk_launch* context) {
  const Grid squares{down * p.across, kThreads};
  Grid first = squares;
  if (kSource == kNormalized) {
    const int64_t in_band = kBlocksOfStatistics + p.across;
    p.lead =
        lesser(down, ceil_div(kResident<T, kSource, kIsWhole> * multiprocessor_count(), in_band));
    first.blocks = (p.lead + down) * in_band;
  }
  if (!measures) return launch(cast_kernel<T, kSource, kIsWhole>, first, context, p);
  PK_RETURN_IF_FAILED(launch(measure_kernel<T, kSource, kIsWhole>, first, context, p));
  p.lead = 0;
  return launch(cast_kernel<T, kSource, kIsWhole>, squares, context, p);
}

template <typename T, bool kIsWhole>
auto passes_for(const Problem& p) {
  return p.up.data                        ? run_passes<T, kGated, kIsWhole>
         : p.norm_weight.data && p.x.data ? run_passes<T, kNormalized, kIsWhole>
                                          : run_passes<T, kPlain, kIsWhole>;
}

void add_partial_sums(Loops& loops, const Problem& p, int64_t down) {
  const pk_tensor sums = p.sums;
  loops.sum_columns(p.partial_sums, down, p.columns,
                    [=] __device__(int64_t column, float sum) { write(sum, sums, column); });
}

}  // namespace

PK_EXPORT int pk_fp8_cast_cuda(const pk_fp8_cast_params* params, pk_launch* context) {
  PK_RETURN_IF_FAILED(status_of(*params));
  Problem p{*params};
  Loops loops(context);
  // An empty matrix still has scales and sums.
  const int64_t down = greater(1, ceil_div(p.rows, kBlock));
  p.across = greater(1, ceil_div(p.columns, kBlock));
  const int64_t of_rows = p.uses(0, PK_BY_ROW) ? p.rows : 0,
                of_columns = p.uses(1, PK_BY_ROW) ? p.columns : 0;
  const bool of_tensor = p.uses(0, PK_BY_TENSOR) || p.uses(1, PK_BY_TENSOR);
  const int64_t measured = of_rows + of_columns + of_tensor;
  const int64_t normalized = p.norm_weight.data ? p.rows : 0;
  const int64_t zeroed = normalized + ceil_div(measured, 2);
  p.statistics = loops.workspace.take<uint64_t>(zeroed);
  unsigned* amaxes = reinterpret_cast<unsigned*>(p.statistics + normalized);
  p.partial_sums = loops.workspace.take(p.sums.data ? down * p.columns : 0);
  if (!loops.workspace.fits()) return PK_NEEDS_WORKSPACE;
  if (of_rows) p.of_lines[0] = amaxes;
  if (of_columns) p.of_lines[1] = amaxes + of_rows;
  if (of_tensor) p.of_tensor = amaxes + of_rows + of_columns;
  p.reads_packs = can_pack(p.x, 1, kSide) && can_pack(p.up, 1, kSide);
  for (int axis : {0, 1}) p.writes_packs[axis] = can_pack(p.output(axis).codes, 1, kSide);
  const bool is_whole = p.reads_packs && p.writes_packs[0] && p.writes_packs[1] &&
                        p.rows % kSide == 0 && p.columns % kSide == 0;
  const bool has_lines = p.uses(0, PK_BY_ROW) || p.uses(0, PK_BY_BLOCK);
  p.shares_codes = p.cast.inverse_scales.data && p.transposed.inverse_scales.data && !has_lines &&
                   p.cast.format == p.transposed.format && p.cast.scaling == p.transposed.scaling;

  if (zeroed) {
    PK_RETURN_IF_FAILED(cudaMemsetAsync(p.statistics, 0, zeroed * sizeof(uint64_t),
                                        static_cast<cudaStream_t>(context->stream)));
  }
  loops.status = dispatch(p.x.data ? p.x.dtype : PK_FLOAT32, [&](auto type) {
    using T = decltype(type);
    const auto run = is_whole ? passes_for<T, sizeof(T) == 2>(p) : passes_for<T, false>(p);
    return run(p, down, measured, context);
  });
  if (p.sums.data) add_partial_sums(loops, p, down);
  return loops.status;
}

}  // namespace pk::fp8
