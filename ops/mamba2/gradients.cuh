// The gradients that need both sweeps' states: those of B, C, D and the steps' decays.
#pragma once

#include "ops/mamba2/chunks.cuh"

namespace pk::ssd {

// A piece's terms of the gradients of its steps' deltas and decays. Side 0 sums over what each step
// takes from earlier ones, and side 1 over what it gives to later ones.
struct StepTerms {
  float within[2][kSteps];    // With the chunk's other steps.
  float carried[2][kSteps];   // With the state at the chunk's end. Side 1 leaves out delta.
  float ddelta[kSteps];       // As the factor of x, within the chunk.
  float through[2 * kWarps];  // From the first state to the last.
};

struct Side {
  pk_tensor channels, selection;  // y's gradient and C, or x and B. They have aligned rows.
  const void* checkpoints;        // The states, or their gradients.
  pk_tensor gradient;             // Of the selection, with a batch row for each part of each row.
};

struct ChunkGradients {
  Chunks chunks;
  Side sides[2];
  int64_t parts;  // Of each group's heads.
  StepTerms* terms;
  float* dskip;  // (batch, chunks, heads, head size), optional.
};

// The most states in a slice for which this much shared memory will do.
int most_slice_states(int64_t shared_bytes);

int chunk_gradients(const ChunkGradients& gradients, const pk_launch* context);

}  // namespace pk::ssd
