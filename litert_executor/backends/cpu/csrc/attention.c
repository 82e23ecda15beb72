// The paged attention of attention.h: how a pass is cut into tasks. floats/attention_math.h has the arithmetic.
#include "attention.h"

#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>

#include "instruction_sets.h"

enum {
  SEGMENT = 256,  // positions with one maximum. Their weights, of up to 2^23 each, must add up within 32 bits.
  BUNCH = 48,     // queries in a task
  MOST_ROWS = 2048,
  MOST_HEADS = 1024,
  MOST_CHANNELS = 1024,
  MOST_SLOTS = 1 << 24,
  SCORES_STRIDE = SEGMENT + MOST_ROWS + BLOCK + 16,  // a tree's rows lie in later slots than their positions
};
static const float MASKED = -3e4f;  // as in the bundle's masks
static const float HIDDEN = -__builtin_inff();

typedef struct {
  int kv_heads, size;
  size_t keys, values;  // their offsets in a slab
} Cache;

// One thread's own.
typedef struct {
  _Alignas(64) float scores[QUERY_TILE * SCORES_STRIDE];
  float queries[BUNCH * MOST_CHANNELS];
  char partials[(BUNCH + QUERY_TILE) * (sizeof(Partial) + MOST_CHANNELS * sizeof(float))];
} Scratch;

// One sequence's part of the pass.
typedef struct {
  Sequence sequence;
  int first_row, deepest;
  const int32_t *parents, *depths;  // of its own rows
} Tree;

// One operation, for one tree. A KV head's queries are numbered by row, and then within their group.
typedef struct {
  const Attention *attention;
  const Tree *tree;
  const Cache *cache;
  const Tensor *operands;
  const Plan *plan;
  int queries, bunches, first_segment, segments;
  size_t partial_bytes;
  atomic_int *overflows;  // set if a key or a value does not fit the cache's type
  int first_task;         // where all trees share one run of the pool
} Job;

struct Attention {
  const FloatKernels *floats;
  Pool *pool;
  int threads, is_half, cache_count;
  size_t number_bytes;
  Scratch *scratches;
  char *partials;  // of every segment, where tasks share a query's keys
  size_t partials_bytes;
  int tree_count, rows, window;  // of the pass
  int32_t parents[MOST_ROWS], depths[MOST_ROWS];
  Tree trees[MOST_ROWS];
  Job jobs[MOST_ROWS];
  Cache caches[];
};

// Where the next segment's keys and values lie, block by block.
typedef struct {
  Ahead keys[SEGMENT / BLOCK], values[SEGMENT / BLOCK];
} NextSegment;

// The positions that a query sees in one segment. The last is that of `row`, unless it is cached.
typedef struct {
  int begin, end, row;
} Span;

static void fill(float *from, const float *to, float value) {
  while (from < to) *from++ = value;
}

// One head's keys or values in the block of a slot. `offset` is that of the cache's keys or values.
static char *block_at(const Job *job, size_t offset, int head, int slot) {
  const Block block = job->tree->sequence.blocks[slot / BLOCK];
  const size_t bytes = BLOCK * job->cache->size * job->attention->number_bytes;
  return block.slab + offset + (head * SLAB_BLOCKS + block.index) * bytes;
}

static char *key_at(const Job *job, int head, int slot) {
  return block_at(job, job->cache->keys, head, slot) + slot % BLOCK * job->attention->number_bytes;
}

static char *value_at(const Job *job, int head, int slot) {
  return block_at(job, job->cache->values, head, slot) + slot % BLOCK * job->cache->size * job->attention->number_bytes;
}

// Copies one key. A stride is BLOCK in the cache, and 1 outside it.
static void copy_key(const Attention *a, char *to, int to_stride, const char *from, int from_stride, int size) {
  if (a->is_half) {
    for (int at = 0; at < size; at++) memcpy(to + 2 * at * to_stride, from + 2 * at * from_stride, 2);
  } else {
    for (int at = 0; at < size; at++) memcpy(to + 4 * at * to_stride, from + 4 * at * from_stride, 4);
  }
}

