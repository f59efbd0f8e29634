// Layer norm and GELU. Each backward pass also gives the forward result again, so that it need not be kept.
// Widths are multiples of LANES.
#include "vectors.h"

constexpr Int ROWS_PER_PARTIAL = 64;  // fixed, so that gradients do not depend on the number of threads

extern "C" void norm(Int threads, const float* x, const float* gain, const float* bias, float* y, Int rows, Int width,
                     double eps) {
#pragma omp parallel for num_threads(threads)
  for (Int row = 0; row < rows; ++row) {
    const Int at = row * width;
    const auto [mean, inverse] = moments(x + at, width, eps);
    for (Int c = 0; c < width; c += LANES) store(y + at + c, (load(x + at + c) - mean) * inverse * load(gain + c) + load(bias + c));
  }
}

// The mean of each row and then of each column of the standardised x, which is never written.
// x is (batch, H, W, channels), and `means` is zeroed (batch, H + W, channels).
extern "C" void standardised_means(Int threads, const float* x, float* means, Int batch, Int height, Int width,
                                   Int channels, double eps) {
  std::vector<Moments> found(batch * height * width);
  const auto add = [&](Int cell, float share, float* mean) {
    const float factor = found[cell].inverse_deviation * share;
    for (Int c = 0; c < channels; c += LANES)
      store(mean + c, load(mean + c) + (load(x + cell * channels + c) - found[cell].mean) * factor);
  };
#pragma omp parallel num_threads(threads)
  {
#pragma omp for collapse(2)
    for (Int image = 0; image < batch; ++image)
      for (Int i = 0; i < height; ++i)
        for (Int j = 0, cell = (image * height + i) * width; j < width; ++j, ++cell) {
          found[cell] = moments(x + cell * channels, channels, eps);
          add(cell, 1.f / width, means + (image * (height + width) + i) * channels);
        }
#pragma omp for collapse(2)
    for (Int image = 0; image < batch; ++image)
      for (Int j = 0; j < width; ++j)
        for (Int i = 0; i < height; ++i)
          add((image * height + i) * width + j, 1.f / height, means + (image * (height + width) + height + j) * channels);
  }
}

// `grad` comes in as y's gradient and leaves as x's. `partials` is zeroed (rows / ROWS_PER_PARTIAL, 2, width).
extern "C" void norm_backward(Int threads, const float* x, const float* gain, const float* bias, float* grad, float* y,
                              float* partials, Int rows, Int width, double eps) {
#pragma omp parallel for num_threads(threads)
  for (Int part = 0; part < ceil_div(rows, ROWS_PER_PARTIAL); ++part) {
    float *gain_grad = partials + part * 2 * width, *bias_grad = gain_grad + width;
    for (Int row = part * ROWS_PER_PARTIAL; row < std::min(rows, (part + 1) * ROWS_PER_PARTIAL); ++row) {
      const Int at = row * width;
      const auto [mean, inverse] = moments(x + at, width, eps);
      Vec total = {}, along = {};
      for (Int c = 0; c < width; c += LANES) {
        const Vec unit = (load(x + at + c) - mean) * inverse, g = load(grad + at + c), scale = load(gain + c);
        store(y + at + c, unit * scale + load(bias + c));
        store(gain_grad + c, load(gain_grad + c) + g * unit);
        store(bias_grad + c, load(bias_grad + c) + g);
        total += g * scale;
        along += g * scale * unit;
      }
      const float shift = sum(total) / width, tilt = sum(along) / width * inverse;
      for (Int c = 0; c < width; c += LANES)
        store(grad + at + c, (load(grad + at + c) * load(gain + c) - shift - (load(x + at + c) - mean) * tilt) * inverse);
    }
  }
}

extern "C" void activate(Int threads, const float* x, float* y, Int count) {
#pragma omp parallel for num_threads(threads)
  for (Int at = 0; at < count; at += LANES) store(y + at, gelu(load(x + at)).value);
}

// `grad` comes in as y's gradient and leaves as x's.
extern "C" void activate_backward(Int threads, const float* x, float* grad, float* y, Int count) {
#pragma omp parallel for num_threads(threads)
  for (Int at = 0; at < count; at += LANES) {
    const auto [value, slope] = gelu(load(x + at));
    store(y + at, value);
    store(grad + at, load(grad + at) * slope);
  }
}
