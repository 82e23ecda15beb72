// Build with -ffp-contract=off: a compiler that fuses operations as it likes could round two paths differently.
//
// The cache is a run of segments, so it grows at one end. A segment holds, for each cache and KV head in turn, keys
// [SEGMENT / BLOCK, head_size, BLOCK] and then values [SEGMENT, head_size].
#define _GNU_SOURCE
#include "attention.h"

#include <math.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

enum {
  SEGMENT = 256,  // positions with one maximum. Their weights, of up to 2^23 each, must add up within 32 bits.
  BLOCK = 64,     // slots whose keys lie side by side; a multiple of every variant's panel
  TILE = 6,       // queries that share one reading of the cache
  BATCH = 48,     // queries in a task
  MOST_ROWS = 2048,
  MOST_HEADS = 1024,
  MOST_CHANNELS = 1024,
  MOST_SLOTS = 1 << 24,
  FIRST_SLOTS = 4096,  // that a new cache has addresses for
  SCORES_STRIDE = SEGMENT + MOST_ROWS + BLOCK + 16,  // a tree's rows lie in later slots than their positions
  HUGE_PAGE = 2 << 20,
};
static const float MASKED = -3e4f;  // as in the bundle's masks
static const float LARGEST_HALF = 65504;

// sums[row, column] (+)= left[row, k] * right[k, column], for k in order and one panel of columns.
typedef struct {
  const float *left;
  const char *right, *ahead;  // both in the cache; the second is fetched meanwhile
  float *sums;
  size_t left_stride, right_stride, sums_stride;
  int depth, resumes;
  Ahead *later;  // and so is this, from further on
} Product;

// A query's softmax over some of its keys, not yet divided by its total.
typedef struct {
  _Alignas(64) float top, total;
  _Alignas(64) float sums[];  // [head_size], padded to whole blocks
} Partial;

typedef struct {
  const char *name;
  int panel;
  void (*multiply)(const Product *product, int rows, int is_half);
  void (*weigh)(float *scores, int count, Partial *partial);
  void (*merge)(Partial *whole, const Partial *part, int size);
  void (*rotate)(float *to, const float *from, const float *cos, const float *sin, int size);
  int (*narrow)(char *to, const float *from, int size);
} Variant;

#if defined(__x86_64__)
#include <cpuid.h>
#include <immintrin.h>

#define NAME "avx512"
#define NAMED(name) name##_avx512
#define TARGET __attribute__((target("avx512f")))
#define LANES 16
#define COLUMNS 4
#define FMA _mm512_fmadd_ps
#define MAX _mm512_max_ps
#define LOAD_HALVES(from) _mm512_cvtph_ps(_mm256_loadu_si256((const void *)(from)))
#define STORE_HALVES(to, floats) _mm256_storeu_si256((void *)(to), _mm512_cvtps_ph(floats, 0))
#include "vectors.h"

#define NAME "avx2"
#define NAMED(name) name##_avx2
#define TARGET __attribute__((target("avx2,fma,f16c")))
#define LANES 8
#define COLUMNS 2
#define FMA _mm256_fmadd_ps
#define MAX _mm256_max_ps
#define LOAD_HALVES(from) _mm256_cvtph_ps(_mm_loadu_si128((const void *)(from)))
#define STORE_HALVES(to, floats) _mm_storeu_si128((void *)(to), _mm256_cvtps_ph(floats, 0))
#include "vectors.h"

static const Variant *variant_at(int index) {
  unsigned a, b, c, d;
  const int has_halves = __get_cpuid(1, &a, &b, &c, &d) && (c & bit_F16C);
  if (__builtin_cpu_supports("avx512f") && index-- == 0) return &variant_avx512;
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") && has_halves && !index) return &variant_avx2;
  return NULL;
}

#elif defined(__aarch64__)
#include <arm_neon.h>

