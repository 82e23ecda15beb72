// x86's intrinsics. Where a processor lacks some, the tests define these macros beforehand, for SIMDe's emulation.
#ifndef X86_TARGET
#include <immintrin.h>

#define X86_TARGET(features) __attribute__((target("avx2,fma,f16c" features)))
#define EMULATED_FEATURES 0

// Pins a sum in its register. GCC 12 would otherwise do all of a step's multiplications first, and spill them.
#define PIN(vector) __asm__ volatile("" : "+v"(vector))
#endif
