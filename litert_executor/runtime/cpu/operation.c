// attention_run as a LiteRT custom operation. It needs none of LiteRT's headers, and does not link against it.
#include <string.h>

#include "attention.h"

enum { LAYOUT_BYTES = 68 };  // of a LiteRtLayout

// The operation's user data, which kernel.py makes.
typedef struct {
  Attention *attention;
  int (*get_memory)(void *buffer, void **data);  // LiteRtGetTensorBufferHostMemory
  int (*get_size)(void *buffer, size_t *bytes);  // LiteRtGetTensorBufferPackedSize
  int32_t status;                                // LiteRT 2.3 ignores what an operation returns, so the host looks here
} Operation;

static int init(Operation *operation, const void *options, size_t bytes) {
  (void)operation, (void)options, (void)bytes;
  return 0;
}

// LiteRT shows it the shapes of the inputs and nothing else, so one input is there only to give the result's.
static int get_layouts(Operation *operation, size_t inputs, const char *given, size_t outputs, char *wanted) {
  if (inputs != RESULT || outputs != 1) return operation->status = ATTENTION_BAD_SHAPE;
  memcpy(wanted, given + LIKE_RESULT * LAYOUT_BYTES, LAYOUT_BYTES);
  return 0;
}

static int run(Operation *operation, size_t inputs, void *const *given, size_t outputs, void *const *results) {
  if (operation->status) return operation->status;
  if (inputs != RESULT || outputs != 1) return operation->status = ATTENTION_BAD_SHAPE;
  Tensor operands[OPERANDS];
  for (int index = 0; index < OPERANDS; index++) {
    void *buffer = index == RESULT ? results[0] : given[index];
    Tensor *operand = &operands[index];
    if (operation->get_memory(buffer, &operand->data) || operation->get_size(buffer, &operand->bytes)) {
      return operation->status = ATTENTION_BAD_SHAPE;
    }
  }
  return operation->status = attention_run(operation->attention, operands);
}

static int destroy(Operation *operation) {
  (void)operation;
  return 0;
}

// A LiteRtCustomOpKernel.
const struct {
  int (*init)(Operation *, const void *, size_t);
  int (*get_layouts)(Operation *, size_t, const char *, size_t, char *);
  int (*run)(Operation *, size_t, void *const *, size_t, void *const *);
  int (*destroy)(Operation *);
} attention_operation = {init, get_layouts, run, destroy};
