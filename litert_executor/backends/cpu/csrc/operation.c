// The kernels as LiteRT custom operations. They need none of LiteRT's headers, and do not link against it.
#include <string.h>

#include "attention.h"
#include "linear.h"
#include "mixers.h"
#include "rowwise.h"

enum { LAYOUT_BYTES = 68 };  // of a LiteRtLayout

// What a model's graphs share. kernel.py makes it.
typedef struct {
  Attention *attention;
  Linear *linear;
  Rowwise *rowwise;
  Mixers *mixers;                                // NULL unless the model is a hybrid
  int (*get_memory)(void *buffer, void **data);  // LiteRtGetTensorBufferHostMemory
  int (*get_size)(void *buffer, size_t *bytes);  // LiteRtGetTensorBufferPackedSize
  int32_t rows;                                  // of the pass, without its padding
  int32_t status;                                // LiteRT 2.3 ignores what an operation returns, so the host looks here
} Shared;

// The user data of one graph's operations.
typedef struct {
  Shared *shared;
  Tensor weights;  // packed
} Graph;

// A LiteRtCustomOpKernel.
typedef struct {
  int (*init)(Graph *, const void *, size_t);
  int (*get_layouts)(Graph *, size_t, const char *, size_t, char *);
  int (*run)(Graph *, size_t, void *const *, size_t, void *const *);
  int (*destroy)(Graph *);
} Operation;

static int init(Graph *graph, const void *options, size_t bytes) {
  (void)graph, (void)options, (void)bytes;
  return 0;
}

static int destroy(Graph *graph) {
  (void)graph;
  return 0;
}

// LiteRT shows it the shapes of the inputs and nothing else, so one input is there only to give the result's.
static int get_layouts(Graph *graph, size_t inputs, const char *given, size_t outputs, char *wanted) {
  if (inputs <= LIKE_RESULT || outputs != 1) return graph->shared->status = BAD_SHAPE;
  memcpy(wanted, given + LIKE_RESULT * LAYOUT_BYTES, LAYOUT_BYTES);
  return 0;
}

// Finds the `count` operands: the inputs, and then the result. Returns whether the operation can run.
static int get_operands(Shared *shared, size_t inputs, void *const *given, size_t outputs, void *const *results,
                        Tensor *operands, size_t count) {
  if (!shared->status && (inputs != count - 1 || outputs != 1)) shared->status = BAD_SHAPE;
  for (size_t index = 0; index < count && !shared->status; index++) {
    void *buffer = index < inputs ? given[index] : results[0];
    Tensor *operand = &operands[index];
    if (shared->get_memory(buffer, &operand->data) || shared->get_size(buffer, &operand->bytes)) {
      shared->status = BAD_SHAPE;
    }
  }
  return !shared->status;
}

static int run_attention(Graph *graph, size_t inputs, void *const *given, size_t outputs, void *const *results) {
  Shared *shared = graph->shared;
  Tensor operands[OPERANDS];
  if (!get_operands(shared, inputs, given, outputs, results, operands, OPERANDS)) return shared->status;
  return shared->status = attention_run(shared->attention, operands);
}

static int run_linear(Graph *graph, size_t inputs, void *const *given, size_t outputs, void *const *results) {
  Shared *shared = graph->shared;
  Tensor operands[LINEAR_OPERANDS];
  if (!get_operands(shared, inputs, given, outputs, results, operands, LINEAR_OPERANDS)) return shared->status;
  return shared->status = linear_run(shared->linear, graph->weights, operands, shared->rows);
}

static int run_rowwise(Graph *graph, size_t inputs, void *const *given, size_t outputs, void *const *results) {
  Shared *shared = graph->shared;
  Tensor operands[ROWWISE_OPERANDS];
  if (!get_operands(shared, inputs, given, outputs, results, operands, ROWWISE_OPERANDS)) return shared->status;
  return shared->status = rowwise_run(shared->rowwise, operands);
}

static int run_mixer(Graph *graph, size_t inputs, void *const *given, size_t outputs, void *const *results) {
  Shared *shared = graph->shared;
  Tensor operands[MIXER_OPERANDS];
  if (!get_operands(shared, inputs, given, outputs, results, operands, MIXER_OPERANDS)) return shared->status;
  return shared->status = mixers_run(shared->mixers, operands);
}

EXPORTED const int operands_revision_10 = 1;  // kernel.py looks for the name, to notice a library of older sources
EXPORTED const Operation attention_operation = {init, get_layouts, run_attention, destroy};
EXPORTED const Operation linear_operation = {init, get_layouts, run_linear, destroy};
EXPORTED const Operation rowwise_operation = {init, get_layouts, run_rowwise, destroy};
EXPORTED const Operation mixer_operation = {init, get_layouts, run_mixer, destroy};