static void load_head(const Job *job, float *to, int operand, const View *view, int head, int row) {
  const int size = job->cache->size;
  const float *from = job->operands[operand].data, *cos = job->operands[COS].data, *sin = job->operands[SIN].data;
  row += job->tree->first_row;
  from += view->offset + (size_t)head * view->head_stride + (size_t)row * view->row_stride;
  if (job->plan->rotates && operand != VALUES) {
    job->attention->floats->rotate(to, from, cos + row * size, sin + row * size, size);
  } else {
    memcpy(to, from, size * sizeof(float));
  }
}

// A task is one KV head's part of BLOCK rows.
static void write_rows(const void *context, int task, int thread) {
  const Job *job = context;
  const Attention *a = job->attention;
  const int size = job->cache->size, head = task % job->cache->kv_heads, first = task / job->cache->kv_heads * BLOCK;
  float *floats = a->scratches[thread].queries;
  char *numbers = (char *)(a->is_half ? floats + MOST_CHANNELS : floats);
  for (int row = first; row < least(first + BLOCK, job->tree->sequence.rows); row++) {
    const int slot = job->tree->sequence.length + row;
    load_head(job, floats, KEYS, &job->plan->keys, head, row);
    if (a->is_half && !a->floats->narrow(numbers, floats, size)) *job->overflows = 1;
    copy_key(a, key_at(job, head, slot), BLOCK, numbers, 1, size);
    load_head(job, floats, VALUES, &job->plan->values, head, row);
    if (a->is_half && !a->floats->narrow(numbers, floats, size)) *job->overflows = 1;
    memcpy(value_at(job, head, slot), numbers, size * a->number_bytes);
  }
}

// A row lies in the slot of its position if all the rows before it are its ancestors.
static int is_displaced(const Tree *tree, int row) { return tree->depths[row] != row; }

static Span span_of(const Job *job, int row, int segment) {
  const Tree *tree = job->tree;
  const int length = tree->sequence.length, position = length + tree->depths[row];
  const int sees_later = tree->sequence.bidirectional >= (job->plan->slides ? IN_SLIDING_LAYERS : IN_ALL_LAYERS);
  const int last = sees_later ? length + tree->deepest : position;
  const int end = job->plan->mode == WRITES_ROWS || job->plan->mode == READS_ROWS ? last + 1 : length;
  const int begin = job->plan->slides ? position - job->attention->window : 0;
  Span span = {most(segment * SEGMENT, begin), least((segment + 1) * SEGMENT, end), row};
  while (is_displaced(tree, span.row) && length + tree->depths[span.row] >= span.end) {
    span.row = tree->parents[span.row];
  }
  return span;
}

// Masks every slot outside the span. `scores` are those of the slots from `first` to `last`, which hold all of it.
static void mask_scores(const Tree *tree, Span span, float *scores, int first, int last) {
  for (int row = span.row; is_displaced(tree, row) && span.begin < span.end; row = tree->parents[row], span.end--) {
    const int slot = tree->sequence.length + row;
    fill(scores + (slot + 1 - first), scores + (last - first), HIDDEN);
    last = slot;
  }
  fill(scores + (span.end - first), scores + (last - first), HIDDEN);
  fill(scores, scores + (span.begin - first), HIDDEN);
}

// Multiplies queries with the keys of the slots from `first` to `last`, which are whole blocks.
static void score(const Job *job, int head, const float *queries, int count, float *scores, int first, int last,
                  NextSegment *next) {
  const Attention *a = job->attention;
  const size_t size = job->cache->size;
  Matmul matmul = {.left = queries, .left_stride = size, .right_stride = BLOCK, .sums_stride = SCORES_STRIDE};
  matmul.depth = size;
  for (int slot = first; slot < last; slot += a->floats->panel) {
    const int block = slot / BLOCK * BLOCK, is_last = block + BLOCK == last;
    matmul.right = key_at(job, head, slot);
    matmul.ahead = is_last ? value_at(job, head, first) : key_at(job, head, block + BLOCK);
    matmul.ahead += (slot - block) * size * a->number_bytes;
    matmul.later = &next->keys[slot % SEGMENT / BLOCK];
    matmul.sums = scores + (slot - first);
    a->floats->multiply(&matmul, count, a->is_half);
  }
}

