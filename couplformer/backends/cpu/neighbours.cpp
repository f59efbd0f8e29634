// What a converted model adds, for inference: full attention with an offset bias, and the convolution of v.
// qkv is (batch, H, W, 3, heads, D), and D is a multiple of LANES.
#include "block.h"

constexpr Int CELLS_AHEAD = 8;

// One head of one image: q, k and v are `channels` apart, and their cells three times as far.
static void attend_head(const Attention& attn, Int head, const float* q, float* y) {
  const Int height = attn.height, width = attn.width, dim = attn.dim, radius = attn.radius, side = 2 * radius + 1;
  const Int cells = attn.cells(), channels = attn.channels(), padded = ceil_div(cells, 2 * LANES) * 2 * LANES;
  const Int pitch = padded + LANES, span = 2 * width - 1;
  const float scale = attn.gain[head] * attn.row_scale, *table = attn.tables[0] + head * side * side;
  std::vector<float> keys(padded * dim), values(cells * dim), runs(side * span + LANES), bias(cells + pitch);
  float* const scores = scratch<float>(TILE_ROWS * pitch);

  // The keys go into panels of 2 * LANES, each of which the product below reads straight through.
  for (Int cell = 0; cell < cells; ++cell) {
    const float* k = q + (3 * cell + 1) * channels;
    float* panel = &keys[cell / (2 * LANES) * 2 * LANES * dim + cell % (2 * LANES)];
    for (Int c = 0; c < dim; c += LANES) {
      for (Int part = -1; part < 2; ++part) __builtin_prefetch(k + (3 * CELLS_AHEAD + part) * channels + c, 0, 2);
      for (Int lane = c; lane < c + LANES; ++lane) panel[lane * 2 * LANES] = k[lane];
      store(&values[cell * dim + c], load(k + channels + c));
    }
  }
  // With an entry for every column offset, the bias of a row of keys is one run of numbers.
  for (Int row = 0; row < side; ++row)
    for (Int at = 0; at < span; ++at) runs[row * span + at] = table[row * side + std::clamp(at + 1 - width, -radius, radius) + radius];

  for (Int j = 0; j < width; ++j) {
    // With a run for every row offset, so is the bias of all keys, for each query of this column.
    for (Int offset = 1 - height; offset < height; ++offset) {
      const float* run = &runs[(std::clamp(offset, -radius, radius) + radius) * span + width - 1 - j];
      for (Int n = 0; n < width; n += LANES) store(&bias[(height - 1 + offset) * width + n], load(run + n));
    }
    for_tiles(height, [&](Int top, auto rows) {
      constexpr int N = decltype(rows)::value;
      const Int cell = top * width + j;
      const float* added = &bias[(height - 1 - top) * width];
      for (Int m = 0; m < padded; m += 2 * LANES) {
        Vec sums[N][2];
        product(q + cell * 3 * channels, width * 3 * channels, 1, &keys[m * dim], 2 * LANES, dim, sums);
        EACH(n) for (Int v = 0, at = m; v < 2; ++v, at += LANES) store(scores + n * pitch + at, sums[n][v] * scale + load(added - n * width + at));
      }
      EACH(n) store(scores + n * pitch + cells, splat(-INFINITY));
      softmax<N>(scores, pitch, ceil_div(cells, LANES) * LANES);
      for_vectors<2>(dim, [&](Int c, auto vecs) {
        Vec sums[N][decltype(vecs)::value];
        product(scores, pitch, 1, &values[c], dim, cells, sums);
        EACH(n) for (int v = 0; v < vecs; ++v) store(y + (cell + n * width) * channels + c + v * LANES, sums[n][v]);
      });
    });
  }
}

// The table is read where it is needed, so no cells x cells bias is made.
void full_attention(Int threads, const Attention& attn, const float* qkv, float* y) {
#pragma omp parallel for num_threads(threads) schedule(dynamic)
  for (Int task = 0; task < attn.batch * attn.heads; ++task) {
    const Int head = task % attn.heads, start = task / attn.heads * attn.cells() * attn.channels();
    attend_head(attn, head, qkv + 3 * start + head * attn.dim, y + start + head * attn.dim);
  }
}

// Adds one row of the convolution to `y`. N neighbours share each value that is loaded.
template <int Side>
static void convolve_row(const float* values, const float* weight, float* y, Int i, Int height, Int width, Int channels,
                         Int cell) {
  constexpr int N = 7, HALF = Side / 2;
  for (Int left = 0; left < width; left += N)
    for (Int c = 0; c < channels; c += LANES) {
      Vec sums[N] = {};
      for (Int m = std::max<Int>(0, i - HALF); m < std::min(height, i + HALF + 1); ++m) {
        const float *row = values + m * width * cell + c, *taps = weight + (m - i + HALF) * Side * channels + c;
#pragma GCC unroll 16
        for (int at = 0; at < N + Side - 1; ++at) {
          const Int j = left + at - HALF;
          if (j < 0 || j >= width) continue;
          const Vec value = load(row + j * cell);
          EACH(n) if (at >= n && at < n + Side) sums[n] += value * load(taps + (at - n) * channels);
        }
      }
      float* out = y + (i * width + left) * channels + c;
      EACH(n) if (left + n < width) store(out + n * channels, load(out + n * channels) + sums[n]);
    }
}

// y += the depthwise convolution of v, whose cells lie `cell` floats apart.
void add_value_conv(Int threads, const Attention& attn, const float* v, Int cell, float* y) {
  const Int channels = attn.channels(), taps = attn.side * attn.side;
  std::vector<float> weight(taps * channels);
  for (Int c = 0; c < channels; ++c)
    for (Int tap = 0; tap < taps; ++tap) weight[tap * channels + c] = attn.taps[c * taps + tap];
  const auto add = attn.side == 3 ? convolve_row<3> : attn.side == 5 ? convolve_row<5> : convolve_row<7>;
#pragma omp parallel for num_threads(threads) collapse(2)
  for (Int image = 0; image < attn.batch; ++image)
    for (Int i = 0; i < attn.height; ++i) {
      const Int start = image * attn.cells();
      add(v + start * cell, weight.data(), y + start * channels, i, attn.height, attn.width, channels, cell);
    }
}
