// Coupled attention directly on (batch, H, W, heads, D) grids, with no transposing copy. D is a multiple of LANES.
#include "vectors.h"

// The cells of a grid as lines that run along one axis. `cell` is the distance between two cells, in floats.
struct Lines {
  Int length, count, along, between;
  Lines(Int height, Int width, Int cell, bool vertical)
      : length(vertical ? height : width), count(vertical ? width : height),
        along(vertical ? width * cell : cell), between(vertical ? cell : width * cell) {}
};

// The largest channel of each head of q and k. qkv is (batch * cells, 3, heads, D); pooled is (2, batch, heads, cells).
// `where`, shaped like pooled, gets that channel's number unless it is null.
extern "C" void pool(Int threads, const float* qkv, float* pooled, uint8_t* where, Int batch, Int cells, Int heads,
                     Int dim) {
#pragma omp parallel for num_threads(threads) collapse(2)
  for (Int image = 0; image < batch; ++image)
    for (Int cell = 0; cell < cells; ++cell)
      for (Int part = 0; part < 2; ++part)
        for (Int head = 0; head < heads; ++head) {
          const float* channels = qkv + (((image * cells + cell) * 3 + part) * heads + head) * dim;
          const Int at = ((part * batch + image) * heads + head) * cells + cell;
          Vec top = load(channels);
          for (Int c = LANES; c < dim; c += LANES) top = _mm256_max_ps(top, load(channels + c));
          top = largest(top);
          pooled[at] = top[0];
          if (!where) continue;
          Int first = 0;
          for (Int c = dim - LANES; c >= 0; c -= LANES) {
            const int equal = _mm256_movemask_ps(_mm256_cmp_ps(load(channels + c), top, _CMP_EQ_OQ));
            first ^= (first ^ (c + __builtin_ctz(equal | 256))) & -Int(equal != 0);  // a branch here would be a coin toss
          }
          where[at] = first;
        }
}

// Assembles qkv's gradient from those of pooled and of v, which is (batch * cells, heads * D).
extern "C" void pool_backward(Int threads, const float* pooled, const uint8_t* where, const float* v, float* qkv,
                              Int batch, Int cells, Int heads, Int dim) {
  const Int width = heads * dim;
#pragma omp parallel for num_threads(threads) collapse(2)
  for (Int image = 0; image < batch; ++image)
    for (Int cell = 0; cell < cells; ++cell) {
      float* row = qkv + (image * cells + cell) * 3 * width;
      std::memset(row, 0, 2 * width * sizeof(float));
      std::memcpy(row + 2 * width, v + (image * cells + cell) * width, width * sizeof(float));
      for (Int part = 0; part < 2; ++part)
        for (Int head = 0; head < heads; ++head) {
          const Int at = ((part * batch + image) * heads + head) * cells + cell;
          row[part * width + head * dim + where[at]] = pooled[at];
        }
    }
}

// y[i] = sum over m of maps[i, m] * x[m] along every line; maps are (batch, heads, length, length).
extern "C" void mix(Int threads, const float* maps, const float* x, float* y, Int batch, Int height, Int width,
                    Int heads, Int dim, Int x_cell, Int vertical, Int transposed) {
  const Int y_cell = heads * dim;
  const Lines from(height, width, x_cell, vertical), to(height, width, y_cell, vertical);
  const Int length = from.length, map_row = transposed ? 1 : length, map_step = transposed ? length : 1;
#pragma omp parallel for num_threads(threads) collapse(2) schedule(guided)
  for (Int image = 0; image < batch; ++image)
    for (Int line = 0; line < from.count; ++line) {
      const float* source = x + image * height * width * x_cell + line * from.between;
      float* target = y + image * height * width * y_cell + line * to.between;
      const auto channels = [&](Int head, Int c, auto vecs) {
        const float* map = maps + (image * heads + head) * length * length;
        for_tiles(length, [&](Int first, auto rows) {
          Vec sums[decltype(rows)::value][decltype(vecs)::value];
          product(map + first * map_row, map_row, map_step, source + c, from.along, length, sums);
          for (int r = 0; r < rows; ++r) {
            // A line's cells are too far apart for the processor to see the next line coming.
            __builtin_prefetch(source + from.between + (first + r) * from.along + c, 0, 2);
            __builtin_prefetch(target + to.between + (first + r) * to.along + c, 1, 2);
            for (int v = 0; v < vecs; ++v) store(target + (first + r) * to.along + c + v * LANES, sums[r][v]);
          }
        });
      };
      for (Int head = 0; head < heads; ++head) {
        Int c = head * dim;
        for (; c + 2 * LANES <= (head + 1) * dim; c += 2 * LANES) channels(head, c, std::integral_constant<int, 2>());
        if (c < (head + 1) * dim) channels(head, c, std::integral_constant<int, 1>());
      }
    }
}