static Partial *partial_at(const Job *job, char *partials, size_t index) {
  return (Partial *)(partials + index * job->partial_bytes);
}

// Gives each of a tile's queries, from number `query` on, its Partial of one segment.
static void attend(const Job *job, int head, int segment, int query, int count, const float *queries, char *partials,
                   float *scores, NextSegment *next) {
  const Attention *a = job->attention;
  Span spans[QUERY_TILE];
  int begin = INT32_MAX, end = 0;  // the slots that any of them sees
  for (int index = 0; index < count; index++) {
    const Span span = spans[index] = span_of(job, (query + index) / job->plan->group, segment);
    partial_at(job, partials, index)->total = 0;
    if (span.begin >= span.end) continue;
    begin = least(begin, span.begin);
    end = most(end, is_displaced(job->tree, span.row) ? job->tree->sequence.length + span.row + 1 : span.end);
  }
  if (!end) return;

  const int first = begin / BLOCK * BLOCK, last = rounded_up(end, BLOCK);
  score(job, head, queries, count, scores, first, last, next);
  for (int index = 0; index < count; index++) {
    if (spans[index].begin >= spans[index].end) continue;  // its sums will be noise, under a total of 0
    mask_scores(job->tree, spans[index], scores + index * SCORES_STRIDE, first, last);
    a->floats->weigh(scores + index * SCORES_STRIDE, last - first, partial_at(job, partials, index));
  }

  // A last panel that passes the head's end reads the next slot's channels, into the padding of the sums.
  Matmul matmul = {.left_stride = SCORES_STRIDE, .right_stride = job->cache->size};
  matmul.sums_stride = job->partial_bytes / sizeof(float);
  for (int slot = begin; slot < end; slot += matmul.depth, matmul.resumes = 1) {
    matmul.depth = least(BLOCK - slot % BLOCK, end - slot);
    matmul.left = scores + (slot - first);
    const char *values = value_at(job, head, slot);
    matmul.later = &next->values[slot % SEGMENT / BLOCK];
    const char *following = slot + matmul.depth < end ? value_at(job, head, slot + matmul.depth) : values;
    for (int channel = 0; channel < job->cache->size; channel += a->floats->panel) {
      matmul.right = values + channel * a->number_bytes;
      matmul.ahead = following + channel * BLOCK * a->number_bytes;
      matmul.sums = partial_at(job, partials, 0)->sums + channel;
      a->floats->multiply(&matmul, count, a->is_half);
    }
  }
}

// Loads the queries of a bunch into the scratch, and returns how many they are.
static int load_queries(const Job *job, Scratch *scratch, int head, int first) {
  const int count = least(BUNCH, job->queries - first), group = job->plan->group;
  for (int query = first; query < first + count; query++) {
    float *to = scratch->queries + (query - first) * job->cache->size;
    load_head(job, to, QUERIES, &job->plan->queries, head * group + query % group, query / group);
  }
  return count;
}

static void clear(const Job *job, Partial *whole) {
  memset(whole, 0, job->partial_bytes);
  whole->top = HIDDEN;
}

static void put_result(const Job *job, int head, int query, const Partial *whole) {
  const size_t size = job->cache->size, group = job->plan->group;
  const size_t row = job->tree->first_row + query / group;
  float *result = job->operands[RESULT].data;
  result += ((row * job->cache->kv_heads + head) * group + query % group) * size;
  const float scale = whole->total ? 1 / whole->total : 0;
  for (size_t channel = 0; channel < size; channel++) result[channel] = whole->sums[channel] * scale;
}

