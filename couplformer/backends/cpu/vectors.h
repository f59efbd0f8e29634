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

// Every lane gets the result of combining all eight.
template <class Combine>
INLINE Vec across(Vec v, Combine combine) {
  v = combine(v, _mm256_permute2f128_ps(v, v, 1));
  v = combine(v, _mm256_permute_ps(v, 0b01001110));
  return combine(v, _mm256_permute_ps(v, 0b10110001));
}
INLINE float sum(Vec v) { return across(v, [](Vec a, Vec b) { return a + b; })[0]; }
INLINE Vec largest(Vec v) { return across(v, [](Vec a, Vec b) { return _mm256_max_ps(a, b); }); }

// 2^x for x <= 0, to a relative error of 2e-7. It stops at 2^-60, well above the slow denormal numbers.
INLINE Vec exp2_negative(Vec x) {
  x = _mm256_max_ps(splat(-60.f), x);
  const Vec shifted = x + 12582912.f;  // 1.5 * 2^23: the nearest integer lands in the low bits
  const Vec f = x - (shifted - 12582912.f);
  const Vec power =
      ((((0.00132669799f * f + 0.0096754694f) * f + 0.0555074268f) * f + 0.240221216f) * f + 0.693146949f) * f + 1.00000007f;
  return (Vec)_mm256_add_epi32((__m256i)power, _mm256_slli_epi32((__m256i)shifted, 23));
}

struct Moments {
  float mean, inverse_deviation;
};

INLINE Moments moments(const float* x, Int width, float eps) {
  Vec total = {}, squares = {};
  for (Int c = 0; c < width; c += LANES) total += load(x + c);
  const float mean = sum(total) / width;
  for (Int c = 0; c < width; c += LANES) squares += (load(x + c) - mean) * (load(x + c) - mean);
  return {mean, 1 / std::sqrt(sum(squares) / width + eps)};
}

// In place; `scale` is positive.
INLINE void softmax(float* x, Int count, float scale) {
  Vec top = load(x), total = {};
  for (Int c = 0; c < count; c += LANES) top = _mm256_max_ps(top, load(x + c));
  top = largest(top);
  for (Int c = 0; c < count; c += LANES) {
    store(x + c, exp2_negative((load(x + c) - top) * (scale * 1.44269504f)));
    total += load(x + c);
  }
  const float inverse = 1 / sum(total);
  for (Int c = 0; c < count; c += LANES) store(x + c, load(x + c) * inverse);
}

struct Gelu {
  Vec value, slope;
};

// The exact (erf) GELU. The normal tail is Abramowitz and Stegun's 26.2.17, which is within 8e-8.
INLINE Gelu gelu(Vec x) {
  const Vec density = exp2_negative(x * x * -0.72134752f - 1.32574806f);
  const Vec t = 1.f / (1.f + 0.2316419f * _mm256_andnot_ps(splat(-0.f), x));
  const Vec series = (((1.330274429f * t - 1.821255978f) * t + 1.781477937f) * t - 0.356563782f) * t + 0.319381530f;
  const Vec tail = density * t * series;
  const Vec below = _mm256_blendv_ps(1.f - tail, tail, x);
  return {x * below, below + x * density};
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
