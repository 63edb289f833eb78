// The gradients of B and C. With g that of y, S a chunk's first state, dS the gradient of its last,
// and W = g x^T * L * delta as in sweep.cuh, they are sums over a group's heads:
//
//   dC = from_start g S + W B      dB = delta to_end x dS + W^T C
//
// A block takes a slice of one chunk through some of those heads. Four warps (side 0) have dC and
// W, and four more have dB and W^T, so that every sum for a step is along a row.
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
  bool is_aligned;                // The gradient has aligned rows, in the same dtype.
};

struct ChunkGradients {
  Chunks chunks;
  Side sides[2];
  int64_t parts;  // Of each group's heads.
  StepTerms* terms;
  float* dskip;  // (batch, chunks, heads, head size), optional.
};

int gradients_sm80(const ChunkGradients& gradients, const pk_launch* context);
int gradients_sm90(const ChunkGradients& gradients, const pk_launch* context);

template <typename T, int kStates, int kStages>
struct GradientsShared {
  Rows<T, kStates> selections[2];
  struct {
    Rows<T, kSlab> channels[2];
    Rows<T, kStates> states[2];
  } stages[kStages];
  Decays decays[kStages];
};

template <typename Products, typename T, int kStates>
class SideOfChunk {
  static constexpr int kStages = Products::kGradientStages;

 public:
  using Shared = GradientsShared<T, kStates, kStages>;

  __device__ SideOfChunk(const ChunkGradients& p, char* memory)
      : p(p),
        c(p.chunks),
        s(*reinterpret_cast<Shared*>(memory)),
        side(uniform(threadIdx.y)),
        own(p.sides[side]) {
    unsigned rest = blockIdx.x;
    const auto take = [&](unsigned count) {
      const unsigned index = rest % count;
      return rest /= count, index;
    };
    slice = take(c.slices), part = take(p.parts), group = take(c.groups), chunk = take(c.count);
    row = rest;
    first_head = group * c.members() + part * c.members() / p.parts;
    turns = (group * c.members() + (part + 1) * c.members() / p.parts - first_head) * c.slabs;
  }

  __device__ void run() {
    const Strip<T> selection(own.selection, row, group, slice * kStates, c.states);
    selection.start_copy(s.selections[side], chunk, c.steps_in(chunk));
    commit_copies();
    for (int turn = 0; turn < kStages - 1; ++turn) fetch(turn);
    wait_for_batches<kStages - 1>(), Products::publish();
    __syncthreads();
    Products::template start<T, kStates, false>(scores, s.selections[side], s.selections[!side]);
    Products::wait(scores);
    for (int turn = 0; turn < turns; ++turn) {
      wait_for_batches<kStages - 2>(), Products::publish();
      __syncthreads();
      fetch(turn + kStages - 1);
      StepTerms& terms = p.terms[piece(turn)];
      add_carried(turn % kStages, terms), add_within(turn, terms);
    }
    auto rounded = Pack<T, kSteps / 2>::rounded(weights.sums[0]);
    Products::start_adding(gradient, rounded, s.selections[!side]);
    Products::wait(gradient);
    if (own.is_aligned) {
      const Strip<T> to(own.gradient, row, group, slice * kStates, c.states);
      return to.store(gradient.sums[0], chunk, c.steps_in(chunk));
    }
    gradient.for_each([&](int, int i, int step, int column) {
      if (step >= c.steps_in(chunk) || column >= selection.columns) return;
      write(gradient.sums[0][i], own.gradient, row * p.parts + part, int64_t{chunk} * kSteps + step,
            group, slice * kStates + column);
    });
  }

 private:
  __device__ int head_of(int turn) const { return first_head + turn / unsigned(c.slabs); }
  __device__ int slab_of(int turn) const { return turn % unsigned(c.slabs); }
  __device__ int64_t index(int turn) const { return c.index(row, chunk, head_of(turn)); }
  __device__ int64_t piece(int turn) const { return c.piece(index(turn), slab_of(turn), slice); }

  __device__ void fetch(int turn) {
    if (turn < turns) {
      auto& stage = s.stages[turn % kStages];
      const Strip<T> channels(own.channels, row, head_of(turn), slab_of(turn) * kSlab, c.head_size);
      channels.start_copy(stage.channels[side], chunk, c.steps_in(chunk));
      start_copy(stage.states[side],
                 static_cast<const Rows<T, kStates>*>(own.checkpoints)[piece(turn)]);
      if (side == 0) start_copy(s.decays[turn % kStages], c.decays[index(turn)]);
    }
    commit_copies();
  }

  __device__ static void store_row_sums(const float (&sums)[2], float* to) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float total = sum_lanes(sums[half], 4);
      if (lane() % 4 == 0) to[own_row(half)] = total;
    }
  }

  __device__ void add_carried(int stage, StepTerms& terms) {
    const Decays& decays = s.decays[stage];
    Sums<kStates> product;
    Products::template start<T, kSlab, true>(product, s.stages[stage].channels[side],
                                             s.stages[stage].states[side]);
    add_through(stage, terms);
    Products::wait(product);
    const auto selection = product.template left_operand<T, kStates, false>(s.selections[side]);
    float shares[2], factors[2], dots[2] = {};
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      shares[half] = (side ? decays.to_end : decays.from_start)[own_row(half)];
      factors[half] = side ? shares[half] * decays.delta[own_row(half)] : shares[half];
    }
