// Calls the kernels for a test in another process, so that they can run under a sanitizer or an emulator.
//
// A request is a command, a count, and that many blocks, each after its size. The reply is a status and the blocks.
// Each block has an allocation of just its size, so that a sanitizer sees any access beyond it.
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "attention.h"
#include "linear.h"

enum { VARIANT, CREATE, BEGIN, RUN, KEEP, COPY, TRUNCATE, MULTIPLY };

static Pool *pool;
static Attention *attention;
static Linear *linear;

static void destroy(void) {
  if (linear) linear_destroy(linear);
  if (attention) attention_destroy(attention);
  if (pool) pool_destroy(pool);
}

static int32_t next_number(void) {
  int32_t number = -1;
  return fread(&number, sizeof number, 1, stdin) ? number : -1;
}

// Except for RUN, the first block has the arguments that are numbers.
static int32_t obey(int command, const Tensor *blocks) {
  const int32_t *n = blocks[0].data;
  switch (command) {
    case VARIANT:
      if (attention_variant(n[0])) strcpy(blocks[1].data, attention_variant(n[0]));
      return 0;
    case CREATE:
      destroy();
      pool = pool_create(n[1], 20);
      linear = linear_create(pool, n[0]);
      return !(attention = attention_create(pool, n[0], n[2], n[3], n[4], blocks[1].data));
    case BEGIN:
      return attention_begin(attention, n[0], n[1], blocks[1].data, n[2]);
    case RUN:
      return attention_run(attention, blocks);
    case KEEP:
      return attention_keep(attention, n[0], n[1], blocks[1].data);
    case COPY:
      return attention_copy(attention, n[0], n[1], n[2], blocks[1].data, blocks[2].data, n[3]);
    case MULTIPLY:
      return linear_run(linear, blocks + 1, n[0]);
    default:
      attention_truncate(attention, n[0]);
      return 0;
  }
}

int main(void) {
  for (int command; (command = next_number()) >= 0; fflush(stdout)) {
    Tensor blocks[OPERANDS] = {0};
    const int count = next_number();
    for (Tensor *block = blocks; block < blocks + count; block++) {
      block->bytes = next_number();
      block->data = malloc(block->bytes);
      if (fread(block->data, 1, block->bytes, stdin) != block->bytes) return 1;
    }
    const int32_t status = obey(command, blocks);
    fwrite(&status, sizeof status, 1, stdout);
    for (Tensor *block = blocks; block < blocks + count; block++) {
      fwrite(block->data, 1, block->bytes, stdout);
      free(block->data);
    }
  }
  destroy();
  return 0;
}
