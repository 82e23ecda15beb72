// The micro-kernels for Arm cores with `sdot`, which adds four products of bytes to each lane.
#include "matmul/matmul.h"

#if defined(__aarch64__)
#include "matmul/neon_tiles.h"

#if defined(__ARM_FEATURE_DOTPROD)
#define TARGET
#elif defined(__clang__)
#define TARGET __attribute__((target("dotprod")))
#else
#define TARGET __attribute__((target("arch=armv8.2-a+dotprod")))
#endif

enum { INT8_ROWS = 3, INT4_ROWS = 4 };

// In assembly, since around the intrinsic GCC 12 to 15 copy the sums from register to register.
#define SDOT(lane) __asm__("sdot %0.4s, %1.16b, %2.4b[" #lane "]" : "+w"(sums) : "w"(weights), "w"(inputs))

// Adds the products of four channels' weights with the four bytes in one lane of `inputs`.
ALWAYS_INLINE TARGET int32x4_t add_quads(int32x4_t sums, int8x16_t weights, int8x16_t inputs, const int lane) {
  if (lane == 0) SDOT(0);
  if (lane == 1) SDOT(1);
  if (lane == 2) SDOT(2);
  if (lane == 3) SDOT(3);
  return sums;
}

// A line has four inputs for each channel. A row's high bytes and its low bytes have sums of their own.
ALWAYS_INLINE TARGET void multiply_int8_rows(Tile *tile, float (*results)[PANEL], const int rows) {
  const size_t plane_bytes = tile->plane_bytes, block_bytes = tile->block_steps * LINE;
  const Int8Inputs *inputs = tile->inputs;
  const uint16_t *block_scales = tile->block_scales;
  Ahead ahead = tile->ahead;
  memset(results, 0, rows * sizeof *results);  // the sums take the registers
  for (const char *step = tile->weights, *end = step + tile->steps * LINE; step < end;) {
    int32x4_t highs[INT8_ROWS][COLUMNS] = {0}, lows[INT8_ROWS][COLUMNS] = {0};
    const char *block_end = step + block_bytes;
    do {
      fetch_step(&ahead, plane_bytes);
      int8x16_t next = load_weights(step, plane_bytes, 0);  // a turn early, since an in-order core waits for a load
      UNROLLED for (int half = 0; half < 2; half++) {
        int8x16_t bytes[INT8_ROWS];
        UNROLLED for (int row = 0; row < rows; row++) bytes[row] = vld1q_s8((const int8_t *)&inputs[row].halves[half]);
        UNROLLED for (int turn = 0; turn < 2 * COLUMNS; turn++) {
          const int index = half * 2 * COLUMNS + turn, quad = turn / COLUMNS, column = turn % COLUMNS;
          const int8x16_t weights = next;
          if (index + 1 < PLANES * COLUMNS) next = load_weights(step, plane_bytes, index + 1);
          UNROLLED for (int row = 0; row < rows; row++) {
            highs[row][column] = add_quads(highs[row][column], weights, bytes[row], quad);
            PIN(highs[row][column]);
            lows[row][column] = add_quads(lows[row][column], weights, bytes[row], 2 + quad);
            PIN(lows[row][column]);
          }
        }
      }
      step += LINE;
      inputs += rows;
    } while (step < block_end);
    UNROLLED for (int column = 0; column < COLUMNS; column++, block_scales += LANES) {
      const float32x4_t scales = load_block_scales(block_scales);
      UNROLLED for (int row = 0; row < rows; row++) {
        add_scaled(results[row] + column * LANES, join_sums(highs[row][column], lows[row][column]), scales);
      }
    }
  }
  tile->ahead = ahead;
}

// A line has four bytes for each channel. The columns take turns, so that the totals can stay in registers.
ALWAYS_INLINE TARGET void multiply_int4_rows(Tile *tile, float (*results)[PANEL], const int rows, const int bits) {
  const size_t plane_bytes = tile->plane_bytes;
  const Int4Inputs *inputs = tile->inputs;
  const uint16_t *block_scales = tile->block_scales;
  Ahead ahead = tile->ahead;
  float32x4_t totals[INT4_ROWS][COLUMNS] = {0};
  for (const char *step = tile->weights, *end = step + tile->steps * LINE; step < end; step += LINE) {
    fetch_step(&ahead, plane_bytes);
    UNROLLED for (int block = 0; block < blocks_in_step(bits); block++, inputs += rows) {
      int8x16_t evens[INT4_ROWS], odds[INT4_ROWS];
      UNROLLED for (int row = 0; row < rows; row++) {
        evens[row] = vld1q_s8(inputs[row].evens);
        odds[row] = vld1q_s8(inputs[row].odds);
      }
      UNROLLED for (int column = 0; column < COLUMNS; column++, block_scales += LANES) {
        int32x4_t sums[INT4_ROWS];
        UNROLLED for (int row = 0; row < rows; row++) sums[row] = block_start();
        UNROLLED for (int plane = 0; plane < PLANES; plane++) {
          const int8x16_t pairs = load_int4(step, plane_bytes, plane * COLUMNS + column, bits, block);
          const int8x16_t even = even_weights(pairs), odd = odd_weights(pairs);
          UNROLLED for (int row = 0; row < rows; row++) sums[row] = add_quads(sums[row], even, evens[row], plane);
          UNROLLED for (int row = 0; row < rows; row++) sums[row] = add_quads(sums[row], odd, odds[row], plane);
          if (rows < INT4_ROWS && plane < PLANES - 1) continue;  // there are registers for hoisting a column's loads
          UNROLLED for (int row = 0; row < rows; row++) PIN(sums[row]);
        }
        const float32x4_t scales = load_block_scales(block_scales);
        const int32x4_t start = block_start();
        UNROLLED for (int row = 0; row < rows; row++) {
          totals[row][column] = add_block(totals[row][column], sums[row], start, scales * inputs[row].scale);
          PIN(totals[row][column]);
        }
      }
    }
  }
  UNROLLED for (int row = 0; row < rows; row++) {
    UNROLLED for (int column = 0; column < COLUMNS; column++) {
      vst1q_f32(results[row] + column * LANES, totals[row][column]);
    }
  }
  tile->ahead = ahead;
}

static TARGET void multiply_int8(Tile *tile, float (*results)[PANEL]) {
  WITH_CONSTANT_ROWS(multiply_int8_rows, INT8_ROWS, tile, results)
}

static TARGET void multiply_int4(Tile *tile, float (*results)[PANEL]) {
  WITH_CONSTANT_ROWS_AND_BITS(multiply_int4_rows, INT4_ROWS, tile, results)
}

const MatmulKernels matmul_neon_dot = {
    .int8 = {.max_rows = INT8_ROWS, .group = 4, .multiply = multiply_int8, .prepare_row = split_row},
    .int4 = {.max_rows = INT4_ROWS, .group = 4, .multiply = multiply_int4},
    .int8_blocks = {.max_rows = INT8_ROWS, .group = 4, .multiply = multiply_int8, .prepare_row = split_row},
};
#endif
