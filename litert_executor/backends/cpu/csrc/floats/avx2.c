// The float kernels for x86 with AVX2.
#include "floats/floats.h"

#if defined(__x86_64__)
#include "x86_256.h"

#define TARGET X86_TARGET("")
#define COLUMNS 2
#include "floats/vectors.h"

const FloatKernels floats_avx2 = FLOAT_KERNELS;
#endif
