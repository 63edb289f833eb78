// The gradients of ssd.h on the CPU. With g the gradient of S C, and G that of S, going backwards:
//
//   G += g C^T      dC = S^T g      dB = delta G^T x      d(delta x) = G B
//   d(decay) = G . (S before the step)                    G *= decay
//
// A head first runs forwards, keeping the state before each chunk. Each channel then works out its
// states within a chunk again. A task is a run of a group's heads, which add to one partial dB, dC.
#include "ops/mamba2/chunk_cpu.h"

namespace pk::ssd {
namespace {

using namespace pk::cpu;

constexpr int64_t kMostParts = 16;

// What a head gives to the gradients that are sums over the batch.
struct HeadSums {
  float dA, ddt_bias;
};

class Backward {
 public:
  static int64_t floats(const pk_ssd_params& p) {
    const int64_t state = p.head_size * p.states, chunks = ceil_div(p.length, kChunk);
    return Chunk::floats(p) + 4 * kChunk * p.head_size + (kChunk + 1) * p.states +
           (chunks + 1) * state;
  }

  // dB and dC are (length, states), and dD is (head size). All three are added to.
  Backward(const pk_ssd_params& p, int64_t row, int64_t head, float* scratch, float* dB, float* dC,
           float* dD)
      : p(p),
        size(p.head_size),
        states(p.states),
        chunk(p, row, head, scratch),
        dB(dB),
        dC(dC),
        dD(dD) {
    dy = scratch + Chunk::floats(p), z = dy + kChunk * size, dz = z + kChunk * size;
    dx = dz + kChunk * size, history = dx + kChunk * size;
    dstate = history + (kChunk + 1) * states, checkpoints = dstate + size * states;
  }

  HeadSums run() {
    const int64_t chunks = ceil_div(p.length, kChunk), row = chunk.row, head = chunk.head;
    if (chunks) load_or_zero(state_of(p, p.initial, row, head), checkpoint(0));
    for (int64_t i = 1; i < chunks; ++i) {
      std::copy_n(checkpoint(i - 1), size * states, checkpoint(i));
      chunk.load((i - 1) * kChunk, p.length);
      chunk.run(checkpoint(i), dx);
    }
    load_or_zero(state_of(p, p.dlast, row, head), dstate);
    for (int64_t i = chunks - 1; i >= 0; --i) run_chunk(i);
    store(state_of(p, p.dinitial, row, head), dstate, states);
    return {float(dA), float(ddt_bias)};
  }

 private:
  float* checkpoint(int64_t index) const { return checkpoints + index * size * states; }

  void run_chunk(int64_t index) {
    chunk.load(index * kChunk, p.length);
    load(chunk.of_head(p.dy), dy, size), load(chunk.of_head(p.z), z, size);
    float ddelta[kChunk] = {}, ddecay[kChunk] = {};
    for (int64_t channel = 0; channel < size; ++channel)
      run_channel(channel, checkpoint(index) + channel * states, ddelta, ddecay);
    store(chunk.of_head(p.dx), dx, size), store(chunk.of_head(p.dz), dz, size);
    const float rate = read(p.A, chunk.head);
    for (int64_t t = 0; t < chunk.steps; ++t) {
      const float dexponent = ddecay[t] * chunk.decay[t], slope = chunk.delta_slope[t];
      const float ddt = slope == 0 ? 0 : (ddelta[t] + dexponent * rate) * slope;
      dA += dexponent * chunk.delta[t], ddt_bias += ddt;
      write(ddt, p.ddt, chunk.row, chunk.first + t, chunk.head);
    }
  }

