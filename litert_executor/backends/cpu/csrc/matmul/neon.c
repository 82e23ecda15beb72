// The micro-kernels for any 64-bit Arm core, such as the Cortex-A53 and the Cortex-A72.
#include "matmul/matmul.h"

#if defined(__aarch64__)
#include "matmul/neon_tiles.h"

enum { INT8_ROWS = 4, INT4_ROWS = 4 };

// Adds the products of 16 channels' weights with one lane of each row's values. The lane must be a literal.
#define ADD_PRODUCTS(sums, rows, weights, values, lane)                                     \
  do {                                                                                      \
    const int8x16_t bytes = weights;                                                        \
    const int16x8_t left = vmovl_s8(vget_low_s8(bytes)), right = vmovl_high_s8(bytes);      \
    UNROLLED for (int row = 0; row < rows; row++) {                                         \
      sums[row][0] = vmlal_laneq_s16(sums[row][0], vget_low_s16(left), values[row], lane);  \
      sums[row][1] = vmlal_high_laneq_s16(sums[row][1], left, values[row], lane);           \
      sums[row][2] = vmlal_laneq_s16(sums[row][2], vget_low_s16(right), values[row], lane); \
      sums[row][3] = vmlal_high_laneq_s16(sums[row][3], right, values[row], lane);          \
    }                                                                                       \
  } while (0)

// A vector has one weight for each channel. They are widened, and multiply the 16-bit inputs as those are.
ALWAYS_INLINE void multiply_int8_rows(Tile *tile, float (*results)[PANEL], const int rows) {
  const size_t plane_bytes = tile->plane_bytes, block_bytes = tile->block_steps * LINE;
  const Int8Inputs *inputs = tile->inputs;
  const uint16_t *block_scales = tile->block_scales;
  Ahead ahead = tile->ahead;
  memset(results, 0, rows * sizeof *results);  // the sums take the registers
  for (const char *step = tile->weights, *end = step + tile->steps * LINE; step < end;) {
    int32x4_t sums[INT8_ROWS][COLUMNS] = {0};
    const char *block_end = step + block_bytes;
    do {
      fetch_step(&ahead, plane_bytes);
      UNROLLED for (int first = 0; first < STEP_BYTES; first += 8) {
        int16x8_t values[INT8_ROWS];
        UNROLLED for (int row = 0; row < rows; row++) values[row] = vld1q_s16(inputs[row].values + first);
        ADD_PRODUCTS(sums, rows, load_weights(step, plane_bytes, first + 0), values, 0);
        ADD_PRODUCTS(sums, rows, load_weights(step, plane_bytes, first + 1), values, 1);
        ADD_PRODUCTS(sums, rows, load_weights(step, plane_bytes, first + 2), values, 2);
        ADD_PRODUCTS(sums, rows, load_weights(step, plane_bytes, first + 3), values, 3);
        ADD_PRODUCTS(sums, rows, load_weights(step, plane_bytes, first + 4), values, 4);
        ADD_PRODUCTS(sums, rows, load_weights(step, plane_bytes, first + 5), values, 5);
        ADD_PRODUCTS(sums, rows, load_weights(step, plane_bytes, first + 6), values, 6);
        ADD_PRODUCTS(sums, rows, load_weights(step, plane_bytes, first + 7), values, 7);
        UNROLLED for (int row = 0; row < rows; row++) {
          UNROLLED for (int column = 0; column < COLUMNS; column++) PIN(sums[row][column]);
        }
      }
      step += LINE;
      inputs += rows;
    } while (step < block_end);
    UNROLLED for (int column = 0; column < COLUMNS; column++, block_scales += LANES) {
      const float32x4_t scales = load_block_scales(block_scales);
      UNROLLED for (int row = 0; row < rows; row++) {
        add_scaled(results[row] + column * LANES, vcvtq_f32_s32(sums[row][column]), scales);
      }
    }
  }
  tile->ahead = ahead;
}

// Two inputs, in every pair of lanes.
ALWAYS_INLINE int8x16_t spread_pair(const int8_t *inputs) {
  int16_t pair;
  memcpy(&pair, inputs, sizeof pair);
  return vreinterpretq_s8_s16(vdupq_n_s16(pair));
}

