// The float kernels for x86 with AVX-512.
#include "floats/floats.h"

#if defined(__x86_64__)
#include "x86_512.h"

#define TARGET X86_TARGET(",avx512f,avx512bw")
#define COLUMNS 4
#include "floats/vectors.h"

const FloatKernels floats_avx512 = FLOAT_KERNELS;
#endif
