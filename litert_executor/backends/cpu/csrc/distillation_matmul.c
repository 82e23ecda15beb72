// Rough products of many rows, for the model that teaches an MTP head. Only converters/training/products.py calls them.
//
// Without VNNI, an 8-bit product takes three instructions, one of which only widens the sums. Here weights and inputs
// are scaled so that 64 products fit in 16 bits: by Cauchy and Schwarz, their sum is at most the product of their norms.
#if defined(__x86_64__)
#include <immintrin.h>
#include <math.h>
#include <stdint.h>

#include "pool.h"
#include "tensor.h"

#define TARGET __attribute__((target("avx2,fma")))
#define WIDE_TARGET __attribute__((target("avx2,fma,avx512f,avx512bw")))
#define INLINE static inline __attribute__((always_inline)) TARGET
#define WIDE_INLINE static inline __attribute__((always_inline)) WIDE_TARGET

enum {
  LANES = 8,
  PANEL = 2 * LANES,  // channels
  TILE = 6,           // rows that share one reading of a panel
  WIDE_TILE = 8,      // with AVX-512
  SPAN = 128,         // inputs. Of every four, the first two go into one 16-bit sum, and the others into another.
  OFFSET = 64,        // that each weight has too much, which makes it unsigned
  INPUT_NORM = 251,   // of one sum's inputs. Rounding adds up to 4, and its weights' norm is at most 128.
};

typedef struct {
  int8_t steps[SPAN];
  float step;
  int16_t starts[2];  // of the two sums, which cancel the offset
} Span;

typedef struct {
  const float *inputs;     // [rows, spans * SPAN]
  const float *factors;    // [spans * SPAN], for the inputs
  const uint8_t *weights;  // [panels, spans * SPAN / 4, PANEL, 4]
  const float *scales;     // [panels * PANEL]
  Span *rounded;           // room for [rows, spans]
  float *results;          // [rows, panels * PANEL]
  int32_t rows, spans, panels;
  int32_t is_wide;  // whether to use AVX-512, which gives the same bits
} Rough;

INLINE void round_span(const float *inputs, const float *factors, Span *span) {
  float values[SPAN], squares[LANES] = {0}, peaks[LANES] = {0};
  for (int at = 0; at < SPAN; at += LANES) {
    for (int lane = 0; lane < LANES; lane++) {
      const float value = values[at + lane] = inputs[at + lane] * factors[at + lane], square = value * value;
      squares[lane] += square, peaks[lane] = square > peaks[lane] ? square : peaks[lane];
    }
  }
  float peak = 0x1p-100f, sums[2] = {0};
  for (int lane = 0; lane < LANES; lane++) {
    sums[lane / 2 % 2] += squares[lane], peak = peaks[lane] > peak ? peaks[lane] : peak;
  }
  const float for_peak = sqrtf(peak) / INT8_MAX, for_norm = sqrtf(sums[0] > sums[1] ? sums[0] : sums[1]) / INPUT_NORM;
  span->step = isfinite(sums[0] + sums[1]) ? (for_peak > for_norm ? for_peak : for_norm) : NAN;
  __m256i totals = _mm256_setzero_si256();
  for (int at = 0; at < SPAN; at += LANES) {
    const __m256i whole = _mm256_cvtps_epi32(_mm256_loadu_ps(values + at) * (1 / span->step));
    const __m128i halves = _mm_packs_epi32(_mm256_castsi256_si128(whole), _mm256_extracti128_si256(whole, 1));
    _mm_storel_epi64((void *)(span->steps + at), _mm_packs_epi16(halves, halves));
    totals = _mm256_add_epi32(totals, whole);
  }
  span->starts[0] = span->starts[1] = 0;
  for (int lane = 0; lane < LANES; lane++) span->starts[lane / 2 % 2] -= OFFSET * (int16_t)((__v8si)totals)[lane];
}

static TARGET void round_row(const void *context, int row, int thread) {
  const Rough job = *(const Rough *)context;
  (void)thread;
  for (size_t span = 0, first = (size_t)row * job.spans; span < (size_t)job.spans; span++) {
    round_span(job.inputs + (first + span) * SPAN, job.factors + span * SPAN, job.rounded + first + span);
  }
}

// The sums may wrap on the way, since they end in range. It is assembly, or GCC 12 would run out of registers.
INLINE void add_products(__m256i *sums, __m256i four, __m256i weights) {
  __m256i products;
  __asm__("vpmaddubsw %2, %3, %1; vpaddw %1, %0, %0" : "+x"(*sums), "=&x"(products) : "x"(four), "x"(weights));
}

