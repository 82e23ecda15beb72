#include "mixers.h"

#include <stdlib.h>
#include <string.h>

#include "instruction_sets.h"

enum {
  MOST_ROWS = 2048,
  MOST_WIDTH = 64,
  MOST_CHANNELS = 1 << 16,
  MOST_HEAD_SIZE = 512,
  TASK_CHANNELS = 512,   // of a short convolution
  UPDATES_AT_ONCE = 16,  // their keys and deltas stay in the first cache
  MOST_STRIP_COLUMNS = 64,
};

#define L2_EPSILON 1e-6f  // transformers adds it to the sum of a key's squares

typedef struct {
  MixerShape shape;
  int key_heads;
  size_t window, recurrence;           // where they lie in a snapshot, counted in floats
  size_t inputs, keys, deltas, decays;  // where they lie among what is kept of one row
} Layer;

// A row of the pass.
typedef struct {
  const float *snapshot;  // of its sequence
  int parent;             // within the pass; -1 for a root
} Row;

// One thread's memory for a DeltaNet head.
typedef struct {
  float *strip;              // [key_size, strip_columns]
  float *queries;           // [rows, key_size]
  float *outputs;           // [rows, value_size]
  float *betas, *overlaps;  // [rows]. An overlap is the product of a row's query and key.
} Scratch;

struct Mixers {
  const FloatKernels *floats;
  Pool *pool;
  int layer_count, most_heads, most_head_size;
  size_t snapshot_floats, row_floats;
  int row_count, capacity;  // of the pass, and of the memory below
  float *kept;              // for a commit: each of the layers' arrays in turn, [capacity, size]
  float *scratch;           // for each thread
  Row rows[MOST_ROWS];
  Layer layers[];
};

typedef struct {
  const Mixers *mixers;
  const Layer *layer;
  MixerPlan plan;
  const Tensor *operands;
} Job;

typedef struct {
  const Mixers *mixers;
  const float *source;
  float *target;
  int count;
  const int32_t *rows;
} Replay;

// An allocation has LINE bytes to spare, so that its vectors need not straddle cache lines.
static float *aligned(float *memory) { return (float *)rounded_up((size_t)memory, LINE); }

// One row's part of an array that is kept for a commit, whose rows have `size` floats.
static float *kept_at(const Mixers *m, size_t array, int size, int row) {
  return aligned(m->kept) + array * m->capacity + (size_t)row * size;
}

static float *input_at(const Mixers *m, const Layer *layer, int row) {
  return kept_at(m, layer->inputs, layer->shape.channels, row);
}

// What a row changes in one head's state.
static Update update_of(const Mixers *m, const Layer *layer, int head, int row) {
  const MixerShape *shape = &layer->shape;
  const int key_head = head / (shape->heads / layer->key_heads);
  return (Update){
      .key = kept_at(m, layer->keys + key_head * shape->key_size, shape->key_size, row),
      .delta = kept_at(m, layer->deltas + head * shape->value_size, shape->value_size, row),
      .decay = kept_at(m, layer->decays + head, 1, row),
  };
}

static size_t scratch_floats(const Mixers *m) {
  return rounded_up((size_t)m->most_head_size * (MOST_STRIP_COLUMNS + 2 * m->capacity) + 2 * m->capacity, LINE);
}

static Scratch scratch_of(const Mixers *m, int thread) {
  Scratch scratch = {.strip = aligned(m->scratch) + thread * scratch_floats(m)};
  scratch.queries = scratch.strip + m->most_head_size * MOST_STRIP_COLUMNS;
  scratch.outputs = scratch.queries + m->most_head_size * m->capacity;
  scratch.betas = scratch.outputs + m->most_head_size * m->capacity;
  scratch.overlaps = scratch.betas + m->capacity;
  return scratch;
}

// Applies the updates of some rows, in order. Afterwards the strip reads what it has written.
static void apply_rows(const Mixers *m, const Layer *layer, int head, Strip *strip, const int32_t *rows, int count) {
  for (int first = 0; first < count; first += UPDATES_AT_ONCE) {
    Update updates[UPDATES_AT_ONCE];
    const int own_count = least(UPDATES_AT_ONCE, count - first);
    for (int index = 0; index < own_count; index++) updates[index] = update_of(m, layer, head, rows[first + index]);
    m->floats->update_strip(strip, updates, own_count);
    strip->from = strip->to;
    strip->from_stride = strip->to_stride;
  }
}

