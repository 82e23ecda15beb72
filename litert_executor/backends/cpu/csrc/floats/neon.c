// The float kernels for 64-bit Arm.
#include "floats/floats.h"

#if defined(__aarch64__)
#include <arm_neon.h>

#define TARGET
#define LANES 4
#define COLUMNS 4
typedef float32x4_t Floats;

#define FMA(a, b, sum) vfmaq_f32(sum, a, b)
#define FINISH_HERE(sum) __asm__ volatile("" : : "w"(sum) : "memory")
#define MAX vmaxnmq_f32
#define SQRT vsqrtq_f32
#define LOAD_HALVES(from) vcvt_f32_f16(vreinterpret_f16_u8(vld1_u8((const uint8_t *)(from))))
#define STORE_HALVES(to, floats) vst1_u8((uint8_t *)(to), vreinterpret_u8_f16(vcvt_f16_f32(floats)))
#include "floats/vectors.h"

const FloatKernels floats_neon = FLOAT_KERNELS;
#endif