// The segment that follows this one, to be prefetched while `count` queries attend to this one.
static NextSegment segment_after(const Job *job, int head, int segment, int count) {
  const int tiles = (count + QUERY_TILE - 1) / QUERY_TILE;
  if (++segment == job->first_segment + job->segments) {
    segment = job->first_segment;
    head++;
  }
  NextSegment next;
  for (int index = 0; index < SEGMENT / BLOCK; index++) {
    const int slot = segment * SEGMENT + index * BLOCK;
    const int exists = head < job->cache->kv_heads && slot < job->tree->sequence.length;
    const Ahead nothing = {(const char *)job, 0};
    next.keys[index] = exists ? ahead_at(key_at(job, head, slot), tiles) : nothing;
    next.values[index] = exists ? ahead_at(value_at(job, head, slot), tiles) : nothing;
  }
  return next;
}

// For many queries. A task is one bunch of them, with all its keys.
static void attend_bunch(const void *context, int task, int thread) {
  const Job *job = context;
  Scratch *scratch = &job->attention->scratches[thread];
  const int size = job->cache->size, head = task / job->bunches, first = task % job->bunches * BUNCH;
  const int count = load_queries(job, scratch, head, first);
  char *wholes = scratch->partials, *parts = (char *)partial_at(job, wholes, BUNCH);
  for (int index = 0; index < count; index++) clear(job, partial_at(job, wholes, index));
  for (int segment = job->first_segment; segment < job->first_segment + job->segments; segment++) {
    NextSegment next = segment_after(job, head, segment, count);
    for (int done = 0; done < count; done += QUERY_TILE) {
      const int tile = least(QUERY_TILE, count - done);
      attend(job, head, segment, first + done, tile, scratch->queries + done * size, parts, scratch->scores, &next);
      for (int index = 0; index < tile; index++) {
        job->attention->floats->merge(partial_at(job, wholes, done + index), partial_at(job, parts, index), size);
      }
    }
  }
  for (int index = 0; index < count; index++) put_result(job, head, first + index, partial_at(job, wholes, index));
}

// For few queries. A task is one bunch of them with one segment, so that even one KV head has work for all threads.
static void attend_segment(const void *context, int task, int thread) {
  const Job *job = context;
  Scratch *scratch = &job->attention->scratches[thread];
  const int part = task / job->bunches, first = task % job->bunches * BUNCH;
  const int head = part / job->segments, segment = job->first_segment + part % job->segments;
  const int count = load_queries(job, scratch, head, first);
  NextSegment next = segment_after(job, head, segment, count);
  for (int done = 0, tiles = (count + QUERY_TILE - 1) / QUERY_TILE; tiles; tiles--) {
    const int tile = (count - done) / tiles;  // as even as can be, since a tile of one or two is slow
    char *parts = (char *)partial_at(job, job->attention->partials, (size_t)part * job->queries + first + done);
    const float *queries = scratch->queries + done * job->cache->size;
    attend(job, head, segment, first + done, tile, queries, parts, scratch->scores, &next);
    done += tile;
  }
}

// After attend_segment. A task is one KV head.
static void merge_segments(const void *context, int head, int thread) {
  const Job *job = context;
  Partial *whole = partial_at(job, job->attention->scratches[thread].partials, 0);
  for (int query = 0; query < job->queries; query++) {
    clear(job, whole);
    for (size_t part = (size_t)head * job->segments; part < (head + 1u) * job->segments; part++) {
      const Partial *partial = partial_at(job, job->attention->partials, part * job->queries + query);
      job->attention->floats->merge(whole, partial, job->cache->size);
    }
    put_result(job, head, query, whole);
  }
}

// For SCORES_CACHE. A task is one KV head.
static void score_slots(const void *context, int head, int thread) {
  const Job *job = context;
  const int length = job->tree->sequence.length;
  Scratch *scratch = &job->attention->scratches[thread];
  const size_t slots = job->operands[RESULT].bytes / sizeof(float) / job->cache->kv_heads / job->queries;
  float *results = (float *)job->operands[RESULT].data + head * job->queries * slots;
  load_queries(job, scratch, head, 0);
  const int begin = (size_t)length > slots ? length - (int)slots : 0;  // the result has the latest that fit
  for (int first = begin / BLOCK * BLOCK, count; first < length; first += count) {
    count = least(SEGMENT, length - first);
    const int skipped = most(begin - first, 0);
    NextSegment next = {0};  // prefetches nothing
    score(job, head, scratch->queries, job->queries, scratch->scores, first, first + rounded_up(count, BLOCK), &next);
    for (int query = 0; query < job->queries; query++) {
      const float *scores = scratch->scores + query * SCORES_STRIDE + skipped;
      memcpy(results + query * slots + (first + skipped - begin), scores, (count - skipped) * sizeof(float));
    }
  }
  for (int query = 0; query < job->queries; query++) {
    fill(results + query * slots + (length - begin), results + (query + 1) * slots, MASKED);
  }
}

