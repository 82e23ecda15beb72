// The functions of a row that XNNPACK would round differently on each processor. rowwise_fusion.py mirrors this.
#ifndef LITERT_EXECUTOR_ROWWISE_H_
#define LITERT_EXECUTOR_ROWWISE_H_

#include <stdint.h>

#include "instruction_sets.h"
#include "pool.h"

typedef struct Rowwise Rowwise;

// The functions beside the activations. The norm has no weights, and the last two give one float for each row.
enum { COSINE = RSQRT + 1, SINE, RMS_NORM, SUM, MEAN };

typedef struct {
  int32_t function;
  int32_t size;  // of a row; 1 for a function of one float
  float epsilon;
} RowwisePlan;

enum { ROWWISE_INPUT = LIKE_RESULT + 1, ROWWISE_RESULT, ROWWISE_OPERANDS };

// `instructions` is the number of an instruction set. Returns NULL if there is none such, or no memory.
EXPORTED Rowwise *rowwise_create(Pool *pool, int instructions);
EXPORTED void rowwise_destroy(Rowwise *rowwise);

EXPORTED Status rowwise_run(const Rowwise *rowwise, const Tensor operands[ROWWISE_OPERANDS]);

#endif