#define NAME "neon"
#define NAMED(name) name##_neon
#define TARGET
#define LANES 4
#define COLUMNS 4
#define FMA(a, b, sum) vfmaq_f32(sum, a, b)
#define MAX vmaxnmq_f32
#define LOAD_HALVES(from) vcvt_f32_f16(vreinterpret_f16_u8(vld1_u8((const uint8_t *)(from))))
#define STORE_HALVES(to, floats) vst1_u8((uint8_t *)(to), vreinterpret_u8_f16(vcvt_f16_f32(floats)))
#include "vectors.h"

static const Variant *variant_at(int index) { return index ? NULL : &variant_neon; }

#else
static const Variant *variant_at(int index) { return (void)index, NULL; }
#endif

typedef struct {
  int kv_heads, size;
  size_t offset;  // in a segment
} Cache;

// One thread's own.
typedef struct {
  _Alignas(64) float scores[TILE * SCORES_STRIDE];
  float queries[BATCH * MOST_CHANNELS];
  char partials[(BATCH + TILE) * (sizeof(Partial) + MOST_CHANNELS * sizeof(float))];
} Scratch;

struct Attention {
  const Variant *variant;
  Pool *pool;
  int threads, is_half, context, cache_count;
  size_t number_bytes, segment_bytes;
  char *memory, *mapping;  // the first is aligned to a huge page, within the second
  size_t usable, reserved;  // from `memory` on: the bytes with memory behind them, and those with addresses
  Scratch *scratches;
  char *partials;  // of every segment, where tasks share a query's keys
  size_t partials_bytes;
  int length, count, window, deepest;  // of the pass
  int32_t parents[MOST_ROWS], depths[MOST_ROWS];
  Cache caches[];
};

// One operation. A KV head's queries are numbered by row, and then within their group.
typedef struct {
  const Attention *attention;
  const Cache *cache;
  const Tensor *operands;
  Plan plan;
  int queries, batches, first_segment, segments;
  size_t partial_bytes;
  atomic_int *overflows;  // set if a key or a value does not fit the cache's type
} Job;

// The positions that a query sees in one segment. The last is that of `row`, unless it is cached.
typedef struct {
  int begin, end, row;
} Span;

static void fill(float *from, const float *to, float value) {
  while (from < to) *from++ = value;
}

static char *key_at(const Attention *a, const Cache *cache, int head, int slot) {
  const size_t numbers = ((size_t)head * 2 * SEGMENT + slot % SEGMENT / BLOCK * BLOCK) * cache->size + slot % BLOCK;
  return a->memory + slot / SEGMENT * a->segment_bytes + cache->offset + numbers * a->number_bytes;
}