static int holds(const Tensor *tensor, const View *view, int64_t heads, int64_t rows, int64_t size) {
  if (view->offset < 0 || view->head_stride < 0 || view->row_stride < 0) return 0;
  const int64_t floats = view->offset + (heads - 1) * view->head_stride + (rows - 1) * view->row_stride + size;
  return (uint64_t)floats <= tensor->bytes / sizeof(float);
}

// The KV heads that a plan is for, as a cache of their own.
static Cache part_of(const Attention *a, const Plan *plan) {
  Cache part = a->caches[plan->cache];
  const size_t skipped = (size_t)plan->first_head * SLAB_BLOCKS * BLOCK * part.size * a->number_bytes;
  part.keys += skipped;
  part.values += skipped;
  part.kv_heads = plan->kv_heads ? plan->kv_heads : part.kv_heads;
  return part;
}

// A plan comes from a file, so nothing in it is trusted.
static int is_sound(const Attention *a, const Plan *plan, const Tensor *operands) {
  if (!is_within(plan->mode, READS_CACHE, SCORES_CACHE) || !is_within(plan->cache, 0, a->cache_count - 1)) return 0;
  if (!a->rows || !is_within(plan->rows, a->rows, MOST_ROWS) || !is_within(plan->group, 1, MOST_HEADS)) return 0;
  const int all = a->caches[plan->cache].kv_heads;
  if (!is_within(plan->kv_heads, 0, all)) return 0;
  if (!is_within(plan->first_head, 0, plan->kv_heads ? all - plan->kv_heads : 0)) return 0;
  const int kv_heads = part_of(a, plan).kv_heads, size = a->caches[plan->cache].size, rows = plan->rows;
  const int heads = kv_heads * plan->group;
  const View angles = {0, 0, size};
  if (heads > MOST_HEADS || !holds(&operands[QUERIES], &plan->queries, heads, rows, size)) return 0;
  if (plan->rotates && (size % 2 || !holds(&operands[COS], &angles, 1, rows, size))) return 0;
  if (plan->rotates && !holds(&operands[SIN], &angles, 1, rows, size)) return 0;
  if (plan->mode == WRITES_ROWS && !holds(&operands[KEYS], &plan->keys, kv_heads, rows, size)) return 0;
  if (plan->mode == WRITES_ROWS && !holds(&operands[VALUES], &plan->values, kv_heads, rows, size)) return 0;
  const size_t floats = operands[RESULT].bytes / sizeof(float);
  if (plan->mode != SCORES_CACHE) return floats == (size_t)rows * heads * size;
  return rows == 1 && plan->group <= QUERY_TILE && floats >= (size_t)heads;
}

// Runs tasks on the pool, or alone if they are too little work. `work` counts multiplications, or numbers moved.
// A thread wakes in about the time of 200,000.
static void run_tasks(const Attention *a, Task *task, const void *job, int tasks, size_t work) {
  if (work >= (pool_is_awake(a->pool) ? 20000 : 200000)) {
    pool_run(a->pool, task, job, tasks);
  } else {
    for (int index = 0; index < tasks; index++) task(job, index, 0);
  }
}

// One kind of task, for the jobs of all trees.
typedef struct {
  const Attention *attention;
  Task *task;
} Batch;

static void run_batch_task(const void *context, int task, int thread) {
  const Batch *batch = context;
  const Job *job = &batch->attention->jobs[batch->attention->tree_count - 1];
  while (job->first_task > task) job--;
  batch->task(job, task - job->first_task, thread);
}

