// The micro-kernels of every x86 instruction set. The file that includes this one defines:
//   TARGET, LANES      its function attribute, and the 32-bit lanes of a vector
//   Ints, Floats       its vectors
//   INT8_ROWS, INT4_ROWS
//   LATENCY            the cycles until ADD_PAIRS has a sum ready for the next
//   SPREAD_INT, WIDEN_BYTES, LOAD_HALVES, TO_FLOATS, FMA
//   ADD_PAIRS(sums, inputs, weights)   adds two products of int16s to each lane
//   ADD_QUADS(sums, weights, inputs)   adds four products of a uint8 and an int8 to each lane
//   BLOCK_START(inputs), BLOCK_SUM(sums)   the first value of the sums for ADD_QUADS, and their end as int32s
#include <string.h>

#include "matmul/matmul.h"

enum { COLUMNS = PANEL / LANES };  // vectors across a panel

typedef uint32_t Words __attribute__((vector_size(4 * LANES), aligned(1), may_alias));

// Four bytes, in every lane.
ALWAYS_INLINE TARGET Ints spread(const void *from) {
  int32_t word;
  memcpy(&word, from, sizeof word);
  return SPREAD_INT(word);
}

// A line has two pairs of inputs for each channel.
ALWAYS_INLINE TARGET void add_int8_step(Ints sums[2][INT8_ROWS][COLUMNS], const char *step, size_t plane_bytes,
                                        const Int8Inputs *inputs, const int rows) {
  const int chains = rows * COLUMNS <= 6 && LATENCY > 1 ? 2 : 1;  // of sums, so that few rows wait less for their own
  UNROLLED for (int pair = 0; pair < 2 * PLANES; pair++) {
    const char *bytes = step + pair / 2 * plane_bytes + pair % 2 * 2 * PANEL;
    Ints weights[COLUMNS];
    UNROLLED for (int column = 0; column < COLUMNS; column++) weights[column] = WIDEN_BYTES(bytes + 2 * column * LANES);
    UNROLLED for (int row = 0; row < rows; row++) {
      const Ints both = spread(&inputs[row].values[2 * pair]);
      Ints *own = sums[pair % chains][row];
      UNROLLED for (int column = 0; column < COLUMNS; column++) {
        own[column] = ADD_PAIRS(own[column], both, weights[column]);
        PIN(own[column]);
      }
    }
  }
}

ALWAYS_INLINE TARGET Floats joined_chains(Ints sums[2][INT8_ROWS][COLUMNS], int row, int column) {
  return TO_FLOATS((Ints)((Words)sums[0][row][column] + (Words)sums[1][row][column]));
}

ALWAYS_INLINE TARGET void multiply_int8_rows(Tile *tile, float (*results)[PANEL], const int rows) {
  const size_t plane_bytes = tile->plane_bytes;
  const Int8Inputs *inputs = tile->inputs;
  Ahead ahead = tile->ahead;
  Ints sums[2][INT8_ROWS][COLUMNS] = {0};
  for (const char *step = tile->weights, *end = step + tile->steps * LINE; step < end; step += LINE, inputs += rows) {
    fetch_step(&ahead, plane_bytes);
    add_int8_step(sums, step, plane_bytes, inputs, rows);
  }
  UNROLLED for (int row = 0; row < rows; row++) {
    UNROLLED for (int column = 0; column < COLUMNS; column++) {
      const Floats total = joined_chains(sums, row, column);
      memcpy(&results[row][column * LANES], &total, sizeof total);
    }
  }
  tile->ahead = ahead;
}

// With a constant number of steps in a block, it takes a sixth less time on Zen 3 than with `block_steps`.
ALWAYS_INLINE TARGET void multiply_int8_blocks_rows(Tile *tile, float (*results)[PANEL], const int rows) {
  const size_t plane_bytes = tile->plane_bytes;
  const Int8Inputs *inputs = tile->inputs;
  const uint16_t *block_scales = tile->block_scales;
  Ahead ahead = tile->ahead;
  memset(results, 0, rows * sizeof *results);  // the sums take the registers
  for (const char *step = tile->weights, *end = step + tile->steps * LINE; step < end;) {
    Ints sums[2][INT8_ROWS][COLUMNS] = {0};
    UNROLLED for (int done = 0; done < WEIGHT_BLOCK; done += STEP_BYTES, step += LINE, inputs += rows) {
      fetch_step(&ahead, plane_bytes);
      add_int8_step(sums, step, plane_bytes, inputs, rows);
    }
    UNROLLED for (int column = 0; column < COLUMNS; column++, block_scales += LANES) {
      const Floats scales = LOAD_HALVES(block_scales);
      UNROLLED for (int row = 0; row < rows; row++) {
        Words *total = (Words *)&results[row][column * LANES];
        *total = (Words)FMA(joined_chains(sums, row, column), scales, (Floats)*total);
      }
    }
  }
  tile->ahead = ahead;
}