static char *value_at(const Attention *a, const Cache *cache, int head, int slot) {
  const size_t numbers = ((size_t)(head * 2 + 1) * SEGMENT + slot % SEGMENT) * cache->size;
  return a->memory + slot / SEGMENT * a->segment_bytes + cache->offset + numbers * a->number_bytes;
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
  from += view->offset + (size_t)head * view->head_stride + (size_t)row * view->row_stride;
  if (job->plan.rotates && operand != VALUES) {
    job->attention->variant->rotate(to, from, cos + row * size, sin + row * size, size);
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
  for (int row = first; row < least(first + BLOCK, a->count); row++) {
    load_head(job, floats, KEYS, &job->plan.keys, head, row);
    if (a->is_half && !a->variant->narrow(numbers, floats, size)) *job->overflows = 1;
    copy_key(a, key_at(a, job->cache, head, a->length + row), BLOCK, numbers, 1, size);
    load_head(job, floats, VALUES, &job->plan.values, head, row);
    if (a->is_half && !a->variant->narrow(numbers, floats, size)) *job->overflows = 1;
    memcpy(value_at(a, job->cache, head, a->length + row), numbers, size * a->number_bytes);
  }
}

// A row lies in the slot of its position if all the rows before it are its ancestors.
static int is_displaced(const Attention *a, int row) { return a->depths[row] != row; }

static Span span_of(const Job *job, int row, int segment) {
  const Attention *a = job->attention;
  const int position = a->length + a->depths[row];
  const int end = job->plan.mode == WRITES_ROWS || job->plan.mode == READS_ROWS ? position + 1 : a->length;
  const int begin = job->plan.slides ? position - a->window : 0;
  Span span = {most(segment * SEGMENT, begin), least((segment + 1) * SEGMENT, end), row};
  while (is_displaced(a, span.row) && a->length + a->depths[span.row] >= span.end) span.row = a->parents[span.row];
  return span;
}

// `scores` are those of the slots from `first` to `last`, which hold all of the span.
static void hide_the_rest(const Attention *a, Span span, float *scores, int first, int last) {
  for (int row = span.row; is_displaced(a, row) && span.begin < span.end; row = a->parents[row], span.end--) {
    fill(scores + (a->length + row + 1 - first), scores + (last - first), -INFINITY);
    last = a->length + row;
  }
  fill(scores + (span.end - first), scores + (last - first), -INFINITY);
  fill(scores, scores + (span.begin - first), -INFINITY);
}

// Of the slots from `first` to `last`, which are whole blocks.
static void score(const Job *job, int head, const float *queries, int count, float *scores, int first, int last,
                  Ahead *later) {
  const Attention *a = job->attention;
  const size_t size = job->cache->size;
  Product product = {.left = queries, .left_stride = size, .right_stride = BLOCK, .sums_stride = SCORES_STRIDE};
  product.depth = size;
  product.later = later;
  for (int slot = first; slot < last; slot += a->variant->panel) {
    const int block = slot / BLOCK * BLOCK, is_last = block + BLOCK == last;
    product.right = key_at(a, job->cache, head, slot);
    product.ahead = is_last ? value_at(a, job->cache, head, first) : key_at(a, job->cache, head, block + BLOCK);
    product.ahead += (slot - block) * size * a->number_bytes;
    product.sums = scores + (slot - first);
    a->variant->multiply(&product, count, a->is_half);
  }
}

static Partial *partial_at(const Job *job, char *partials, size_t index) {
  return (Partial *)(partials + index * job->partial_bytes);
}

// Gives each of a tile's queries, from number `query` on, its Partial of one segment.
static void attend(const Job *job, int head, int segment, int query, int count, const float *queries, char *partials,
                   float *scores, Ahead *later) {
  const Attention *a = job->attention;
  Span spans[TILE];
  int begin = INT32_MAX, end = 0;  // the slots that any of them sees
  for (int index = 0; index < count; index++) {
    const Span span = spans[index] = span_of(job, (query + index) / job->plan.group, segment);
    partial_at(job, partials, index)->total = 0;
    if (span.begin >= span.end) continue;
    begin = least(begin, span.begin);
    end = most(end, is_displaced(a, span.row) ? a->length + span.row + 1 : span.end);
  }
  if (!end) return;

  const int first = begin / BLOCK * BLOCK, last = rounded_up(end, BLOCK);
  score(job, head, queries, count, scores, first, last, later);
  for (int index = 0; index < count; index++) {
    if (spans[index].begin >= spans[index].end) continue;  // its sums will be noise, under a total of 0
    hide_the_rest(a, spans[index], scores + index * SCORES_STRIDE, first, last);
    a->variant->weigh(scores + index * SCORES_STRIDE, last - first, partial_at(job, partials, index));
  }

  // A last panel that passes the head's end reads the next slot's channels, into the padding of the sums.
  Product product = {.left_stride = SCORES_STRIDE, .right_stride = job->cache->size, .later = later};
  product.sums_stride = job->partial_bytes / sizeof(float);
  for (int slot = begin; slot < end; slot += product.depth, product.resumes = 1) {
    product.depth = least(BLOCK - slot % BLOCK, end - slot);
    product.left = scores + (slot - first);
    const char *values = value_at(a, job->cache, head, slot);
    const char *next = slot + product.depth < end ? value_at(a, job->cache, head, slot + product.depth) : values;
    for (int channel = 0; channel < job->cache->size; channel += a->variant->panel) {
      product.right = values + channel * a->number_bytes;
      product.ahead = next + channel * BLOCK * a->number_bytes;
      product.sums = partial_at(job, partials, 0)->sums + channel;
      a->variant->multiply(&product, count, a->is_half);
    }
  }
}

// Loads the queries of a batch into the scratch, and returns how many they are.
static int load_queries(const Job *job, Scratch *scratch, int head, int first) {
  const int count = least(BATCH, job->queries - first), group = job->plan.group;
  for (int query = first; query < first + count; query++) {
    float *to = scratch->queries + (query - first) * job->cache->size;
    load_head(job, to, QUERIES, &job->plan.queries, head * group + query % group, query / group);
  }
  return count;
}

static void clear(const Job *job, Partial *whole) {
  memset(whole, 0, job->partial_bytes);
  whole->top = -INFINITY;
}

static void put_result(const Job *job, int head, int query, const Partial *whole) {
  const size_t size = job->cache->size, group = job->plan.group;
  float *result = job->operands[RESULT].data;
  result += ((query / group * job->cache->kv_heads + head) * group + query % group) * size;
  const float scale = whole->total ? 1 / whole->total : 0;
  for (size_t channel = 0; channel < size; channel++) result[channel] = whole->sums[channel] * scale;
}

// The part of the cache that comes after this one, to be fetched while `count` queries attend to this one.
static Ahead after(const Job *job, int head, int segment, int count) {
  const Attention *a = job->attention;
  const int is_last = segment + 1 == job->first_segment + job->segments, tiles = (count + TILE - 1) / TILE;
  if (is_last && head + 1 == job->cache->kv_heads) return (Ahead){a->memory, 0};
  const char *next = key_at(a, job->cache, head + is_last, (is_last ? job->first_segment : segment + 1) * SEGMENT);
  return ahead_at(next, tiles);
}

// For many queries. A task is one batch of them, with all its keys.
static void attend_batch(const void *context, int task, int thread) {
  const Job *job = context;
  Scratch *scratch = &job->attention->scratches[thread];
  const int size = job->cache->size, head = task / job->batches, first = task % job->batches * BATCH;
  const int count = load_queries(job, scratch, head, first);
  char *wholes = scratch->partials, *parts = (char *)partial_at(job, wholes, BATCH);
  for (int index = 0; index < count; index++) clear(job, partial_at(job, wholes, index));
  for (int segment = job->first_segment; segment < job->first_segment + job->segments; segment++) {
    Ahead later = after(job, head, segment, count);
    for (int done = 0; done < count; done += TILE) {
      const int tile = least(TILE, count - done);
      attend(job, head, segment, first + done, tile, scratch->queries + done * size, parts, scratch->scores, &later);
      for (int index = 0; index < tile; index++) {
        job->attention->variant->merge(partial_at(job, wholes, done + index), partial_at(job, parts, index), size);
      }
    }
  }
  for (int index = 0; index < count; index++) put_result(job, head, first + index, partial_at(job, wholes, index));
}

// For few queries. A task is one batch of them with one segment, so that even one KV head has work for all threads.
static void attend_segment(const void *context, int task, int thread) {
  const Job *job = context;
  Scratch *scratch = &job->attention->scratches[thread];
  const int part = task / job->batches, first = task % job->batches * BATCH;
  const int head = part / job->segments, segment = job->first_segment + part % job->segments;
  const int count = load_queries(job, scratch, head, first);
  Ahead later = after(job, head, segment, count);
  for (int done = 0, tiles = (count + TILE - 1) / TILE; tiles; tiles--) {
    const int tile = (count - done) / tiles;  // as even as can be, since a tile of one or two is slow
    char *parts = (char *)partial_at(job, job->attention->partials, (size_t)part * job->queries + first + done);
    const float *queries = scratch->queries + done * job->cache->size;
    attend(job, head, segment, first + done, tile, queries, parts, scratch->scores, &later);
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
      job->attention->variant->merge(whole, partial, job->cache->size);
    }
    put_result(job, head, query, whole);
  }
}

