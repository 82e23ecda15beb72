// Paged attention for the CPU, for a batch of draft trees. kernel.py mirrors these declarations.
//
// A query's result is the same bits whatever else is in its pass, and however many threads there are: its keys are cut
// into segments at fixed positions, and every sum runs in the order of positions or is exact.
#ifndef LITERT_EXECUTOR_ATTENTION_H_
#define LITERT_EXECUTOR_ATTENTION_H_

#include <stdint.h>

#include "pool.h"
#include "system.h"
#include "tensor.h"

// The caller owns the KV cache, in blocks of BLOCK slots. A slab interleaves SLAB_BLOCKS blocks, so that one KV head of
// neighbouring blocks is one run of memory: scattered runs of one block are much slower to read.
// For each layer's cache in turn, a slab holds the keys [kv_heads, SLAB_BLOCKS, head_size, BLOCK] and then the values
// [kv_heads, SLAB_BLOCKS, BLOCK, head_size]. SLAB_PADDING readable bytes follow.
enum { BLOCK = 64, SLAB_BLOCKS = 4, SLAB_PADDING = 256 };

typedef struct {
  char *slab;
  size_t index;  // within the slab
} Block;

typedef struct Attention Attention;

// The layers in which a chain's rows also see the later ones, as some models let an image's.
typedef enum { IN_NO_LAYER, IN_SLIDING_LAYERS, IN_ALL_LAYERS } Bidirectional;

// One sequence of a pass. Its `rows` follow those of the sequence before it.
typedef struct {
  const Block *blocks;  // its block table, with room for `length + rows` slots
  int32_t block_count, length, rows, bidirectional;
} Sequence;

typedef struct {
  int32_t kv_heads, head_size;
} CacheShape;

// Where [heads, rows, head_size] lies in a tensor, counted in floats. A head's channels are adjacent.
typedef struct {
  int32_t offset, head_stride, row_stride;
} View;

typedef enum {
  READS_CACHE,   // a drafter's step, which has no keys of its own
  WRITES_ROWS,   // puts the pass's keys and values in the slots after the cached ones, and attends to both
  READS_ROWS,    // attends to both, as an earlier layer has written them
  SCORES_CACHE,  // gives the scores [kv_heads, group, slots] of one row for the latest slots, with no softmax
} Mode;

// What one operation in a graph does. Its result is [rows, kv_heads * group, head_size], but for SCORES_CACHE.
typedef struct {
  int32_t mode, cache, group, rows;
  int32_t slides;   // whether it keeps to the sliding window
  int32_t rotates;  // whether queries and keys still need their rope: x * cos + (x with its halves swapped) * sin
  View queries, keys, values;
  int32_t first_head, kv_heads;  // the KV heads that a drafter reads; with 0 of them, all
} Plan;

// COS and SIN are [rows, head_size].
enum { QUERIES = LIKE_RESULT + 1, KEYS, VALUES, COS, SIN, RESULT, OPERANDS };

// `instructions` is the number of an instruction set, and `is_half` makes the cache float16. Returns NULL if a size is
// out of range, or there is no memory.
EXPORTED Attention *attention_create(Pool *pool, int instructions, int is_half, int count, const CacheShape *caches);
EXPORTED void attention_destroy(Attention *attention);

// Describes the next pass: a tree for each of `count` sequences. `parents` has each row's parent within its own tree.
// In a sliding window, a row sees the `window` positions before its own. The block tables must outlast the pass.
EXPORTED Status attention_begin(Attention *attention, int count, const Sequence *sequences, const int32_t *parents,
                                int window);

// Returns OUT_OF_RANGE if a float16 cache cannot hold a key or a value.
Status attention_run(Attention *attention, const Tensor operands[OPERANDS]);

// Moves the accepted rows of a tree to the slots that follow the sequence's `length`. `path` lists them in rising
// order, and the sequence's `rows` says how many they are.
EXPORTED Status attention_commit(Attention *attention, const Sequence *sequence, const int32_t *path);

#endif
