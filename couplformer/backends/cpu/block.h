// What `block.cpp` puts together. Python fills the two structs from tuples, so each field has eight bytes.
#pragma once
#include "vectors.h"

// A weight has 1, 2 or 4 bytes: int8, bf16 or float32. Only int8 has `scales` and `totals`.
struct Layer {
  const void* weights;
  Int weight_bytes;
  const float *scales, *totals, *bias;
  Int depth, width, activate;
  double eps;  // of the layer norm before it; negative for none
};

enum Kind : Int { POOL, CONCAT, MEAN, FULL };

struct Attention {
  Kind kind;
  Int batch, height, width, heads, dim;  // `dim` is a head's, and a multiple of LANES
  double row_scale, column_scale;
  // The offset bias, or null: a gain and two (heads, 2 * radius + 1) tables. FULL has one table, which is square.
  Int radius;
  const float *gain, *tables[2];
  // The convolution of v, or null: (channels, side, side), where `side` is 3, 5 or 7.
  Int side;
  const float* taps;

  Int channels() const { return heads * dim; }
  Int cells() const { return height * width; }
};

extern "C" {
void linear(Int threads, const Layer& layer, const float* x, const float* residual, float* y, Int rows);
void standardised_means(Int threads, const float* x, float* means, Int batch, Int height, Int width, Int channels, double eps);
void mix(Int threads, const float* maps, const float* x, float* y, Int batch, Int height, Int width, Int heads, Int dim,
         Int x_cell, Int vertical, Int transposed);
}
void coupled_maps(Int threads, const Attention& attn, const float* qk, float* rows, float* columns);
void full_attention(Int threads, const Attention& attn, const float* qkv, float* y);
void add_value_conv(Int threads, const Attention& attn, const float* v, Int cell, float* y);
