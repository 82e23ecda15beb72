// The interface of the matmul micro-kernels. Each file beside this one has those of one instruction set.
//
// A micro-kernel multiplies a tile of a few quantized rows with a panel of 16 output channels. Integer sums are exact,
// so every kernel gives the bits of scalar.c, whichever way it adds them.
#ifndef LITERT_EXECUTOR_MATMUL_H_
#define LITERT_EXECUTOR_MATMUL_H_

#include <stdint.h>

#include "tensor.h"

enum {
  PANEL = 16,         // output channels
  STEP_BYTES = 16,    // of one channel's weights in a step of the inner loop: 16 inputs at 8 bits, 32 at 4, 64 at 2
  PLANES = 4,         // a step's weights are one cache line in each plane
  WEIGHT_BLOCK = 32,  // inputs whose weights share a scale: two steps at 8 bits, and one at 4
  MAX_TILE_ROWS = 8,
  MAX_QUANTIZED = INT16_MAX - 128,  // of a 16-bit input: it splits into two signed bytes, and a weight can be added
};

// A step of one row, for int8 weights. The row has one scale, at which its whole sum fits in 32 bits.
typedef union {
  int16_t values[STEP_BYTES];
  struct {
    int8_t high[8], low[8];  // a value is 256 * high + low
  } halves[2];
} Int8Inputs;

// A step of one row, for int4 weights: a block of 32 inputs, quantized to 8 bits.
// Byte i of a channel's weights has the weight of evens[i] in its low half, and that of odds[i] in its high half.
typedef struct {
  _Alignas(16) int8_t evens[STEP_BYTES];
  int8_t odds[STEP_BYTES];
  float scale;
  int32_t offset;           // -8 times the sum of the inputs, for a kernel that adds 8 to each weight
  int16_t half_offsets[2];  // half of that, twice
} Int4Inputs;

// Int2 weights run in the kernel for int4, as two blocks a step. Each half of a byte has the first block's weight in
// its low two bits, and the second's in its high two. In the high two, a weight is an int4 of four times its value.
static inline int blocks_in_step(int bits) { return bits == 2 ? 2 : 1; }

// One call's operands.
//
// The 256 bytes of a step's weights are [STEP_BYTES / group, PANEL, group], cut into one line for each plane. The
// planes lie far apart, since a core reads four streams of memory about half again as fast as one.
typedef struct {
  int rows, steps, bits;
  int block_steps;               // at 8 bits. A matrix without blocks is one block, whose scales are 1.
  const void *inputs;            // Int8Inputs [steps, rows], or Int4Inputs [blocks, rows]
  const char *weights;           // line p of step s is at weights + p * plane_bytes + s * LINE
  size_t plane_bytes;
  const uint16_t *block_scales;  // float16 [blocks, PANEL]
  const int32_t *row_terms;      // [rows], from the kernel's `prepare_row`
  const int32_t *channel_terms;  // [PANEL], from its `channel_term`
  Ahead ahead;                   // in plane 0. The kernel calls `fetch_step` in each step, and stores it back.
} Tile;

typedef struct {
  int max_rows;  // of a tile
  int group;     // how many of a channel's bytes stay adjacent: 1, 2, 4 or 8
  uint8_t flip;  // is xored into each byte of weights. 0x88 adds 8 to both int4 weights, which makes them unsigned.

  // A result starts at 0, and each block in turn makes it fma(the block's integer sum as a float, scale, result).
  // The scale is the block's at 8 bits, and the block's times the inputs' at 4.
  void (*multiply)(Tile *tile, float (*results)[PANEL]);

  // These two are optional, and for 8 bits. The first may rearrange a row, whose steps are `stride` apart.
  int32_t (*prepare_row)(Int8Inputs *row, int steps, int stride);
  int32_t (*channel_term)(const int8_t *weights, int count);
} MicroKernel;

typedef struct {
  MicroKernel int8, int4;
  MicroKernel int8_blocks;  // the same as `int8`, where that reads `block_steps` and `block_scales`
} MatmulKernels;

extern const MatmulKernels matmul_scalar;
extern const MatmulKernels matmul_avx2, matmul_avx_vnni, matmul_avx512, matmul_avx512_vnni;
extern const MatmulKernels matmul_neon, matmul_neon_dot, matmul_neon_i8mm;

// Prefetches the weights of a later step.
ALWAYS_INLINE void fetch_step(Ahead *ahead, size_t plane_bytes) {
  UNROLLED for (int plane = 1; plane < PLANES; plane++) __builtin_prefetch(ahead->address + plane * plane_bytes);
  fetch(ahead);
}

// Calls `kernel(tile, results, rows)` with the tile's rows as a constant, so that its sums stay in registers.
#define WITH_CONSTANT_ROWS(kernel, max_rows, tile, results) \
  UNROLLED for (int rows = 1; rows <= (max_rows); rows++) { \
    if (rows == (tile)->rows) kernel(tile, results, rows);  \
  }

// The same for `kernel(tile, results, rows, bits)`, with weights of 2 or 4 bits.
#define WITH_CONSTANT_ROWS_AND_BITS(kernel, max_rows, tile, results)               \
  UNROLLED for (int rows = 1; rows <= (max_rows); rows++) {                        \
    if (rows == (tile)->rows && (tile)->bits == 4) kernel(tile, results, rows, 4); \
    if (rows == (tile)->rows && (tile)->bits == 2) kernel(tile, results, rows, 2); \
  }

#endif
