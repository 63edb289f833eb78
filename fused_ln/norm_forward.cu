// y = scale * round((v - mean) * invvar) + bias. Each thread keeps its packs of one line in
// registers, so the inputs are read once. The variance is taken about the mean, in a pass of its
// own, so it stays accurate when the mean dwarfs the spread.
#include "fused_ln/norm_lines.cuh"
#include "fused_ln/valid_dtypes.h"

namespace pk::norm {
namespace {

// Two blocks of 768 leave a thread 40 registers, which only the plain kernel makes do with.
template <typename K, int kPacks>
constexpr int kMostThreads = !K::kPlain || kPacks == 1 ? 1024
                             : kPacks == 4             ? 768
                                                       : 512;
#if __CUDA_ARCH__ >= 800
constexpr int kResidentThreads = 1536;
#else
constexpr int kResidentThreads = 1024;
#endif

// One pack each is for few lines, where only latency counts: the weights are loaded with x.
template <typename K, int kPacks>
__global__ __launch_bounds__(
    (kMostThreads<K, kPacks>),
    (kPacks > 4 ? 2
                : kResidentThreads /
                      kMostThreads<K, kPacks>)) void norm_forward(const __grid_constant__ Problem p,
                                                                  const Layout layout) {
  LineSum<1> line_sum(kPacks > 1 ? layout.cluster : 1);
  OwnColumns<K> own(p, layout);
  if (own.row >= p.rows) own.own_nothing();
  ForwardPack<K> packs[kPacks];
  ForwardPack<K, 1> edge;
  const auto for_each_pack = [&](const auto& visit) {
    const Line<K> line(p, own.row, own.group);
    FOR_EACH(k, kPacks) {
      if (own.has(k)) visit(packs[k], line.at(own.column(k)));
    }
    if (own.edge >= 0) visit(edge, line.template at<1>(own.edge));
  };

  for_each_pack([&](auto& pack, auto at) {
    pack.load(p, at);
    if (kPacks == 1) pack.load_weights(at, layout.aligned_weights);
  });
  for_each_pack([&](auto& pack, auto at) { pack.prepare(p, at); });
  float mean = 0, squares = 0;
  if (p.centered) {
    for_each_pack([&](auto& pack, auto) { mean += pack.total(); });
    mean = line_sum(mean) * p.per_width;
  }
  for_each_pack([&](auto& pack, auto) { squares += pack.squares_about(mean); });
  const Statistics statistics{mean, rsqrtf(line_sum(squares) * p.per_width + p.added_to_variance)};
  for_each_pack([&](auto& pack, auto at) {
    if (kPacks > 1) pack.load_weights(at, layout.aligned_weights);
    pack.store_output(p, at, statistics);
  });
  if (own.lane == 0 && own.row < p.rows) save_statistics(p, own, statistics);
}

constexpr int kBlockThreads = 128;  // Shared by lines that need fewer.
constexpr int kNarrowLines = 4, kNarrowPacks = 16;

// Within a warp, a thread takes one pack of several lines, so that each access covers whole lines.
template <typename K>
__global__ __launch_bounds__(kBlockThreads) void norm_forward_narrow(
    const __grid_constant__ Problem p) {
  const int64_t first_row = (int64_t{blockIdx.x} * blockDim.y + threadIdx.y) * kNarrowLines;
  const int column = threadIdx.x * K::kVector;
  const int rows = column < p.width ? lesser(kNarrowLines, p.rows - first_row) : 0;
  ForwardPack<K> packs[kNarrowLines] = {};
  const auto for_each_line = [&](const auto& visit) {
    FOR_EACH(k, kNarrowLines) {
      if (k < rows) visit(k, Line<K>(p, first_row + k, 0, column).at(0));
    }
  };
  for_each_line([&](int k, auto at) { packs[k].load(p, at); });
  if (rows > 0) packs[0].load_weights(Line<K>(p, first_row, 0, column).at(0), true);
  float means[kNarrowLines] = {}, squares[kNarrowLines];
  if (p.centered) {
    FOR_EACH(k, kNarrowLines) means[k] = packs[k].total() * p.per_width;
    sum_within_warp(means);
  }
  FOR_EACH(k, kNarrowLines) squares[k] = k < rows ? packs[k].squares_about(means[k]) : 0.f;
  sum_within_warp(squares);
  Statistics own;
  for_each_line([&](int k, auto at) {
    const Statistics statistics{means[k], rsqrtf(squares[k] * p.per_width + p.added_to_variance)};
    packs[k].share_weights(packs[0]);
    packs[k].store_output(p, at, statistics);
    if (k == threadIdx.x) own = statistics;
  });
  if (int(threadIdx.x) < rows)
    save_statistics(p, RowAndGroup(p, first_row + threadIdx.x, false), own);
}

// Sets the layout's cluster. There are no threads if that would be too large.
template <typename K>
Grid grid_for(const Problem& p, int most_packs, int most_threads, Layout& layout) {
  const int threads = share_line<K>(p, most_packs, most_threads, layout);
  if (threads == 0) return {0, 0};
  const dim3 block(threads, layout.cluster > 1 ? 1 : std::max(1, kBlockThreads / threads));
  return {ceil_div(p.lines, block.y) * layout.cluster, block, 0, layout.cluster};
}

// Nothing if the GPU cannot run it.
template <typename K>
std::optional<int> forward_many(const Problem& p, Layout layout, const pk_launch* context) {
  constexpr int kPacks = K::kFused ? 16 / K::kVector : 4, kThreads = kMostThreads<K, kPacks>;
  const auto kernel = norm_forward<K, kPacks>;
  const Grid whole = grid_for<K>(p, kPacks, kThreads, layout);
  if (layout.cluster == 1) return launch(kernel, whole, context, p, layout);
  if constexpr (K::kPlain && kPacks * K::kVector < 32) {
    // LayerNorm would sum over the cluster twice, so one block with twice the packs is faster.
    const Grid fuller = grid_for<K>(p, 2 * kPacks, kMostThreads<K, 2 * kPacks>, layout);
    if (p.centered && layout.cluster == 1)
      return launch(norm_forward<K, 2 * kPacks>, fuller, context, p, layout);
  }
  // The smaller a cluster's blocks, the better their loads and stores overlap.
  for (const int most_threads : {256, 512, kThreads}) {
    const Grid split = grid_for<K>(p, kPacks, most_threads, layout);
    if (split.blocks > 0 && resident_clusters(kernel, split) > 0)
      return launch(kernel, split, context, p, layout);
  }
  return {};
}

template <typename K>
std::optional<int> forward(const Problem& p, Layout layout, const pk_launch* context) {
  const int64_t packs = p.width / K::kVector, spread = kMostThreads<K, 1>;
  if (packs <= spread && p.lines * packs <= spread * multiprocessor_count()) {
    const Grid grid = grid_for<K>(p, 1, spread, layout);
    return launch(norm_forward<K, 1>, grid, context, p, layout);
  }
  if constexpr (K::kPlain) {
    if (packs >= kNarrowLines && packs <= kNarrowPacks) {
      const dim3 block(line_threads(packs), kBlockThreads / line_threads(packs));
      const Grid grid{ceil_div(p.rows, block.y * kNarrowLines), block};
      return launch(norm_forward_narrow<K>, grid, context, p);
    }
  }
  return forward_many<K>(p, layout, context);
}

}  // namespace

PK_EXPORT int pk_norm_forward_cuda(const pk_norm_params* params, pk_launch* launch) {
  if (!has_valid_dtypes(*params)) return PK_UNSUPPORTED_DTYPE;
  const Problem p(*params, kForward);
  if (const auto status = forward_plain(p, launch)) return *status;
  const auto status = with_resident_kind(
      p, [&](auto kind, Layout layout) { return forward<decltype(kind)>(p, layout, launch); });
  return status ? *status : forward_streaming(p, launch);
}

}  // namespace pk::norm