// maps[i, m] += the sum over lines and channels of a[i] * b[m]. These are the scores of `concat`, and the
// gradient of `mix` with respect to its maps.
extern "C" void correlate(Int threads, const float* a, const float* b, float* maps, Int batch, Int height, Int width,
                          Int heads, Int dim, Int cell, Int vertical) {
  constexpr Int BLOCK = 256, ROWS = 3, COLUMNS = 4;
  const Lines lines(height, width, cell, vertical);
  const Int length = lines.length, padded = ceil_div(length, ROWS * COLUMNS) * ROWS * COLUMNS;
  const Int lines_at_once = std::max<Int>(1, BLOCK / dim), pitch = lines_at_once * dim + LANES;
#pragma omp parallel num_threads(threads)
  {
    // A few lines of one head at a time, gathered so that the products below run from the cache.
    std::vector<float> left(padded * pitch), right(padded * pitch);
#pragma omp for schedule(dynamic)
    for (Int task = 0; task < batch * heads; ++task)
      for (Int first = 0; first < lines.count; first += lines_at_once) {
        const Int depth = std::min(lines_at_once, lines.count - first) * dim;
        const Int start = task / heads * height * width * cell + task % heads * dim + first * lines.between;
        for (Int i = 0; i < length; ++i)
          for (Int k = 0, at = start + i * lines.along; k < depth; k += dim, at += lines.between)
            for (Int c = 0; c < dim; c += LANES) {
              store(&left[i * pitch + k + c], load(a + at + c));
              store(&right[i * pitch + k + c], load(b + at + c));
            }
        for (Int i = 0; i < length; i += ROWS)
          for (Int m = 0; m < length; m += COLUMNS) {
            Vec sums[ROWS][COLUMNS] = {};
            for (Int k = 0; k < depth; k += LANES)
              for (Int r = 0; r < ROWS; ++r)
                for (Int c = 0; c < COLUMNS; ++c) sums[r][c] += load(&left[(i + r) * pitch + k]) * load(&right[(m + c) * pitch + k]);
            for (Int r = 0; r < ROWS; ++r) {
              const Vec halves = _mm256_hadd_ps(_mm256_hadd_ps(sums[r][0], sums[r][1]), _mm256_hadd_ps(sums[r][2], sums[r][3]));
              for (Int c = 0; c < COLUMNS && i + r < length && m + c < length; ++c)
                maps[(task * length + i + r) * length + m + c] += halves[c] + halves[c + COLUMNS];
            }
          }
      }
  }
}

// Both attention maps from pooled q and k, which are (batch, heads, H, W). There is no backward pass for this one.
// The offset bias is `gain` and two (heads, 2 * radius + 1) tables; without one, they are null.
extern "C" void pooled_maps(Int threads, const float* q, const float* k, const float* gain, const float* row_bias,
                            const float* column_bias, float* rows, float* columns, Int batch, Int heads, Int height,
                            Int width, Int radius, double row_scale, double column_scale) {
#pragma omp parallel num_threads(threads)
  {
    std::vector<float> keys, scores;
#pragma omp for schedule(guided) nowait
    for (Int task = 0; task < 2 * batch * heads; ++task) {
      const bool vertical = task % 2;
      const Lines lines(height, width, 1, vertical);
      const Int length = lines.length, padded = ceil_div(length, LANES) * LANES, start = task / 2 * height * width;
      keys.assign(lines.count * padded, 0), scores.resize(TILE_ROWS * padded);
      for (Int line = 0; line < lines.count; ++line)
        for (Int m = 0; m < length; ++m) keys[line * padded + m] = k[start + line * lines.between + m * lines.along];

      for_tiles(length, [&](Int first, auto tile_rows) {
        for (Int m = 0; m < padded; m += LANES) {
          Vec sums[tile_rows][1];
          product(q + start + first * lines.along, lines.along, lines.between, &keys[m], padded, lines.count, sums);
          for (int r = 0; r < tile_rows; ++r) store(&scores[r * padded + m], sums[r][0]);
        }
        for (int r = 0; r < tile_rows; ++r) {
          float* row = &scores[r * padded];
          float scale = vertical ? row_scale : column_scale;
          if (gain) {
            const Int head = task / 2 % heads;
            const float* centre = (vertical ? row_bias : column_bias) + head * (2 * radius + 1) + radius;
            for (Int m = 0; m < length; ++m)
              row[m] = gain[head] * scale * row[m] + centre[std::clamp(m - first - r, -radius, radius)];
            scale = 1;
          }
          std::fill(row + length, row + padded, -INFINITY);
          softmax(row, padded, scale);
          std::copy_n(row, length, (vertical ? rows : columns) + (task / 2 * length + first + r) * length);
        }
      });
    }
  }
}
