// How the scan is cut up on the GPU, and what one kernel launch is told.
//
//   strip    32 channels of one batch row and group: a block's share
//   slice    16 states: one launch's share. More states take more launches.
//   tile     32 steps, staged in shared memory at once; a checkpoint precedes each
//   quad     4 steps: one 16-byte read of shared memory
//   segment  a run of tiles. When there are too few strips to fill the GPU, a first launch
//            summarises each segment, and then all segments run side by side.
#pragma once

#include "common/launch.cuh"
#include "common/pack.cuh"
#include "selective_scan/scan_numbers.h"

namespace pk::scan {

constexpr int kStripChannels = 32, kSliceStates = 16, kTileSteps = 32, kQuadSteps = 4;
constexpr int kTileQuads = kTileSteps / kQuadSteps;
constexpr int kChannelLanes = 4, kLaneStates = kSliceStates / kChannelLanes;
constexpr int kThreads = kStripChannels * kChannelLanes, kWarps = kThreads / cuda::kWarp;
constexpr int kOctetSteps = 8, kTileOctets = kTileSteps / kOctetSteps;
static_assert(PK_SCAN_CHUNK % kTileSteps == 0);

template <typename Number>
struct alignas(16) Four {
  Number values[4];
  __device__ Number& operator[](int i) { return values[i]; }
  __device__ Number operator[](int i) const { return values[i]; }
};

// What all channels of a group share for four steps, in scan order. C includes kOutputWeight.
template <typename Number>
struct Quad {
  Four<Number> B[kSliceStates], C[kSliceStates];
  Four<float> reset;
};

// dB and dC of each state in turn, for eight steps, summed over some channels.
template <typename Number>
struct OctetSums {
  Four<Number> quads[2][2 * kSliceStates];
};

// A segment maps the state that enters it to decay * state + offset.
template <typename Number>
struct Summary {
  Number decay, offset;
};

// A (batch, channel, step) tensor, as tiles of it are copied to and from shared memory.
struct Tiled {
  void* data;
  int64_t batch_stride, channel_stride, step_stride;
  int64_t row_stride, column_stride;
  bool channel_last;  // Whether a tile's rows are steps rather than channels.
  bool vectorized;
};

template <typename Number>
struct Pass {
  pk_scan_params p;
  Tiled u, delta, z, out, ungated, dout, du, ddelta, dz;
  int64_t strips;
  int group_strips, tiles, first_state;
  int segments, segment_tiles;
  bool summarizing;

  const Quad<Number>* quads;     // (batch, groups, tiles, kTileQuads)
  Summary<Number>* summaries;    // (segments, batch, channels, kSliceStates)
  Number* checkpoints;           // (batch, tiles - 1, channels, kSliceStates), optional.
  const float* carried_in;       // Sums over the earlier slices' states, if there are any.
  float* carried_out;            // Set if slices follow; the outputs then wait for the last.
  OctetSums<Number>* step_sums;  // (batch, groups, octets, group_strips)
  float* parameter_sums;         // (segments, batch, ParameterSlots::kCount, channels)
};

// The floats that a backward block leaves for each channel. dB and dC are those of constants.
template <typename Number, bool kConstant>
struct ParameterSlots {
  static constexpr int kParts = sizeof(Number) / sizeof(float), kPerTensor = kSliceStates * kParts;
  static constexpr int kD = 0, kBias = 1, kA = 2, kB = kA + kPerTensor, kC = kB + kPerTensor;
  static constexpr int kCount = kConstant ? kC + kPerTensor : kB;
};

// Tiles lie at multiples of kTileSteps in memory, so a reversed scan meets the short one first.
__device__ inline int64_t tile_start(const pk_scan_params& p, int tiles, int tile) {
  return int64_t{p.reverse ? tiles - 1 - tile : tile} * kTileSteps;
}

// The step in memory of a position in scan order; p.length or more for padding.
__device__ inline int64_t step_in_memory(const pk_scan_params& p, int tiles, int64_t position) {
  return p.reverse ? int64_t{tiles} * kTileSteps - 1 - position : position;
}

// Each dtype's instance is compiled in a file of its own.
template <typename T>
struct ScanFor {
  static int forward(const pk_scan_params& p, pk_launch* context);
  static int backward(const pk_scan_params& p, pk_launch* context);
};

}  // namespace pk::scan
