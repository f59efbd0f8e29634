// Products in bf16 on Intel's AMX registers. On a processor that has them, AVX-512 BF16 is slower than float32.
#pragma once
#include "products.h"

#ifdef USE_AMX
#include <sys/syscall.h>
#include <unistd.h>

// A register holds 16 rows of 64 bytes: 32 inputs of 16 rows of x, the same inputs of one panel, or 16 x 16 sums.
constexpr Int AMX_ROWS = 16, AMX_DEPTH = 32, AMX_ROW_BYTES = 64;
constexpr Int AMX_BLOCK = 2 * AMX_ROWS;  // four registers of sums make a square of rows by output channels

// Linux keeps the registers from a process until it asks for them.
INLINE bool amx_is_allowed() {
  constexpr long ARCH_REQ_XCOMP_PERM = 0x1023, XFEATURE_XTILEDATA = 18;
  static const bool allowed = syscall(SYS_arch_prctl, ARCH_REQ_XCOMP_PERM, XFEATURE_XTILEDATA) == 0;
  return allowed;
}

struct alignas(64) AmxShapes {
  uint8_t palette = 1, unused[15] = {};
  uint16_t row_bytes[16] = {64, 64, 64, 64, 64, 64, 64, 64};
  uint8_t rows[16] = {16, 16, 16, 16, 16, 16, 16, 16};
};

// In assembly, because g++'s intrinsics do not declare the memory that they read.
template <int To>
INLINE void amx_load(const uint16_t* from, Int row_bytes) {
  asm volatile("tileloadd (%0,%1), %%tmm%c2" : : "r"(from), "r"(row_bytes), "i"(To) : "memory");
}
template <int To, int Left, int Right>
INLINE void amx_add_product() { asm volatile("tdpbf16ps %%tmm%c0, %%tmm%c1, %%tmm%c2" : : "i"(Right), "i"(Left), "i"(To)); }
template <int From>
INLINE void amx_store(float* to) {
  asm volatile("tilestored %%tmm%c2, (%0,%1)" : : "r"(to), "r"(AMX_BLOCK * sizeof *to), "i"(From) : "memory");
}

// AMX_BLOCK rows by two panels.
INLINE void multiply_block(const uint16_t* rows, const uint16_t* first, const uint16_t* second, Int depth, float (&sums)[AMX_BLOCK][AMX_BLOCK]) {
  asm volatile("tilezero %tmm0; tilezero %tmm1; tilezero %tmm2; tilezero %tmm3");
  for (Int k = 0; k < depth; k += AMX_DEPTH) {
    amx_load<4>(rows + k, depth * sizeof *rows);
    amx_load<6>(first + k * PANEL, AMX_ROW_BYTES);
    amx_add_product<0, 4, 6>();
    amx_load<7>(second + k * PANEL, AMX_ROW_BYTES);
    amx_add_product<1, 4, 7>();
    amx_load<5>(rows + AMX_ROWS * depth + k, depth * sizeof *rows);
    amx_add_product<2, 5, 6>();
    amx_add_product<3, 5, 7>();
  }
  amx_store<0>(&sums[0][0]);
  amx_store<1>(&sums[0][PANEL]);
  amx_store<2>(&sums[AMX_ROWS][0]);
  amx_store<3>(&sums[AMX_ROWS][PANEL]);
}

// Like `run`, for a product whose `take_rows` leaves bf16 rows in `scratch`. Returns false if AMX cannot do it.
template <class Product>
INLINE bool run_on_amx(Int threads, Product shared, Int rows) {
  const Int depth = shared.depth, width = shared.output.width;
  if (depth % AMX_DEPTH != 0 || !amx_is_allowed()) return false;
  constexpr Int HEIGHT = 4 * AMX_BLOCK, TASK_WIDTH = PANELS_PER_TASK * PANEL;
  static_assert(TASK_WIDTH % AMX_BLOCK == 0);
  const Int groups = ceil_div(width, TASK_WIDTH);
#pragma omp parallel num_threads(threads)
  {
    static const AmxShapes shapes;
    asm volatile("ldtilecfg %0" : : "m"(shapes));
    scratch<uint16_t>(HEIGHT * depth);  // the last block reads past its rows, and those sums are not used
    Product product = shared;
    Int taken = -1;
#pragma omp for schedule(guided) nowait
    for (Int task = 0; task < ceil_div(rows, HEIGHT) * groups; ++task) {
      const Int top = task / groups * HEIGHT, count = std::min(HEIGHT, rows - top), start = task % groups * TASK_WIDTH;
      if (top != taken) product.take_rows(taken = top, count);
      for (Int left = start; left < std::min(width, start + TASK_WIDTH); left += AMX_BLOCK) {
        const Int columns = std::min(AMX_BLOCK, width - left);  // a lone last panel is multiplied twice
        const uint16_t* panels = shared.weights + left * depth;
        for (Int first = 0; first < count; first += AMX_BLOCK) {
          alignas(64) float sums[AMX_BLOCK][AMX_BLOCK];
          multiply_block(product.rows + first * depth, panels, panels + (columns - PANEL) * depth, depth, sums);
          for (Int r = 0; r < std::min(AMX_BLOCK, count - first); ++r)
            for (Int c = 0; c < columns; c += LANES) {
              Vec value[] = {load(sums[r] + c)};
              product.output.put(top + first + r, left + c, value);
            }
        }
      }
    }
    asm volatile("tilerelease");
  }
  return true;
}
#else
template <class Product>
INLINE bool run_on_amx(Int, Product, Int) { return false; }
#endif