// Convolves `count` channels of a row, from `first` on. The inputs of the row and of its ancestors are kept already.
static void convolve(const Job *job, float *to, int row, int first, int count) {
  const Mixers *m = job->mixers;
  const MixerShape *shape = &job->layer->shape;
  const float *window = m->rows[row].snapshot + job->layer->window, *inputs[MOST_WIDTH];
  int slot = shape->width - 1;
  for (int tap = shape->width - 1; tap >= 0; tap--) {
    inputs[tap] = first + (row < 0 ? window + (size_t)--slot * shape->channels : input_at(m, job->layer, row));
    row = row < 0 ? row : m->rows[row].parent;
  }
  const float *taps = job->operands[TAPS].data, *offsets = job->operands[TAP_OFFSETS].data;
  m->floats->convolve(to, inputs, taps + first, shape->channels, shape->width, count);
  for (int at = 0; job->plan.has_offsets && at < count; at++) to[at] += offsets[first + at];
}

static void run_short_convolution(const void *context, int task, int thread) {
  const Job *job = context;
  const Mixers *m = job->mixers;
  const int channels = job->layer->shape.channels;
  const int first = task * TASK_CHANNELS, count = least(TASK_CHANNELS, channels - first);
  (void)thread;
  for (int row = 0; row < m->row_count; row++) {
    const float *keys = (float *)job->operands[PROJECTED].data + (size_t)row * 3 * channels + first;
    const float *queries = keys + channels, *values = queries + channels;
    float *inputs = input_at(m, job->layer, row) + first;
    float *mixed = (float *)job->operands[MIXED].data + (size_t)row * channels + first;
    for (int at = 0; at < count; at++) inputs[at] = keys[at] * values[at];
    convolve(job, mixed, row, first, count);
    for (int at = 0; at < count; at++) mixed[at] *= queries[at];
  }
}

static const float *projected_at(const Job *job, int row) {
  const MixerShape *shape = &job->layer->shape;
  return (float *)job->operands[PROJECTED].data + (size_t)row * (shape->channels + shape->heads * shape->value_size);
}

// Keeps some of a row's DeltaNet channels as the convolution's inputs, convolves them, and applies SiLU.
static void convolve_projected(const Job *job, float *to, int row, int first, int count) {
  memcpy(input_at(job->mixers, job->layer, row) + first, projected_at(job, row) + first, count * sizeof(float));
  convolve(job, to, row, first, count);
  job->mixers->floats->activate(to, to, count, SILU);
}

// Gives a row the length 1 / sqrt(divisor).
static void normalize(const FloatKernels *floats, float *row, int size, float divisor) {
  float inverse_root = size * divisor;
  floats->activate(&inverse_root, &inverse_root, 1, RSQRT);
  const float factor = floats->rms_factor(row, size, L2_EPSILON / size) * inverse_root;
  for (int at = 0; at < size; at++) row[at] *= factor;
}

// Applies the output norm and the output gate to one head of a row.
static void finish_head(const Job *job, int head, int row, const float *output) {
  const MixerShape *shape = &job->layer->shape;
  const FloatKernels *floats = job->mixers->floats;
  const int size = shape->value_size;
  const float *weights = job->operands[OUTPUT_NORM].data;
  float *mixed = (float *)job->operands[MIXED].data + ((size_t)row * shape->heads + head) * size;
  const float factor = floats->rms_factor(output, size, job->plan.epsilon);
  floats->activate(mixed, projected_at(job, row) + shape->channels + head * size, size, SILU);
  for (int at = 0; at < size; at++) mixed[at] *= output[at] * factor * weights[at];
}

