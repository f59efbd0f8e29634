// What the kernels share: eight-lane vectors, small functions on them, and the register tile of a matrix product. Needs AVX2 and FMA.
#pragma once
#include <immintrin.h>

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <type_traits>
#include <vector>

using Int = int64_t;
using Vec = __m256;
constexpr Int LANES = 8;
#define INLINE static inline __attribute__((always_inline))

INLINE Vec load(const float* from) { return _mm256_loadu_ps(from); }
INLINE void store(float* to, Vec value) { _mm256_storeu_ps(to, value); }
INLINE Vec splat(float value) { return _mm256_set1_ps(value); }
INLINE Int ceil_div(Int a, Int b) { return (a + b - 1) / b; }

// This thread's memory for `count` values, until its next call.
template <class T>
INLINE T* scratch(Int count) {
  static thread_local std::vector<T> buffer;
  if (Int(buffer.size()) < count + 64) buffer.resize(count + 64);
  return reinterpret_cast<T*>((reinterpret_cast<uintptr_t>(buffer.data()) + 63) & ~uintptr_t(63));  // at a cache line
}

// Every lane gets the result of combining all eight.
template <class Combine>
INLINE Vec across(Vec v, Combine combine) {
  v = combine(v, _mm256_permute2f128_ps(v, v, 1));
  v = combine(v, _mm256_permute_ps(v, 0b01001110));
  return combine(v, _mm256_permute_ps(v, 0b10110001));
}
INLINE float sum(Vec v) { return across(v, [](Vec a, Vec b) { return a + b; })[0]; }
INLINE Vec largest(Vec v) { return across(v, [](Vec a, Vec b) { return _mm256_max_ps(a, b); }); }

// The next functions take N vectors through each step together. One vector's steps wait for each other, and the
// processor does not look far enough ahead to find the next vector's.
#define EACH(n) _Pragma("GCC unroll 8") for (int n = 0; n < N; ++n)

// The coefficients start with the highest power's.
template <int N, int Terms>
INLINE void polynomial(const float (&coefficients)[Terms], const Vec (&x)[N], Vec (&y)[N]) {
  EACH(n) y[n] = splat(coefficients[0]);
#pragma GCC unroll 8
  for (int term = 1; term < Terms; ++term) EACH(n) y[n] = _mm256_fmadd_ps(y[n], x[n], splat(coefficients[term]));
}

// 2^x in place for x <= 0, to a relative error of 2e-7. It stops at 2^-60, well above the slow denormal numbers.
template <int N>
INLINE void exp2_negative(Vec (&x)[N]) {
  constexpr float ROUNDER = 12582912.f;  // 1.5 * 2^23: the nearest integer lands in the low bits
  Vec shifted[N], fraction[N];
  EACH(n) x[n] = _mm256_max_ps(splat(-60.f), x[n]);
  EACH(n) shifted[n] = x[n] + ROUNDER;
  EACH(n) fraction[n] = x[n] - (shifted[n] - ROUNDER);
  polynomial({0.00132669799f, 0.0096754694f, 0.0555074268f, 0.240221216f, 0.693146949f, 1.00000007f}, fraction, x);
  EACH(n) x[n] = (Vec)_mm256_add_epi32((__m256i)x[n], _mm256_slli_epi32((__m256i)shifted[n], 23));
}

// The softmax of N rows that lie `pitch` apart, in place.
template <int N>
INLINE void softmax(float* x, Int pitch, Int count) {
  Vec top[N], total[N] = {}, power[N];
  EACH(n) top[n] = load(x + n * pitch);
  for (Int c = LANES; c < count; c += LANES) EACH(n) top[n] = _mm256_max_ps(top[n], load(x + n * pitch + c));
  EACH(n) top[n] = largest(top[n]);
  for (Int c = 0; c < count; c += LANES) {
    EACH(n) power[n] = (load(x + n * pitch + c) - top[n]) * 1.44269504f;
    exp2_negative(power);
    EACH(n) store(x + n * pitch + c, power[n]), total[n] += power[n];
  }
  EACH(n) total[n] = splat(1 / sum(total[n]));
  for (Int c = 0; c < count; c += LANES) EACH(n) store(x + n * pitch + c, load(x + n * pitch + c) * total[n]);
}

