// Takes a slab and slice of one head's state through the chunks. With L the decays between a
// chunk's steps, and S its first state:
//
//   y = from_start C S^T + (C B^T * L * delta) x      S' = of_chunk S + (delta to_end x)^T B
//
// In reverse, with B and C exchanged, the same takes y's gradient to those of x and the states.
// Four warps fetch the chunks and carry S, in fp32 in their registers. Four more make y from a
// rounded copy of it.
#pragma once

#include "ops/mamba2/chunks.cuh"

namespace pk::ssd {

// The tensors of steps have aligned rows, in one dtype.
struct Sweep {
  pk_tensor in, queries, keys;
  pk_tensor first_state, last_state;  // Optional.
  void* checkpoints;                  // Optional: gets the rounded state before each piece.
  pk_tensor out, skip, gate;          // The last two are optional.
  float* partial;                     // The earlier slices' sums, if there are several.
};

// If both run, the forward one gives only states.
struct Sweeps {
  Chunks chunks;
  Sweep forward, reverse;
  bool runs_forward, runs_reverse;
};

int sweep_sm80(const Sweeps& sweeps, const pk_launch* context);
int sweep_sm90(const Sweeps& sweeps, const pk_launch* context);

template <typename T, int kStates>
struct SweepShared {
  Rows<T, kSlab> in[2];
  Rows<T, kStates> queries[2], keys[2], state;
};

// Apart from the tiles, whose alignment would round their size up beyond what sm_86 has.
struct SweepVectors {
  Decays decays[2];
  float skip[kSlab];
};

template <typename Products, typename T, int kStates, bool kIsReverse, bool kHasOutput>
class Sweeper {
 public:
  __device__ Sweeper(const Chunks& c, const Sweep& p, unsigned job, int slice, char* memory)
      : c(c),
        p(p),
        s(*reinterpret_cast<SweepShared<T, kStates>*>(memory)),
        vectors(*reinterpret_cast<SweepVectors*>(memory + sizeof(s))),
        job(job),
        slice(slice),
        slab(job % unsigned(c.slabs)),
        head(job / unsigned(c.slabs) % unsigned(c.heads)),
        row(job / unsigned(c.slabs * c.heads)),
        in(of_head(p.in)),
        queries(of_group(p.queries)),
        keys(of_group(p.keys)) {}

  __device__ void run() { uniform(threadIdx.y) ? make_outputs() : carry_state(); }

 private:
  using Operand = Pack<T, kSteps / 2>;

  // Named barriers of the whole block: a chunk and its first state are there, and that has been
  // read.
  static constexpr int kReady = 0, kStateIsRead = 1;
  __device__ static void sync(int barrier) {
    asm volatile("bar.sync %0, %1;" ::"r"(barrier), "n"(2 * kThreads) : "memory");
  }
  __device__ static void arrive(int barrier) {
    asm volatile("bar.arrive %0, %1;" ::"r"(barrier), "n"(2 * kThreads) : "memory");
  }

  __device__ Strip<T> of_head(const pk_tensor& tensor) const {
    return {tensor, row, head, slab * kSlab, c.head_size};
  }
  __device__ Strip<T> of_group(const pk_tensor& tensor) const {
    return {tensor, row, head / unsigned(c.members()), slice * kStates, c.states};
  }
  __device__ int chunk_of(int turn) const { return kIsReverse ? c.count - 1 - turn : turn; }

  template <typename Body>
  __device__ void for_state(Sums<kStates>& state, const Body& body) const {
    state.for_each([&](int, int i, int channel, int column) {
      if (channel < in.columns && column < keys.columns)
        body(state.sums[0][i], row, head, slab * kSlab + channel, slice * kStates + column);
    });
  }

  __device__ void fetch(int turn) {
    const int chunk = chunk_of(turn), steps = c.steps_in(chunk), stage = turn % 2;
    in.start_copy(s.in[stage], chunk, steps), keys.start_copy(s.keys[stage], chunk, steps);
    if (kHasOutput) queries.start_copy(s.queries[stage], chunk, steps);
    start_copy(vectors.decays[stage], c.decays[c.index(row, chunk, head)]);
    commit_copies();
  }

