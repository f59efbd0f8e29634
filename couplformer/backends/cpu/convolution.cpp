// The 3x3 convolutions of the pooled stems, with the 2x2 max pooling after them. A window is 2x2 cells of a grid.
// Grids are (batch, H, W, channels) with even sides, and channels are multiples of LANES. A pooled grid comes with
// `places`: for each of its numbers, the cell of the window (0 to 3, row by row) that it was taken from.
#include "vectors.h"

constexpr Int POINTS = 16, WINDOWS_AT_ONCE = 4 * TILE_ROWS;

// Winograd's transform of the 4x4 cells around a window. With `places`, x is pooled, and its other cells are zero.
INLINE void transform_window(const float* x, const uint8_t* places, Int window, Int height, Int width, Int depth,
                             float* points, Int pitch) {
  const Int across = width / 2, top = window / across * 2, left = window % across * 2;  // `top` counts through the batch
  const bool has_row[] = {top % height > 0, true, true, top % height + 2 < height};
  const bool has_column[] = {left > 0, true, true, left + 2 < width};
  constexpr int N = 4;
  for (Int c = 0; c < depth; c += LANES) {
    Vec rows[N][N];
    EACH(i) {
      Vec d[N] = {};
      EACH(j) {
        if (!has_row[i] || !has_column[j]) continue;
        if (!places) {
          d[j] = load(x + ((top + i - 1) * width + left + j - 1) * depth + c);
          continue;
        }
        const Int at = (window + ((i + 1) / 2 - 1) * across + (j + 1) / 2 - 1) * depth + c;
        const __m256i place = _mm256_cvtepu8_epi32(_mm_loadu_si64(places + at));
        d[j] = _mm256_and_ps(load(x + at), (Vec)_mm256_cmpeq_epi32(place, _mm256_set1_epi32((i + 1) % 2 * 2 + (j + 1) % 2)));
      }
      rows[i][0] = d[0] - d[2], rows[i][1] = d[1] + d[2], rows[i][2] = d[2] - d[1], rows[i][3] = d[1] - d[3];
    }
    EACH(j) {
      const Vec column[] = {rows[0][j] - rows[2][j], rows[1][j] + rows[2][j], rows[2][j] - rows[1][j], rows[1][j] - rows[3][j]};
      EACH(i) store(points + (i * N + j) * pitch + c, column[i]);
    }
  }
}

// The inverse transform: a window's four cells.
INLINE void window_cells(const Vec (&points)[POINTS], Vec (&cells)[4]) {
  constexpr int N = 4;
  Vec rows[2][N];
  EACH(j) rows[0][j] = points[j] + points[4 + j] + points[8 + j], rows[1][j] = points[4 + j] - points[8 + j] - points[12 + j];
  for (int i = 0; i < 2; ++i)
    cells[2 * i] = rows[i][0] + rows[i][1] + rows[i][2], cells[2 * i + 1] = rows[i][1] - rows[i][2] - rows[i][3];
}

INLINE void store_largest(const Vec (&cells)[4], float* y, uint8_t* places) {
  Vec top = cells[0], place = {};
  for (int n = 1; n < 4; ++n) {
    const auto wins = cells[n] > top || cells[n] != cells[n];  // as in PyTorch, a NaN wins
    top = wins ? cells[n] : top, place = wins ? splat(n) : place;
  }
  store(y, top);
  const __m256i numbers = _mm256_cvtps_epi32(place);
  const __m128i words = _mm_packs_epi32(_mm256_castsi256_si128(numbers), _mm256_extracti128_si256(numbers, 1));
  _mm_storeu_si64(places, _mm_packus_epi16(words, words));
}

