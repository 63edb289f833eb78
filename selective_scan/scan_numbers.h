// The scan's arithmetic and tensor access, written once for a Number that is float or Complex.
//
// The gradient of a complex value is dL/dRe + i dL/dIm, as in Paddle.
#pragma once

#include <type_traits>

#include "common/functions.h"
#include "common/tensor.h"
#include "selective_scan/scan.h"

namespace pk::scan {

template <typename Number>
constexpr bool kIsComplex = std::is_same_v<Number, Complex>;

// A complex state stands for a conjugate pair, so it counts twice in the output.
template <typename Number>
constexpr float kOutputWeight = kIsComplex<Number> ? 2.f : 1.f;

PK_INLINE Complex operator+(Complex a, Complex b) { return {a.re + b.re, a.im + b.im}; }
PK_INLINE void operator+=(Complex& a, Complex b) { a = a + b; }
PK_INLINE Complex operator*(Complex a, float b) { return {a.re * b, a.im * b}; }
PK_INLINE Complex operator*(Complex a, Complex b) {
  return {a.re * b.re - a.im * b.im, a.re * b.im + a.im * b.re};
}

// a * b + c, fusing this product and not one inside c, which keeps a recurrence one step deep.
PK_INLINE float multiply_add(float a, float b, float c) { return fmaf(a, b, c); }
PK_INLINE Complex multiply_add(Complex a, Complex b, Complex c) { return a * b + c; }

PK_INLINE float conjugate(float a) { return a; }
PK_INLINE Complex conjugate(Complex a) { return {a.re, -a.im}; }

// Re(a * b)
PK_INLINE float real_product(float a, float b) { return a * b; }
PK_INLINE float real_product(Complex a, Complex b) { return a.re * b.re - a.im * b.im; }

// exp(dt * A), given rate = A * log2(e).
PK_INLINE float decay(float rate, float dt) { return power_of_two(rate * dt); }

PK_INLINE Complex decay(Complex rate, float dt) {
  const float magnitude = decay(rate.re, dt);
  float sine, cosine;
#ifdef __CUDA_ARCH__
  sincospif(rate.im * dt * 0.220635600f, &sine, &cosine);  // ln(2) / pi
#else
  sine = sinf(rate.im * dt * kLn2);
  cosine = cosf(rate.im * dt * kLn2);
#endif
  return {magnitude * cosine, magnitude * sine};
}

// An absent tensor reads as zero.
template <typename Number, typename... Index>
PK_INLINE Number read_number(const pk_tensor& tensor, Index... index) {
  if constexpr (kIsComplex<Number>) {
    return tensor.data ? *address<Complex>(tensor, index...) : Complex{};
  } else {
    return read_or_zero(tensor, index...);
  }
}

template <typename Number, typename... Index>
PK_INLINE void write_number(Number value, const pk_tensor& tensor, Index... index) {
  if constexpr (kIsComplex<Number>) {
    if (tensor.data) *address<Complex>(tensor, index...) = value;
  } else {
    write(value, tensor, index...);
  }
}

// B, C or their gradients in the per-step form.
template <typename Number>
PK_INLINE Number read_step(const pk_tensor& tensor, int64_t b, int64_t g, int64_t n, int64_t t) {
  if constexpr (kIsComplex<Number>) {
    return {read(tensor, b, g, n, 2 * t), read(tensor, b, g, n, 2 * t + 1)};
  } else {
    return read(tensor, b, g, n, t);
  }
}

template <typename Number>
PK_INLINE void write_step(Number value, const pk_tensor& tensor, int64_t b, int64_t g, int64_t n,
                          int64_t t) {
  if constexpr (kIsComplex<Number>) {
    write(value.re, tensor, b, g, n, 2 * t);
    write(value.im, tensor, b, g, n, 2 * t + 1);
  } else {
    write(value, tensor, b, g, n, t);
  }
}

// Kernels treat B and C as a factor per step times a factor per channel, one of which is 1.
template <typename Number>
PK_INLINE Number step_factor(const pk_tensor& tensor, bool constant, int64_t b, int64_t g,
                             int64_t n, int64_t t) {
  return constant ? Number{1.f} : read_step<Number>(tensor, b, g, n, t);
}

template <typename Number>
PK_INLINE Number channel_factor(const pk_tensor& tensor, bool constant, int64_t c, int64_t n) {
  return constant ? read_number<Number>(tensor, c, n) : Number{1.f};
}

// Whether step t starts a new sequence in the direction of the scan. The state is then dropped, not
// multiplied by zero, which would carry an infinity over as NaN.
PK_INLINE bool restarts_at(const pk_scan_params& p, int64_t b, int64_t t) {
  const int64_t previous = p.reverse ? t + 1 : t - 1;
  if (!p.seq_idx.data || previous < 0 || previous >= p.length) return false;
  return read_integer(p.seq_idx, b, t) != read_integer(p.seq_idx, b, previous);
}

template <typename Body>
int dispatch_number(const pk_scan_params& p, const Body& body) {
  return p.A.dtype == PK_COMPLEX64 ? body(Complex{}) : body(float{});
}

}  // namespace pk::scan
