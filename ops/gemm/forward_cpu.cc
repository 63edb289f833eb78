// y = activation(x w + bias) on the CPU. A task is one tile's columns for a block of tokens.
//
// Sixteen words of a tile hold all its rows for two columns, so one field of each makes a vector of
// one column's weights. x is first copied in that order, and the lanes are added up at the end.
#include <algorithm>

#include "common/cpu/cpu.h"
#include "ops/gemm/problem.h"

namespace pk::gemm {
namespace {

using namespace pk::cpu;

constexpr int kRunWords = 16;
constexpr int kTokensAtOnce = 4;  // They share the work of decoding.
constexpr int kBlockTokens = 32, kTilesAhead = 8;
constexpr float kWhole = 0x1p23f;  // Its last place is 1, so a code can be its low bits.

// The factors of a tile's rows lie as (field of the first column, word).
template <int kBits>
void copy_factors(const Problem& p, int64_t token, int64_t down, float* factors) {
  constexpr int kRows = rows_in_tile(kBits);
#pragma GCC unroll 64
  for (int i = 0; i < kRows; ++i) {
    const int row = place_in_tile(kBits, i % kRunWords, i / kRunWords * 2).row;
    factors[i] = p.factor(token, down * kRows + row);
  }
}

// Of a tile's columns, as (group, column). An offset is kWhole + the zero.
struct Groups {
  float *scales, *offsets;

  void fill(const Problem& p, int64_t across) const {
    const int64_t first = across * kTileColumns, columns = lesser(kTileColumns, p.outputs - first);
    if (columns < kTileColumns) std::fill_n(scales, p.groups * kTileColumns, 0.f);
    load({p.scales, offset(p.scales, 0, first), p.groups, p.scales.stride[0], columns,
          p.scales.stride[1]},
         scales, kTileColumns);
    std::fill_n(offsets, p.groups * kTileColumns, kWhole + (1 << (p.bits - 1)));
    for (int64_t group = 0; p.zeros.data && group < p.groups; ++group) {
      for (int i = 0; i < columns; ++i)
        offsets[group * kTileColumns + i] = kWhole + p.zero(group, first + i);
    }
  }
};

// With kTwoGroups, the last two of each four words lie in a tile's second group.
template <int kBits, bool kTwoGroups, int kLanes, int kTokens>
void multiply(const Problem& p, const float* factors, const Groups& groups, int64_t across,
              int64_t first_token) {
  using Floats = typename Vectors<kLanes>::Floats;
  using Words = typename Vectors<kLanes>::Words;
  constexpr int kRows = rows_in_tile(kBits);
  // GCC builds a plain broadcast lane by lane here, but not a product.
  Floats in_first;
  for (int i = 0; i < kLanes; ++i) in_first[i] = !kTwoGroups || i % 4 < 2;
  Floats totals[kTileColumns][kTokens] = {};
  const int64_t pitch = p.padded_inputs();
  factors += first_token * pitch;
  for (int64_t down = 0; down < p.tiles_down; ++down, factors += kRows) {
    const uint32_t* tile = p.tile(across, down);
    const int64_t first = p.group_of(down * kRows) * kTileColumns;
    const int64_t second = p.group_of(down * kRows + kLeastGroup) * kTileColumns;
    const auto spread = [&](Floats& lanes, const float* values) {
      lanes = values[first] * in_first;
      if constexpr (kTwoGroups) lanes += values[second] * (1 - in_first);
    };
    for (int run = 0; run < kTileWords / kRunWords; ++run) {
      __builtin_prefetch(tile + kTilesAhead * kTileWords + run * kRunWords);
#pragma GCC unroll 2
      for (int upper = 0; upper < 2; ++upper) {
        const int column = run + 8 * upper;
        Floats sums[kTokens] = {}, scale, offset;
        spread(scale, groups.scales + column), spread(offset, groups.offsets + column);
#pragma GCC unroll 16
        for (int i = 0; i < kRows; i += kLanes) {
          const Words words =
              *reinterpret_cast<const Words*>(tile + run * kRunWords + i % kRunWords);
          const Words codes = words >> (i / kRunWords * 2 + upper) * kBits & ((1 << kBits) - 1);
          const Floats steps = Floats(codes | bit_cast<uint32_t>(kWhole)) - offset;
#pragma GCC unroll 4
          for (int t = 0; t < kTokens; ++t)
            sums[t] += steps * *reinterpret_cast<const Floats*>(factors + t * pitch + i);
        }
#pragma GCC unroll 4
        for (int t = 0; t < kTokens; ++t) totals[column][t] += sums[t] * scale;
      }
    }
  }
  for (int t = 0; t < kTokens; ++t) {
    for (int column = 0; column < kTileColumns; ++column) {
      float sum = 0;
      for (int i = 0; i < kLanes; ++i) sum += totals[column][t][i];
      p.finish(sum, first_token + t, across * kTileColumns + column);
    }
  }
}

template <int kBits, bool kTwoGroups>
int forward(const Problem& p, pk_launch* launch) {
  const int64_t tasks = ceil_div(p.tokens, kBlockTokens) * p.tiles_across;
  const int workers = worker_count(tasks, p.tokens * p.inputs * p.outputs * 2);
  const int64_t group_floats = p.groups * kTileColumns;
  Workspace workspace(launch);
  float* factors = workspace.take(p.tokens * p.padded_inputs());
  float* scratch = workspace.take(workers * 2 * group_floats);
  if (!workspace.fits()) return PK_NEEDS_WORKSPACE;

  for_each(p.tokens * p.tiles_down, 8 * rows_in_tile(kBits), [&](int64_t index) {
    copy_factors<kBits>(p, index / p.tiles_down, index % p.tiles_down,
                        factors + index * rows_in_tile(kBits));
  });
  const int lanes = vector_floats();
  run_tasks(tasks, workers, [&](int64_t task, int worker) {
    with_vectors(lanes, [&](auto kLanes) {
      const int64_t across = task % p.tiles_across, first = task / p.tiles_across * kBlockTokens;
      const Groups groups{scratch + 2 * worker * group_floats,
                          scratch + (2 * worker + 1) * group_floats};
      groups.fill(p, across);
      const int64_t end = lesser(p.tokens, first + kBlockTokens);
      int64_t token = first;
      for (; token + kTokensAtOnce <= end; token += kTokensAtOnce)
        multiply<kBits, kTwoGroups, kLanes, kTokensAtOnce>(p, factors, groups, across, token);
      for (; token < end; ++token)
        multiply<kBits, kTwoGroups, kLanes, 1>(p, factors, groups, across, token);
    });
  });
  return PK_OK;
}

}  // namespace

PK_EXPORT int pk_weight_only_forward_cpu(const pk_weight_only_params* params, pk_launch* launch) {
  PK_RETURN_IF_FAILED(status_of(*params));
  const Problem p(*params);
  if (p.bits == 8) return forward<8, false>(p, launch);
  return p.group_size == kLeastGroup ? forward<4, true>(p, launch) : forward<4, false>(p, launch);
}

}  // namespace pk::gemm
