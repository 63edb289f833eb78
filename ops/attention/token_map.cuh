// TMA for a tensor of (batch, tokens, heads, size).
#pragma once

#include "common/sm90/tma.cuh"
#include "ops/attention/attention.h"

namespace pk::attention {

// A ragged map reads the tokens from a given end on as zeros, although TMA knows only the end of an
// axis. A tile is placed against that end, and two more axes spell out the distance to its address,
// modulo 2^64. The map cannot start before the data instead: TMA touches its start for each zero.
template <bool kRagged>
class TokenMap {
 public:
  int describe(const pk_tensor& tensor, int64_t batch, int64_t tokens, int64_t heads, int64_t size,
               int tile_rows, bool fetches_pairs = false) {
    tensor_ = tensor, tokens_ = tokens;
    const int64_t* stride = tensor.stride;
    const sm90::Axis low{kDigits, kChunk}, high{kDigits, kDigits * kChunk};
    const sm90::Axis axes[] = {{size, 1},
                               {tokens, stride[1]},
                               kRagged ? low : sm90::Axis{heads, stride[2]},
                               kRagged ? high : sm90::Axis{batch, stride[0]}};
    return sm90::make_tensor_map(map_, static_cast<uint16_t*>(tensor.data), axes, tile_rows,
                                 fetches_pairs);
  }

  template <sm90::CacheHint kHint = sm90::CacheHint::EVICT_NORMAL, typename To>
  __device__ void load(To& tile, uint64_t* barrier, int batch, int head, int first, int end) const {
    if constexpr (kRagged) {
      const int64_t* stride = tensor_.stride;
      const uint64_t elements = batch * stride[0] + (end - tokens_) * stride[1] + head * stride[2];
      const int low = elements / kChunk % kDigits, high = elements / kChunk / kDigits % kDigits;
      sm90::tma_load<kHint>(tile, map_, barrier, 0, tokens_ - end + first, low, high);
    } else {
      sm90::tma_load<kHint>(tile, map_, barrier, 0, first, head, batch);
    }
  }

  __device__ void prefetch_descriptor() const { cute::prefetch_tma_descriptor(&map_); }

  // Brings a slab to L2, unless the map is ragged.
  __device__ void prefetch(int feature, int batch, int head, int first) const {
    if constexpr (!kRagged) sm90::tma_prefetch(map_, feature, first, head, batch);
  }

 private:
  static constexpr int64_t kChunk = 8, kDigits = 1 << 30;  // 16 bytes * 2^30 * 2^30 = 2^64

  CUtensorMap map_;
  pk_tensor tensor_;
  int tokens_;
};

}  // namespace pk::attention
