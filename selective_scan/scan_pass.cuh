// How the scan is cut up on the GPU, and what one kernel launch is told.
//
//   strip    32 channels of one batch row and group: a block's share
//   slice    16 states: one launch's share. More states take more launches.
//   tile     32 steps, staged in shared memory at once; a checkpoint precedes each
//   octet    8 steps: what the backward replays into registers
//   quad     4 steps: one 16-byte read of shared memory
//   segment  a run of tiles. When there are too few strips to fill the GPU, a first launch
//            summarises each segment, and then all segments run side by side.
#pragma once

#include <optional>

#include "common/cuda/pack.cuh"
#include "common/cuda/reduce.cuh"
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
  unsigned restarts;  // Bit t says that step t starts a new sequence.
};

// dB and dC for eight steps, summed over some channels.
template <typename Number>
struct OctetSums {
  Four<Number> quads[2][2 * kSliceStates];

  // Slots hold dB and dC of each state in turn, shuffled against bank conflicts.
  __device__ static int slot(int state, bool is_dC) { return (2 * state + is_dC) ^ (state & 4); }
};

// A segment maps the state that enters it to decay * state + offset, or to the offset alone if a
// sequence starts in it.
template <typename Number>
struct Summary {
  Number decay, offset;
  bool restarts;

  __device__ Number apply(Number state) const {
    return restarts ? offset : multiply_add(decay, state, offset);
  }
};

// Kernels are compiled in four forms, each able to do more than the one before.
enum class Form {
  // What Mamba models call: one slice, whole strips, softplus, z, no extra output.
  // With nothing to test at run time, a tile is one straight run of instructions.
  kPlain,
  kPlainPacked,  // The same with seq_idx.
  kFlexible,
  kConstant,  // B or C may be per channel.
};

enum TensorId { kU, kDelta, kZ, kOut, kUngated, kDout, kDu, kDdelta, kDz, kTensorCount };

// A (batch, channel, step) tensor, as tiles of it are copied to and from shared memory. Steps are
// in scan order: a reversed scan starts at the last and has a negative stride.
struct Tiled {
  void* data;
  int64_t batch_stride, channel_stride, step_stride;
  int channel_last;  // Whether a tile's rows are steps rather than channels.
  int present;
  int row_bytes, tile_bytes;  // Strides for copies by vectors; row_bytes is 0 if there can be none.
};

template <typename Number>
struct Pass {
  pk_scan_params p;
  Tiled tensors[kTensorCount];
  int64_t strips, group_channels;
  int group_strips, tiles, first_state;
  int short_tile, short_steps;  // The last tile and its steps, if it is not whole; else -1.
  int segments, segment_tiles, first_segment;
  bool vectors;  // Whether every tensor can be copied 16 bytes at a time.
  bool carries;  // Whether there is more than one slice; the outputs then wait for the last.

  const Quad<Number>* quads;     // (batch, groups, tiles, kTileQuads)
  Summary<Number>* summaries;    // (segments, batch, channels, kSliceStates)
  Number* checkpoints;           // (batch, tiles - 1, channels, kSliceStates), optional.
  float* carried;                // Sums over the states of the slices so far.
  OctetSums<Number>* step_sums;  // (batch, groups, octets, group_strips)
  float* parameter_sums;         // (segments, batch, ParameterSlots::kCount, channels)
};

// The floats that a backward block leaves for each channel. dB and dC are those of constants.
template <typename Number, Form kForm>
struct ParameterSlots {
  static constexpr int kParts = sizeof(Number) / sizeof(float), kPerTensor = kSliceStates * kParts;
  static constexpr int kD = 0, kBias = 1, kA = 2, kB = kA + kPerTensor, kC = kB + kPerTensor;
  static constexpr int kCount = kForm == Form::kConstant ? kC + kPerTensor : kB;
};

// Nothing unless scan_prompt.cu serves the call, and should be the faster.
std::optional<int> forward_prompt(const pk_scan_params& p, const pk_launch* context);

// Each dtype's instance is compiled in a file of its own.
template <typename T>
struct ScanFor {
  static int forward(const pk_scan_params& p, pk_launch* context);
  static int backward(const pk_scan_params& p, pk_launch* context);
};

}  // namespace pk::scan