// Adds the products of eight channels' two weights with two inputs.
ALWAYS_INLINE void add_pairs(int16x8_t sums[2], uint8x16_t weights, int8x16_t inputs) {
  sums[0] = vmlal_s8(sums[0], vget_low_s8(vreinterpretq_s8_u8(weights)), vget_low_s8(inputs));
  sums[1] = vmlal_high_s8(sums[1], vreinterpretq_s8_u8(weights), inputs);
}

// A vector has two bytes for each of eight channels. Half a block's products fit in 16 bits, so a channel has two sums.
ALWAYS_INLINE void multiply_int4_rows(Tile *tile, float (*results)[PANEL], const int rows, const int bits) {
  const size_t plane_bytes = tile->plane_bytes;
  const Int4Inputs *inputs = tile->inputs;
  const uint16_t *block_scales = tile->block_scales;
  Ahead ahead = tile->ahead;
  memset(results, 0, rows * sizeof *results);  // the sums take the registers
  for (const char *step = tile->weights, *end = step + tile->steps * LINE; step < end; step += LINE) {
    fetch_step(&ahead, plane_bytes);
    UNROLLED for (int block = 0; block < blocks_in_step(bits); block++, inputs += rows) {
      int16x8_t sums[INT4_ROWS][COLUMNS];
      UNROLLED for (int row = 0; row < rows; row++) {
        const int16x8_t start = vdupq_n_s16(inputs[row].half_offsets[0]);
        UNROLLED for (int column = 0; column < COLUMNS; column++) sums[row][column] = start;
      }
      UNROLLED for (int first = 0; first < STEP_BYTES; first += 2) {
        const uint8x16_t left = vreinterpretq_u8_s8(load_int4(step, plane_bytes, first, bits, block));
        const uint8x16_t right = vreinterpretq_u8_s8(load_int4(step, plane_bytes, first + 1, bits, block));
        int8x16_t evens[INT4_ROWS], odds[INT4_ROWS];
        UNROLLED for (int row = 0; row < rows; row++) evens[row] = spread_pair(inputs[row].evens + first);
        UNROLLED for (int row = 0; row < rows; row++) odds[row] = spread_pair(inputs[row].odds + first);
        UNROLLED for (int row = 0; row < rows; row++) {
          add_pairs(sums[row], left & 15, evens[row]);
          add_pairs(sums[row] + 2, right & 15, evens[row]);
        }
        UNROLLED for (int row = 0; row < rows; row++) {
          add_pairs(sums[row], left >> 4, odds[row]);
          add_pairs(sums[row] + 2, right >> 4, odds[row]);
        }
        UNROLLED for (int row = 0; row < rows; row++) {
          UNROLLED for (int column = 0; column < COLUMNS; column++) PIN(sums[row][column]);
        }
      }
      UNROLLED for (int column = 0; column < COLUMNS; column++, block_scales += LANES) {
        const float32x4_t scales = load_block_scales(block_scales);
        UNROLLED for (int row = 0; row < rows; row++) {
          const float32x4_t sum = vcvtq_f32_s32(vpaddlq_s16(sums[row][column]));
          add_scaled(results[row] + column * LANES, sum, scales * inputs[row].scale);
        }
      }
    }
  }
  tile->ahead = ahead;
}

static void multiply_int8(Tile *tile, float (*results)[PANEL]) {
  WITH_CONSTANT_ROWS(multiply_int8_rows, INT8_ROWS, tile, results)
}

static void multiply_int4(Tile *tile, float (*results)[PANEL]) {
  WITH_CONSTANT_ROWS_AND_BITS(multiply_int4_rows, INT4_ROWS, tile, results)
}

const MatmulKernels matmul_neon = {
    .int8 = {.max_rows = INT8_ROWS, .group = 1, .multiply = multiply_int8},
    .int4 = {.max_rows = INT4_ROWS, .group = 2, .flip = 0x88, .multiply = multiply_int4},
    .int8_blocks = {.max_rows = INT8_ROWS, .group = 1, .multiply = multiply_int8},
};
#endif