// A block's even or odd weights as int4, in the low half of each byte.
ALWAYS_INLINE TARGET Ints low_nibbles(Words bytes, const int is_odd, const int bits, const int block) {
  if (bits == 4) return (Ints)(bytes >> 4 * is_odd & 0x0f0f0f0f);
  const int shift = 4 * is_odd + 2 * block;
  return (Ints)((shift ? bytes >> (shift - 2) : bytes << 2) & 0x0c0c0c0c);
}

// A line has four bytes for each channel: four weights for even inputs, and four for odd ones.
ALWAYS_INLINE TARGET void multiply_int4_rows(Tile *tile, float (*results)[PANEL], const int rows, const int bits) {
  const size_t plane_bytes = tile->plane_bytes;
  const Int4Inputs *inputs = tile->inputs;
  const uint16_t *block_scales = tile->block_scales;
  Ahead ahead = tile->ahead;
  Floats totals[INT4_ROWS][COLUMNS] = {0};
  for (const char *step = tile->weights, *end = step + tile->steps * LINE; step < end; step += LINE) {
    fetch_step(&ahead, plane_bytes);
    UNROLLED for (int block = 0; block < blocks_in_step(bits); block++, inputs += rows) {
      Ints sums[INT4_ROWS][COLUMNS];
      UNROLLED for (int row = 0; row < rows; row++) {
        UNROLLED for (int column = 0; column < COLUMNS; column++) sums[row][column] = BLOCK_START(inputs[row]);
      }
      UNROLLED for (int quad = 0; quad < 2 * PLANES; quad++) {
        const int plane = quad / 2, is_odd = quad % 2;
        const Words *line = (const Words *)(step + plane * plane_bytes);
        Ints weights[COLUMNS];
        UNROLLED for (int column = 0; column < COLUMNS; column++) {
          weights[column] = low_nibbles(line[column], is_odd, bits, block);
        }
        UNROLLED for (int row = 0; row < rows; row++) {
          const Ints four = spread((is_odd ? inputs[row].odds : inputs[row].evens) + 4 * plane);
          UNROLLED for (int column = 0; column < COLUMNS; column++) {
            sums[row][column] = ADD_QUADS(sums[row][column], weights[column], four);
            PIN(sums[row][column]);
          }
        }
      }
      UNROLLED for (int column = 0; column < COLUMNS; column++, block_scales += LANES) {
        const Floats scales = LOAD_HALVES(block_scales);
        UNROLLED for (int row = 0; row < rows; row++) {
          const Floats sum = TO_FLOATS(BLOCK_SUM(sums[row][column]));
          totals[row][column] = FMA(sum, scales * inputs[row].scale, totals[row][column]);
        }
      }
    }
  }
  UNROLLED for (int row = 0; row < rows; row++) {
    UNROLLED for (int column = 0; column < COLUMNS; column++) {
      memcpy(&results[row][column * LANES], &totals[row][column], sizeof(Floats));
    }
  }
  tile->ahead = ahead;
}

static inline TARGET void multiply_int8(Tile *tile, float (*results)[PANEL]) {
  WITH_CONSTANT_ROWS(multiply_int8_rows, INT8_ROWS, tile, results)
}

static inline TARGET void multiply_int8_blocks(Tile *tile, float (*results)[PANEL]) {
  WITH_CONSTANT_ROWS(multiply_int8_blocks_rows, INT8_ROWS, tile, results)
}

static inline TARGET void multiply_int4(Tile *tile, float (*results)[PANEL]) {
  WITH_CONSTANT_ROWS_AND_BITS(multiply_int4_rows, INT4_ROWS, tile, results)
}

#define INT8_KERNEL {.max_rows = INT8_ROWS, .group = 2, .multiply = multiply_int8}
#define INT8_BLOCKS_KERNEL {.max_rows = INT8_ROWS, .group = 2, .multiply = multiply_int8_blocks}
#define INT4_KERNEL {.max_rows = INT4_ROWS, .group = 4, .flip = 0x88, .multiply = multiply_int4}
