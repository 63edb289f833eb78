// A thread's 8 x 8 elements of a cast (cast_sm89.cu), in registers.
#pragma once

#include "ops/fp8/codes.cuh"
#include "ops/fp8/statistics.cuh"

namespace pk::fp8 {

// Index 0 of each pair is for the rows, and 1 for the columns. With kIsWhole, each thread's
// square is all within the matrix or all beyond it, and all its lines can be moved as packs.
template <typename T, Source kSource, bool kIsWhole>
class Square {
 public:
  __device__ Square(const Problem& p, unsigned block)
      : p(p),
        block{int(block / p.across), int(block % p.across)},
        within{
            int(threadIdx.x / kWarp / 2 * (kWarp / kLanesAcross) + lane() / kLanesAcross) * kSide,
            int(threadIdx.x / kWarp % 2 * kLanesAcross + lane() % kLanesAcross) * kSide} {
    if constexpr (kSource == kGated) {
      load_gated();
    } else {
      load(values, p.x, 0);
    }
    if constexpr (kSource == kNormalized) normalize();
  }

  // Raises the amax of each of the block's rows, or columns.
  template <int kAxis>
  __device__ void measure_lines(unsigned* amaxes) const {
    float most[kSide];
    line_amaxes<kAxis>(most);
    // At each exchange a lane gives up half of its lines.
    constexpr int kNearest = kAxis ? kLanesAcross : 1,
                  kLanes = kAxis ? kWarp / kLanesAcross : kLanesAcross;
    int first = within[kAxis];
#pragma unroll
    for (int apart = 1; apart < kLanes; apart *= 2) {
      const int count = kSide / 2 / apart;
      const bool is_upper = lane() & apart * kNearest;
      first += is_upper ? count : 0;
#pragma unroll
      for (int i = 0; i < count; ++i) {
        const float given = is_upper ? most[i] : most[count + i],
                    kept = is_upper ? most[count + i] : most[i];
        most[i] = greater(kept, __shfl_xor_sync(kAllLanes, given, apart * kNearest));
      }
    }
#pragma unroll
    for (int i = 0; i < kSide / kLanes; ++i)
      atomicMax(amaxes + first + i, bit_cast<unsigned>(most[i]));
  }

  __device__ void measure_all(unsigned* amax) const {
    float of_columns[kSide], most = 0;
    line_amaxes<1>(of_columns);
#pragma unroll
    for (float own : of_columns) most = greater(most, own);
    const unsigned of_warp = __reduce_max_sync(kAllLanes, bit_cast<unsigned>(most));
    if (lane() == 0) atomicMax(amax, of_warp);
  }

  // For each warp's rows.
  __device__ void sum_columns(float (*sums)[kBlock]) const {
    keep_packed();
#pragma unroll
    for (int column = 0; column < kSide; ++column) {
      float sum = 0;
#pragma unroll
      for (int row = 0; row < kSide; ++row) sum += values[row][column];
#pragma unroll
      for (int distance = kLanesAcross; distance < kWarp; distance *= 2)
        sum += __shfl_xor_sync(kAllLanes, sum, distance);
      if (lane() < kLanesAcross) sums[threadIdx.x / kWarp / 2][within[1] + column] = sum;
    }
  }

  // Makes them NaN.
  __device__ void show_infinities() {
    for (Row& row : values) row = row.multiply_add({}, row);
  }

  // With kIsShared, the same codes go out in the other direction too.
  template <int kAxis, bool kIsShared = false>
  __device__ void encode(const float* scales) const {
    if (kIsWhole && !exists()) return;
    p.output(kAxis).format == PK_E4M3 ? encode_as<kAxis, kIsShared, PK_E4M3>(scales)
                                      : encode_as<kAxis, kIsShared, PK_E5M2>(scales);
  }

  const Problem& p;
  const int block[2], within[2];

 private:
  using Row = Pack<T, kSide>;
  using Word = typename Row::Word;

  // Of magnitudes. It keeps NaN, whose bits are above those of every number.
  __device__ static float greater(float a, float b) {
    asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
    return a;
  }

