// Whole blocks in one call, for inference without padding. Between two calls Python runs on one thread, and from
// cold caches: with a call for each step, that takes a tenth of the time of one image.
#include "block.h"

// `qk` is as `coupled_maps` takes it, and the cells of v lie `cell` floats apart. `spare` is as large as y.
static void coupled_attention(Int threads, const Attention& attn, const float* qk, const float* v, Int cell, float* spare,
                              float* y) {
  const Int batch = attn.batch, height = attn.height, width = attn.width, heads = attn.heads;
  std::vector<float> rows(batch * heads * height * height), columns(batch * heads * width * width);
  coupled_maps(threads, attn, qk, rows.data(), columns.data());
  mix(threads, rows.data(), v, spare, batch, height, width, heads, attn.dim, cell, true, false);
  mix(threads, columns.data(), spare, y, batch, height, width, heads, attn.dim, attn.channels(), false, false);
  if (attn.taps) add_value_conv(threads, attn, v, cell, y);
}

// Attention of any kind but MEAN, up to its last projection. qkv is (batch, H, W, 3, heads, D).
extern "C" void attend(Int threads, const Attention& attn, const float* qkv, float* spare, float* y) {
  if (attn.kind == FULL)
    full_attention(threads, attn, qkv, y);
  else
    coupled_attention(threads, attn, qkv, qkv + 2 * attn.channels(), 3 * attn.channels(), spare, y);
}

// Under MEAN, `qkv` gives v alone, and `qk` takes the line means. Otherwise `qk` is not read.
struct Block {
  Attention attn;
  Layer qkv, qk, proj, fc1, fc2;
};

// y may be x. For each cell, `work` has room for the channels, and then for fc1's outputs, or for qkv's and the channels.
static void run_block(Int threads, const Block& block, const float* x, float* work, float* y) {
  const Attention& attn = block.attn;
  const Int cells = attn.batch * attn.cells(), channels = attn.channels();
  float *mixed = work, *wide = work + cells * channels, *spare = wide + cells * block.qkv.width;
  linear(threads, block.qkv, x, nullptr, wide, cells);
  if (attn.kind == MEAN) {
    const Int lines = attn.batch * (attn.height + attn.width);
    std::vector<float> means(lines * channels), qk(lines * 2 * channels);
    standardised_means(threads, x, means.data(), attn.batch, attn.height, attn.width, channels, block.qkv.eps);
    linear(threads, block.qk, means.data(), nullptr, qk.data(), lines);
    coupled_attention(threads, attn, qk.data(), wide, channels, spare, mixed);
  } else {
    attend(threads, attn, wide, spare, mixed);
  }
  linear(threads, block.proj, mixed, x, y, cells);
  linear(threads, block.fc1, y, nullptr, wide, cells);
  linear(threads, block.fc2, wide, y, y, cells);
}

extern "C" void run_blocks(Int threads, const Block* blocks, Int count, const float* x, float* work, float* y) {
  for (Int number = 0; number < count; ++number) run_block(threads, blocks[number], number ? y : x, work, y);
}
