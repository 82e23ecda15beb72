// Matmuls with quantized weights, for x86 processors without VNNI. There, XNNPACK's are slower for more than one row.
//
// AVX2 multiplies int8 weights exactly only at 16 bits, so each row of activations is quantized to 16 bits for them.
// For int4 weights it is quantized to 8, with a scale for each block. A row's sums are integers, or are added in the
// order of the blocks, so they are batch-invariant. matmul_fusion.py mirrors these declarations.
#ifndef LITERT_EXECUTOR_LINEAR_H_
#define LITERT_EXECUTOR_LINEAR_H_

#include <stdint.h>

#include "pool.h"
#include "tensor.h"

typedef struct Linear Linear;

// One matmul, from [rows, inputs] to [rows, outputs].
typedef struct {
  int32_t rows, inputs, outputs;
  int32_t bits;   // of a weight: 8 or 4
  int32_t norms;  // whether an RMS norm comes first, with the weights NORM
  int32_t gates;  // whether the result is silu(gate) * up. A panel then has 8 channels of gate, and then 8 of up.
  int32_t adds;   // whether RESIDUAL is added
  float epsilon;
} LinearPlan;

// WEIGHTS is a run of panels of 16 output channels. Each has its weights, and then 16 scales and 16 biases as floats.
// At 8 bits the weights are int8 [inputs / 2, 16, 2], with the inputs padded to a multiple of 8. After the biases
// come 16 int32 sums of weights[i] * weights[i + 2], for the first two of every four inputs, for Winograd's method.
// At 4 bits each block of 32 inputs is bytes [4, 16, 4], and then 16 scales as float16. The four bytes of a channel
// have four weights in their low halves and the next four in their high halves, each plus 8.
enum { ROWS = LIKE_RESULT + 1, WEIGHTS, NORM, RESIDUAL, LINEAR_RESULT, LINEAR_OPERANDS };

// Whether this processor can run it, and has no instructions with which XNNPACK would be faster.
int linear_pays(void);

// Returns NULL without AVX2, or without memory. Unless it `avoids_avx512`, int8 uses AVX-512 where there is any,
// which gives the same bits.
Linear *linear_create(Pool *pool, int avoids_avx512);
void linear_destroy(Linear *linear);

// Rows from `used` on are padding, and their results are zeros.
Status linear_run(Linear *linear, const Tensor operands[LINEAR_OPERANDS], int used);

#endif
