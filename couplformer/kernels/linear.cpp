// Linear layers on weights that were packed once, with the bias, GELU and the residual applied in registers.
#include "vectors.h"

constexpr Int PANEL = 2 * LANES;  // output channels; a panel holds their weights in the order that they are read
constexpr Int PANELS_PER_TASK = 6;

struct Output {
  float* values;
  const float *bias, *residual;
  Int width;
  bool activate;

  inline void put(Int row, Int column, Vec value) const {
    value += load(bias + column);
    if (activate) value = gelu(value).value;
    if (residual) value += load(residual + row * width + column);
    store(values + row * width + column, value);
  }
};

// Calls tile(row, row count, panel, prefetch) over the whole output. A task's rows stay in the L2 cache while
// panels stream past, and each tile fetches its part of the next panel.
template <class Tile>
INLINE void for_panels(Int threads, Int rows, Int row_bytes, const void* weights, Int panels, Tile tile) {
  const Int tallest = std::clamp<Int>((192 << 10) / row_bytes / TILE_ROWS, 9, 16) * TILE_ROWS;
  const Int height = ceil_div(ceil_div(rows, ceil_div(rows, tallest)), TILE_ROWS) * TILE_ROWS;
  const Int groups = ceil_div(panels, PANELS_PER_TASK), panel_bytes = PANEL * row_bytes;
#pragma omp parallel for num_threads(threads) schedule(guided)
  for (Int task = 0; task < ceil_div(rows, height) * groups; ++task) {
    const Int top = task / groups * height, count = std::min(height, rows - top), left = task % groups * PANELS_PER_TASK;
    const Int stride = ceil_div(64, ceil_div(count, TILE_ROWS));
    for (Int panel = left; panel < std::min(panels, left + PANELS_PER_TASK); ++panel) {
      const char* next = static_cast<const char*>(weights) + (panel + 1) % panels * panel_bytes;
      for_tiles(count, [&](Int first, auto tile_rows) {
        tile(top + first, tile_rows, panel, [&] { __builtin_prefetch(next += stride, 0, 2); });
      });
    }
  }
}

// x is (rows, depth), and weights are (width / PANEL, depth, PANEL).
extern "C" void linear(Int threads, const float* x, const float* weights, const float* bias, const float* residual,
                       float* y, Int rows, Int depth, Int width, Int activate) {
  const Output output{y, bias, residual, width, activate != 0};
  for_panels(threads, rows, depth * sizeof(float), weights, width / PANEL, [=](Int row, auto count, Int panel, auto prefetch) {
    Vec sums[count][2];
    product(x + row * depth, depth, 1, weights + panel * depth * PANEL, PANEL, depth, sums, prefetch);
    for (int r = 0; r < count; ++r)
      for (int v = 0; v < 2; ++v) output.put(row + r, panel * PANEL + v * LANES, sums[r][v]);
  });
}