  __device__ void carry_state() {
    Sums<kStates> state;
    if (c.count) fetch(0);
    if (p.first_state.data)
      for_state(state, [&](float& value, auto... at) { value = read(p.first_state, at...); });
    for (int turn = 0; turn < c.count; ++turn) {
      state.template store_rounded<T>(s.state);
      wait_for_batches<0>(), Products::publish();
      sync(kReady);
      if (turn + 1 < c.count) fetch(turn + 1);
      const Decays& decays = vectors.decays[turn % 2];
      float inputs[kSteps / 2];
      scale_inputs(inputs, s.in[turn % 2], decays);
      Operand entering = Operand::rounded(inputs);
#pragma unroll
      for (float& value : state.sums[0]) value *= decays.of_chunk();
      Products::start_adding(state, entering, s.keys[turn % 2]);
      // That rounding is a main source of error in A's gradient, and here there is time to mend it.
      if constexpr (!kHasOutput) {
#pragma unroll
        for (int i = 0; i < kSteps / 2; ++i) inputs[i] -= entering[i];
        Operand rest = Operand::rounded(inputs);
        Products::start_adding(state, rest, s.keys[turn % 2]);
      }
      if (kHasOutput && p.checkpoints) save_state(chunk_of(turn));
      Products::wait(state);
      sync(kStateIsRead);
    }
    if (p.last_state.data)
      for_state(state, [&](float value, auto... at) { write(value, p.last_state, at...); });
  }

  __device__ void make_outputs() {
    if (kHasOutput && threadIdx.x < kSlab) {
      const bool exists = int(threadIdx.x) < in.columns;
      vectors.skip[threadIdx.x] =
          exists ? read_or_zero(p.skip, head, slab * kSlab + threadIdx.x) : 0;
    }
    float total = 0;
    for (int turn = 0; turn < c.count; ++turn) {
      const int stage = turn % 2, chunk = chunk_of(turn);
      const Decays& decays = vectors.decays[stage];
      Sums<kSteps> scores;
      Sums<kSlab> out;
      sync(kReady);
      if constexpr (kHasOutput) {
        Products::template start<T, kStates, false>(scores, s.queries[stage], s.keys[stage]);
        Products::template start<T, kStates, false>(out, s.queries[stage], s.state);
      }
      if (!kHasOutput) save_state(chunk);
      if constexpr (!kHasOutput) {
        sync(kStateIsRead);
      } else {
        float factors[kSteps / 2];
        decay_factors(factors, decays);
        Products::wait(scores), Products::wait(out);
        // Racecheck does not order mma.sync's loads by an arrival.
        Products::kIsAsync ? arrive(kStateIsRead) : sync(kStateIsRead);
#pragma unroll
        for (int i = 0; i < kSteps / 2; ++i) factors[i] *= scores.sums[0][i];
        Operand weights = Operand::rounded(factors);
        scale_rows(out.sums[0], kIsReverse ? decays.to_end : decays.from_start);
        Products::start_adding(out, weights, s.in[stage]);
        Products::wait(out);
        if (kIsReverse) scale_rows(out.sums[0], decays.delta);
        // What spreads fills a channel of the chunk, so one of this thread's two rows shows it.
#pragma unroll
        for (int i = 0; !kIsReverse && i < kSlab / 2; i += 4)
          total += out.sums[0][i] + out.sums[0][i + 1];
        if (c.slices == 1 || add_up_slices(out.sums[0], chunk))
          finish(out.sums[0], s.in[stage], chunk);
      }
    }
    if (!isfinite(total)) c.met_non_finite[row * c.heads + head] = true;
  }

  __device__ void save_state(int chunk) const {
    using Words = Pack<float, 4>;
    constexpr int kCount = sizeof(s.state) / sizeof(Words);
    Words* to = static_cast<Words*>(p.checkpoints) + threadIdx.x +
                c.piece(c.index(row, chunk, head), slab, slice) * kCount;
    const Words* from = reinterpret_cast<const Words*>(&s.state) + threadIdx.x;
#pragma unroll
    for (int first = 0; first < kCount; first += kThreads) from[first].store(to[first].words);
  }

  // (channels, steps), as much of each as reaches the state at the chunk's other end.
  __device__ static void scale_inputs(float* values, Rows<T, kSlab>& tile, const Decays& decays) {
    Sums<kSlab>::left_operand<T, kSteps, true>(tile).unpack(values);
#pragma unroll
    for (int i = 0; i < kSteps / 2; ++i) {
      values[i] *= kIsReverse ? of_column(decays.from_start, i)
                              : of_column(decays.delta, i) * of_column(decays.to_end, i);
    }
  }

