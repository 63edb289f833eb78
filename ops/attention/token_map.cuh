// TMA for a tensor of (batch, tokens, heads, size).
#pragma once

#include "common/sm90/tma.cuh"
#include "ops/attention/attention.h"

namespace pk::attention {

// A ragged map reads the tokens from a given end on as zeros, although TMA knows only the end of an
// axis. Its data start a whole axis of tokens early, so that a tile can be placed against that end;
// one more axis, with the tokens' stride, then moves it to its address.
template <bool kRagged>
struct TokenMap {
  CUtensorMap map;

  int describe(const pk_tensor& tensor, int64_t batch, int64_t tokens, int64_t heads, int64_t size,
               int tile_rows) {
    const int64_t* stride = tensor.stride;
    auto* data = static_cast<uint16_t*>(tensor.data);
    const sm90::Axis features{size, 1}, rows{tokens, stride[1]}, head{heads, stride[2]};
    if constexpr (kRagged) {
      const sm90::Axis axes[] = {features, rows, head, {batch, stride[0]}, {tokens + 1, stride[1]}};
      return sm90::make_tensor_map(map, data - tokens * stride[1], axes, tile_rows);
    } else {
      const sm90::Axis axes[] = {features, rows, head, {batch, stride[0]}};
      return sm90::make_tensor_map(map, data, axes, tile_rows);
    }
  }

  // `tokens` is the tensor's count.
  template <typename To>
  __device__ void load(To& tile, uint64_t* barrier, int batch, int head, int first, int end,
                       int tokens) const {
    if constexpr (kRagged) {
      sm90::tma_load(tile, map, barrier, 0, tokens - end + first, head, batch, end);
    } else {
      sm90::tma_load(tile, map, barrier, 0, first, head, batch);
    }
  }
};

}  // namespace pk::attention