// Runs every tree's tasks in one run of the pool, so that short sequences keep all threads busy.
static void run_batch(Attention *a, Task *task, int (*count_tasks)(const Job *), size_t work) {
  int tasks = 0;
  for (Job *job = a->jobs; job < a->jobs + a->tree_count; job++) {
    job->first_task = tasks;
    tasks += count_tasks(job);
  }
  run_tasks(a, run_batch_task, &(Batch){a, task}, tasks, work);
}

static int write_tasks(const Job *job) {
  return job->cache->kv_heads * ((job->tree->sequence.rows + BLOCK - 1) / BLOCK);
}

static int bunch_tasks(const Job *job) { return job->cache->kv_heads * job->bunches; }

// Fills in a job's queries and segments for its tree, and returns its work.
static size_t size_job(Job *job) {
  const Sequence *sequence = &job->tree->sequence;
  const int begin = job->plan->slides ? most(sequence->length - job->attention->window, 0) : 0;
  const int end = sequence->length + job->tree->deepest + 1;
  job->queries = sequence->rows * job->plan->group;
  job->bunches = (job->queries + BUNCH - 1) / BUNCH;
  job->first_segment = begin / SEGMENT;
  job->segments = (end - 1) / SEGMENT + 1 - job->first_segment;
  job->partial_bytes = sizeof(Partial) + rounded_up(job->cache->size, BLOCK) * sizeof(float);
  return (size_t)job->cache->kv_heads * job->cache->size * (end - begin) * most(job->queries, QUERY_TILE);
}

// Splits one tree's keys among the threads, and then merges their results.
static Status attend_by_segments(Attention *a, const Job *job, size_t work) {
  const size_t parts = (size_t)job->cache->kv_heads * job->segments;
  const size_t bytes = parts * job->queries * job->partial_bytes;
  if (bytes > a->partials_bytes) {
    aligned_delete(a->partials);
    a->partials = aligned_new(2 * bytes);
    a->partials_bytes = a->partials ? 2 * bytes : 0;
    if (!a->partials) return NO_MEMORY;
  }
  run_tasks(a, attend_segment, job, parts * job->bunches, work);
  run_tasks(a, merge_segments, job, job->cache->kv_heads, bytes);
  return OK;
}

Status attention_run(Attention *a, const Tensor operands[OPERANDS]) {
  Plan plan;
  if (operands[PLAN].bytes != sizeof(Plan)) return BAD_SHAPE;
  memcpy(&plan, operands[PLAN].data, sizeof(Plan));
  if (!is_sound(a, &plan, operands)) return BAD_SHAPE;

  const Cache cache = part_of(a, &plan);
  atomic_int overflows = 0;
  size_t work = 0;
  int tasks = 0;
  for (int index = 0; index < a->tree_count; index++) {
    Job *job = &a->jobs[index];
    *job = (Job){a, &a->trees[index], &cache, operands, &plan, .overflows = &overflows};
    work += size_job(job);
    tasks += bunch_tasks(job);
  }

  if (plan.mode == SCORES_CACHE) {  // it has one row, and so one tree
    run_tasks(a, score_slots, a->jobs, cache.kv_heads, work / 2);
    return OK;
  }
  if (plan.mode == WRITES_ROWS) run_batch(a, write_rows, write_tasks, work);
  if (overflows) return OUT_OF_RANGE;
  if (tasks >= 6 * a->threads) {
    run_batch(a, attend_bunch, bunch_tasks, work);
  } else {
    for (const Job *job = a->jobs; job < a->jobs + a->tree_count; job++) {
      if (attend_by_segments(a, job, work / a->tree_count)) return NO_MEMORY;
    }
  }
  const size_t row_bytes = (size_t)cache.kv_heads * cache.size * plan.group * sizeof(float);
  memset((char *)operands[RESULT].data + a->rows * row_bytes, 0, (plan.rows - a->rows) * row_bytes);  // the padding
  return OK;
}

// Whether a sequence's block table has room for so many slots after its cached ones.
static int has_room(const Sequence *sequence, int slots) {
  if (!is_within(sequence->length, 0, MOST_SLOTS)) return 0;
  return sequence->length + slots <= (int64_t)sequence->block_count * BLOCK;
}

