// The two matmuls of attention over a float16 KV cache, for the teacher model. Only converters/training/kernels.py
// calls this file. With a few queries for each KV head, torch's own take several times as long as reading the cache.
#if defined(__x86_64__)
#include <immintrin.h>
#include <stddef.h>
#include <stdint.h>

#include "pool.h"
#include "system.h"
#include "tensor.h"

#define AVX2 __attribute__((target("avx2,fma,f16c")))
#define INLINE static inline __attribute__((always_inline))

enum {
  LANES = 8,  // floats in a vector
  TILE = 4,   // sums that grow side by side
};

// A head is one KV head of one text.
typedef struct {
  float *vectors;         // [heads, queries, head_size]
  float *scores;          // [heads, queries, slots]
  const uint16_t *cache;  // [heads, slots, head_size], with `head_stride` numbers from one head to the next
  int64_t head_stride;
  int32_t heads, queries, slots;
  int32_t head_size;  // a multiple of LANES * TILE
} Heads;

INLINE AVX2 __m256 load_halves(const uint16_t *halves) { return _mm256_cvtph_ps(_mm_loadu_si128((const void *)halves)); }

// The dot products of a query with TILE keys.
INLINE AVX2 __m128 score_tile(const float *query, const uint16_t *keys, size_t key_stride, size_t head_size) {
  __m256 sums[TILE] = {0};
  for (size_t at = 0; at < head_size; at += LANES) {
    UNROLLED for (int key = 0; key < TILE; key++) {
      sums[key] = _mm256_fmadd_ps(_mm256_loadu_ps(query + at), load_halves(keys + key * key_stride + at), sums[key]);
    }
  }
  const __m256 halves = _mm256_hadd_ps(_mm256_hadd_ps(sums[0], sums[1]), _mm256_hadd_ps(sums[2], sums[3]));
  return _mm256_castps256_ps128(halves) + _mm256_extractf128_ps(halves, 1);
}

static AVX2 void score_head(const void *context, int head, int thread) {
  (void)thread;
  const Heads job = *(const Heads *)context;
  const size_t size = job.head_size;
  const uint16_t *keys = job.cache + head * job.head_stride;
  for (size_t row = (size_t)head * job.queries; row < (size_t)(head + 1) * job.queries; row++) {
    const float *query = job.vectors + row * size;
    float *scores = job.scores + row * job.slots;
    int slot = 0;
    for (; slot + TILE <= job.slots; slot += TILE) {
      _mm_storeu_ps(scores + slot, score_tile(query, keys + slot * size, size, size));
    }
    for (; slot < job.slots; slot++) scores[slot] = score_tile(query, keys + slot * size, 0, size)[0];
  }
}

static AVX2 void weigh_head(const void *context, int head, int thread) {
  (void)thread;
  const Heads job = *(const Heads *)context;
  const size_t size = job.head_size;
  for (size_t row = (size_t)head * job.queries; row < (size_t)(head + 1) * job.queries; row++) {
    for (size_t first = 0; first < size; first += LANES * TILE) {
      const uint16_t *values = job.cache + head * job.head_stride + first;
      __m256 sums[TILE] = {0};
      for (int slot = 0; slot < job.slots; slot++, values += size) {
        const __m256 weight = _mm256_set1_ps(job.scores[row * job.slots + slot]);
        __builtin_prefetch(values + 16 * size);
        UNROLLED for (int at = 0; at < TILE; at++) {
          sums[at] = _mm256_fmadd_ps(weight, load_halves(values + at * LANES), sums[at]);
        }
      }
      UNROLLED for (int at = 0; at < TILE; at++) _mm256_storeu_ps(job.vectors + row * size + first + at * LANES, sums[at]);
    }
  }
}

// Computes `scores` from the queries in `vectors` and a cache of keys. It needs AVX2.
EXPORTED void distillation_scores(Pool *pool, const Heads *job) { pool_run(pool, score_head, job, job->heads); }

// Computes `vectors` from the probabilities in `scores` and a cache of values. It needs AVX2.
EXPORTED void distillation_values(Pool *pool, const Heads *job) { pool_run(pool, weigh_head, job, job->heads); }
#else
typedef int NothingHere;  // C forbids an empty file
#endif