// Gives one head of a row its values, which `run_strip` turns into its delta, and its numbers.
static void begin_head(const Job *job, int head, int row, Scratch scratch) {
  const MixerShape *shape = &job->layer->shape;
  const FloatKernels *floats = job->mixers->floats;
  const Update own = update_of(job->mixers, job->layer, head, row);
  const float *gates = (float *)job->operands[GATES].data + (size_t)row * 2 * shape->heads;
  const float *rates = job->operands[DECAY_RATES].data, *query = scratch.queries + (size_t)row * shape->key_size;
  float products[MOST_HEAD_SIZE];
  for (int at = 0; at < shape->key_size; at++) products[at] = query[at] * own.key[at];
  scratch.overlaps[row] = floats->sum(products, shape->key_size);
  floats->activate(scratch.betas + row, gates + head, 1, SIGMOID);
  *own.decay = floats->decay(gates[shape->heads + head], rates[head]);
  const int first_value = shape->channels - (shape->heads - head) * shape->value_size;
  convolve_projected(job, own.delta, row, first_value, shape->value_size);
}

// Writes a row's ancestors to the end of `rows`, from the root down, and returns how many there are.
static int list_ancestors(const Mixers *m, int row, int32_t rows[MOST_ROWS]) {
  int count = 0;
  while ((row = m->rows[row].parent) >= 0) rows[MOST_ROWS - ++count] = row;
  return count;
}

// Takes a few columns of one head through all rows, so that they stay in the first cache. A row's update is applied
// only when a child reads the state, in the same sweep.
static void run_strip(const Job *job, int head, int first_column, Scratch scratch) {
  const Mixers *m = job->mixers;
  const Layer *layer = job->layer;
  const int key_size = layer->shape.key_size, size = layer->shape.value_size;
  const int columns = least(m->floats->strip_columns, size - first_column);
  const size_t offset = layer->recurrence + (size_t)head * key_size * size + first_column;
  int held = -1;  // the row after which `scratch.strip` is the state
  for (int row = 0; row < m->row_count; row++) {
    const int parent = m->rows[row].parent;
    const int needs_update = parent >= 0 && parent != held;
    const int starts_from_held = parent >= 0 && held >= 0 && (parent == held || m->rows[parent].parent == held);
    Strip strip = {scratch.strip, scratch.strip, columns, columns, key_size, first_column, columns};
    if (!starts_from_held) {
      int32_t ancestors[MOST_ROWS];
      const int count = parent < 0 ? 0 : list_ancestors(m, parent, ancestors);
      strip.from = m->rows[row].snapshot + offset;
      strip.from_stride = size;
      apply_rows(m, layer, head, &strip, ancestors + MOST_ROWS - count, count);
    }
    held = needs_update ? parent : held;

    const Update own = update_of(m, layer, head, row), of_parent = update_of(m, layer, head, most(parent, 0));
    float recalled[MOST_STRIP_COLUMNS], *output = scratch.outputs + (size_t)row * size + first_column;
    const Reading reading = {own.key, scratch.queries + (size_t)row * key_size, recalled, output};
    m->floats->read_strip(&strip, needs_update ? &of_parent : NULL, &reading);
    float *delta = own.delta + first_column;
    const float decay = *own.decay, beta = scratch.betas[row], overlap = scratch.overlaps[row];
    for (int at = 0; at < columns; at++) {
      delta[at] = (delta[at] - recalled[at] * decay) * beta;
      output[at] = output[at] * decay + delta[at] * overlap;
    }
  }
}

static void run_head(const Job *job, int head, Scratch scratch) {
  const int rows = job->mixers->row_count, size = job->layer->shape.value_size;
  for (int row = 0; row < rows; row++) begin_head(job, head, row, scratch);
  for (int column = 0; column < size; column += job->mixers->floats->strip_columns) {
    run_strip(job, head, column, scratch);
  }
  for (int row = 0; row < rows; row++) finish_head(job, head, row, scratch.outputs + (size_t)row * size);
}

// A task is one key head, with the heads that share its queries and keys.
static void run_delta_net(const void *context, int key_head, int thread) {
  const Job *job = context;
  const Mixers *m = job->mixers;
  const Layer *layer = job->layer;
  const int size = layer->shape.key_size, group = layer->shape.heads / layer->key_heads;
  const Scratch scratch = scratch_of(m, thread);
  for (int row = 0; row < m->row_count; row++) {
    float *query = scratch.queries + (size_t)row * size, *key = update_of(m, layer, key_head * group, row).key;
    convolve_projected(job, query, row, key_head * size, size);
    convolve_projected(job, key, row, (layer->key_heads + key_head) * size, size);
    normalize(m->floats, query, size, size);
    normalize(m->floats, key, size, 1);
  }
  for (int head = key_head * group; head < (key_head + 1) * group; head++) run_head(job, head, scratch);
}

