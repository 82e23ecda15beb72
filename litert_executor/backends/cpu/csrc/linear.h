// Matmuls with int8, int4 or int2 weights, with the RMS norm before and the gate or the residual after.
//
// For int8 weights, in blocks or not, each row of activations is quantized to 16 bits. For the others it is quantized
// to 8, with a scale for each block. A plan may instead give static scales, at which rows and results become int8.
//
// A row's sums are integers, or are added in the order of the blocks, so its result is the same bits in any batch and
// on any processor. matmul_fusion.py mirrors these declarations.
#ifndef LITERT_EXECUTOR_LINEAR_H_
#define LITERT_EXECUTOR_LINEAR_H_

#include <stdint.h>

#include "packing.h"

typedef struct Linear Linear;

// One matmul, from [rows, inputs] to [rows, outputs].
typedef struct {
  MatrixShape shape;
  int32_t first_line;  // of its matrix among the graph's packed weights
  int32_t rows;
  int32_t norms;  // whether an RMS norm comes first, with the weights NORM
  int32_t gate;   // the Activation of the first of two layers, which then multiplies the second
  int32_t adds;   // whether RESIDUAL is added
  float epsilon;
  int32_t needs_one_row;  // whether only the scored row's result is read, as after a prefill's last attention
  float input_scale, output_scales[2];  // the static scales of the rows and of each layer's results, or zeros
} LinearPlan;

enum { ROWS = LIKE_RESULT + 1, NORM, RESIDUAL, LINEAR_RESULT, LINEAR_OPERANDS };

// `instructions` is the number of an instruction set. Returns NULL if there is none such, or no memory.
EXPORTED Linear *linear_create(Pool *pool, int instructions);
EXPORTED void linear_destroy(Linear *linear);

// Says which row the next pass scores, for the plans that need only that one. The others' results are zeros.
EXPORTED void linear_score_row(Linear *linear, int row);

// `weights` were packed for the same instruction set. Rows from `used` on are padding, and their results are zeros.
Status linear_run(Linear *linear, Tensor weights, const Tensor operands[LINEAR_OPERANDS], int used);

#endif
