// The reference micro-kernels, in plain C. The tests compare all others with them.
#include "matmul/matmul.h"
#include "soft_float.h"

// Byte `index` of a channel's weights in a step, with a group of 1.
static int8_t weight_at(const Tile *tile, int step, int index, int channel) {
  const int place = index * PANEL + channel;
  return tile->weights[place / LINE * tile->plane_bytes + (size_t)step * LINE + place % LINE];
}

static void multiply_int8(Tile *tile, float (*results)[PANEL]) {
  for (int row = 0; row < tile->rows; row++) {
    const uint16_t *block_scales = tile->block_scales;
    for (int channel = 0; channel < PANEL; channel++) results[row][channel] = 0;
    for (int first = 0; first < tile->steps; first += tile->block_steps, block_scales += PANEL) {
      int32_t sums[PANEL] = {0};
      for (int step = first; step < first + tile->block_steps; step++) {
        const Int8Inputs *inputs = (const Int8Inputs *)tile->inputs + step * tile->rows + row;
        for (int index = 0; index < STEP_BYTES; index++) {
          for (int channel = 0; channel < PANEL; channel++) {
            sums[channel] += inputs->values[index] * weight_at(tile, step, index, channel);
          }
        }
      }
      for (int channel = 0; channel < PANEL; channel++) {
        results[row][channel] = soft_fma(sums[channel], soft_widen(block_scales[channel]), results[row][channel]);
      }
    }
  }
}

static void multiply_int4(Tile *tile, float (*results)[PANEL]) {
  for (int row = 0; row < tile->rows; row++) {
    for (int channel = 0; channel < PANEL; channel++) {
      float result = 0;
      for (int block = 0, count = blocks_in_step(tile->bits); block < tile->steps * count; block++) {
        const Int4Inputs *inputs = (const Int4Inputs *)tile->inputs + block * tile->rows + row;
        int32_t sum = 0;
        for (int index = 0; index < STEP_BYTES; index++) {
          const uint8_t stored = weight_at(tile, block / count, index, channel);
          const uint8_t pair = tile->bits == 4 ? stored : stored << (block % 2 ? 0 : 2) & 0xcc;
          sum += inputs->evens[index] * (pair % 16 - 8) + inputs->odds[index] * (pair / 16 - 8);
        }
        const float scale = soft_widen(tile->block_scales[block * PANEL + channel]) * inputs->scale;
        result = soft_fma(sum, scale, result);
      }
      results[row][channel] = result;
    }
  }
}

const MatmulKernels matmul_scalar = {
    .int8 = {.max_rows = MAX_TILE_ROWS, .group = 1, .multiply = multiply_int8},
    .int4 = {.max_rows = MAX_TILE_ROWS, .group = 1, .flip = 0x88, .multiply = multiply_int4},
    .int8_blocks = {.max_rows = MAX_TILE_ROWS, .group = 1, .multiply = multiply_int8},
};