Status attention_begin(Attention *a, int count, const Sequence *sequences, const int32_t *parents, int window) {
  a->rows = 0;  // no operation runs until the whole description has been accepted
  if (!is_within(count, 1, MOST_ROWS) || window < 0) return BAD_SHAPE;
  int first_row = 0;
  for (int index = 0; index < count; index++) {
    const Sequence *sequence = &sequences[index];
    if (!is_within(sequence->rows, 1, MOST_ROWS - first_row) || !has_room(sequence, sequence->rows)) return BAD_SHAPE;
    int32_t *own_parents = a->parents + first_row, *depths = a->depths + first_row;
    int deepest = 0;
    for (int row = 0; row < sequence->rows; row++) {
      const int parent = parents[first_row + row];
      if (!is_within(parent, row ? 0 : -1, row - 1)) return BAD_SHAPE;
      own_parents[row] = parent;
      depths[row] = row ? depths[parent] + 1 : 0;
      deepest = most(deepest, depths[row]);
    }
    if (sequence->bidirectional && deepest != sequence->rows - 1) return BAD_SHAPE;
    a->trees[index] = (Tree){*sequence, first_row, deepest, own_parents, depths};
    first_row += sequence->rows;
  }
  a->tree_count = count;
  a->window = window;
  a->rows = first_row;
  return OK;
}

Status attention_commit(Attention *a, const Sequence *sequence, const int32_t *path) {
  const int count = sequence->rows;
  if (!is_within(count, 1, MOST_ROWS)) return BAD_SHAPE;
  for (int index = 0; index < count; index++) {
    if (!is_within(path[index], index ? path[index - 1] + 1 : 0, MOST_ROWS - 1)) return BAD_SHAPE;
  }
  if (!has_room(sequence, path[count - 1] + 1)) return BAD_SHAPE;
  const Tree tree = {.sequence = *sequence};
  for (const Cache *cache = a->caches; cache < a->caches + a->cache_count; cache++) {
    const Job job = {.attention = a, .tree = &tree, .cache = cache};
    for (int head = 0; head < cache->kv_heads; head++) {
      for (int index = 0; index < count; index++) {
        const int to = sequence->length + index, from = sequence->length + path[index];
        if (to == from) continue;
        copy_key(a, key_at(&job, head, to), BLOCK, key_at(&job, head, from), BLOCK, cache->size);
        memcpy(value_at(&job, head, to), value_at(&job, head, from), cache->size * a->number_bytes);
      }
    }
  }
  return OK;
}

Attention *attention_create(Pool *pool, int instructions, int is_half, int count, const CacheShape *caches) {
  if (!instruction_set(instructions)) return NULL;
  if (!is_within(count, 1, 1024)) return NULL;
  for (const CacheShape *cache = caches; cache < caches + count; cache++) {
    if (!is_within(cache->kv_heads, 1, MOST_HEADS) || !is_within(cache->head_size, 1, MOST_CHANNELS)) return NULL;
  }
  Attention *a = calloc(1, sizeof(Attention) + count * sizeof(Cache));
  if (!a) return NULL;
  a->floats = instruction_set(instructions)->floats;
  a->pool = pool;
  a->threads = pool_threads(pool);
  a->is_half = is_half;
  a->number_bytes = is_half ? 2 : 4;
  a->cache_count = count;
  size_t offset = 0;
  for (int index = 0; index < count; index++) {
    const CacheShape shape = caches[index];
    const size_t bytes = SLAB_BLOCKS * BLOCK * a->number_bytes * shape.kv_heads * shape.head_size;
    a->caches[index] = (Cache){shape.kv_heads, shape.head_size, offset, offset + bytes};
    offset += 2 * bytes;
  }
  a->scratches = pages_new(a->threads * sizeof(Scratch));
  if (a->scratches) return a;
  free(a);
  return NULL;
}

void attention_destroy(Attention *a) {
  pages_delete(a->scratches, a->threads * sizeof(Scratch));
  aligned_delete(a->partials);
  free(a);
}
