// The micro-kernels for Arm cores with `smmla`, which multiplies two rows of eight bytes with two channels' weights.
// The four lanes of its sums are [row, channel].
#include "matmul/matmul.h"

#if defined(__aarch64__)
#include "matmul/neon_tiles.h"

#if defined(__clang__)
#define TARGET __attribute__((target("dotprod,i8mm")))
#elif defined(__ARM_FEATURE_DOTPROD)  // GCC inlines nothing into a function that has fewer features than the build
#define TARGET __attribute__((target("+i8mm")))
#else
#define TARGET __attribute__((target("arch=armv8.2-a+dotprod+i8mm")))
#endif

enum {
  INT8_ROWS = 3,
  INT4_ROWS = 4,
  ROW_PAIRS = INT4_ROWS / 2,
  CHANNEL_PAIRS = PANEL / 2,  // a vector of weights has eight bytes for each channel of a pair
};

// The first 64 bits of both vectors, or the second.
#define ZIP_HALVES(a, b, half) \
  ((__typeof__(a))((half) ? vzip2q_s64((int64x2_t)(a), (int64x2_t)(b)) : vzip1q_s64((int64x2_t)(a), (int64x2_t)(b))))

// A row's high bytes and its low bytes are the instruction's two rows, so an odd number of rows wastes nothing.
ALWAYS_INLINE TARGET void multiply_int8_rows(Tile *tile, float (*results)[PANEL], const int rows) {
  const size_t plane_bytes = tile->plane_bytes, block_bytes = tile->block_steps * LINE;
  const Int8Inputs *inputs = tile->inputs;
  const uint16_t *block_scales = tile->block_scales;
  Ahead ahead = tile->ahead;
  memset(results, 0, rows * sizeof *results);  // the sums take the registers
  for (const char *step = tile->weights, *end = step + tile->steps * LINE; step < end;) {
    int32x4_t sums[INT8_ROWS][CHANNEL_PAIRS] = {0};
    const char *block_end = step + block_bytes;
    do {
      fetch_step(&ahead, plane_bytes);
      UNROLLED for (int half = 0; half < 2; half++) {
        int8x16_t bytes[INT8_ROWS];
        UNROLLED for (int row = 0; row < rows; row++) bytes[row] = vld1q_s8((const int8_t *)&inputs[row].halves[half]);
        UNROLLED for (int channels = 0; channels < CHANNEL_PAIRS; channels++) {
          const int8x16_t weights = load_weights(step, plane_bytes, half * CHANNEL_PAIRS + channels);
          UNROLLED for (int row = 0; row < rows; row++) {
            sums[row][channels] = vmmlaq_s32(sums[row][channels], bytes[row], weights);
            PIN(sums[row][channels]);
          }
        }
      }
      step += LINE;
      inputs += rows;
    } while (step < block_end);
    UNROLLED for (int column = 0; column < COLUMNS; column++, block_scales += LANES) {
      const float32x4_t scales = load_block_scales(block_scales);
      UNROLLED for (int row = 0; row < rows; row++) {
        const int32x4_t left = sums[row][2 * column], right = sums[row][2 * column + 1];
        const float32x4_t sum = join_sums(ZIP_HALVES(left, right, 0), ZIP_HALVES(left, right, 1));
        add_scaled(results[row] + column * LANES, sum, scales);
      }
    }
  }
  tile->ahead = ahead;
}

// One row would leave half of `smmla` and of the floats idle. With `sdot` a channel has two sums, which are then added.
static TARGET void multiply_int4_row(Tile *tile, float *results, const int bits) {
  const size_t plane_bytes = tile->plane_bytes;
  const Int4Inputs *inputs = tile->inputs;
  const uint16_t *block_scales = tile->block_scales;
  const int32x4_t start = block_start();
  static const volatile float32x4_t half_start = {BLOCK_START, 0, BLOCK_START, 0};
  Ahead ahead = tile->ahead;
  float32x4_t totals[COLUMNS] = {0};
  for (const char *step = tile->weights, *end = step + tile->steps * LINE; step < end; step += LINE) {
    fetch_step(&ahead, plane_bytes);
    UNROLLED for (int block = 0; block < blocks_in_step(bits); block++, inputs++) {
      const int8x16_t evens = vld1q_s8(inputs->evens), odds = vld1q_s8(inputs->odds);
      const float scale = inputs->scale;
      UNROLLED for (int column = 0; column < COLUMNS; column++, block_scales += LANES) {
        int32x4_t sums[2] = {(int32x4_t)half_start, (int32x4_t)half_start};
        UNROLLED for (int half = 0; half < 2; half++) {
          UNROLLED for (int side = 0; side < 2; side++) {
            const int8x16_t pairs = load_int4(step, plane_bytes, half * CHANNEL_PAIRS + 2 * column + side, bits, block);
            sums[side] = vdotq_s32(sums[side], even_weights(pairs), ZIP_HALVES(evens, evens, half));
            sums[side] = vdotq_s32(sums[side], odd_weights(pairs), ZIP_HALVES(odds, odds, half));
          }
        }
        const float32x4_t scales = load_block_scales(block_scales) * scale;
        totals[column] = add_block(totals[column], vpaddq_s32(sums[0], sums[1]), start, scales);
        PIN(totals[column]);
      }
    }
  }
  UNROLLED for (int column = 0; column < COLUMNS; column++) vst1q_f32(results + column * LANES, totals[column]);
  tile->ahead = ahead;
}