  void run_channel(int64_t channel, const float* start, float* ddelta, float* ddecay) {
    const int64_t count = states;
    float sums[kChunk], *gradient = dstate + channel * count, dskip = 0;
    std::copy_n(start, count, history);
    for (int64_t t = 0; t < chunk.steps; ++t)
      sums[t] = chunk.step(t, channel, history + t * count, history + (t + 1) * count);
    const float skip = read_or_zero(p.D, chunk.head, channel);
    for (int64_t t = chunk.steps - 1; t >= 0; --t) {
      const int64_t i = t * size + channel, at = (chunk.first + t) * count;
      const float x = chunk.x[i], input = chunk.delta[t] * x, decay = chunk.decay[t];
      const float g = p.z.data ? dy[i] * silu(z[i]) : dy[i];
      if (p.z.data) dz[i] = dy[i] * (p.D.data ? sums[t] + skip * x : sums[t]) * silu_slope(z[i]);
      const float *before = history + t * count, *after = before + count;
      const float *into = chunk.B + t * count, *out_of = chunk.C + t * count;
      float dinput = 0, dkept = 0, *dinto = dB + at, *dout_of = dC + at;
#pragma omp simd reduction(+ : dinput, dkept)
      for (int64_t n = 0; n < count; ++n) {
        const float total = gradient[n] + g * out_of[n];
        dout_of[n] += g * after[n], dinto[n] += input * total;
        dinput += total * into[n], dkept += total * before[n];
        gradient[n] = total * decay;
      }
      if (chunk.restarts[t]) std::fill_n(gradient, count, 0.f), dkept = 0;
      dx[i] = p.D.data ? dinput * chunk.delta[t] + g * skip : dinput * chunk.delta[t];
      ddelta[t] += dinput * x, ddecay[t] += dkept, dskip += g * x;
    }
    dD[channel] += dskip;
  }

  const pk_ssd_params& p;
  const int64_t size, states;
  Chunk chunk;
  float *const dB, *const dC, *const dD;
  float *dy, *z, *dz, *dx, *history, *dstate, *checkpoints;
  double dA = 0, ddt_bias = 0;
};

void add_up_heads(const pk_ssd_params& p, const HeadSums* sums, const float* dD) {
  for (int64_t head = 0; head < p.heads; ++head) {
    double dA = 0, ddt_bias = 0, skip = 0;
    for (int64_t row = 0; row < p.batch; ++row)
      dA += sums[row * p.heads + head].dA, ddt_bias += sums[row * p.heads + head].ddt_bias;
    write(dA, p.dA, head), write(ddt_bias, p.ddt_bias, head);
    if (p.dD.stride[1] == 0) write(0, p.dD, head);
    for (int64_t channel = 0; channel < p.head_size; ++channel) {
      if (p.dD.stride[1]) skip = 0;
      for (int64_t row = 0; row < p.batch; ++row)
        skip += dD[(row * p.heads + head) * p.head_size + channel];
      write(skip, p.dD, head, channel);
    }
  }
}

}  // namespace

PK_EXPORT int pk_ssd_backward_cpu(const pk_ssd_params* params, pk_launch* launch) {
  PK_RETURN_IF_FAILED(status_of(*params));
  const pk_ssd_params& p = *params;
  const int64_t members = p.groups ? p.heads / p.groups : 0, parts = lesser(members, kMostParts);
  const int64_t tasks = p.batch * p.groups * parts, floats = Backward::floats(p);
  const int64_t partial = p.length * p.states, heads = p.batch * p.heads;
  const int workers = worker_count(tasks, 4 * heads * p.head_size * partial);
  Workspace workspace(launch);
  float *scratch = workspace.take(workers * floats),
        *partials = workspace.take(tasks * 2 * partial);
  float* dD = workspace.take(heads * p.head_size);
  HeadSums* sums = workspace.take<HeadSums>(heads);
  if (!workspace.fits()) return PK_NEEDS_WORKSPACE;

  std::fill_n(dD, heads * p.head_size, 0.f);
  parallel_for(tasks, workers, [&](int64_t task, int worker) {
    float* dB = partials + task * 2 * partial;
    std::fill_n(dB, 2 * partial, 0.f);
    for (int64_t member = task % parts; member < members; member += parts) {
      const int64_t index = task / parts * members + member;
      sums[index] = Backward(p, index / p.heads, index % p.heads, scratch + worker * floats, dB,
                             dB + partial, dD + index * p.head_size)
                        .run();
    }
  });
  for_each(p.batch * p.groups * p.length, 4 * parts * p.states, [&](int64_t index) {
    const int64_t owner = index / p.length, t = index % p.length;
    for (int64_t n = 0; n < p.states; ++n) {
      float dB = 0, dC = 0;
      for (int64_t part = 0; part < parts; ++part) {
        const float* own = partials + (owner * parts + part) * 2 * partial + t * p.states + n;
        dB += own[0], dC += own[partial];
      }
      write(dB, p.dB, owner / p.groups, t, owner % p.groups, n);
      write(dC, p.dC, owner / p.groups, t, owner % p.groups, n);
    }
  });
  add_up_heads(p, sums, dD);
  return PK_OK;
}

}  // namespace pk::ssd
