// Coupled attention directly on (batch, H, W, heads, D) grids, with no transposing copy. D is a multiple of LANES.
#include "block.h"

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
#pragma omp parallel for num_threads(threads) collapse(2) schedule(guided) firstprivate(from, to)
  for (Int image = 0; image < batch; ++image)
    for (Int line = 0; line < from.count; ++line) {
      const float* source = x + image * height * width * x_cell + line * from.between;
      float* target = y + image * height * width * y_cell + line * to.between;
      for (Int head = 0; head < heads; ++head)
        for_vectors<2>(dim, [&](Int channel, auto vecs) {
          const float* map = maps + (image * heads + head) * length * length;
          const Int c = head * dim + channel;
          for_tiles(length, [&](Int first, auto rows) {
            Vec sums[decltype(rows)::value][decltype(vecs)::value];
            product(map + first * map_row, map_row, map_step, source + c, from.along, length, sums);
            const float* ahead = source + from.between + first * from.along + c;
            float* out = target + first * to.along + c;
            for (int r = 0; r < rows; ++r, ahead += from.along, out += to.along) {
              // A line's cells are too far apart for the processor to see the next line coming.
              __builtin_prefetch(ahead, 0, 2), __builtin_prefetch(out + to.between, 1, 2);
              for (int v = 0; v < vecs; ++v) store(out + v * LANES, sums[r][v]);
            }
          });
        });
    }
}

// One head's map[i, m] += the sum over lines and `dim` channels of a[i] * b[m]. `dim` is 1, or a multiple of LANES.
// The next call will probably read `next` floats further on.
static void correlate_head(const float* a, const float* b, const Lines& lines, Int dim, Int next, float* map) {
  constexpr Int BLOCK = 256, ROWS = 3, COLUMNS = 4;
  const Int length = lines.length, padded = ceil_div(length, ROWS * COLUMNS) * ROWS * COLUMNS;
  const Int lines_at_once = std::max<Int>(1, BLOCK / dim), pitch = lines_at_once * dim + LANES;
  // A few lines at a time are gathered, so that the products below run from the cache.
  float *left = scratch<float>(2 * padded * pitch), *right = left + padded * pitch;
  for (Int i = length; i < padded; ++i) std::fill_n(left + i * pitch, pitch, 0), std::fill_n(right + i * pitch, pitch, 0);
  for (Int first = 0; first < lines.count; first += lines_at_once) {
    const Int depth = std::min(lines_at_once, lines.count - first) * dim;
    const Int ahead = first + lines_at_once < lines.count ? lines_at_once * lines.between : next - first * lines.between;
    for (Int i = 0; i < length; ++i) {
      for (Int k = i * pitch, at = first * lines.between + i * lines.along; k < i * pitch + depth; k += dim, at += lines.between) {
        if (dim == 1) left[k] = a[at], right[k] = b[at];
        for (Int c = 0; c + LANES <= dim; c += LANES) {
          __builtin_prefetch(a + at + c + ahead, 0, 2), __builtin_prefetch(b + at + c + ahead, 0, 2);
          store(left + k + c, load(a + at + c)), store(right + k + c, load(b + at + c));
        }
      }
      store(left + i * pitch + depth, Vec{}), store(right + i * pitch + depth, Vec{});  // fills the last vector
    }
    for (Int i = 0; i < length; i += ROWS)
      for (Int m = 0; m < length; m += COLUMNS) {
        Vec sums[ROWS][COLUMNS] = {};
        for (Int k = 0; k < depth; k += LANES)
          for (Int r = 0; r < ROWS; ++r)
            for (Int c = 0; c < COLUMNS; ++c) sums[r][c] += load(left + (i + r) * pitch + k) * load(right + (m + c) * pitch + k);
#pragma GCC unroll 3
        for (Int r = 0; r < ROWS; ++r) {
          const Vec halves = _mm256_hadd_ps(_mm256_hadd_ps(sums[r][0], sums[r][1]), _mm256_hadd_ps(sums[r][2], sums[r][3]));
          const __m128 four = _mm256_castps256_ps128(halves) + _mm256_extractf128_ps(halves, 1);
          for (Int c = 0; c < COLUMNS && i + r < length && m + c < length; ++c) map[(i + r) * length + m + c] += four[c];
        }
      }
  }
}

