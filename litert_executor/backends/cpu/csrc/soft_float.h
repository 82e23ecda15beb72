// What the scalar reference computes without a processor's help: fused multiply-adds, square roots and float16.
#ifndef LITERT_EXECUTOR_SOFT_FLOAT_H_
#define LITERT_EXECUTOR_SOFT_FLOAT_H_

#include <stdint.h>

typedef union {
  float value;
  uint32_t bits;
} FloatBits;

// a * b + c, rounded once. The product is exact in double, and a sum that is rounded to odd cannot round wrongly again.
static inline float soft_fma(float a, float b, float c) {
  const double product = (double)a * b;
  union {
    double value;
    uint64_t bits;
  } sum = {product + c};
  const double share_of_c = sum.value - product;
  const double error = (product - (sum.value - share_of_c)) + (c - share_of_c);  // exact, or NaN if the sum is infinite
  if ((error > 0 || error < 0) && sum.bits % 2 == 0) sum.bits += (error > 0) == (sum.value > 0) ? 1 : -1;
  return (float)sum.value;
}

// Newton's method in double, which ends far nearer to the root than any float's root comes to a tie.
static inline float soft_sqrt(float x) {
  if (!(x > 0 && __builtin_isfinite(x))) return x < 0 ? __builtin_nanf("") : x;
  double root = x > 1 ? x : 1;  // from above, so that each step is lower until the last
  for (double next; (next = (root + x / root) / 2) < root;) root = next;
  return (float)root;
}

static inline float soft_widen(uint16_t half) {
  const uint32_t magnitude = half & 0x7fff;
  FloatBits wide = {.bits = (magnitude << 13) + ((127 - 15) << 23)};
  if (magnitude < 0x400) wide.value = magnitude * 0x1p-24f;  // subnormal
  if (magnitude >= 0x7c00) wide.bits |= 0x7f800000;          // infinite, or NaN
  return half & 0x8000 ? -wide.value : wide.value;
}

// Rounds a float that is within float16's range, with ties to even.
static inline uint16_t soft_narrow(float value) {
  const uint32_t sign = (FloatBits){value}.bits >> 16 & 0x8000;
  const FloatBits size = {__builtin_fabsf(value)};
  // Floats from 0.5 to 1 are as far apart as subnormal float16s, so this addition rounds to one.
  if (size.value < 0x1p-14f) return sign | ((FloatBits){size.value + 0.5f}.bits & 0x7ff);
  const uint32_t is_odd = size.bits >> 13 & 1;
  return sign | (size.bits - ((127 - 15) << 23) + 0xfff + is_odd) >> 13;
}

#endif