static int has_floats(Tensor tensor, size_t count) { return tensor.bytes == count * sizeof(float); }

// A plan comes from a file, so nothing in it is trusted.
Status mixers_run(Mixers *m, const Tensor operands[MIXER_OPERANDS]) {
  Job job = {.mixers = m, .operands = operands};
  if (!m || !m->row_count || operands[PLAN].bytes != sizeof(MixerPlan)) return BAD_SHAPE;
  memcpy(&job.plan, operands[PLAN].data, sizeof(MixerPlan));
  if (!is_within(job.plan.layer, 0, m->layer_count - 1) || job.plan.rows < m->row_count) return BAD_SHAPE;
  job.layer = &m->layers[job.plan.layer];
  const MixerShape shape = job.layer->shape;
  const size_t rows = job.plan.rows, mixed = shape.heads ? shape.heads * shape.value_size : shape.channels;
  const int fits = has_floats(operands[PROJECTED], rows * (shape.channels + (shape.heads ? mixed : 2 * mixed))) &&
                   has_floats(operands[TAPS], (size_t)shape.width * shape.channels) &&
                   (!job.plan.has_offsets || has_floats(operands[TAP_OFFSETS], shape.channels)) &&
                   has_floats(operands[MIXED], rows * mixed);
  const int fits_delta_net = has_floats(operands[GATES], rows * 2 * shape.heads) &&
                             has_floats(operands[DECAY_RATES], shape.heads) &&
                             has_floats(operands[OUTPUT_NORM], shape.value_size);
  if (!fits || (shape.heads && !fits_delta_net)) return BAD_SHAPE;

  if (shape.heads) {
    pool_run(m->pool, run_delta_net, &job, job.layer->key_heads);
  } else {
    pool_run(m->pool, run_short_convolution, &job, (shape.channels - 1) / TASK_CHANNELS + 1);
  }
  memset((float *)operands[MIXED].data + m->row_count * mixed, 0, (rows - m->row_count) * mixed * sizeof(float));
  return OK;
}

// Each layer has a task for each head, and then one for its window.
static void run_replay(const void *context, int task, int thread) {
  const Replay *replay = context;
  const Mixers *m = replay->mixers;
  const Layer *layer = &m->layers[task / (m->most_heads + 1)];
  const MixerShape shape = layer->shape;
  const int head = task % (m->most_heads + 1), slots = shape.width - 1;
  (void)thread;
  if (head < shape.heads) {
    const size_t offset = layer->recurrence + (size_t)head * shape.key_size * shape.value_size;
    const int size = shape.value_size;
    Strip whole = {replay->source + offset, replay->target + offset, size, size, shape.key_size, 0, size};
    apply_rows(m, layer, head, &whole, replay->rows, replay->count);
  }
  for (int slot = 0; head == m->most_heads && slot < slots; slot++) {
    const int index = replay->count - slots + slot;  // among the accepted rows
    const float *from = index < 0 ? replay->source + layer->window + (size_t)(slots + index) * shape.channels
                                  : input_at(m, layer, replay->rows[index]);
    memcpy(replay->target + layer->window + (size_t)slot * shape.channels, from, shape.channels * sizeof(float));
  }
}

Status mixers_replay(Mixers *m, Tensor source, Tensor target, int count, const int32_t *rows) {
  if (!has_floats(source, m->snapshot_floats) || !has_floats(target, m->snapshot_floats)) return BAD_SHAPE;
  if (!is_within(count, 1, m->row_count)) return BAD_SHAPE;
  for (int index = 0; index < count; index++) {
    if (!is_within(rows[index], 0, m->row_count - 1)) return BAD_SHAPE;
  }
  const Replay replay = {m, source.data, target.data, count, rows};
  pool_run(m->pool, run_replay, &replay, m->layer_count * (m->most_heads + 1));
  return OK;
}

