// Pillow's bilinear and bicubic resize of 8-bit pixels, with the same bits, for only the part that a crop keeps.
#include "vectors.h"

namespace {

constexpr int PRECISION = 22;  // bits of a weight's fraction, as in Pillow
constexpr Int LINES = 4;       // resampled together, so that they fill 16 bytes of the transposed result
using Pixel = uint32_t;        // red, green, blue and one unused byte

double bilinear(double x) { return x < 1 ? 1 - x : 0; }
double bicubic(double x) { return x < 1 ? (1.5 * x - 2.5) * x * x + 1 : x < 2 ? (((x - 5) * x + 8) * x - 4) * -0.5 : 0; }

// Along one axis, the old pixels and the weights that make each of the new pixels `first` to `first + count`.
struct Filter {
  std::vector<Int> starts, lengths;
  std::vector<int32_t> weights;
  Int taps;  // the room for each new pixel in `weights`

  Filter(Int old_length, Int new_length, Int first, Int count, bool cubic) {
    const double scale = double(old_length) / new_length, stretch = std::max(scale, 1.0);
    const double support = (cubic ? 2 : 1) * stretch;
    taps = 2 * Int(std::ceil(support)) + 2;
    weights.resize(count * taps);
    std::vector<double> exact(taps);
    for (Int i = 0; i < count; ++i) {
      const double centre = (first + i + 0.5) * scale;
      const Int start = std::max<Int>(centre - support + 0.5, 0);
      const Int length = std::min<Int>(centre + support + 0.5, old_length) - start;
      double total = 0;
      for (Int t = 0; t < length; ++t) {
        const double distance = std::abs((start + t - centre + 0.5) * (1 / stretch));
        total += exact[t] = cubic ? bicubic(distance) : bilinear(distance);
      }
      for (Int t = 0; t < length; ++t) weights[i * taps + t] = std::lround(exact[t] / total * (1 << PRECISION));
      starts.push_back(start);
      lengths.push_back(length);
    }
  }
};

// Resample each of `lines` lines, which hold the old pixels from `offset` on, into a column of `to`.
void resample(const Filter& filter, const Pixel* from, Int lines, Int stride, Int offset, Pixel* to) {
  for (Int line = 0; line < lines; line += LINES) {
    const Pixel* rows[LINES];
    for (Int r = 0; r < LINES; ++r) rows[r] = from + std::min(line + r, lines - 1) * stride;
    for (size_t i = 0; i < filter.starts.size(); ++i) {
      const Int start = filter.starts[i] - offset, length = filter.lengths[i];
      __m256i sums[LINES] = {};  // each half has one pixel's channels: of the even taps, and of the odd ones
      const auto add_taps = [&](Int t, auto load_pixels) {
        const __m256i two = _mm256_castsi128_si256(_mm_loadu_si64(&filter.weights[i * filter.taps + t]));
        const __m256i weights = _mm256_permutevar8x32_epi32(two, _mm256_setr_epi32(0, 0, 0, 0, 1, 1, 1, 1));
        for (Int r = 0; r < LINES; ++r) {
          const __m256i pixels = _mm256_cvtepu8_epi32(load_pixels(rows[r] + start + t));
          sums[r] = _mm256_add_epi32(sums[r], _mm256_mullo_epi32(pixels, weights));
        }
      };
      for (Int t = 0; t + 1 < length; t += 2) add_taps(t, [](const Pixel* at) { return _mm_loadu_si64(at); });
      if (length % 2) add_taps(length - 1, [](const Pixel* at) { return _mm_cvtsi32_si128(*at); });

      const auto level = [&](Int r) {
        const __m128i sum = _mm_add_epi32(_mm256_castsi256_si128(sums[r]), _mm256_extracti128_si256(sums[r], 1));
        return _mm_srai_epi32(_mm_add_epi32(sum, _mm_set1_epi32(1 << (PRECISION - 1))), PRECISION);
      };
      const __m128i bytes = _mm_packus_epi16(_mm_packs_epi32(level(0), level(1)), _mm_packs_epi32(level(2), level(3)));
      if (line + LINES <= lines) std::memcpy(to + i * lines + line, &bytes, sizeof bytes);
      else std::memcpy(to + i * lines + line, &bytes, (lines - line) * sizeof(Pixel));
    }
  }
}

}  // namespace

// `kept` is the (kept_height, kept_width) part at (top, left) of the resized picture. It runs on the caller's thread.
extern "C" void resize_and_crop(Int, const Pixel* picture, Pixel* kept, Int width, Int height, Int new_width,
                                Int new_height, Int left, Int top, Int kept_width, Int kept_height, Int cubic) {
  const Filter across(width, new_width, left, kept_width, cubic), down(height, new_height, top, kept_height, cubic);
  const Int first_row = down.starts.front(), rows = down.starts.back() + down.lengths.back() - first_row;
  std::vector<Pixel> columns(kept_width * rows);
  resample(across, picture + first_row * width, rows, width, 0, columns.data());
  resample(down, columns.data(), kept_width, rows, first_row, kept);
}
