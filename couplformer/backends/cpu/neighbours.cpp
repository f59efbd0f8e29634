// What a converted model adds, for inference: full attention with an offset bias, and the convolution of v.
// qkv is (batch, H, W, 3, heads, D), and D is a multiple of LANES.
#include "vectors.h"

// `table` is (heads, 2 * radius + 1, 2 * radius + 1). It is read where it is needed, so no cells x cells bias is made.
extern "C" void full_attention(Int threads, const float* qkv, const float* gain, const float* table, float* y, Int batch,
                               Int height, Int width, Int heads, Int dim, Int radius) {
  const Int cells = height * width, padded = ceil_div(cells, 2 * LANES) * 2 * LANES, channels = heads * dim;
  const Int side = 2 * radius + 1, span = 2 * width - 1, pitch = padded + LANES;
#pragma omp parallel num_threads(threads)
  {
    std::vector<float> keys(padded * dim), values(cells * dim), scores(TILE_ROWS * pitch), bias(side * span);
#pragma omp for schedule(dynamic) nowait
    for (Int task = 0; task < batch * heads; ++task) {
      const Int head = task % heads;
      const float* q = qkv + task / heads * cells * 3 * channels + head * dim;
      float* out = y + task / heads * cells * channels + head * dim;
      const float scale = gain[head] / std::sqrt(float(dim));
      // The keys go into panels of 2 * LANES, each of which the product below reads straight through.
      for (Int cell = 0; cell < cells; ++cell) {
        const float* k = q + (3 * cell + 1) * channels;
        float* panel = &keys[cell / (2 * LANES) * 2 * LANES * dim + cell % (2 * LANES)];
        for (Int c = 0; c < dim; ++c) panel[c * 2 * LANES] = scale * k[c];
        std::copy_n(k + channels, dim, &values[cell * dim]);
      }
      // With an entry for every column offset, the bias of a row of keys is one run of numbers.
      for (Int row = 0; row < side; ++row)
        for (Int at = 0; at < span; ++at)
          bias[row * span + at] = table[(head * side + row) * side + std::clamp(at + 1 - width, -radius, radius) + radius];

      for_tiles(cells, [&](Int first, auto rows) {
        constexpr int ROWS = decltype(rows)::value;
        for (Int m = 0; m < padded; m += 2 * LANES) {
          Vec sums[ROWS][2];
          product(q + first * 3 * channels, 3 * channels, 1, &keys[m * dim], 2 * LANES, dim, sums);
          for (int r = 0; r < ROWS; ++r)
            for (int v = 0; v < 2; ++v) store(&scores[r * pitch + m + v * LANES], sums[r][v]);
        }
        for (int r = 0; r < ROWS; ++r) {
          float* row = &scores[r * pitch];
          const Int i = (first + r) / width, j = (first + r) % width;
          for (Int m = 0; m < height; ++m) {
            const float* __restrict run = &bias[(std::clamp(m - i, -radius, radius) + radius) * span + width - 1 - j];
            float* __restrict target = row + m * width;
            for (Int n = 0; n < width; ++n) target[n] += run[n];
          }
          std::fill(row + cells, row + padded, -INFINITY);
          softmax(row, padded, 1);
        }
        const auto mixed = [&](Int c, auto vecs) {
          Vec sums[ROWS][decltype(vecs)::value];
          product(scores.data(), pitch, 1, &values[c], dim, cells, sums);
          for (int r = 0; r < ROWS; ++r)
            for (int v = 0; v < vecs; ++v) store(out + (first + r) * channels + c + v * LANES, sums[r][v]);
        };
        Int c = 0;
        for (; c + 2 * LANES <= dim; c += 2 * LANES) mixed(c, std::integral_constant<int, 2>());
        if (c < dim) mixed(c, std::integral_constant<int, 1>());
      });
    }
  }
}

// y += the depthwise convolution of v. `weight` is (side, side, channels), and y is (batch, H, W, channels).
// The cells of v lie `cell` floats apart.
extern "C" void add_value_conv(Int threads, const float* values, const float* weight, float* y, Int batch, Int height,
                               Int width, Int channels, Int cell, Int side) {
  const Int half = side / 2;
#pragma omp parallel for num_threads(threads) collapse(2)
  for (Int image = 0; image < batch; ++image)
    for (Int i = 0; i < height; ++i)
      for (Int j = 0; j < width; ++j) {
        float* out = y + ((image * height + i) * width + j) * channels;
        const auto add = [&](Int c, auto vecs) {
          Vec sums[decltype(vecs)::value];
          for (int v = 0; v < vecs; ++v) sums[v] = load(out + c + v * LANES);
          for (Int m = std::max<Int>(0, i - half); m < std::min(height, i + half + 1); ++m)
            for (Int n = std::max<Int>(0, j - half); n < std::min(width, j + half + 1); ++n) {
              const float* value = values + ((image * height + m) * width + n) * cell + c;
              const float* tap = weight + ((m - i + half) * side + n - j + half) * channels + c;
              for (int v = 0; v < vecs; ++v) sums[v] += load(value + v * LANES) * load(tap + v * LANES);
            }
          for (int v = 0; v < vecs; ++v) store(out + c + v * LANES, sums[v]);
        };
        Int c = 0;
        for (; c + 12 * LANES <= channels; c += 12 * LANES) add(c, std::integral_constant<int, 12>());
        for (; c < channels; c += LANES) add(c, std::integral_constant<int, 1>());
      }
}