// The scores of `concat`, and the gradient of `mix` with respect to its maps. `maps` is zeroed.
extern "C" void correlate(Int threads, const float* a, const float* b, float* maps, Int batch, Int height, Int width,
                          Int heads, Int dim, Int cell, Int vertical) {
  const Lines lines(height, width, cell, vertical);
  const auto start = [&](Int task) { return task / heads * height * width * cell + task % heads * dim; };
#pragma omp parallel for num_threads(threads) schedule(guided)
  for (Int task = 0; task < batch * heads; ++task)
    correlate_head(a + start(task), b + start(task), lines, dim, start(task + 1) - start(task), maps + task * lines.length * lines.length);
}

// Turns one head's scores into its map. `table` is the head's offset bias, or null.
static void to_map(float* map, Int length, float scale, const float* table, Int radius) {
  const Int padded = ceil_div(length, LANES) * LANES;
  float *scores = scratch<float>(TILE_ROWS * padded + 2 * length), *bias = scores + TILE_ROWS * padded + length;
  for (Int offset = 1 - length; offset < length; ++offset) bias[offset] = table ? table[radius + std::clamp(offset, -radius, radius)] : 0;
  for_tiles(length, [&](Int first, auto rows) {
    constexpr int N = decltype(rows)::value;
    for (Int n = 0, i = first; n < N; ++n, ++i) {
      store(scores + (n + 1) * padded - LANES, splat(-INFINITY));
      for (Int m = 0; m < length; ++m) scores[n * padded + m] = scale * map[i * length + m] + bias[m - i];
    }
    softmax<N>(scores, padded, padded);
    for (Int n = 0; n < N; ++n) std::copy_n(scores + n * padded, length, map + (first + n) * length);
  });
}

// Both maps, with no backward pass; they come zeroed. Under MEAN, `qk` is the line means of q and k:
// (batch, H + W, 2, heads, D). Otherwise it is all of qkv.
void coupled_maps(Int threads, const Attention& attn, const float* qk, float* rows, float* columns) {
  const Int height = attn.height, width = attn.width, heads = attn.heads, cells = attn.cells(), channels = attn.channels();
  std::vector<float> pooled(attn.kind == POOL ? 2 * attn.batch * heads * cells : 0);
  if (attn.kind == POOL) pool(threads, qk, pooled.data(), nullptr, attn.batch, cells, heads, attn.dim);
#pragma omp parallel for num_threads(threads) schedule(guided)
  for (Int task = 0; task < 2 * attn.batch * heads; ++task) {
    const Int axis = task % 2, head = task / 2 % heads, image = task / 2 / heads, length = axis ? width : height;
    float* map = (axis ? columns : rows) + task / 2 * length * length;
    if (attn.kind == POOL) {
      const float* q = &pooled[task / 2 * cells];
      correlate_head(q, q + pooled.size() / 2, Lines(height, width, 1, !axis), 1, 0, map);
    } else if (attn.kind == CONCAT) {
      const float* q = qk + image * cells * 3 * channels + head * attn.dim;
      correlate_head(q, q + channels, Lines(height, width, 3 * channels, !axis), attn.dim, 0, map);
    } else {
      const float* q = qk + (image * (height + width) + axis * height) * 2 * channels + head * attn.dim;
      correlate_head(q, q + channels, Lines(length, 1, 2 * channels, true), attn.dim, 0, map);
    }
    const float scale = (axis ? attn.column_scale : attn.row_scale) * (attn.gain ? attn.gain[head] : 1);
    to_map(map, length, scale, attn.gain ? attn.tables[axis] + head * (2 * attn.radius + 1) : nullptr, attn.radius);
  }
}