INLINE void multiply_tile(const Rough *job, size_t panel, size_t first, const int rows, Ahead *coming) {
  const size_t spans = job->spans;
  const __m256i_u *weights = (const void *)(job->weights + panel * spans * SPAN * PANEL);
  __m256 totals[TILE][2] = {0};
  Ahead ahead = *coming;
  for (const Span *span = job->rounded + first * spans, *end = span + spans; span < end; span++) {
    __m256i sums[TILE][2];
    UNROLLED for (int row = 0; row < rows; row++) {
      sums[row][0] = sums[row][1] = _mm256_broadcastd_epi32(_mm_loadu_si32(span[row * spans].starts));
    }
    for (int at = 0; at < SPAN; at += 4, weights += 2) {
      const __m256i low = weights[0], high = weights[1];
      fetch(&ahead);
      UNROLLED for (int row = 0; row < rows; row++) {
        const __m256i four = _mm256_broadcastd_epi32(_mm_loadu_si32(span[row * spans].steps + at));
        add_products(&sums[row][0], four, low);
        add_products(&sums[row][1], four, high);
      }
    }
    UNROLLED for (int row = 0; row < rows; row++) {
      UNROLLED for (int half = 0; half < 2; half++) {
        const __m256 whole = _mm256_cvtepi32_ps(_mm256_madd_epi16(sums[row][half], _mm256_set1_epi16(1)));
        totals[row][half] = _mm256_fmadd_ps(whole, _mm256_set1_ps(span[row * spans].step), totals[row][half]);
      }
    }
  }
  UNROLLED for (int row = 0; row < rows; row++) {
    UNROLLED for (int half = 0; half < 2; half++) {
      const __m256 scales = _mm256_loadu_ps(job->scales + panel * PANEL + half * LANES);
      _mm256_storeu_ps(job->results + ((first + row) * job->panels + panel) * PANEL + half * LANES,
                       totals[row][half] * scales);
    }
  }
  *coming = ahead;
}

static TARGET void multiply_panel(const void *context, int panel, int thread) {
  const Rough job = *(const Rough *)context;
  int tiles = (job.rows + TILE - 1) / TILE;
  Ahead ahead = ahead_at((const char *)job.weights + (panel + 1ULL) * job.spans * SPAN * PANEL, tiles);
  (void)thread;
  for (int first = 0; tiles; tiles--) {
    const int rows = (job.rows - first) / tiles;  // as even as can be
    UNROLLED for (int known = 1; known <= TILE; known++) {  // with a constant, the sums stay in registers
      if (rows == known) multiply_tile(&job, panel, first, known, &ahead);
    }
    first += rows;
  }
}

WIDE_INLINE void multiply_wide_tile(const Rough *job, size_t panel, size_t first, const int rows, Ahead *coming) {
  const size_t spans = job->spans;
  const __m512i_u *weights = (const void *)(job->weights + panel * spans * SPAN * PANEL);
  __m512 totals[WIDE_TILE] = {0};
  Ahead ahead = *coming;
  for (const Span *span = job->rounded + first * spans, *end = span + spans; span < end; span++) {
    __m512i sums[WIDE_TILE];
    UNROLLED for (int row = 0; row < rows; row++) {
      sums[row] = _mm512_broadcastd_epi32(_mm_loadu_si32(span[row * spans].starts));
    }
    for (int at = 0; at < SPAN; at += 4) {
      const __m512i all = *weights++;
      fetch(&ahead);
      UNROLLED for (int row = 0; row < rows; row++) {
        __m512i four = _mm512_broadcastd_epi32(_mm_loadu_si32(span[row * spans].steps + at));
        __asm__("vpmaddubsw %1, %2, %1; vpaddw %1, %0, %0" : "+v"(sums[row]), "+v"(four) : "v"(all));
      }
    }
    UNROLLED for (int row = 0; row < rows; row++) {
      const __m512 whole = _mm512_cvtepi32_ps(_mm512_madd_epi16(sums[row], _mm512_set1_epi16(1)));
      totals[row] = _mm512_fmadd_ps(whole, _mm512_set1_ps(span[row * spans].step), totals[row]);
    }
  }
  UNROLLED for (int row = 0; row < rows; row++) {
    const __m512 scales = _mm512_loadu_ps(job->scales + panel * PANEL);
    _mm512_storeu_ps(job->results + ((first + row) * job->panels + panel) * PANEL, totals[row] * scales);
  }
  *coming = ahead;
}

static WIDE_TARGET void multiply_wide_panel(const void *context, int panel, int thread) {
  const Rough job = *(const Rough *)context;
  int tiles = (job.rows + WIDE_TILE - 1) / WIDE_TILE;
  Ahead ahead = ahead_at((const char *)job.weights + (panel + 1ULL) * job.spans * SPAN * PANEL, tiles);
  (void)thread;
  for (int first = 0; tiles; tiles--) {
    const int rows = (job.rows - first) / tiles;
    UNROLLED for (int known = 1; known <= WIDE_TILE; known++) {
      if (rows == known) multiply_wide_tile(&job, panel, first, known, &ahead);
    }
    first += rows;
  }
}

// Needs AVX2, and at least one row.
void rough_run(Pool *pool, const Rough *job) {
  pool_run(pool, round_row, job, job->rows);
  pool_run(pool, job->is_wide ? multiply_wide_panel : multiply_panel, job, job->panels);
}
#else
typedef int NothingHere;  // C forbids an empty file
#endif
