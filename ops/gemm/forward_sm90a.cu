// Runs product_sm90.cuh for one weight: copies what TMA cannot read, and chooses a shape.
#if PK_CLUSTERS
#define CUTE_SM90_EXTENDED_MMA_SHAPES_ENABLED

#include <array>

#include "common/cuda/loops.cuh"
#include "common/cuda/staging.cuh"
#include "ops/gemm/forward.cuh"
#include "ops/gemm/product_sm90.cuh"

namespace pk::gemm {
namespace {

using namespace hopper;

struct OneWeight : Product {
  Job whole;

  // Jobs run in bands of tokens, so that those running together share both factors. The last
  // tokens' jobs overlap those before, and write the same values, so that no row is out of bounds.
  template <int kTokens, int kColumns>
  __device__ Job job(unsigned index) const {
    Job own = whole;
    if (whole.tokens <= kTokens) return own.first_column = index * kColumns, own;
    const unsigned band = 1024 / kTokens, across = ceil_div(outputs, kColumns);
    const unsigned first = index / (band * across) * band, within = index - first * across;
    const unsigned height = min(band, ceil_div(whole.tokens, kTokens) - first);
    own.first_token = min(int(first + within % height) * kTokens, whole.tokens - kTokens);
    own.tokens = kTokens;
    own.first_column = within / height * kColumns;
    return own;
  }
};

void copy_factors(Loops& loops, const Problem& p, pk_tensor x, pk_tensor scales, pk_tensor zeros) {
  loops.for_rows(
      x.data == p.x.data ? 0 : p.tokens, p.inputs,
      [=] __device__(int64_t token, int64_t row) { write(p.factor(token, row), x, token, row); });
  const bool copies_scales = scales.data != p.scales.data,
             copies_zeros = zeros.data != p.zeros.data;
  loops.for_rows(copies_scales || copies_zeros ? p.groups : 0, p.outputs,
                 [=] __device__(int64_t group, int64_t column) {
                   if (copies_scales) write(read(p.scales, group, column), scales, group, column);
                   if (copies_zeros)
                     *address<uint8_t>(zeros, group, column) = p.zero(group, column);
                 });
}

// How many clusters of each size run at once. That depends on how the multiprocessors are grouped.
int resident_jobs(int splits) {
  static const auto counts = [] {
    using S = Shape<4, 16, 1, 4, 128>;
    std::array<int, kMostSplits + 1> counts{0, multiprocessor_count()};
    for (int size = 2; size <= kMostSplits; ++size) {
      counts[size] = resident_clusters(product_kernel<Half, S, OneWeight>,
                                       {size, S::kThreads, sizeof(S::Shared), size});
    }
    return counts;
  }();
  return counts[splits];
}

// Keeps the shape and the splits that should take the least time. Times are an H100's, in ns.
template <typename T>
class Choice {
  static constexpr float kStart = 4000, kSplitting = 1000, kBytesInOne = 2600,
                         kSharedBytesInOne = 2000;
  static constexpr float kEachAddedUp = 0.16f, kEachStored = 0.04f;

 public:
  explicit Choice(const OneWeight& p) : p_(p) {}

  // `square` is the time that a multiprocessor takes for 64 x 64 weights.
  template <typename S>
  void consider(float square) {
    const int64_t tokens = p_.whole.tokens, steps = ceil_div(p_.inputs, S::kStep);
    const int64_t jobs = ceil_div(tokens, S::kTokens) * ceil_div(p_.outputs, S::kColumns);
    const bool reads_once = tokens <= S::kTokens;
    const float bytes = float(p_.inputs) * p_.outputs * S::kBits / 8;
    const float reading = bytes / (reads_once ? kBytesInOne : kSharedBytesInOne);
    const float step = square * S::kSide * S::kStep / 64, results = S::kTokens * S::kColumns;
    for (int splits = 1; splits <= lesser(kMostSplits, steps) && resident_jobs(splits); ++splits) {
      const float rounds = ceil_div(jobs, resident_jobs(splits));
      const float ends =
          splits == 1 && can_persist<S>(p_, kDtype<T>)
              ? kStart + rounds * results * kEachStored
              : rounds * (kStart + (splits > 1) * kSplitting + results * kEachAddedUp);
      const float time = ends + fmaxf(reading, rounds * ceil_div(steps, splits) * step);
      if (time < least_ && jobs * splits < 1 << 30) {
        least_ = time, launch_ = launch_product<T, S, OneWeight>;
        p_.jobs = jobs, p_.splits = splits, p_.reads_once = reads_once;
      }
      if (rounds > 4) break;
    }
  }

