// A linear layer's weights, laid out for the micro-kernels. packing.py mirrors these declarations.
#ifndef LITERT_EXECUTOR_PACKING_H_
#define LITERT_EXECUTOR_PACKING_H_

#include <stdint.h>

#include "instruction_sets.h"
#include "pool.h"

enum { INT4_BLOCK = 2 * STEP_BYTES };  // inputs that share a scale

// One layer, or a gate and its up projection. A panel then has 8 channels of the gate, and then 8 of the other.
typedef struct {
  int32_t layers, inputs, outputs, bits;
} MatrixShape;

// A layer's constants, as a .tflite file has them. They need not be aligned.
typedef struct {
  Tensor weights;  // int8 [outputs, inputs], or int4 with the first of a pair in the low half of a byte
  Tensor scales;   // float32 [outputs] or [1]; at 4 bits, float16 [outputs, inputs / INT4_BLOCK]
  Tensor biases;   // float32 [outputs], or no bytes
} LayerSource;

// Where a packed matrix has its parts. It is the same for every instruction set, though their contents are not.
typedef struct {
  int steps, panels;
  size_t plane_bytes;   // the planes come first, each [panels, steps, LINE]
  size_t block_scales;  // the offset of float16 [panels, steps, PANEL], at 4 bits
  size_t channels;      // the offset of Channels [panels]
  size_t bytes;         // 0 if the shape is out of range
} MatrixLayout;

MatrixLayout matrix_layout(MatrixShape shape);
EXPORTED size_t matrix_bytes(const MatrixShape *shape);

static inline const MicroKernel *micro_kernel(const InstructionSet *set, int bits) {
  return bits == 4 ? &set->matmuls->int4 : &set->matmuls->int8;
}

// Packs the shape's layers into `packed`, for that instruction set.
EXPORTED Status matrix_pack(Pool *pool, int instructions, const MatrixShape *shape, const LayerSource *layers,
                            const Tensor *packed);

#endif