// Winograd's F(2x2, 3x3), which takes 16 products for a window in place of 36. `weights` are transformed already:
// (POINTS, depth, channels). With `x_places`, x is pooled; with `y_places`, y is. The sides are those before pooling.
extern "C" void convolve(Int threads, const float* x, const uint8_t* x_places, const float* weights, float* y,
                         uint8_t* y_places, Int batch, Int height, Int width, Int depth, Int channels) {
  const Int across = width / 2, windows = batch * height / 2 * across;
  const Int pitch = WINDOWS_AT_ONCE * depth + 2 * LANES;  // the points then fall into different sets of the cache
#pragma omp parallel for num_threads(threads) schedule(guided)
  for (Int first = 0; first < windows; first += WINDOWS_AT_ONCE) {
    const Int count = std::min(WINDOWS_AT_ONCE, windows - first);
    float* points = scratch<float>(POINTS * pitch);
    Int corners[WINDOWS_AT_ONCE];
    for (Int n = 0, window = first; n < count; ++n, ++window) {
      transform_window(x, x_places, window, height, width, depth, points + n * depth, pitch);
      corners[n] = (y_places ? window : window / across * 2 * width + window % across * 2) * channels;
    }
    for_vectors<2>(channels, [&](Int c, auto vecs) {
      Vec products[WINDOWS_AT_ONCE][decltype(vecs)::value][POINTS];
      for (Int point = 0; point < POINTS; ++point)
        for_tiles(count, [&](Int top, auto rows) {
          Vec sums[decltype(rows)::value][decltype(vecs)::value];
          product(points + point * pitch + top * depth, depth, 1, weights + point * depth * channels + c, channels, depth, sums);
          for (int r = 0; r < rows; ++r)
            for (int v = 0; v < vecs; ++v) products[top + r][v][point] = sums[r][v];
        });
      for (Int n = 0; n < count; ++n)
        for (int v = 0; v < vecs; ++v) {
          const Int at = corners[n] + c + v * LANES;
          Vec cells[4];
          window_cells(products[n][v], cells);
          if (y_places)
            store_largest(cells, y + at, y_places + at);
          else
            for (int cell = 0; cell < 4; ++cell) store(y + at + (cell / 2 * width + cell % 2) * channels, cells[cell]);
        }
    });
  }
}

constexpr Int PATCH = 8, PATCH_CELLS = 2 * PATCH + 2;  // a patch's side: in windows, and in cells with their border

// The weight's gradient from the pooled grid's. Only one cell of a window has a gradient, so this takes a quarter of
// the products. `partials` is zeroed (threads, depth / LANES, channels, 3, 3, LANES).
extern "C" void pooled_weight_gradient(Int threads, const float* x, const float* grad, const uint8_t* places,
                                       float* partials, Int batch, Int height, Int width, Int depth, Int channels) {
  const Int down = ceil_div(height, 2 * PATCH), across = ceil_div(width, 2 * PATCH), patches = batch * down * across;
  struct Term {
    float grad;
    int32_t offset;  // of the first of its 3x3 cells
  };
  constexpr Int TERMS_PITCH = PATCH * PATCH + LANES;
#pragma omp parallel for num_threads(threads)
  for (Int part = 0; part < threads; ++part)
    for (Int patch = patches * part / threads; patch < patches * (part + 1) / threads; ++patch) {
      const Int image = patch / across / down, top = patch / across % down * 2 * PATCH, left = patch % across * 2 * PATCH;
      const Int rows = std::min(2 * PATCH, height - top), columns = std::min(2 * PATCH, width - left);
      Term* terms = scratch<Term>(channels * TERMS_PITCH);
      Int count = 0;
      for (Int i = 0; i < rows; i += 2)
        for (Int j = 0; j < columns; j += 2, ++count) {
          const Int at = ((image * height + top + i) / 2 * (width / 2) + (left + j) / 2) * channels;
          for (Int o = 0; o < channels; ++o) {
            const Int place = places[at + o], cell = (i + place / 2) * PATCH_CELLS + j + place % 2;
            terms[o * TERMS_PITCH + count] = {grad[at + o], int32_t(cell * LANES)};
          }
        }
      float* target = partials + part * depth * channels * 9;
      for (Int c = 0; c < depth; c += LANES) {
        alignas(64) float cells[PATCH_CELLS * PATCH_CELLS * LANES];
        for (Int i = top - 1; i <= top + rows; ++i)
          for (Int j = left - 1; j <= left + columns; ++j) {
            const bool is_inside = i >= 0 && i < height && j >= 0 && j < width;
            const Vec value = is_inside ? load(x + ((image * height + i) * width + j) * depth + c) : Vec{};
            store(cells + ((i - top + 1) * PATCH_CELLS + j - left + 1) * LANES, value);
          }
        for (Int o = 0; o < channels; ++o, target += 9 * LANES) {
          Vec sums[9] = {};
          for (Int n = 0; n < count; ++n) {
            const Term term = terms[o * TERMS_PITCH + n];
            for (int tap = 0; tap < 9; ++tap) sums[tap] += term.grad * load(cells + term.offset + (tap / 3 * PATCH_CELLS + tap % 3) * LANES);
          }
          for (int tap = 0; tap < 9; ++tap) store(target + tap * LANES, load(target + tap * LANES) + sums[tap]);
        }
      }
    }
}
