// The scan of ssd.h on the CPU, step by step and vectorised over the states. A task is one head of
// one batch row.
#include "ops/mamba2/chunk_cpu.h"

namespace pk::ssd {
namespace {

using namespace pk::cpu;

void scan(const pk_ssd_params& p, int64_t row, int64_t head, float* scratch) {
  const int64_t size = p.head_size;
  Chunk chunk(p, row, head, scratch);
  float *y = scratch + Chunk::floats(p), *z = y + kChunk * size, *state = z + kChunk * size;
  load_or_zero(state_of(p, p.initial, row, head), state);
  int64_t done = 0;
  const auto run_until = [&](int64_t end) {
    for (; done < end; done += chunk.steps) {
      chunk.load(done, end);
      chunk.run(state, y);
      for (int64_t channel = 0; p.D.data && channel < size; ++channel) {
        const float skip = read(p.D, head, channel);
        for (int64_t i = channel; i < chunk.steps * size; i += size) y[i] += skip * chunk.x[i];
      }
      load(chunk.of_head(p.z), z, size);
      for (int64_t i = 0; p.z.data && i < chunk.steps * size; ++i) y[i] *= silu(z[i]);
      store(chunk.of_head(p.y), y, size);
    }
  };
  for (int64_t sequence = 0; sequence < p.sequences; ++sequence) {
    const int64_t end = lesser(p.length, read_integer(p.cu_seqlens, sequence + 1));
    const Window to = state_of(p, p.last_of_sequences, sequence, head);
    run_until(end);
    if (end > read_integer(p.cu_seqlens, sequence)) {
      store(to, state, p.states);
    } else {
      std::fill_n(chunk.B, p.states, 0.f);
      store(to, chunk.B, 0);
    }
  }
  run_until(p.length);
  store(state_of(p, p.last, row, head), state, p.states);
}

}  // namespace

PK_EXPORT int pk_ssd_forward_cpu(const pk_ssd_params* params, pk_launch* launch) {
  PK_RETURN_IF_FAILED(status_of(*params));
  const pk_ssd_params& p = *params;
  const int64_t tasks = p.batch * p.heads, state_floats = p.head_size * p.states;
  const int64_t floats = Chunk::floats(p) + 2 * kChunk * p.head_size + state_floats;
  const int workers = worker_count(tasks, tasks * p.length * state_floats);
  Workspace workspace(launch);
  float* scratch = workspace.take(workers * floats);
  if (!workspace.fits()) return PK_NEEDS_WORKSPACE;
  parallel_for(tasks, workers, [&](int64_t task, int worker) {
    scan(p, task / p.heads, task % p.heads, scratch + worker * floats);
  });
  return PK_OK;
}

}  // namespace pk::ssd
