// Which rows belong to which expert, worked out on the device so that the host never waits.
#pragma once

#include "common/tensor.h"
#include "ops/moe/moe.h"

namespace pk::moe {

constexpr int kTileRows = 128;  // At most.

struct RowTile {
  int64_t expert, first, count;
};

// Expert e has the rows from starts[e] to starts[e + 1], in the tiles from first_tiles[e] on.
struct Schedule {
  int64_t experts, rows;
  int64_t *starts, *first_tiles;
  int32_t* expert_of_tile;
  int tile_rows;

  static Schedule in(Workspace& workspace, int64_t experts, int64_t rows, int tile_rows) {
    Schedule s{experts,
               rows,
               workspace.take<int64_t>(experts + 1),
               workspace.take<int64_t>(experts + 1),
               nullptr,
               tile_rows};
    s.expert_of_tile = workspace.take<int32_t>(s.most_tiles());
    return s;
  }

  int64_t most_tiles() const { return lesser(rows, rows / tile_rows + experts); }

  // Given each expert's number of rows in starts[e + 1].
  PK_INLINE void accumulate() const {
    starts[0] = first_tiles[0] = 0;
    for (int64_t e = 0; e < experts; ++e) {
      first_tiles[e + 1] = first_tiles[e] + ceil_div(starts[e + 1], tile_rows);
      starts[e + 1] += starts[e];
      claim_tiles(e, first_tiles[e], first_tiles[e + 1]);
    }
  }

  PK_INLINE void claim_tiles(int64_t expert, int64_t first, int64_t end) const {
    for (int64_t tile = first; tile < end; ++tile) expert_of_tile[tile] = expert;
  }

  // Beyond the last tile, one without rows.
  PK_INLINE RowTile tile(int64_t index) const {
    const int64_t expert = expert_of_tile[index];
    if (index >= first_tiles[experts]) return {};
    const int64_t first = starts[expert] + (index - first_tiles[expert]) * tile_rows;
    return {expert, first, lesser(tile_rows, starts[expert + 1] - first)};
  }
};

// A stable sort of the pairs of a token and one of its experts. Pair t k + j is choice j of token
// t.
struct Sorting {
  static constexpr int64_t kSkipped = -1, kInvalid = -2;

  Schedule schedule;
  pk_tensor experts;
  int64_t k;
  int64_t *row_of_pair, *token_of_row;

  static Sorting in(Workspace& workspace, const Schedule& schedule, const pk_moe_mlp_params& p) {
    return {schedule, p.experts, p.k, workspace.take<int64_t>(schedule.rows),
            workspace.take<int64_t>(schedule.rows)};
  }

  PK_INLINE int64_t expert_of(int64_t pair) const {
    const int64_t expert = read_integer(experts, pair / k, pair % k);
    return expert >= kSkipped && expert < schedule.experts ? expert : kInvalid;
  }
};

}  // namespace pk::moe
