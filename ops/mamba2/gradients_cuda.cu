// The gradients of B and C. With g that of y, S a chunk's first state, dS the gradient of its last,
// and W = g x^T * L * delta as in sweep.cuh, they are sums over a group's heads:
//
//   dC = from_start g S + W B      dB = delta to_end x dS + W^T C
//
// A block takes a slice of one chunk through some of those heads. Four warps (side 0) have dC and
// W, and four more have dB and W^T, so that every sum for a step is along a row.
#include "ops/mamba2/gradients.cuh"

namespace pk::ssd {
namespace {

template <typename T, int kStates>
struct Shared {
  Rows<T, kStates> selections[2];
  struct {
    Rows<T, kSlab> channels[2];
    Rows<T, kStates> states[2];
  } stages[2];
  Decays decays[2];
};

template <typename T, int kStates>
class SideOfChunk {
 public:
  __device__ SideOfChunk(const ChunkGradients& p, Shared<T, kStates>& s)
      : p(p), c(p.chunks), s(s), side(uniform(threadIdx.y)), own(p.sides[side]) {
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
    fetch(0), fetch(1);
    wait_for_batches<2>();
    __syncthreads();
    scores.template add_product<T, kStates, false, false>(s.selections[side], s.selections[!side]);
    for (int turn = 0; turn < turns; ++turn) {
      wait_for_batches<1>();
      __syncthreads();
      StepTerms& terms = p.terms[piece(turn)];
      add_carried(turn % 2, terms), add_within(turn % 2, terms), add_through(turn % 2, terms);
      if (p.dskip && slice == 0) sum_skipped(turn);
      __syncthreads();
      fetch(turn + 2);
    }
    const Pack<T, kSteps / 2> rounded[] = {Pack<T, kSteps / 2>::rounded(weights.sums[0])};
    gradient.add_product(rounded, s.selections[!side]);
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
      auto& stage = s.stages[turn % 2];
      const Strip<T> channels(own.channels, row, head_of(turn), slab_of(turn) * kSlab, c.head_size);
      channels.start_copy(stage.channels[side], chunk, c.steps_in(chunk));
      start_copy(stage.states[side],
                 static_cast<const Rows<T, kStates>*>(own.checkpoints)[piece(turn)]);
      if (side == 0) start_copy(s.decays[turn % 2], c.decays[index(turn)]);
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
    product.template add_product<T, kSlab, false, true>(s.stages[stage].channels[side],
                                                        s.stages[stage].states[side]);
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

  __device__ void add_within(int stage, StepTerms& terms) {
    const Decays& decays = s.decays[stage];
    Sums<kSteps> pairs;
    pairs.template add_product<T, kSlab, false, false>(s.stages[stage].channels[side],
                                                       s.stages[stage].channels[!side]);
    const DecaysOfStep rows[] = {{decays, own_row(0), bool(side)},
                                 {decays, own_row(1), bool(side)}};
    const float deltas[] = {decays.delta[own_row(0)], decays.delta[own_row(1)]};
    float within[2] = {}, ddelta[2] = {};
#pragma unroll
    for (int i = 0; i < kSteps / 2; ++i) {
      const int half = half_of(i);
      const float decayed = pairs.sums[0][i] * rows[half][i];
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
    auto& channels = s.stages[turn % 2].channels;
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
  Shared<T, kStates>& s;
  const int side;
  const Side& own;
  int slice, part, group, chunk, row, first_head, turns;
  Sums<kSteps> scores, weights;
  Sums<kStates> gradient;
};

template <typename T, int kStates>
__global__ __launch_bounds__(2 * kThreads) void gradients_kernel(
    const __grid_constant__ ChunkGradients p) {
  extern __shared__ __align__(1024) char memory[];
  SideOfChunk<T, kStates>(p, *reinterpret_cast<Shared<T, kStates>*>(memory)).run();
}

}  // namespace

int most_slice_states(int64_t shared_bytes) {
  return shared_bytes >= sizeof(Shared<Half, 128>) ? 128 : 64;
}

int chunk_gradients(const ChunkGradients& p, const pk_launch* context) {
  const Chunks& c = p.chunks;
  return dispatch_slices(c, p.sides[1].channels.dtype, [&](auto type, auto states) {
    using T = decltype(type);
    constexpr int kStates = decltype(states)::value;
    const Grid grid{c.batch * c.count * c.groups * p.parts * c.slices, dim3(kThreads, 2),
                    sizeof(Shared<T, kStates>)};
    return launch(gradients_kernel<T, kStates>, grid, context, p);
  });
}

}  // namespace pk::ssd