// Makes room for a pass. What a long prefill needed is given back once the passes are short again.
static Status reserve(Mixers *m, int rows) {
  enum { LEAST_CAPACITY = 16 };
  const int wanted = most(rows, LEAST_CAPACITY);
  if (wanted <= m->capacity && m->capacity <= 4 * wanted) return OK;
  free(m->kept);
  free(m->scratch);
  m->capacity = wanted;
  m->kept = malloc(wanted * m->row_floats * sizeof(float) + LINE);
  m->scratch = malloc(pool_threads(m->pool) * scratch_floats(m) * sizeof(float) + LINE);
  if (m->kept && m->scratch) return OK;
  m->capacity = 0;
  return NO_MEMORY;
}

Status mixers_begin(Mixers *m, int count, const MixerSequence *sequences, const int32_t *parents) {
  m->row_count = 0;  // no operation runs until the whole description has been accepted
  int first_row = 0;
  for (const MixerSequence *sequence = sequences; sequence < sequences + count; sequence++) {
    if (!is_within(sequence->rows, 1, MOST_ROWS - first_row)) return BAD_SHAPE;
    if (!has_floats(sequence->snapshot, m->snapshot_floats)) return BAD_SHAPE;
    for (int row = 0; row < sequence->rows; row++) {
      const int parent = parents[first_row + row];
      if (!is_within(parent, row ? 0 : -1, row - 1)) return BAD_SHAPE;
      m->rows[first_row + row] = (Row){sequence->snapshot.data, row ? first_row + parent : -1};
    }
    first_row += sequence->rows;
  }
  const Status status = first_row ? reserve(m, first_row) : BAD_SHAPE;
  m->row_count = status ? 0 : first_row;
  return status;
}

// Returns the number of key heads, or -1 if a size is out of range.
static int key_heads_of(MixerShape shape) {
  if (!is_within(shape.width, 2, MOST_WIDTH) || !is_within(shape.channels, 1, MOST_CHANNELS)) return -1;
  if (!shape.heads) return shape.key_size || shape.value_size ? -1 : 0;
  if (!is_within(shape.heads, 1, MOST_CHANNELS)) return -1;
  if (!is_within(shape.key_size, 1, MOST_HEAD_SIZE) || !is_within(shape.value_size, 1, MOST_HEAD_SIZE)) return -1;
  const int keyed = shape.channels - shape.heads * shape.value_size, key_heads = keyed / (2 * shape.key_size);
  return key_heads > 0 && keyed == 2 * key_heads * shape.key_size && shape.heads % key_heads == 0 ? key_heads : -1;
}

// Returns where a part of `size` begins, and moves `end` past it.
static size_t take(size_t *end, size_t size) { return (*end += size) - size; }

Mixers *mixers_create(Pool *pool, int instructions, int count, const MixerShape *shapes) {
  if (!instruction_set(instructions) || !is_within(count, 1, 1024)) return NULL;
  for (int index = 0; index < count; index++) {
    if (key_heads_of(shapes[index]) < 0) return NULL;
  }
  Mixers *m = calloc(1, sizeof(Mixers) + count * sizeof(Layer));
  if (!m) return NULL;
  m->floats = instruction_set(instructions)->floats;
  m->pool = pool;
  m->layer_count = count;
  for (Layer *layer = m->layers; layer < m->layers + count; layer++) {
    const MixerShape shape = layer->shape = *shapes++;
    layer->key_heads = key_heads_of(shape);
    layer->window = take(&m->snapshot_floats, (size_t)(shape.width - 1) * shape.channels);
    layer->recurrence = take(&m->snapshot_floats, (size_t)shape.heads * shape.key_size * shape.value_size);
    layer->inputs = take(&m->row_floats, shape.channels);
    layer->keys = take(&m->row_floats, layer->key_heads * shape.key_size);
    layer->deltas = take(&m->row_floats, shape.heads * shape.value_size);
    layer->decays = take(&m->row_floats, shape.heads);
    m->most_heads = most(m->most_heads, shape.heads);
    m->most_head_size = most(m->most_head_size, most(shape.key_size, shape.value_size));
  }
  return m;
}

void mixers_destroy(Mixers *m) {
  free(m->kept);
  free(m->scratch);
  free(m);
}