// For SCORES_CACHE. A task is one KV head.
static void score_slots(const void *context, int head, int thread) {
  const Job *job = context;
  const Attention *a = job->attention;
  Scratch *scratch = &a->scratches[thread];
  const size_t slots = job->operands[RESULT].bytes / sizeof(float) / job->cache->kv_heads / job->queries;
  float *results = (float *)job->operands[RESULT].data + head * job->queries * slots;
  load_queries(job, scratch, head, 0);
  const int begin = (size_t)a->length > slots ? a->length - (int)slots : 0;  // the result has the latest that fit
  for (int first = begin / BLOCK * BLOCK, count; first < a->length; first += count) {
    count = least(SEGMENT, a->length - first);
    const int skipped = most(begin - first, 0);
    Ahead later = {a->memory, 0};
    score(job, head, scratch->queries, job->queries, scratch->scores, first, first + rounded_up(count, BLOCK), &later);
    for (int query = 0; query < job->queries; query++) {
      const float *scores = scratch->scores + query * SCORES_STRIDE + skipped;
      memcpy(results + query * slots + (first + skipped - begin), scores, (count - skipped) * sizeof(float));
    }
  }
  for (int query = 0; query < job->queries; query++) {
    fill(results + query * slots + (a->length - begin), results + (query + 1) * slots, MASKED);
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
  part.offset += (size_t)plan->first_head * 2 * SEGMENT * part.size * a->number_bytes;
  part.kv_heads = plan->kv_heads ? plan->kv_heads : part.kv_heads;
  return part;
}

// A plan comes from a file, so nothing in it is trusted.
static int is_sound(const Attention *a, const Plan *plan, const Tensor *operands) {
  if (!is_within(plan->mode, READS_CACHE, SCORES_CACHE) || !is_within(plan->cache, 0, a->cache_count - 1)) return 0;
  if (!a->count || !is_within(plan->rows, a->count, MOST_ROWS) || !is_within(plan->group, 1, MOST_HEADS)) return 0;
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
  return rows == 1 && plan->group <= TILE && floats >= (size_t)heads;
}

// `work` is counted in products, or in numbers moved. A thread wakes in about the time of 200,000.
static void share(const Attention *a, Task *task, const Job *job, int tasks, size_t work) {
  if (work >= (pool_is_awake(a->pool) ? 20000 : 200000)) {
    pool_run(a->pool, task, job, tasks);
  } else {
    for (int index = 0; index < tasks; index++) task(job, index, 0);
  }
}

Status attention_run(Attention *a, const Tensor operands[OPERANDS]) {
  atomic_int overflows = 0;
  Job job = {.attention = a, .operands = operands, .overflows = &overflows};
  if (operands[PLAN].bytes != sizeof(Plan)) return BAD_SHAPE;
  memcpy(&job.plan, operands[PLAN].data, sizeof(Plan));
  if (!is_sound(a, &job.plan, operands)) return BAD_SHAPE;

  const Cache part = part_of(a, &job.plan);
  job.cache = &part;
  const int kv_heads = job.cache->kv_heads, size = job.cache->size;
  const int begin = job.plan.slides ? most(a->length - a->window, 0) : 0, end = a->length + a->deepest + 1;
  job.queries = a->count * job.plan.group;
  job.batches = (job.queries + BATCH - 1) / BATCH;
  job.first_segment = begin / SEGMENT;
  job.segments = (end - 1) / SEGMENT + 1 - job.first_segment;
  job.partial_bytes = sizeof(Partial) + rounded_up(size, BLOCK) * sizeof(float);
  const size_t channels = (size_t)kv_heads * size, work = channels * (end - begin) * most(job.queries, TILE);

  if (job.plan.mode == SCORES_CACHE) {
    share(a, score_slots, &job, kv_heads, work / 2);
    return OK;
  }
  if (job.plan.mode == WRITES_ROWS) share(a, write_rows, &job, kv_heads * ((a->count + BLOCK - 1) / BLOCK), work);
  if (overflows) return OUT_OF_RANGE;
  if (kv_heads * job.batches >= 6 * a->threads) {
    share(a, attend_batch, &job, kv_heads * job.batches, work);
  } else {
    const size_t parts = (size_t)kv_heads * job.segments, bytes = parts * job.queries * job.partial_bytes;
    if (bytes > a->partials_bytes) {
      free(a->partials);
      a->partials = aligned_alloc(64, 2 * bytes);
      a->partials_bytes = a->partials ? 2 * bytes : 0;
      if (!a->partials) return NO_MEMORY;
    }
    share(a, attend_segment, &job, parts * job.batches, work);
    share(a, merge_segments, &job, kv_heads, bytes);
  }
  const size_t row_bytes = channels * job.plan.group * sizeof(float);
  memset((char *)operands[RESULT].data + a->count * row_bytes, 0, (job.plan.rows - a->count) * row_bytes);  // padding
  return OK;
}

// With room for a panel that passes the last value.
static size_t bytes_for(const Attention *a, size_t slots) {
  return rounded_up(rounded_up(slots, SEGMENT) / SEGMENT * a->segment_bytes + BLOCK * sizeof(float), HUGE_PAGE);
}

static void *map(size_t bytes, int protection) {
  void *address = mmap(NULL, bytes, protection, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  return address == MAP_FAILED ? NULL : address;
}

// Puts memory behind addresses that were only reserved.
static Status back(char *from, size_t bytes) {
  if (bytes && mprotect(from, bytes, PROT_READ | PROT_WRITE)) return NO_MEMORY;
#ifdef MADV_HUGEPAGE
  madvise(from, bytes, MADV_HUGEPAGE);
#endif
  return OK;
}

static void release(char *from, size_t bytes) {
  mmap(from, bytes, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1, 0);
}

// Moves the cache to a range of addresses of this size. Each page is freed once it has moved, so memory does not peak.
static Status reserve(Attention *a, size_t bytes) {
  char *mapping = map(bytes + HUGE_PAGE, PROT_NONE), *memory = (char *)rounded_up((size_t)mapping, HUGE_PAGE);
  if (!mapping) return NO_MEMORY;
  if (back(memory, a->usable)) {
    munmap(mapping, bytes + HUGE_PAGE);
    return NO_MEMORY;
  }
  for (size_t at = 0; at < a->usable; at += HUGE_PAGE) {
    memcpy(memory + at, a->memory + at, HUGE_PAGE);
    release(a->memory + at, HUGE_PAGE);
  }
  if (a->mapping) munmap(a->mapping, a->reserved + HUGE_PAGE);
  a->mapping = mapping;
  a->memory = memory;
  a->reserved = bytes;
  return OK;
}

static Status make_room(Attention *a, int slots) {
  const size_t bytes = bytes_for(a, slots);
  if (bytes <= a->usable) return OK;
  // Addresses count against RLIMIT_AS, so where twice as many cannot be had, those that are needed will do.
  if (bytes > a->reserved && reserve(a, 2 * bytes) && reserve(a, bytes)) return NO_MEMORY;
  if (back(a->memory + a->usable, bytes - a->usable)) return NO_MEMORY;
  a->usable = bytes;
  return OK;
}

void attention_truncate(Attention *a, int length) {
  const size_t bytes = bytes_for(a, most(length, 0));
  a->count = 0;
  if (bytes >= a->usable) return;
  release(a->memory + bytes, a->usable - bytes);
  a->usable = bytes;
}

Status attention_begin(Attention *a, int length, int count, const int32_t *parents, int window) {
  a->count = a->deepest = 0;
  if (!is_within(length, 0, a->context) || !is_within(count, 1, MOST_ROWS) || window < 0) return BAD_SHAPE;
  for (int row = 0; row < count; row++) {
    if (!is_within(parents[row], row ? 0 : -1, row - 1)) return BAD_SHAPE;
    a->parents[row] = parents[row];
    a->depths[row] = row ? a->depths[parents[row]] + 1 : 0;
    a->deepest = most(a->deepest, a->depths[row]);
  }
  if (make_room(a, length + count)) return NO_MEMORY;
  a->length = length;
  a->count = count;
  a->window = window;
  return OK;
}

Status attention_keep(Attention *a, int length, int count, const int32_t *rows) {
  if (!is_within(length, 0, a->context) || !is_within(count, 0, a->context - length)) return BAD_SHAPE;
  for (int index = 0; index < count; index++) {
    if (!is_within(rows[index], index ? rows[index - 1] + 1 : 0, MOST_ROWS - 1)) return BAD_SHAPE;
  }
  if (count && bytes_for(a, length + rows[count - 1] + 1) > a->usable) return BAD_SHAPE;
  for (const Cache *cache = a->caches; cache < a->caches + a->cache_count; cache++) {
    for (int head = 0; head < cache->kv_heads; head++) {
      for (int index = 0; index < count; index++) {
        const int to = length + index, from = length + rows[index];
        if (to == from) continue;
        copy_key(a, key_at(a, cache, head, to), BLOCK, key_at(a, cache, head, from), BLOCK, cache->size);
        memcpy(value_at(a, cache, head, to), value_at(a, cache, head, from), cache->size * a->number_bytes);
      }
    }
  }
  return OK;
}

Status attention_copy(Attention *a, int index, int begin, int count, void *keys, void *values, int inward) {
  if (!is_within(index, 0, a->cache_count - 1) || !is_within(begin, 0, a->context)) return BAD_SHAPE;
  if (!is_within(count, 0, a->context - begin)) return BAD_SHAPE;
  if (make_room(a, begin + count)) return NO_MEMORY;
  const Cache *cache = &a->caches[index];
  const size_t bytes = cache->size * a->number_bytes;
  for (int head = 0; head < cache->kv_heads; head++) {
    for (int slot = begin; slot < begin + count; slot++) {
      const size_t offset = ((size_t)(slot - begin) * cache->kv_heads + head) * bytes;
      char *key = (char *)keys + offset, *value = (char *)values + offset;
      if (inward) {
        copy_key(a, key_at(a, cache, head, slot), BLOCK, key, 1, cache->size);
        memcpy(value_at(a, cache, head, slot), value, bytes);
      } else {
        copy_key(a, key, 1, key_at(a, cache, head, slot), BLOCK, cache->size);
        memcpy(value, value_at(a, cache, head, slot), bytes);
      }
    }
  }
  return OK;
}

const char *attention_variant(int index) {
  const Variant *variant = variant_at(index);
  return variant ? variant->name : NULL;
}

Attention *attention_create(Pool *pool, int variant, int is_half, int context, int count, const CacheShape *caches) {
  if (!variant_at(variant)) return NULL;
  if (!is_within(context, 1, MOST_SLOTS) || !is_within(count, 1, 1024)) return NULL;
  for (const CacheShape *cache = caches; cache < caches + count; cache++) {
    if (!is_within(cache->kv_heads, 1, MOST_HEADS) || !is_within(cache->head_size, 1, MOST_CHANNELS)) return NULL;
  }
  Attention *a = calloc(1, sizeof(Attention) + count * sizeof(Cache));
  if (!a) return NULL;
  a->variant = variant_at(variant);
  a->pool = pool;
  a->threads = pool_threads(pool);
  a->is_half = is_half;
  a->number_bytes = is_half ? 2 : 4;
  a->context = context;
  a->cache_count = count;
  for (int index = 0; index < count; index++) {
    a->caches[index] = (Cache){caches[index].kv_heads, caches[index].head_size, a->segment_bytes};
    a->segment_bytes += 2 * SEGMENT * a->number_bytes * caches[index].kv_heads * caches[index].head_size;
  }
  a->scratches = map(a->threads * sizeof(Scratch), PROT_READ | PROT_WRITE);
  if (a->scratches && reserve(a, bytes_for(a, FIRST_SLOTS)) == OK) return a;
  attention_destroy(a);
  return NULL;
}

void attention_destroy(Attention *a) {
  if (a->mapping) munmap(a->mapping, a->reserved + HUGE_PAGE);
  if (a->scratches) munmap(a->scratches, a->threads * sizeof(Scratch));
  free(a->partials);
  free(a);
}
