// The three products of a linear layer in training, where the weight changes from one call to the next.
// Both sides of the weight are multiples of PANEL.
#include <numeric>

#include "products.h"

constexpr Int FEW_ROWS = 400;  // so few that each thread goes through all of them, for panels of its own
constexpr Int PANELS_AT_ONCE = 3, ROWS_AHEAD = 8;

// Copies `count` rows of a matrix into `panels` panels, each of which is (count, PANEL).
INLINE void copy_panels(const float* from, Int stride, Int count, Int panels, float* to) {
  for (Int k = 0; k < count; ++k, from += stride)
    for (Int panel = 0; panel < panels; ++panel) {
      __builtin_prefetch(from + ROWS_AHEAD * stride + panel * PANEL);
      for (Int c = 0; c < PANEL; c += LANES) store(to + (panel * count + k) * PANEL + c, load(from + panel * PANEL + c));
    }
}

// The same from the matrix's transpose, whose rows are `count` long.
INLINE void transpose_panels(const float* from, Int count, Int panels, float* to) {
  for (Int row = 0; row < panels * PANEL; row += LANES)
    for (Int k = 0; k < count; k += 4) {
      const float* at = from + row * count + k;
      __builtin_prefetch(at + LANES * count + (LANES - 1) * k), __builtin_prefetch(at + LANES * count + (LANES - 1) * k + 16);
      Vec four[4];  // four numbers of a row, and four of the row four below
      for (Int r = 0; r < 4; ++r) four[r] = _mm256_loadu2_m128(at + (r + 4) * count, at + r * count);
      const Vec a = _mm256_unpacklo_ps(four[0], four[1]), b = _mm256_unpacklo_ps(four[2], four[3]);
      const Vec c = _mm256_unpackhi_ps(four[0], four[1]), d = _mm256_unpackhi_ps(four[2], four[3]);
      float* target = to + (row / PANEL * count + k) * PANEL + row % PANEL;
      store(target, _mm256_shuffle_ps(a, b, 0x44)), store(target + PANEL, _mm256_shuffle_ps(a, b, 0xEE));
      store(target + 2 * PANEL, _mm256_shuffle_ps(c, d, 0x44)), store(target + 3 * PANEL, _mm256_shuffle_ps(c, d, 0xEE));
    }
}

// y = x @ weight.T + bias for a (width, depth) weight. With `transposed`, the weight is stored as (depth, width).
extern "C" void changing_linear(Int threads, const float* x, const float* weight, Int transposed, const float* bias,
                                float* y, Int rows, Int depth, Int width) {
  const Int panels = width / PANEL;
  const bool is_short = rows <= FEW_ROWS;
  float* all = is_short ? nullptr : scratch<float>(width * depth);
#pragma omp parallel for num_threads(threads) schedule(guided)
  for (Int first = 0; first < panels; first += PANELS_AT_ONCE) {
    const Int count = std::min(PANELS_AT_ONCE, panels - first), left = first * PANEL;
    float* packed = is_short ? scratch<float>(count * PANEL * depth) : all + left * depth;
    if (transposed)
      copy_panels(weight + left, width, depth, count, packed);
    else
      transpose_panels(weight + left * depth, depth, count, packed);
    if (!is_short) continue;
    const FloatProduct product{x, packed, depth, -1, Output{y + left, bias + left, nullptr, width, false}, x};
    for_tiles(rows, [&](Int top, auto tile_rows) {
      for (Int panel = 0; panel < count; ++panel) product.tile<tile_rows, WIDES>(0, top, panel, [] {});
    });
  }
  if (!is_short) run(threads, FloatProduct{x, all, depth, -1, Output{y, bias, nullptr, width, false}}, rows);
}

constexpr Int BLOCK = 24 * PANEL, CHUNK = 128;  // a chunk of rows of both inputs, a block wide, fits the L2 cache

