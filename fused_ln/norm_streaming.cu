// The norms for lines that no block or cluster can hold, and for any strides and dtypes. Each pass
// reads the line again.
#include "fused_ln/norm_lines.cuh"

namespace pk::norm {
namespace {

constexpr int kMostThreads = 512, kBlockThreads = 256;

// A block's threads along x take a line's packs in turn.
template <typename K>
struct LineWalk : RowAndGroup {
  __device__ explicit LineWalk(const Problem& p)
      : RowAndGroup(p, index()), width(row < p.rows ? p.width : 0), line(p, row, group) {}

  __device__ static int64_t index() { return int64_t{blockIdx.x} * blockDim.y + threadIdx.y; }

  template <typename Visit>
  __device__ void for_each_pack(const Visit& visit) const {
#pragma unroll 1
    for (int64_t column = threadIdx.x * K::kVector; column < width;
         column += blockDim.x * K::kVector) {
      visit(line.at(column));
    }
  }

  int64_t width;
  Line<K> line;
};

template <typename K>
__global__ __launch_bounds__(kMostThreads) void norm_forward_streaming(
    const __grid_constant__ Problem p) {
  const LineWalk<K> walk(p);
  const auto pack_at = [&](auto at, bool stores_sum) {
    ForwardPack<K> pack;
    pack.load(p, at);
    pack.prepare(p, at, stores_sum);
    return pack;
  };
  LineSum<1> line_sum;
  float mean = 0, squares = 0;
  if (p.centered) {
    walk.for_each_pack([&](auto at) { mean += pack_at(at, false).total(); });
    mean = line_sum(mean) * p.per_width;
  }
  walk.for_each_pack([&](auto at) { squares += pack_at(at, false).squares_about(mean); });
  const Statistics statistics{mean, rsqrtf(line_sum(squares) * p.per_width + p.added_to_variance)};
  walk.for_each_pack([&](auto at) {
    auto pack = pack_at(at, true);
    pack.load_weights(at, true);
    pack.store_output(p, at, statistics);
  });
  if (threadIdx.x == 0 && walk.row < p.rows) save_statistics(p, walk, statistics);
}

__device__ Statistics load_statistics(const Problem& p, RowAndGroup at) {
  return {p.centered ? *address<float>(p.mean, at.row, at.group) : 0.f,
          *address<float>(p.invvar, at.row, at.group)};
}

struct LineSums {
  float values[2];
};

// First pass of the backward: the two sums of each line.
template <typename K>
__global__ __launch_bounds__(kMostThreads) void norm_backward_lines(
    const __grid_constant__ Problem p, LineSums* line_sums) {
  const LineWalk<K> walk(p);
  LineSums sums{};
  walk.for_each_pack([&](auto at) {
    BackwardPack<K> pack;
    pack.load(p, at, at.template load_weights<kScale>(true), load_statistics(p, walk));
    pack.add_to_line(sums.values);
  });
  LineSum<2>()(sums.values);
  if (threadIdx.x == 0 && walk.row < p.rows) line_sums[walk.index()] = sums;
}

// Second pass: a thread owns one pack of one group, in every row_step-th row.
template <typename K>
__global__ void norm_backward_columns(const __grid_constant__ Problem p, const LineSums* line_sums,
                                      int64_t row_step, float* partials) {
  const int64_t packs = p.width / K::kVector, first_line = global_thread() / packs;
  const int64_t column = (global_thread() - first_line * packs) * K::kVector;
  RowAndGroup own(p, first_line);
  if (own.row >= row_step) return;
  WeightSums<K::kVector> weight_sums{};
#pragma unroll 1
  for (; own.row < p.rows; own.row += row_step) {
    const Line<K> line(p, own.row, own.group);
    const auto at = line.at(column);
    const Statistics statistics = load_statistics(p, own);
    const LineSums sums = line_sums[own.row * p.groups + own.group];
    BackwardPack<K> pack;
    pack.load(p, at, at.template load_weights<kScale>(true), statistics);
    pack.start_gradients(p, at, true, weight_sums);
    pack.finish_gradients(p, at, at, statistics, sums.values);
  }
  weight_sums.store(p, partials + first_line * p.partial_width() + column, true);
}

// Calls body(kind, grid), with a grid for LineWalk.
template <typename Body>
int dispatch_walk(const Problem& p, const Body& body) {
  const auto run = [&](auto kind) {
    const int threads = line_threads(lesser(ceil_div(p.width, 4 * kind.kVector), kMostThreads));
    const dim3 block(threads, std::max(1, kBlockThreads / threads));
    return body(kind, Grid{ceil_div(p.lines, block.y), block});
  };
  return dispatch(p.x.dtype, [&](auto type) {
    using Plain = Kind<Form::kPlain, decltype(type)>;
    return p.width <= INT_MAX && layout_for<Plain>(p) ? run(Plain{})
                                                      : run(Kind<Form::kAny, float>{});
  });
}

}  // namespace

int forward_streaming(const Problem& p, const pk_launch* context) {
  return dispatch_walk(p, [&](auto kind, Grid grid) {
    return launch(norm_forward_streaming<decltype(kind)>, grid, context, p);
  });
}

int backward_streaming(const Problem& p, pk_launch* context) {
  return dispatch_walk(p, [&](auto kind, Grid grid) -> int {
    using K = decltype(kind);
    const int64_t row_packs = p.groups * p.width / K::kVector;
    const int64_t row_step =
        lesser(p.rows, ceil_div(int64_t{2048} * multiprocessor_count(), row_packs));
    Workspace workspace(context);
    LineSums* line_sums = workspace.take<LineSums>(p.lines);
    float* partials = workspace.take(row_step * p.groups * p.partial_width());
    if (!workspace.fits()) return PK_NEEDS_WORKSPACE;
    PK_RETURN_IF_FAILED(launch(norm_backward_lines<K>, grid, context, p, line_sums));
    PK_RETURN_IF_FAILED(launch(norm_backward_columns<K>,
                               {ceil_div(row_step * row_packs, kBlockThreads), kBlockThreads},
                               context, p, line_sums, row_step, partials));
    return sum_weight_gradients(p, partials, row_step * p.groups, context);
  });
}

}  // namespace pk::norm
