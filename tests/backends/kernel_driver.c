// Calls the kernels for a test in another process, so that they can run under a sanitizer or an emulator.
//
// A request is a command, a count, and that many blocks, each after its size. The reply is a status and the blocks.
// Each block has an allocation of just its size, so that a sanitizer sees any access beyond it.
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#if defined(_WIN32)
#include <fcntl.h>
#include <io.h>
#endif

#include "attention.h"
#include "linear.h"
#include "mixers.h"
#include "rowwise.h"

enum { INSTRUCTION_SET, CREATE, BEGIN, RUN, COMMIT, STORE, LOAD, PACK, MULTIPLY, ROWWISE, MIX };
enum { MOST_SEQUENCES = 8, MOST_BLOCKS = 64, MOST_OPERANDS = 16 };

static Pool *pool;
static Attention *attention;
static Linear *linear;
static Rowwise *rowwise;
static int instructions;
static Tensor packed;  // one matrix
static Block tables[MOST_SEQUENCES][MOST_BLOCKS];  // of each sequence's KV cache
static int block_counts[MOST_SEQUENCES];

static void free_blocks(int sequence) {
  for (int index = 0; index < block_counts[sequence]; index += SLAB_BLOCKS) free(tables[sequence][index].slab);
  block_counts[sequence] = 0;
}

static int slabs_of(int sequence) { return (block_counts[sequence] + SLAB_BLOCKS - 1) / SLAB_BLOCKS; }

// `content` has whole slabs, of which the sequence gets the first `count` blocks.
static void store(int sequence, int count, const Tensor *content) {
  free_blocks(sequence);
  block_counts[sequence] = count;
  const size_t bytes = content->bytes / slabs_of(sequence);
  for (int index = 0; index < count; index += SLAB_BLOCKS) {
    char *slab = memcpy(malloc(bytes), (char *)content->data + index / SLAB_BLOCKS * bytes, bytes);
    for (int place = 0; place < SLAB_BLOCKS; place++) tables[sequence][index + place] = (Block){slab, place};
  }
}

static void load(int sequence, const Tensor *content) {
  const size_t bytes = content->bytes / slabs_of(sequence);
  for (int slab = 0; slab < slabs_of(sequence); slab++) {
    memcpy((char *)content->data + slab * bytes, tables[sequence][slab * SLAB_BLOCKS].slab, bytes);
  }
}

// `sizes` has each sequence's length and rows.
static int32_t begin(int count, const int32_t *sizes, const int32_t *parents, int window) {
  Sequence sequences[MOST_SEQUENCES];
  for (int index = 0; index < count; index++) {
    sequences[index] = (Sequence){tables[index], block_counts[index], sizes[2 * index], sizes[2 * index + 1], 0};
  }
  return attention_begin(attention, count, sequences, parents, window);
}

// `constants` has each layer's weights, scales and biases.
static int32_t pack(const MatrixShape *shape, const Tensor *constants) {
  const LayerSource layers[] = {{constants[0], constants[1], constants[2]}, {constants[3], constants[4], constants[5]}};
  free(packed.data);
  packed.bytes = matrix_bytes(shape);
  packed.data = malloc(packed.bytes);
  return matrix_pack(pool, instructions, shape, layers, &packed);
}

// Runs one mixer over two trees, and replays a path in place. The blocks before the operands are the shape, each tree's
// rows, the parents, the two snapshots and the path, which is of the second tree.
static int32_t mix(const Tensor *blocks) {
  const int32_t *rows = blocks[1].data;
  const MixerSequence sequences[] = {{blocks[3], rows[0]}, {blocks[4], rows[1]}};
  Mixers *mixers = mixers_create(pool, instructions, 1, blocks[0].data);
  if (!mixers) return BAD_SHAPE;
  Status status = mixers_begin(mixers, 2, sequences, blocks[2].data);
  if (!status) status = mixers_run(mixers, blocks + 6);
  if (!status) status = mixers_replay(mixers, blocks[4], blocks[4], blocks[5].bytes / sizeof *rows, blocks[5].data);
  mixers_destroy(mixers);
  return status;
}

static void destroy(void) {
  for (int sequence = 0; sequence < MOST_SEQUENCES; sequence++) free_blocks(sequence);
  if (linear) linear_destroy(linear);
  if (rowwise) rowwise_destroy(rowwise);
  if (attention) attention_destroy(attention);
  if (pool) pool_destroy(pool);
}

static int32_t next_number(void) {
  int32_t number = -1;
  return fread(&number, sizeof number, 1, stdin) ? number : -1;
}

// Except for RUN and ROWWISE, the first block has the arguments that are numbers.
static int32_t obey(int command, const Tensor *blocks) {
  const int32_t *n = blocks[0].data;
  switch (command) {
    case INSTRUCTION_SET:
      if (instruction_set_name(n[0])) strcpy(blocks[1].data, instruction_set_name(n[0]));
      return 0;
    case CREATE:
      destroy();
      pool = pool_create(n[1], 20);
      instructions = n[0];
      linear = linear_create(pool, instructions);
      rowwise = rowwise_create(pool, instructions);
      return !(attention = attention_create(pool, instructions, n[2], n[3], blocks[1].data));
    case BEGIN:
      return begin(n[0], blocks[1].data, blocks[2].data, n[1]);
    case RUN:
      return attention_run(attention, blocks);
    case COMMIT:
      return attention_commit(attention, &(Sequence){tables[0], block_counts[0], n[0], n[1], 0}, blocks[1].data);
    case STORE:
      store(n[0], n[1], &blocks[1]);
      return 0;
    case PACK:
      return pack(blocks[0].data, blocks + 1);
    case MULTIPLY:
      linear_score_row(linear, n[0] - 1);
      return linear_run(linear, packed, blocks + 1, n[0]);
    case ROWWISE:
      return rowwise_run(rowwise, blocks);
    case MIX:
      return mix(blocks);
    default:
      load(n[0], &blocks[1]);
      return 0;
  }
}

int main(void) {
#if defined(_WIN32)
  _setmode(_fileno(stdin), _O_BINARY);
  _setmode(_fileno(stdout), _O_BINARY);
#endif
  for (int command; (command = next_number()) >= 0; fflush(stdout)) {
    Tensor blocks[MOST_OPERANDS] = {0};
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
  free(packed.data);
  return 0;
}