// The pairs of channels take turns, so that the totals can stay in registers. A third row is paired with itself.
ALWAYS_INLINE TARGET void multiply_int4_pairs(Tile *tile, float (*results)[PANEL], const int pairs, const int bits) {
  const size_t plane_bytes = tile->plane_bytes;
  const int rows = tile->rows;
  const Int4Inputs *inputs = tile->inputs;
  const uint16_t *block_scales = tile->block_scales;
  Ahead ahead = tile->ahead;
  float32x4_t totals[ROW_PAIRS][CHANNEL_PAIRS] = {0};
  for (const char *step = tile->weights, *end = step + tile->steps * LINE; step < end; step += LINE) {
    fetch_step(&ahead, plane_bytes);
    UNROLLED for (int block = 0; block < blocks_in_step(bits); block++, inputs += rows) {
      int8x16_t evens[ROW_PAIRS][2], odds[ROW_PAIRS][2];  // each has half of the step, from both rows
      volatile float32x4_t row_scales[ROW_PAIRS];         // in memory, as no register is left
      UNROLLED for (int pair = 0; pair < pairs; pair++) {
        const Int4Inputs *upper = &inputs[2 * pair], *lower = &inputs[pair ? rows - 1 : 1];
        UNROLLED for (int half = 0; half < 2; half++) {
          evens[pair][half] = ZIP_HALVES(vld1q_s8(upper->evens), vld1q_s8(lower->evens), half);
          odds[pair][half] = ZIP_HALVES(vld1q_s8(upper->odds), vld1q_s8(lower->odds), half);
        }
        row_scales[pair] = vcombine_f32(vdup_n_f32(upper->scale), vdup_n_f32(lower->scale));
      }
      float32x4_t column_scales = {0};
      UNROLLED for (int channels = 0; channels < CHANNEL_PAIRS; channels++) {
        int32x4_t sums[ROW_PAIRS];
        UNROLLED for (int pair = 0; pair < pairs; pair++) sums[pair] = block_start();
        UNROLLED for (int half = 0; half < 2; half++) {
          const int8x16_t bytes = load_int4(step, plane_bytes, half * CHANNEL_PAIRS + channels, bits, block);
          UNROLLED for (int pair = 0; pair < pairs; pair++) {
            sums[pair] = vmmlaq_s32(sums[pair], evens[pair][half], even_weights(bytes));
          }
          UNROLLED for (int pair = 0; pair < pairs; pair++) {
            sums[pair] = vmmlaq_s32(sums[pair], odds[pair][half], odd_weights(bytes));
          }
          UNROLLED for (int pair = 0; pair < pairs; pair++) PIN(sums[pair]);
        }
        if (channels % 2 == 0) column_scales = load_block_scales(block_scales + 2 * channels);
        const float32x4_t scales = ZIP_HALVES(column_scales, column_scales, channels % 2);
        const int32x4_t start = block_start();
        UNROLLED for (int pair = 0; pair < pairs; pair++) {
          totals[pair][channels] = add_block(totals[pair][channels], sums[pair], start, scales * row_scales[pair]);
          PIN(totals[pair][channels]);
        }
      }
      block_scales += PANEL;
    }
  }
  UNROLLED for (int row = 0; row < 2 * pairs; row++) {
    if (row == rows) break;
    UNROLLED for (int column = 0; column < COLUMNS; column++) {
      const float32x4_t left = totals[row / 2][2 * column], right = totals[row / 2][2 * column + 1];
      vst1q_f32(results[row] + column * LANES, ZIP_HALVES(left, right, row % 2));
    }
  }
  tile->ahead = ahead;
}

static TARGET void multiply_int8(Tile *tile, float (*results)[PANEL]) {
  WITH_CONSTANT_ROWS(multiply_int8_rows, INT8_ROWS, tile, results)
}

ALWAYS_INLINE TARGET void multiply_int4_bits(Tile *tile, float (*results)[PANEL], const int bits) {
  if (tile->rows == 1) {
    multiply_int4_row(tile, results[0], bits);
  } else if (tile->rows == 2) {
    multiply_int4_pairs(tile, results, 1, bits);
  } else {
    multiply_int4_pairs(tile, results, 2, bits);
  }
}

static TARGET void multiply_int4(Tile *tile, float (*results)[PANEL]) {
  if (tile->bits == 4) multiply_int4_bits(tile, results, 4);
  if (tile->bits == 2) multiply_int4_bits(tile, results, 2);
}

const MatmulKernels matmul_neon_i8mm = {
    .int8 = {.max_rows = INT8_ROWS, .group = 8, .multiply = multiply_int8, .prepare_row = split_row},
    .int4 = {.max_rows = INT4_ROWS, .group = 8, .multiply = multiply_int4},
    .int8_blocks = {.max_rows = INT8_ROWS, .group = 8, .multiply = multiply_int8, .prepare_row = split_row},
};
#endif
