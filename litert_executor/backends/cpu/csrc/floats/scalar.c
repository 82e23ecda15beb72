// The reference float kernels, whose vectors have one lane. The tests compare all others with them.
#include "floats/floats.h"
#include "soft_float.h"

#define TARGET
#define LANES 1
#define COLUMNS 2
typedef float Floats __attribute__((vector_size(sizeof(float))));

static Floats larger(Floats a, Floats b) { return a[0] > b[0] ? a : b; }

#define FMA(a, b, sum) ((Floats){soft_fma((a)[0], (b)[0], (sum)[0])})
#define MAX larger
#define SQRT(floats) ((Floats){soft_sqrt((floats)[0])})
#define LOAD_HALVES(from) ((Floats){soft_widen(*(const uint16_t *)(from))})
#define STORE_HALVES(to, floats) memcpy(to, &(uint16_t){soft_narrow((floats)[0])}, sizeof(uint16_t))
#include "floats/vectors.h"

const FloatKernels floats_scalar = FLOAT_KERNELS;