  int launch(const pk_tensor& x, const pk_launch* context) const {
    return launch_ ? launch_(p_, x, p_.whole.tokens, context) : PK_UNSUPPORTED_LAYOUT;
  }

 private:
  OneWeight p_;
  float least_ = INFINITY;
  int (*launch_)(OneWeight, const pk_tensor&, int64_t, const pk_launch*) = nullptr;
};

template <typename T, int kBits>
int multiply(const OneWeight& p, const pk_tensor& x, const pk_launch* context) {
  Choice<T> choice(p);
  const int tokens = p.whole.tokens;
  if (tokens <= 8) choice.template consider<Shape<kBits, 8, 1, 4, 128>>(70);
  if (tokens <= 32) {
    choice.template consider<Shape<kBits, 16, 1, 4, 128>>(75);
    choice.template consider<Shape<kBits, 16, 2, 2, 128>>(75);
    choice.template consider<Shape<kBits, 16, 4, 1, 1024 / kBits>>(72);
  }
  if (tokens > 16) {
    choice.template consider<Shape<kBits, 32, 1, 4, 128>>(90);
    choice.template consider<Shape<kBits, 32, 4, 1, 128>>(90);
    choice.template consider<Shape<kBits, 64, 1, 4, 64>>(140);
    choice.template consider<Shape<kBits, 64, 2, 2, 128>>(115);
    choice.template consider<Shape<kBits, 64, 4, 1, 128>>(120);
    choice.template consider<Shape<kBits, 96, 3, 1, 128>>(152);
    choice.template consider<Shape<kBits, 128, 2, 1, 128>>(180);
    choice.template consider<Shape<kBits, 128, 3, 1, 64>>(185);
    // With int8, these two have room for only three stages.
    choice.template consider<Shape<kBits, 144, 2, 1, 128>>(kBits == 4 ? 193 : 218);
    choice.template consider<Shape<kBits, 160, 2, 1, 128>>(kBits == 4 ? 209 : 245);
    choice.template consider<Shape<kBits, 160, 3, 1, 64>>(225);
    choice.template consider<Shape<kBits, 192, 2, 1, 64>>(250);
    choice.template consider<Shape<kBits, 192, 3, 1, 64>>(265);
    choice.template consider<Shape<kBits, 256, 2, 1, 64>>(325);
  }
  return choice.launch(x, context);
}

}  // namespace

int forward_with_wgmma(const Problem& p, pk_launch* context) {
  Loops loops(context);
  Workspace& workspace = loops.workspace;
  const pk_tensor x = p.order.data ? aligned_room(workspace, p.x.dtype, p.tokens, p.inputs)
                                   : readable(workspace, p.x, p.x.dtype, p.tokens, p.inputs);
  const pk_tensor scales =
      p.group_size ? readable(workspace, p.scales, p.x.dtype, p.groups, p.outputs) : p.scales;
  const pk_tensor zeros = readable(workspace, p.zeros, PK_UINT8, p.groups, p.outputs);
  if (!workspace.fits()) return PK_NEEDS_WORKSPACE;
  copy_factors(loops, p, x, scales, zeros);
  PK_RETURN_IF_FAILED(loops.status);

  OneWeight product{};
  product.describe(p, scales.stride[0], zeros.stride[0]);
  product.y = p.y, product.activation = p.activation;
  product.suits_tma_stores = can_pack(p.y, 1, 8) && p.y.stride[0] >= p.outputs;
  const pk_tensor column_scales{scales.data, scales.dtype, {scales.stride[1]}};
  product.whole = {p.codes.data, scales.data, zeros.data, column_scales, p.bias, 0, int(p.tokens)};
  return dispatch_among<Half, BFloat16>(x.dtype, [&](auto type) {
    using T = decltype(type);
    return (p.bits == 4 ? multiply<T, 4> : multiply<T, 8>)(product, x, context);
  });
}

}  // namespace pk::gemm
#endif