#pragma unroll
    for (int i = 0; i < kStates / 2; ++i) {
      dots[half_of(i)] += product.sums[0][i] * selection[i];
      gradient.sums[0][i] += product.sums[0][i] * factors[half_of(i)];
    }
    store_row_sums({dots[0] * shares[0], dots[1] * shares[1]}, terms.carried[side]);
  }

  __device__ void add_within(int turn, StepTerms& terms) {
    const int stage = turn % kStages;
    const Decays& decays = s.decays[stage];
    Sums<kSteps> pairs;
    Products::template start<T, kSlab, false>(pairs, s.stages[stage].channels[side],
                                              s.stages[stage].channels[!side]);
    if (p.dskip && slice == 0) sum_skipped(turn);
    const DecaysOfStep rows[] = {{decays, own_row(0), bool(side)},
                                 {decays, own_row(1), bool(side)}};
    float factors[kSteps / 2];
#pragma unroll
    for (int i = 0; i < kSteps / 2; ++i) factors[i] = rows[half_of(i)][i];
    Products::wait(pairs);
    const float deltas[] = {decays.delta[own_row(0)], decays.delta[own_row(1)]};
    float within[2] = {}, ddelta[2] = {};
#pragma unroll
    for (int i = 0; i < kSteps / 2; ++i) {
      const int half = half_of(i);
      const float decayed = pairs.sums[0][i] * factors[i];
      const float weight = decayed * (side ? deltas[half] : of_column(decays.delta, i));
      weights.sums[0][i] += weight;
      ddelta[half] += decayed * scores.sums[0][i];
      // A step's own term has no decay, and under strong decay would drown the others.
      if (own_column(i) != own_row(half)) within[half] += weight * scores.sums[0][i];
    }
    store_row_sums(within, terms.within[side]);
    if (side) store_row_sums(ddelta, terms.ddelta);
  }

  __device__ void add_through(int stage, StepTerms& terms) const {
    using Eight = Pack<T, 8>;
    auto& states = s.stages[stage].states;
    const int thread = side * kThreads + threadIdx.x;
    float total = 0;
#pragma unroll
    for (int first = 0; first < kSlab * kStates / 8; first += 2 * kThreads) {
      const Eight state = reinterpret_cast<const Eight*>(&states[0])[first + thread];
      const Eight dstate = reinterpret_cast<const Eight*>(&states[1])[first + thread];
#pragma unroll
      for (int i = 0; i < 8; ++i) total += state[i] * dstate[i];
    }
    total = sum_lanes(total) * s.decays[stage].of_chunk();
    if (lane() == 0) terms.through[thread / kWarp] = total;
  }

  // The sum of g x over the steps. A warp has 8 channels.
  __device__ void sum_skipped(int turn) const {
    auto& channels = s.stages[turn % kStages].channels;
    const int column = (side * kWarps + threadIdx.x / kWarp) * 8 + lane() % 4 * 2;
    float totals[2] = {};
#pragma unroll
    for (int first = 0; first < kSteps; first += 8) {
      const unsigned at = channels[0].moved(channels[0].offset(lane() / 4, column), first, 0);
      const auto g = at_byte<Pack<T, 2>>(&channels[0], at);
      const auto x = at_byte<Pack<T, 2>>(&channels[1], at);
      totals[0] += g[0] * x[0], totals[1] += g[1] * x[1];
    }
#pragma unroll
    for (int i = 0; i < 2; ++i) {
#pragma unroll
      for (int distance = 4; distance < kWarp; distance *= 2)
        totals[i] += __shfl_xor_sync(kAllLanes, totals[i], distance);
      const int channel = slab_of(turn) * kSlab + column + i;
      if (lane() < 4 && channel < c.head_size)
        p.dskip[index(turn) * c.head_size + channel] = totals[i];
    }
  }

  const ChunkGradients& p;
  const Chunks& c;
  Shared& s;
  const int side;
  const Side& own;
  int slice, part, group, chunk, row, first_head, turns;
  Sums<kSteps> scores, weights;
  Sums<kStates> gradient;
};

template <typename Products, typename T, int kStates>
__global__ __launch_bounds__(2 * kThreads) void gradients_kernel(
    const __grid_constant__ ChunkGradients p) {
  extern __shared__ __align__(1024) char memory[];
  SideOfChunk<Products, T, kStates>(p, memory).run();
}

template <typename Products>
int chunk_gradients(const ChunkGradients& p, const pk_launch* context) {
  const Chunks& c = p.chunks;
  return dispatch_slices(c, p.sides[1].channels.dtype, [&](auto type, auto states) {
    using T = decltype(type);
    constexpr int kStates = decltype(states)::value;
    const Grid grid{c.batch * c.count * c.groups * p.parts * c.slices, dim3(kThreads, 2),
                    sizeof(typename SideOfChunk<Products, T, kStates>::Shared)};
    return launch(gradients_kernel<Products, T, kStates>, grid, context, p);
  });
}

}  // namespace pk::ssd