struct Gelu {
  Vec value, slope;
};

// The exact (erf) GELU. The normal tail is Abramowitz and Stegun's 26.2.17, which is within 8e-8.
INLINE Gelu gelu(Vec x) {
  Vec power[] = {x * x * -0.72134752f - 1.32574806f};
  exp2_negative(power);
  const Vec density = power[0];
  const Vec t = 1.f / (1.f + 0.2316419f * _mm256_andnot_ps(splat(-0.f), x));
  const Vec series = (((1.330274429f * t - 1.821255978f) * t + 1.781477937f) * t - 0.356563782f) * t + 0.319381530f;
  const Vec tail = density * t * series;
  const Vec below = _mm256_blendv_ps(1.f - tail, tail, x);
  return {x * below, below + x * density};
}

struct Moments {
  float mean, inverse_deviation;
};

// The mean of term(c) over a row. Four sums run side by side, since each addition waits for the one before.
template <class Term>
INLINE float row_mean(Int width, Term term) {
  Vec totals[4] = {};
  Int c = 0;
  for (; c + 4 * LANES <= width; c += 4 * LANES)
    for (int v = 0; v < 4; ++v) totals[v] += term(c + v * LANES);
  for (; c < width; c += LANES) totals[0] += term(c);
  return sum((totals[0] + totals[1]) + (totals[2] + totals[3])) / width;
}

INLINE Moments moments(const float* x, Int width, float eps) {
  const float mean = row_mean(width, [&](Int c) { return load(x + c); });
  const float variance = row_mean(width, [&](Int c) { return (load(x + c) - mean) * (load(x + c) - mean); });
  return {mean, 1 / std::sqrt(variance + eps)};
}

// Calls body(first channel, a compile-time count of vectors) over `width` channels: `Most` at a time, then singly.
template <int Most, class Body>
INLINE void for_vectors(Int width, Body body) {
  Int c = 0;
  for (; c + Most * LANES <= width; c += Most * LANES) body(c, std::integral_constant<int, Most>());
  for (; c < width; c += LANES) body(c, std::integral_constant<int, 1>());
}

// Six rows by two vectors fill twelve of the sixteen registers.
constexpr Int TILE_ROWS = 6;

// Calls body(first row, a compile-time row count) over `rows`, in tiles of nearly equal height.
template <int Tallest = TILE_ROWS, class Body>
INLINE void for_tiles(Int rows, Body body) {
  for (Int left = ceil_div(rows, Tallest), first = 0; left > 0; --left) {
    const Int height = ceil_div(rows - first, left);
    switch (height) {
      case 6: body(first, std::integral_constant<int, std::min(6, Tallest)>()); break;
      case 5: body(first, std::integral_constant<int, std::min(5, Tallest)>()); break;
      case 4: body(first, std::integral_constant<int, 4>()); break;
      case 3: body(first, std::integral_constant<int, 3>()); break;
      case 2: body(first, std::integral_constant<int, 2>()); break;
      default: body(first, std::integral_constant<int, 1>());
    }
    first += height;
  }
}

// out[r][v] = sum over k of a[r * a_row + k * a_step] * b[k * b_step + v * LANES ...]
template <int Rows, int Vecs>
INLINE void product(const float* a, Int a_row, Int a_step, const float* b, Int b_step, Int depth, Vec (&out)[Rows][Vecs]) {
  Vec sums[Rows][Vecs] = {};
#pragma GCC unroll 4
  for (Int k = 0; k < depth; ++k, a += a_step, b += b_step) {
    Vec right[Vecs];
#pragma GCC unroll 2
    for (int v = 0; v < Vecs; ++v) right[v] = load(b + v * LANES);
#pragma GCC unroll 6
    for (int r = 0; r < Rows; ++r) {
      const Vec left = splat(a[r * a_row]);
#pragma GCC unroll 2
      for (int v = 0; v < Vecs; ++v) sums[r][v] = _mm256_fmadd_ps(left, right[v], sums[r][v]);
    }
  }
#pragma GCC unroll 6
  for (int r = 0; r < Rows; ++r)
#pragma GCC unroll 2
    for (int v = 0; v < Vecs; ++v) out[r][v] = sums[r][v];
}
