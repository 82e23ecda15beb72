// A linear layer's weights, laid out for the micro-kernels. packing.py mirrors these declarations.
#ifndef LITERT_EXECUTOR_PACKING_H_
#define LITERT_EXECUTOR_PACKING_H_

#include <stdint.h>

#include "instruction_sets.h"
#include "pool.h"

// How a bundle stores a matrix. The kept formats have a quantized checkpoint's own integers, as the int4 digits that
// graph/kept_matmul.py describes. Packing restores the integers.
enum { FORMAT_INT4 = 4, FORMAT_INT8 = 8, KEPT = 256, FORMAT_KEPT_INT4 = KEPT + 4, FORMAT_KEPT_INT8 = KEPT + 8 };
enum { BY_CHANNEL = 2 * KEPT, FORMAT_INT2_BY_CHANNEL = BY_CHANNEL + 2, FORMAT_INT4_BY_CHANNEL = BY_CHANNEL + 4 };
enum { MAX_INPUTS = 1 << 16 };

static inline int bits_of(int format) { return format % KEPT; }
static inline int has_blocks(int format) { return format != FORMAT_INT8 && format < BY_CHANNEL; }

// One layer, or a gate and its up projection. A panel then has 8 channels of the gate, and then 8 of the other.
typedef struct {
  int32_t layers, inputs, outputs, format;
} MatrixShape;

// A layer's constants. They need not be aligned. Of the values in one byte, the first has the lowest bits.
//
//   Format     weights                                                    scales
//   INT8       int8 [outputs, inputs]                                     float32 [outputs] or [1]
//   BY_CHANNEL int2 or int4 [outputs, inputs]                             the same
//   INT4       int4 [outputs, inputs]                                     float16 [outputs, blocks]
//   KEPT_INT4  the same, but complemented where the scale is negative     float32 [outputs], then that
//   KEPT_INT8  int4 [outputs, 2, inputs]: the high digits, and the low    the same
typedef struct {
  Tensor weights, scales;
  Tensor biases;  // float32 [outputs], or no bytes
} LayerSource;

// Where a packed matrix has its parts. It is the same for every instruction set, though their contents are not.
typedef struct {
  int steps, panels;
  int blocks;           // of a channel, or 0
  size_t plane_bytes;   // the planes come first, each [panels, steps, LINE]
  size_t block_scales;  // the offset of float16 [panels, blocks, PANEL]
  size_t channels;      // the offset of Channels [panels]
  size_t bytes;         // 0 if the shape is out of range
} MatrixLayout;

MatrixLayout matrix_layout(MatrixShape shape);
EXPORTED size_t matrix_bytes(const MatrixShape *shape);

static inline const MicroKernel *micro_kernel(const InstructionSet *set, int format) {
  if (bits_of(format) < 8) return &set->matmuls->int4;
  return has_blocks(format) ? &set->matmuls->int8_blocks : &set->matmuls->int8;
}

// Packs the shape's layers into `packed`, for that instruction set.
EXPORTED Status matrix_pack(Pool *pool, int instructions, const MatrixShape *shape, const LayerSource *layers,
                            const Tensor *packed);

#endif
