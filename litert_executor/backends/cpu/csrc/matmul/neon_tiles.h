// What the micro-kernels for 64-bit Arm share. `python -m benchmarks arm` estimates what a change to them costs.
#ifndef LITERT_EXECUTOR_NEON_TILES_H_
#define LITERT_EXECUTOR_NEON_TILES_H_

#include <arm_neon.h>
#include <string.h>

#include "matmul/matmul.h"

enum {
  LANES = 4,                // of 32 bits
  COLUMNS = PANEL / LANES,  // vectors across a panel, and in a line of weights
};

// Has the vector computed by this point, and no later load begun. Left alone, GCC 12 to 15 and clang 19 hoist all the
// loads of a step, and then run out of registers.
#define PIN(vector) __asm__ volatile("" : : "w"(vector) : "memory")

// Vector `index` of the 16 that a step's weights fill.
ALWAYS_INLINE int8x16_t load_weights(const char *step, size_t plane_bytes, int index) {
  return vld1q_s8((const int8_t *)step + index / COLUMNS * plane_bytes + index % COLUMNS * sizeof(int8x16_t));
}

ALWAYS_INLINE int8x16_t load_int4(const char *step, size_t plane_bytes, int index, const int bits, const int block) {
  const uint8x16_t bytes = vreinterpretq_u8_s8(load_weights(step, plane_bytes, index));
  if (bits == 4) return vreinterpretq_s8_u8(bytes);
  return vreinterpretq_s8_u8(vandq_u8(block ? bytes : vshlq_n_u8(bytes, 2), vdupq_n_u8(0xcc)));
}

ALWAYS_INLINE float32x4_t load_block_scales(const uint16_t *scales) {
  return vcvt_f32_f16(vreinterpret_f16_u16(vld1_u16(scales)));
}

// Adds a block's scaled sums to totals that are kept in memory.
ALWAYS_INLINE void add_scaled(float *totals, float32x4_t sums, float32x4_t scales) {
  vst1q_f32(totals, vfmaq_f32(vld1q_f32(totals), sums, scales));
}

// Turns a row's 16-bit values into `halves`, for instructions that multiply only bytes.
static inline int32_t split_row(Int8Inputs *row, int steps, int stride) {
  for (int step = 0; step < steps; step++, row += stride) {
    UNROLLED for (int half = 0; half < 2; half++) {
      const int16x8_t values = vld1q_s16(row->values + 8 * half);
      const int8x8_t high = vrshrn_n_s16(values, 8);  // rounds, since the low byte counts as signed
      vst1q_s8((int8_t *)&row->halves[half], vcombine_s8(high, vmovn_s16(values)));
    }
  }
  return 0;
}

// The sums of whole values, from those of their high and their low bytes. They may wrap around on the way.
ALWAYS_INLINE float32x4_t join_sums(int32x4_t high, int32x4_t low) {
  const uint32x4_t sums = (vreinterpretq_u32_s32(high) << 8) + vreinterpretq_u32_s32(low);
  return vcvtq_f32_s32(vreinterpretq_s32_u32(sums));
}

// In the high half of a byte, an int4 weight keeps its sign and is 16 times its value.
ALWAYS_INLINE int8x16_t even_weights(int8x16_t pairs) { return vshlq_n_s8(pairs, 4); }
ALWAYS_INLINE int8x16_t odd_weights(int8x16_t pairs) { return vandq_s8(pairs, vdupq_n_s8(-16)); }

// The sums of such weights start as the bits of a float whose last bit is worth 1/16. Subtracting that float then gives
// their exact value, where a conversion would take a Cortex core twice as long.
#define BLOCK_START 0x1.8p19f

// It is loaded anew each time, since a copy from a register would take a slot in the busy vector pipes.
ALWAYS_INLINE int32x4_t block_start(void) {
  static const volatile float32x4_t start = {BLOCK_START, BLOCK_START, BLOCK_START, BLOCK_START};
  return vreinterpretq_s32_f32(start);
}

ALWAYS_INLINE float32x4_t add_block(float32x4_t totals, int32x4_t sums, int32x4_t start, float32x4_t scales) {
  return vfmaq_f32(totals, vreinterpretq_f32_s32(sums) - vreinterpretq_f32_s32(start), scales);
}

#endif
