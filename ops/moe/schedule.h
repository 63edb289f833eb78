// Which rows belong to which expert, worked out on the device so that the host never waits.
#pragma once

#include "common/tensor.h"
#include "ops/moe/moe.h"

namespace pk::moe {

constexpr int kTileRows = 128;

struct RowTile {
  int64_t expert, first, count;
};

// Expert e has the rows from starts[e] to starts[e + 1], in the tiles from first_tiles[e] on.
struct Schedule {
  int64_t experts, rows;
  int64_t *starts, *first_tiles;

  static Schedule in(Workspace& workspace, int64_t experts, int64_t rows) {
    return {experts, rows, workspace.take<int64_t>(experts + 1),
            workspace.take<int64_t>(experts + 1)};
  }

  int64_t most_tiles() const { return lesser(rows, rows / kTileRows + experts); }

  // Given each expert's number of rows in starts[e + 1].
  PK_INLINE void accumulate() const {
    starts[0] = first_tiles[0] = 0;
    for (int64_t e = 0; e < experts; ++e) {
      first_tiles[e + 1] = first_tiles[e] + ceil_div(starts[e + 1], kTileRows);
      starts[e + 1] += starts[e];
    }
  }

  // Beyond the last tile, one without rows.
  PK_INLINE RowTile tile(int64_t index) const {
    if (index >= first_tiles[experts]) return {};
    int64_t low = 0;
    for (int64_t high = experts; high - low > 1;) {
      const int64_t middle = (low + high) / 2;
      (first_tiles[middle] <= index ? low : high) = middle;
    }
    const int64_t first = starts[low] + (index - first_tiles[low]) * kTileRows;
    return {low, first, lesser(kTileRows, starts[low + 1] - first)};
  }
};

// A stable counting sort of the pairs of a token and one of its experts. Pair t k + j is choice j
// of token t. Each thread counts a run of pairs, and later places it.
struct Sorting {
  static constexpr int64_t kRunPairs = 128, kSkipped = -1, kInvalid = -2;

  Schedule schedule;
  pk_tensor experts;
  int64_t k, runs;
  int64_t *counts, *row_of_pair, *token_of_row;

  static Sorting in(Workspace& workspace, const pk_moe_mlp_params& p) {
    const int64_t pairs = p.tokens * p.k, runs = ceil_div(pairs, kRunPairs);
    return {Schedule::in(workspace, p.expert_count, pairs),
            p.experts,
            p.k,
            runs,
            workspace.take<int64_t>(runs * p.expert_count),
            workspace.take<int64_t>(pairs),
            workspace.take<int64_t>(pairs)};
  }

  PK_INLINE int64_t expert_of(int64_t pair) const {
    const int64_t expert = read_integer(experts, pair / k, pair % k);
    return expert >= kSkipped && expert < schedule.experts ? expert : kInvalid;
  }

  PK_INLINE int64_t end_of(int64_t run) const {
    return lesser(schedule.rows, (run + 1) * kRunPairs);
  }

  PK_INLINE void count(int64_t run) const {
    int64_t* own = counts + run * schedule.experts;
    for (int64_t e = 0; e < schedule.experts; ++e) own[e] = 0;
    for (int64_t pair = run * kRunPairs; pair < end_of(run); ++pair) {
      if (const int64_t expert = expert_of(pair); expert >= 0) ++own[expert];
    }
  }

  // Leaves in each count the sum of those of the earlier runs.
  PK_INLINE void add_up(int64_t expert) const {
    int64_t total = 0;
    for (int64_t run = 0; run < runs; ++run) {
      int64_t& count = counts[run * schedule.experts + expert];
      const int64_t own = count;
      count = total, total += own;
    }
    schedule.starts[expert + 1] = total;
  }

  PK_INLINE void place(int64_t run) const {
    int64_t* placed = counts + run * schedule.experts;
    for (int64_t pair = run * kRunPairs; pair < end_of(run); ++pair) {
      const int64_t expert = expert_of(pair);
      row_of_pair[pair] = expert < 0 ? expert : schedule.starts[expert] + placed[expert]++;
      if (expert >= 0) token_of_row[row_of_pair[pair]] = pair / k;
    }
  }
};

template <typename Device>
void sort(Device& device, const Sorting& s) {
  device.for_each(s.runs, 16 * Sorting::kRunPairs, [=] PK_ON_DEVICE(int64_t i) { s.count(i); });
  device.for_each(s.schedule.experts, s.runs, [=] PK_ON_DEVICE(int64_t e) { s.add_up(e); });
  device.for_each(1, 0, [=] PK_ON_DEVICE(int64_t) { s.schedule.accumulate(); });
  device.for_each(s.runs, 16 * Sorting::kRunPairs, [=] PK_ON_DEVICE(int64_t i) { s.place(i); });
}

}  // namespace pk::moe
