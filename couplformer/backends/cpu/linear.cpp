// Linear layers on weights that were packed once. A layer norm before the product, and the bias, GELU and residual
// after it, happen while the values are in the cache or in registers.
#include "amx.h"
#include "block.h"
#include "products.h"

// Weights are (width / PANEL, depth / 4, PANEL, 4) and within +-63, so that a pair of products fits 16 bits.
// Each row of x is spread over 0..255 by its own least and greatest value.
struct Int8Product {
  static constexpr Int ROWS = INT8_ROWS;
  const float* x;
  const int8_t* weights;
  const float *scales, *totals;  // per output channel: one step of its weights, and their sum
  Int depth;
  float eps;
  Output output;
  uint8_t* rows = nullptr;
  float step[MOST_ROWS] = {}, least[MOST_ROWS] = {};

  void take_rows(Int top, Int count) {
    rows = scratch<uint8_t>(count * depth);
    for (Int r = 0; r < count; ++r) {
      const float* row = x + (top + r) * depth;
      Vec high = load(row), low = high;
      for (Int c = 0; c < depth; c += LANES) high = _mm256_max_ps(high, load(row + c)), low = _mm256_min_ps(low, load(row + c));
      const float lowest = -largest(-low)[0], range = std::max(largest(high)[0] - lowest, 1e-20f);
      for (Int c = 0; c < depth; c += 2 * LANES) {
        const auto level = [&](Int at) { return _mm256_cvtps_epi32((load(row + at) - lowest) * (255 / range)); };
        const __m256i words = _mm256_permute4x64_epi64(_mm256_packs_epi32(level(c), level(c + LANES)), 0b11011000);
        const __m128i bytes = _mm_packus_epi16(_mm256_castsi256_si128(words), _mm256_extracti128_si256(words, 1));
        _mm_storeu_si128(reinterpret_cast<__m128i*>(rows + r * depth + c), bytes);
      }
      const auto [mean, inverse] = eps < 0 ? Moments{0, 1} : moments(row, depth, eps);
      step[r] = range / 255 * inverse, least[r] = (lowest - mean) * inverse;
    }
  }

  template <int N, int Wides, class Prefetch>
  inline __attribute__((always_inline)) void tile(Int top, Int first, Int panel, Prefetch prefetch) const {
    Sums sums[N][Wides];
    multiply(rows + first * depth, weights + panel * depth * PANEL, depth, sums, dot, prefetch);
    for (Int c = 0; c < Wides * WIDE_LANES; c += LANES) {
      const Int column = panel * PANEL + c;
      Vec values[N];
      EACH(n) {
        const Vec steps = _mm256_cvtepi32_ps(read<__m256i>(reinterpret_cast<const int32_t*>(sums[n]) + c)) * load(scales + column);
        values[n] = _mm256_fmadd_ps(steps, splat(step[first + n]), load(totals + column) * least[first + n]);
      }
      output.put(top + first, column, values);
    }
  }
};

// `pair_sum`: each sum takes two products of bf16 numbers. `weights` holds a pair in each lane.
#ifdef __AVX512BF16__
INLINE Wide pair_sum(Wide sums, const uint16_t* two, Wide weights) {
  return _mm512_dpbf16_ps(sums, (__m512bh)_mm512_broadcastd_epi32(_mm_loadu_si32(two)), (__m512bh)weights);
}
#else
INLINE Wide pair_sum(Wide sums, const uint16_t* two, Wide weights) {  // the same sum, more slowly than in float32
  const Sums left = Sums{} + read<int32_t>(two), right = (Sums)weights;
  return sums + (Wide)(left & ~0xFFFF) * (Wide)(right & ~0xFFFF) + (Wide)(left << 16) * (Wide)(right << 16);
}
#endif

// Weights are (width / PANEL, depth / 2, PANEL, 2). Only the products are in bf16: norms and sums stay in float32.
struct Bf16Product {
  static constexpr Int ROWS = TILE_ROWS;
  const float* x;
  const uint16_t* weights;
  Int depth;
  float eps;
  Output output;
  uint16_t* rows = nullptr;

  void take_rows(Int top, Int count) {
    typedef uint32_t Bits __attribute__((vector_size(32)));
    rows = scratch<uint16_t>(count * depth);
    for (Int r = 0; r < count; ++r) {
      const float* row = x + (top + r) * depth;
      const Moments found = eps < 0 ? Moments{0, 1} : moments(row, depth, eps);
      const auto rounded = [&](Int at) {  // to the nearest, and a tie to the even
        const Vec value = (load(row + at) - found.mean) * found.inverse_deviation;
        const Bits bits = (Bits)(value == value ? value : splat(NAN));  // the carry would turn some NaNs into zero
        return (__m256i)((bits + 0x7FFF + (bits >> 16 & 1)) >> 16);
      };
      for (Int c = 0; c < depth; c += 2 * LANES) {
        const __m256i words = _mm256_permute4x64_epi64(_mm256_packus_epi32(rounded(c), rounded(c + LANES)), 0b11011000);
        _mm256_storeu_si256(reinterpret_cast<__m256i*>(rows + r * depth + c), words);
      }
    }
  }

  template <int Rows, int Wides, class Prefetch>
  inline __attribute__((always_inline)) void tile(Int top, Int first, Int panel, Prefetch prefetch) const {
    Wide sums[Rows][Wides];
    multiply(rows + first * depth, weights + panel * depth * PANEL, depth, sums, pair_sum, prefetch);
    output.put_tile(top + first, panel, sums);
  }
};

// x is (rows, depth). `residual` may be null, or y itself.
extern "C" void linear(Int threads, const Layer& layer, const float* x, const float* residual, float* y, Int rows) {
  const Output output{y, layer.bias, residual, layer.width, layer.activate != 0};
  const float eps = layer.eps;
  if (layer.weight_bytes == 1) {
    const auto* weights = static_cast<const int8_t*>(layer.weights);
    run(threads, Int8Product{x, weights, layer.scales, layer.totals, layer.depth, eps, output}, rows);
  } else if (layer.weight_bytes == 2) {
    const Bf16Product product{x, static_cast<const uint16_t*>(layer.weights), layer.depth, eps, output};
    if (!run_on_amx(threads, product, rows)) run(threads, product, rows);
  } else {
    run(threads, FloatProduct{x, static_cast<const float*>(layer.weights), layer.depth, eps, output}, rows);
  }
}
