// A hybrid's mixers for the CPU, for a batch of draft trees: gated short convolutions, and Gated DeltaNet. kernel.py
// mirrors these declarations.
//
// A pass only reads each sequence's state, and keeps what a commit needs of its rows. Both go token by token, and not
// by DeltaNet's chunked form, so a row's result is the same bits however the text was cut into passes.
#ifndef LITERT_EXECUTOR_MIXERS_H_
#define LITERT_EXECUTOR_MIXERS_H_

#include <stdint.h>

#include "pool.h"
#include "system.h"
#include "tensor.h"

typedef struct Mixers Mixers;

// For each layer in turn, a snapshot holds the window [width - 1, channels] and then the recurrence
// [heads, key_size, value_size]. A short convolution has no heads.
typedef struct {
  int32_t width, channels, heads, key_size, value_size;
} MixerShape;

// One sequence of a pass. Its `rows` follow those of the sequence before it.
typedef struct {
  Tensor snapshot;
  int32_t rows;
} MixerSequence;

typedef struct {
  int32_t layer, rows;
  int32_t has_offsets;
  float epsilon;  // of DeltaNet's output norm
} MixerPlan;

enum {
  // For a short convolution [rows, 3 * channels]. For DeltaNet, [rows, channels + heads * value_size]: its queries,
  // keys, values and output gates.
  PROJECTED = LIKE_RESULT + 1,
  TAPS,         // [width, channels], the oldest first
  TAP_OFFSETS,  // [channels]
  GATES,        // [rows, 2 * heads]: what gives each head's beta, and then its decay
  DECAY_RATES,  // [heads]
  OUTPUT_NORM,  // [value_size]
  MIXED,
  MIXER_OPERANDS
};

// `instructions` is the number of an instruction set. Returns NULL if a size is out of range, or there is no memory.
EXPORTED Mixers *mixers_create(Pool *pool, int instructions, int count, const MixerShape *shapes);
EXPORTED void mixers_destroy(Mixers *mixers);

// Describes the next pass, as `attention_begin` does. The snapshots must outlast it.
EXPORTED Status mixers_begin(Mixers *mixers, int count, const MixerSequence *sequences, const int32_t *parents);

// The results of rows beyond those of the sequences are zeros.
EXPORTED Status mixers_run(Mixers *mixers, const Tensor operands[MIXER_OPERANDS]);

// Writes to `target` what `source` becomes after `count` rows of the last pass. The two may be one.
EXPORTED Status mixers_replay(Mixers *mixers, Tensor source, Tensor target, int count, const int32_t *rows);

#endif
