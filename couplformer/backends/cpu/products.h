// Matrix products on weights that are laid out in panels.
#pragma once
#include "vectors.h"

constexpr Int PANEL = 2 * LANES;  // output channels; a panel holds their weights in the order that they are read
constexpr Int PANELS_PER_TASK = 6;
constexpr Int MOST_ROWS = 16 * TILE_ROWS;

// The widest vectors that this processor has, and `dot`: each sum takes four products of a byte and a weight.
#ifdef __AVX512VNNI__
using Wide = __m512;
typedef int32_t Sums __attribute__((vector_size(64)));
constexpr int PANELS_PER_TILE = 3, INT8_ROWS = TILE_ROWS;
INLINE Wide wide(float value) { return _mm512_set1_ps(value); }
INLINE Sums dot(Sums sums, const uint8_t* four, Sums weights) {
  return (Sums)_mm512_dpbusd_epi32((__m512i)sums, _mm512_broadcastd_epi32(_mm_loadu_si32(four)), (__m512i)weights);
}
#else
using Wide = Vec;
typedef int32_t Sums __attribute__((vector_size(32)));
constexpr int PANELS_PER_TILE = 1, INT8_ROWS = 4;
INLINE Wide wide(float value) { return splat(value); }
INLINE Sums dot(Sums sums, const uint8_t* four, Sums weights) {
  const __m256i pairs = _mm256_maddubs_epi16(_mm256_broadcastd_epi32(_mm_loadu_si32(four)), (__m256i)weights);
  return sums + (Sums)_mm256_madd_epi16(pairs, _mm256_set1_epi16(1));
}
#endif
constexpr int WIDE_LANES = sizeof(Wide) / sizeof(float), WIDES = PANEL / WIDE_LANES;

template <class T>
INLINE T read(const void* from) {
  T value;
  std::memcpy(&value, from, sizeof value);
  return value;
}

struct Output {
  float* values;
  const float *bias, *residual;
  Int width;
  bool activate;

  // Writes one vector in each of N rows.
  template <int N>
  inline __attribute__((always_inline)) void put(Int top, Int column, Vec (&sums)[N]) const {
    const Int at = top * width + column;
    EACH(n) sums[n] += load(bias + column);
    if (activate) EACH(n) sums[n] = gelu(sums[n]).value;
    if (residual) EACH(n) sums[n] += load(residual + at + n * width);
    EACH(n) store(values + at + n * width, sums[n]);
  }

  template <int N, int Wides>
  inline __attribute__((always_inline)) void put_tile(Int top, Int panel, const Wide (&sums)[N][Wides]) const {
    for (Int c = 0; c < Wides * WIDE_LANES; c += LANES) {
      Vec column[N];
      EACH(n) column[n] = read<Vec>(reinterpret_cast<const float*>(sums[n]) + c);
      put(top, panel * PANEL + c, column);
    }
  }

  // A panel's outputs are a row apart, too far for the processor to see them coming.
  inline void prefetch(Int top, Int rows, Int panel) const {
    for (Int at = top * width + panel * PANEL; rows > 0; --rows, at += width) {
      __builtin_prefetch(values + at, 1);
      if (residual) __builtin_prefetch(residual + at);
    }
  }
};

// Runs a product as tasks of some rows by some panels. Each thread gets a `Product` of its own. A task's rows stay
// in the L2 cache while panels stream past, and each tile prefetches its part of the next panel.
template <class Product>
INLINE void run(Int threads, Product shared, Int rows) {
  const Int row_bytes = shared.depth * sizeof(*shared.weights), panels = shared.output.width / PANEL;
  const Int tallest = std::clamp<Int>((192 << 10) / row_bytes, 9 * TILE_ROWS, MOST_ROWS);
  const Int height = ceil_div(rows, ceil_div(rows, tallest)), groups = ceil_div(panels, PANELS_PER_TASK);
#pragma omp parallel num_threads(threads)
  {
    Product product = shared;
    Int taken = -1;
#pragma omp for schedule(guided) nowait
    for (Int task = 0; task < ceil_div(rows, height) * groups; ++task) {
      const Int top = task / groups * height, count = std::min(height, rows - top);
      if (top != taken) product.take_rows(taken = top, count);
      const Int left = task % groups * PANELS_PER_TASK, stride = ceil_div(64, ceil_div(count, Product::ROWS));
      Int panel = left;
      const auto take_panels = [&](auto together) {
        for (; panel + together <= std::min(panels, left + PANELS_PER_TASK); panel += together) {
          auto* next = reinterpret_cast<const char*>(shared.weights) + (panel + together) % panels * PANEL * row_bytes;
          const auto prefetch = [&] { __builtin_prefetch(next += stride * together, 0, 2); };
          for_tiles<Product::ROWS>(count, [&](Int first, auto tile_rows) {
            product.output.prefetch(top + first, tile_rows, panel);
            product.template tile<tile_rows, together * WIDES>(top, first, panel, prefetch);
          });
        }
      };
      take_panels(std::integral_constant<int, PANELS_PER_TILE>());
      if constexpr (PANELS_PER_TILE > 1) take_panels(std::integral_constant<int, 1>());
    }
  }
}

// Some rows by some adjacent panels, with the sums in registers. Each step takes four bytes of every row and channel.
template <class Left, class Right, class Sum, int Rows, int Wides, class Add, class Prefetch>
INLINE void multiply(const Left* rows, const Right* panels, Int depth, Sum (&out)[Rows][Wides], Add add, Prefetch prefetch) {
  constexpr Int STEP = 4 / sizeof(Left);
  Sum sums[Rows][Wides] = {};
#pragma GCC unroll 4
  for (Int k = 0; k < depth; k += STEP, rows += STEP, panels += STEP * PANEL) {
    prefetch();
    Sum right[Wides];
#pragma GCC unroll 4
    for (int v = 0; v < Wides; ++v) right[v] = read<Sum>(panels + v / WIDES * depth * PANEL + v % WIDES * WIDE_LANES * STEP);
#pragma GCC unroll 6
    for (int r = 0; r < Rows; ++r)
#pragma GCC unroll 4
      for (int v = 0; v < Wides; ++v) sums[r][v] = add(sums[r][v], rows + r * depth, right[v]);
  }
#pragma GCC unroll 6
  for (int r = 0; r < Rows; ++r)
#pragma GCC unroll 4
    for (int v = 0; v < Wides; ++v) out[r][v] = sums[r][v];
}

// Weights are (width / PANEL, depth, PANEL).
struct FloatProduct {
  static constexpr Int ROWS = TILE_ROWS;
  const float *x, *weights;
  Int depth;
  float eps;  // of the layer norm, whose gain and bias are already in the weights; negative for none
  Output output;
  const float* rows = nullptr;

  void take_rows(Int top, Int count) {
    rows = x + top * depth;
    if (eps < 0) return;
    float* normed = scratch<float>(count * depth);
    for (Int at = 0; at < count * depth; at += depth) {
      const auto [mean, inverse] = moments(rows + at, depth, eps);
      for (Int c = 0; c < depth; c += LANES) store(normed + at + c, (load(rows + at + c) - mean) * inverse);
    }
    rows = normed;
  }

  template <int Rows, int Wides, class Prefetch>
  inline __attribute__((always_inline)) void tile(Int top, Int first, Int panel, Prefetch prefetch) const {
    Wide sums[Rows][Wides];
    const auto add = [](Wide sum, const float* value, Wide weights) { return sum + wide(*value) * weights; };
    multiply(rows + first * depth, weights + panel * depth * PANEL, depth, sums, add, prefetch);
    output.put_tile(top + first, panel, sums);
  }
};
