// The kernels as LiteRT custom operations. They need none of LiteRT's headers, and do not link against it.
#include <string.h>

#include "attention.h"
#include "linear.h"

enum { LAYOUT_BYTES = 68 };  // of a LiteRtLayout

// The operations' user data, which kernel.py makes.
typedef struct {
  Attention *attention;
  Linear *linear;
  int (*get_memory)(void *buffer, void **data);  // LiteRtGetTensorBufferHostMemory
  int (*get_size)(void *buffer, size_t *bytes);  // LiteRtGetTensorBufferPackedSize
  int32_t rows;                                  // of the pass, without its padding
  int32_t status;                                // LiteRT 2.3 ignores what an operation returns, so the host looks here
} Shared;

// A LiteRtCustomOpKernel.
typedef struct {
  int (*init)(Shared *, const void *, size_t);
  int (*get_layouts)(Shared *, size_t, const char *, size_t, char *);
  int (*run)(Shared *, size_t, void *const *, size_t, void *const *);
  int (*destroy)(Shared *);
} Operation;

static int init(Shared *shared, const void *options, size_t bytes) {
  (void)shared, (void)options, (void)bytes;
  return 0;
}

static int destroy(Shared *shared) {
  (void)shared;
  return 0;
}

// LiteRT shows it the shapes of the inputs and nothing else, so one input is there only to give the result's.
static int get_layouts(Shared *shared, size_t inputs, const char *given, size_t outputs, char *wanted) {
  if (inputs <= LIKE_RESULT || outputs != 1) return shared->status = BAD_SHAPE;
  memcpy(wanted, given + LIKE_RESULT * LAYOUT_BYTES, LAYOUT_BYTES);
  return 0;
}

// The inputs, and then the result.
static Status get_operands(Shared *shared, size_t inputs, void *const *given, void *result, Tensor *operands) {
  for (size_t index = 0; index <= inputs; index++) {
    void *buffer = index < inputs ? given[index] : result;
    Tensor *operand = &operands[index];
    if (shared->get_memory(buffer, &operand->data) || shared->get_size(buffer, &operand->bytes)) return BAD_SHAPE;
  }
  return OK;
}

static int run_attention(Shared *shared, size_t inputs, void *const *given, size_t outputs, void *const *results) {
  Tensor operands[OPERANDS];
  if (shared->status) return shared->status;
  if (inputs != RESULT || outputs != 1 || get_operands(shared, inputs, given, results[0], operands)) {
    return shared->status = BAD_SHAPE;
  }
  return shared->status = attention_run(shared->attention, operands);
}

static int run_linear(Shared *shared, size_t inputs, void *const *given, size_t outputs, void *const *results) {
  Tensor operands[LINEAR_OPERANDS];
  if (shared->status) return shared->status;
  if (inputs != LINEAR_RESULT || outputs != 1 || get_operands(shared, inputs, given, results[0], operands)) {
    return shared->status = BAD_SHAPE;
  }
  return shared->status = linear_run(shared->linear, operands, shared->rows);
}

const int operands_revision_5 = 1;  // kernel.py looks for the name, to notice a library built from older sources
const Operation attention_operation = {init, get_layouts, run_attention, destroy};
const Operation linear_operation = {init, get_layouts, run_linear, destroy};
