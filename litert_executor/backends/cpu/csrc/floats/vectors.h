// The float kernels, for any kind of vector. The file that includes this one defines:
//   TARGET, LANES, Floats   its function attribute, the floats in a vector, and that vector
//   COLUMNS                 the vectors across a tile of attention
//   FMA, MAX, SQRT, LOAD_HALVES, STORE_HALVES
#include <string.h>

#include "floats/floats.h"

#ifndef FINISH_HERE  // keeps a compiler from moving later loads ahead of this sum, and then running out of registers
#define FINISH_HERE(sum) (void)(sum)
#endif

#define INLINE ALWAYS_INLINE TARGET
#define AT(address) (*(UnalignedFloats *)(address))
#define SPREAD(number) ((float)(number) - (Floats){0})

typedef float UnalignedFloats __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
typedef uint32_t Words __attribute__((vector_size(4 * LANES)));

#define LOG2_E 1.44269504f
#define INFINITE __builtin_inff()

// Taylor's series of 2^x. From -0.5 to 0.5 it is as good as a float.
INLINE Floats exp2_near_zero(Floats x) {
  static const float terms[] = {1.33335581e-3f, 9.61812911e-3f, 5.55041087e-2f, 0.240226507f, 0.693147181f, 1};
  Floats series = SPREAD(1.54035304e-4f);
  UNROLLED for (size_t term = 0; term < sizeof terms / sizeof *terms; term++) {
    series = FMA(series, x, SPREAD(terms[term]));
  }
  return series;
}

// 2^x, with x clamped to ±100. Adding 2^23 rounds a float to a whole number, which its low bits then hold.
INLINE Floats exp2_clamped(Floats x) {
  const Floats power = -MAX(-MAX(x, SPREAD(-100)), SPREAD(-100));
  const Floats rounder = SPREAD(0x1p23f + 127), exponent = power + rounder;
  return exp2_near_zero(power - (exponent - rounder)) * (Floats)((Words)exponent << 23);
}

#include "floats/attention_math.h"
#include "floats/mixer_math.h"
#include "floats/row_math.h"

#define FLOAT_KERNELS                                                              \
  {KEY_PANEL, multiply, weigh, merge, rotate, narrow,                              \
   sum_of_row, rms_factor, quantize_for_int8, quantize_for_int4, finish, activate, \
   convolve, decay, STRIP_COLUMNS, update_strip, read_strip}
