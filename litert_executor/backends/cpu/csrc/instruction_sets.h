// The table of kernels: which ones this processor can run, and which of those is best.
#ifndef LITERT_EXECUTOR_INSTRUCTION_SETS_H_
#define LITERT_EXECUTOR_INSTRUCTION_SETS_H_

#include "floats/floats.h"
#include "matmul/matmul.h"
#include "system.h"

typedef struct {
  const char *name;
  unsigned needs;  // the processor's features
  const FloatKernels *floats;
  const MatmulKernels *matmuls;
} InstructionSet;

// The sets that this processor has, numbered from the best. The last is the scalar reference. NULL past that.
const InstructionSet *instruction_set(int number);
EXPORTED const char *instruction_set_name(int number);

#endif