// One block's sums over `rows` rows. `grad` and `x` start at the block's columns, and `bias` may be null.
static void block_gradient(const float* grad, const float* x, Int rows, Int width, Int depth, Int high, Int wide,
                           float* weight, float* bias) {
  float *left = scratch<float>(2 * CHUNK * BLOCK), *right = left + CHUNK * BLOCK;
  const Int chunk = ceil_div(rows, ceil_div(rows, CHUNK));
  for (Int top = 0; top < rows; top += chunk) {
    const bool adds = top > 0;
    const Int count = std::min(chunk, rows - top), each = ceil_div(chunk * PANEL * PANEL, high * wide);
    copy_panels(grad + top * width, width, count, high / PANEL, left);
    copy_panels(x + top * depth, depth, count, wide / PANEL, right);
    for (Int n = 0; bias && n < high; n += LANES) {
      Vec total = adds ? load(bias + n) : Vec{};
      for (Int k = 0; k < count; ++k) total += load(left + (n / PANEL * count + k) * PANEL + n % PANEL);
      store(bias + n, total);
    }
    Int next = top + chunk;
    for (Int n = 0; n < high; n += PANEL)
      for (Int c = 0; c < wide; c += PANEL) {
        for (const Int end = std::min({next + each, top + 2 * chunk, rows}); next < end; ++next) {  // the next chunk
          for (Int at = 0; at < high; at += PANEL) __builtin_prefetch(grad + next * width + at, 0, 1);
          for (Int at = 0; at < wide; at += PANEL) __builtin_prefetch(x + next * depth + at, 0, 1);
        }
        for_tiles(PANEL, [&](Int first, auto tile_rows) {
          float* target = weight + (n + first) * depth + c;
          for (int r = 0; r < tile_rows; ++r) __builtin_prefetch(target + r * depth, 1);
          Vec sums[tile_rows][2];
          product(left + n * count + first, 1, PANEL, right + c * count, PANEL, count, sums);
          for (int r = 0; r < tile_rows; ++r)
            for (int v = 0; v < 2; ++v) {
              float* at = target + r * depth + v * LANES;
              store(at, adds ? load(at) + sums[r][v] : sums[r][v]);
            }
        });
      }
  }
}

// weight = grad.T @ x, and bias = the sum of grad's rows.
extern "C" void parameter_gradients(Int threads, const float* grad, const float* x, float* weight, float* bias, Int rows,
                                    Int depth, Int width) {
  const Int wide = ceil_div(depth / PANEL, ceil_div(depth, BLOCK)) * PANEL, across = ceil_div(depth, wide);
  Int down = ceil_div(width, BLOCK);
  while (down * across % threads && width / (down + 1) >= BLOCK / 4) ++down;  // so that each thread gets as many
  const Int high = ceil_div(width / PANEL, down) * PANEL, blocks = ceil_div(width, high) * across;
  // Where there are too few blocks for the threads, the rows are split too. Each further part has sums of its own.
  const Int parts = blocks >= 4 * threads ? 1 : std::clamp<Int>(rows / CHUNK, 1, threads / std::gcd(blocks, threads));
  const Int size = width * (depth + 1);
  std::vector<float> others((parts - 1) * size);
#pragma omp parallel for num_threads(threads) schedule(dynamic)
  for (Int task = 0; task < parts * blocks; ++task) {
    const Int part = task / blocks, n = task % blocks / across * high, c = task % across * wide;
    const Int top = rows * part / parts, count = rows * (part + 1) / parts - top;
    float* own = part ? &others[(part - 1) * size] : weight;
    block_gradient(grad + top * width + n, x + top * depth + c, count, width, depth, std::min(high, width - n),
                   std::min(wide, depth - c), own + n * depth + c, c ? nullptr : (part ? own + width * depth : bias) + n);
  }
  for (Int part = 0; part < parts - 1; ++part) {
    for (Int at = 0; at < width * depth; ++at) weight[at] += others[part * size + at];
    for (Int n = 0; n < width; ++n) bias[n] += others[part * size + width * depth + n];
  }
}
