// The interface of the float kernels. Each .c file beside this one builds them for one kind of vector.
#ifndef LITERT_EXECUTOR_FLOATS_H_
#define LITERT_EXECUTOR_FLOATS_H_

#include <stdint.h>

#include "matmul/matmul.h"
#include "tensor.h"

enum {
  QUERY_TILE = 6,  // queries that share one reading of the cache
  ROW_LANES = 16,  // a sum along a row is so many partial sums, whatever the width of a vector
};

// sums[row, column] (+)= left[row, k] * right[k, column], for k in order and one panel of columns.
typedef struct {
  const float *left;
  const char *right, *ahead;  // both in the KV cache; the second is prefetched meanwhile
  float *sums;
  size_t left_stride, right_stride, sums_stride;
  int depth, resumes;
  Ahead *later;  // the next segment, which is prefetched too
} Matmul;

// A query's softmax over some of its keys, not yet divided by its total.
typedef struct {
  _Alignas(64) float top, total;
  _Alignas(64) float sums[];  // [head_size], padded to whole blocks
} Partial;

// A function of one float. GELU is the approximation by tanh.
typedef enum { NO_ACTIVATION, SILU, GELU, SIGMOID, TANH, RSQRT } Activation;

// What a panel's output channels have beside their weights.
typedef struct {
  float scales[PANEL], biases[PANEL];
  int32_t terms[PANEL];  // for the micro-kernel
} Channels;

// The scales at which a panel's channels are rounded to int8.
typedef struct {
  float scales[PANEL], inverses[PANEL];
} Rounding;

// What turns a micro-kernel's results into a matmul's.
typedef struct {
  int rows, count;  // `count` is the number of outputs to write
  Activation gate;  // if there is one, an output is gate(channel i) * channel (i + PANEL / 2)
  const Channels *channels;
  const float *row_scales;
  const Rounding *rounding;  // comes before the gate, unless it is NULL
  const float *residual;  // is added, unless it is NULL
  float *outputs;
  size_t stride;  // between the rows of both
} Epilogue;

// What one token changes in a DeltaNet head: state = state * decay + outer(key, delta).
typedef struct {
  float *key, *delta, *decay;
} Update;

// Some columns of a head's state, [key_size, columns], before and after its updates. The two may be one.
typedef struct {
  const float *from;
  float *to;
  int from_stride, to_stride;
  int key_size, first_column, columns;  // `first_column` is where they begin in a delta
} Strip;

// What a row reads of a strip: key @ strip, and query @ strip.
typedef struct {
  const float *key, *query;
  float *recalled, *output;
} Reading;

typedef struct {
  // For attention.c.
  int panel;
  void (*multiply)(const Matmul *matmul, int rows, int is_half);
  void (*weigh)(float *scores, int count, Partial *partial);
  void (*merge)(Partial *whole, const Partial *part, int size);
  void (*rotate)(float *to, const float *from, const float *cos, const float *sin, int size);
  int (*narrow)(char *to, const float *from, int size);

  // For linear.c and rowwise.c. A quantized row's steps are `stride` apart, and its scale is returned.
  // Given a `factor`, the row is multiplied by that and rounded to int8, with a scale of 1.
  float (*sum)(const float *row, int size);
  float (*rms_factor)(const float *row, int size, float epsilon);
  float (*quantize_for_int8)(Int8Inputs *to, int stride, const float *row, const float *weights, int size,
                             const float *factor);
  float (*quantize_for_int4)(Int4Inputs *to, int stride, const float *row, const float *weights, int size,
                             const float *factor);
  void (*finish)(const Epilogue *epilogue, float (*sums)[PANEL]);
  void (*activate)(float *to, const float *from, int size, Activation activation);

  // For mixers.c.
  void (*convolve)(float *to, const float *const *inputs, const float *taps, size_t stride, int width, int count);
  float (*decay)(float x, float rate);
  int strip_columns;
  void (*update_strip)(const Strip *strip, const Update *updates, int count);
  void (*read_strip)(const Strip *strip, const Update *update, const Reading *reading);  // after `update`, unless NULL
} FloatKernels;

extern const FloatKernels floats_scalar, floats_avx2, floats_avx512, floats_neon;

#endif