  // Of the scores, while their product runs.
  __device__ static void decay_factors(float* factors, const Decays& decays) {
    const DecaysOfStep rows[] = {{decays, own_row(0), kIsReverse},
                                 {decays, own_row(1), kIsReverse}};
#pragma unroll
    for (int i = 0; i < kSteps / 2; ++i)
      factors[i] = rows[half_of(i)][i] * (kIsReverse ? 1 : of_column(decays.delta, i));
  }

  __device__ static void scale_rows(float* out, const float* factors) {
#pragma unroll
    for (int i = 0; i < kSlab / 2; ++i) out[i] *= factors[own_row(half_of(i))];
  }

  // Returns whether the sums are complete.
  __device__ bool add_up_slices(float* out, int chunk) const {
    float* own = p.partial + (job * c.count + chunk) * (kSteps * kSlab) + threadIdx.x;
    const bool is_last = slice == c.slices - 1;
#pragma unroll
    for (int i = 0; i < kSlab / 2; ++i) out[i] += slice ? own[i * kThreads] : 0;
#pragma unroll
    for (int i = 0; i < kSlab / 2; ++i) {
      if (!is_last) own[i * kThreads] = out[i];
    }
    return is_last;
  }

  __device__ void finish(float (&out)[kSlab / 2], Rows<T, kSlab>& tile, int chunk) const {
    const int steps = c.steps_in(chunk);
    if (p.skip.data) {
      const auto skipped = Sums<kSlab>::left_operand<T, kSlab, false>(tile);
#pragma unroll
      for (int i = 0; i < kSlab / 2; ++i) out[i] += skipped[i] * of_column(vectors.skip, i);
    }
    if (!kIsReverse && p.gate.data) {
      const Strip<T> gate = of_head(p.gate);
#pragma unroll
      for (int i = 0; i < kSlab / 2; i += 2) {
        const int step = own_row(half_of(i));
        const bool exists = step < steps && own_column(i) < in.columns;
        const auto z =
            exists ? Pack<T, 2>::load(gate.at(chunk, step) + own_column(i)) : Pack<T, 2>{};
        out[i] *= silu(z[0]), out[i + 1] *= silu(z[1]);
      }
    }
    of_head(p.out).store(out, chunk, steps);
  }

  const Chunks& c;
  const Sweep& p;
  SweepShared<T, kStates>& s;
  SweepVectors& vectors;
  const unsigned job, slice, slab, head, row;
  const Strip<T> in, queries, keys;
};

template <typename Products, typename T, int kStates, bool kIsBackward>
__global__ __launch_bounds__(2 * kThreads, 2) void sweep_kernel(const __grid_constant__ Sweeps p,
                                                                unsigned jobs,
                                                                unsigned first_reverse, int slice) {
  extern __shared__ __align__(1024) char memory[];
  if (const unsigned job = blockIdx.x - first_reverse; kIsBackward && job < jobs) {
    Sweeper<Products, T, kStates, true, true>(p.chunks, p.reverse, job, slice, memory).run();
  } else {
    const unsigned own = blockIdx.x - (kIsBackward && blockIdx.x >= first_reverse) * jobs;
    Sweeper<Products, T, kStates, false, !kIsBackward>(p.chunks, p.forward, own, slice, memory)
        .run();
  }
}

template <typename Products>
int sweep(const Sweeps& p, const pk_launch* context) {
  const Chunks& c = p.chunks;
  const int64_t jobs = c.batch * c.heads * c.slabs;
  // The blocks beyond one for each multiprocessor join the first ones. Those should be forward
  // sweeps too, which have less to do.
  const int64_t doubled = 2 * jobs - multiprocessor_count();
  const int64_t first_reverse = p.runs_forward && doubled > 0 && 2 * doubled <= jobs ? doubled : 0;
  return dispatch_slices(c, p.forward.in.dtype, [&](auto type, auto states) {
    using T = decltype(type);
    constexpr int kStates = decltype(states)::value;
    const auto kernel = p.runs_reverse ? sweep_kernel<Products, T, kStates, true>
                                       : sweep_kernel<Products, T, kStates, false>;
    const Grid grid{jobs * (p.runs_forward + p.runs_reverse), dim3(kThreads, 2),
                    sizeof(SweepShared<T, kStates>) + sizeof(SweepVectors)};
    for (int slice = 0; slice < c.slices; ++slice)
      PK_RETURN_IF_FAILED(launch(kernel, grid, context, p, jobs, first_reverse, slice));
    return int{PK_OK};
  });
}

}  // namespace pk::ssd