  // The same of a word's one or two elements, with any sign.
  __device__ static Word greater_word(Word a, Word b) {
    if constexpr (std::is_same_v<T, float>) {
      asm("max.NaN.xorsign.abs.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
    } else if constexpr (std::is_same_v<T, Half>) {
      asm("max.NaN.xorsign.abs.f16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
    } else {
      asm("max.NaN.xorsign.abs.bf16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
    }
    return a;
  }

  __device__ int64_t first(int axis) const { return int64_t{block[axis]} * kBlock + within[axis]; }
  __device__ int left(int axis) const { return lesser(kSide, p.size(axis) - first(axis)); }

  __device__ bool exists() const { return first(0) < p.rows && first(1) < p.columns; }

  // The rows from `top` on. Beyond the matrix there are zeros.
  template <int kRows>
  __device__ void load(Row (&to)[kRows], const pk_tensor& matrix, int top) const {
    const T* from = address<T>(matrix, first(0) + top, first(1));
    const int rows = left(0) - top, columns = left(1);
    if (kIsWhole || (p.reads_packs && columns >= kSide)) {
#pragma unroll
      for (int i = 0; i < kRows; ++i)
        to[i] = (kIsWhole ? exists() : i < rows) ? Row::load(from + i * matrix.stride[0]) : Row{};
    } else {
#pragma unroll
      for (int i = 0; i < kRows; ++i) {
        to[i] = Row::gather(
            from + i * matrix.stride[0], [&](int j) { return i < rows && j < columns; },
            matrix.stride[1]);
      }
    }
  }

  // In two parts, as all of x and up would take twice the registers.
  __device__ void load_gated() {
    constexpr int kRows = kSide / 2;
#pragma unroll
    for (int top = 0; top < kSide; top += kRows) {
      Row gates[kRows], ups[kRows];
      load(gates, p.x, top), load(ups, p.up, top);
#pragma unroll
      for (int row = 0; row < kRows; ++row) {
        float made[kSide];
#pragma unroll
        for (int i = 0; i < kSide; ++i) made[i] = silu(gates[row][i]) * ups[row][i];
        values[top + row] = Row::rounded(made);
      }
    }
  }

  __device__ void normalize() {
    __shared__ float factors[2][kBlock], terms[2][kBlock];
    const int axis = threadIdx.x / kBlock, line = threadIdx.x % kBlock;
    const int64_t index = int64_t{axis ? block[1] : block[0]} * kBlock + line;
    float factor = 0, term = 0;
    if (index < p.size(axis) && axis) {
      factor = read(p.norm_weight, index) + float(p.weight_offset);
      term = read_or_zero(p.norm_bias, index);
    } else if (index < p.size(axis)) {
      const auto own = RowStatistics::await(p.statistics + index);
      factor = own.invvar, term = own.mean;
    }
    factors[axis][line] = factor, terms[axis][line] = term;
    __syncthreads();
#pragma unroll
    for (int row = 0; row < kSide; ++row) {
      float made[kSide];
#pragma unroll
      for (int i = 0; i < kSide; ++i) {
        const float normalized =
            (values[row][i] - terms[0][within[0] + row]) * factors[0][within[0] + row];
        made[i] = normalized * factors[1][within[1] + i] + terms[1][within[1] + i];
      }
      values[row] = row < left(0) ? Row::rounded(made) : Row{};
    }
  }

  template <int kAxis, bool kIsShared, int kFormat>
  __device__ void encode_as(const float* scales) const {
    keep_packed();
    Codes codes;
    store<kAxis>([&](int line) {
      const float scale = scales[kIsShared ? 0 : within[kAxis] + line];
      float scaled[kSide];
#pragma unroll
      for (int i = 0; i < kSide; ++i) scaled[i] = at<kAxis>(line, i) * scale;
      return codes.lines[line] = {encoded<kFormat>(scaled), encoded<kFormat>(scaled + 4)};
    });
    if (kIsShared) store<1 - kAxis>([&](int line) { return codes.column(line); });
  }

  template <int kAxis, typename Bytes>
  __device__ void store(const Bytes& bytes_of) const {
    const pk_tensor& codes = p.output(kAxis).codes;
    uint8_t* to = address<uint8_t>(codes, first(kAxis), first(1 - kAxis));
    const int lines = left(kAxis), length = left(1 - kAxis);
#pragma unroll
    for (int line = 0; line < kSide; ++line, to += codes.stride[0]) {
      const uint2 bytes = bytes_of(line);
      if (!kIsWhole && line >= lines) continue;
      if (kIsWhole || (p.writes_packs[kAxis] && length >= kSide)) {
        // A norm's x must stay in L2 from its statistics to its square.
        uint2* pack = reinterpret_cast<uint2*>(to);
        kSource == kNormalized ? __stcs(pack, bytes) : void(*pack = bytes);
      } else {
#pragma unroll 1
        for (int i = 0; i < min(length, kSide); ++i)
          to[i * codes.stride[1]] = (i < 4 ? bytes.x : bytes.y) >> i % 4 * 8;
      }
    }
  }

  template <int kAxis>
  __device__ float at(int line, int i) const {
    return kAxis ? values[i][line] : values[line][i];
  }

  template <int kAxis>
  __device__ void line_amaxes(float (&most)[kSide]) const {
    constexpr int kWords = kSide / Row::kPerWord;
    keep_packed();
    Row of_columns = values[0];
#pragma unroll
    for (int row = kAxis; row < kSide; ++row) {
      Pack<T, Row::kPerWord> of_row{{values[row].words[0]}};
#pragma unroll
      for (int i = !kAxis; i < kWords; ++i) {
        Word& own = kAxis ? of_columns.words[i] : of_row.words[0];
        own = greater_word(own, values[row].words[i]);
      }
      most[row] = greater(fabsf(of_row[0]), fabsf(of_row[Row::kPerWord - 1]));
    }
#pragma unroll
    for (int i = 0; kAxis && i < kSide; ++i) most[i] = fabsf(of_columns[i]);
  }

  // Or the compiler would hold all the values as floats from one step to the next.
  __device__ void keep_packed() const {
    for (Row& row : values) row.keep_packed();
  }

  mutable Row values[kSide];
};

}  // namespace pk::fp8
