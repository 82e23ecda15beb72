// Approximate int8 matmuls of many rows, for the teacher model that generates an MTP head's training data.
// Only converters/training/kernels.py calls this file.
//
// Without VNNI, an int8 multiply-add takes three instructions, and one of them only widens the sums to 32 bits. This
// kernel does without that one: it scales weights and inputs so that a sum of 64 products fits in 16 bits. By the
// Cauchy-Schwarz inequality, such a sum is at most the norm of its weights times the norm of its inputs.
#if defined(__x86_64__)
#include <immintrin.h>
#include <stdint.h>

#include "pool.h"
#include "system.h"
#include "tensor.h"

#define AVX2 __attribute__((target("avx2,fma")))
#define AVX512 __attribute__((target("avx2,fma,avx512f,avx512bw")))
#define INLINE static inline __attribute__((always_inline))

enum {
  LANES = 8,             // floats in an AVX2 vector
  PANEL = 2 * LANES,     // output channels that are packed together
  AVX2_TILE = 6,         // rows that share one reading of a panel
  AVX512_TILE = 8,       // the same, with twice the registers
  BLOCK = 128,           // inputs that share a scale. They make two 16-bit sums: see `sum_of_lane`.
  ZERO_POINT = 64,       // is added to each weight, to make it unsigned
  MAX_INPUT_NORM = 251,  // of one sum's inputs. Rounding adds up to 4, and the norm of its weights is at most 128.
};

// BLOCK quantized inputs of one row.
typedef struct {
  int8_t values[BLOCK];
  float scale;
  int16_t initial_sums[2];  // they cancel the weights' zero point
} Block;

typedef struct {
  const float *inputs;     // [rows, blocks * BLOCK]
  const float *factors;    // [blocks * BLOCK], which multiply the inputs
  const uint8_t *weights;  // [panels, blocks * BLOCK / 4, PANEL, 4]
  const float *scales;     // [panels * PANEL], of the weights
  Block *quantized;        // [rows, blocks], scratch memory
  float *results;          // [rows, panels * PANEL]
  int32_t rows;
  int32_t blocks;
  int32_t panels;
  int32_t use_avx512;  // the results have the same bits either way
} Matmul;

// Of every four inputs, the first two go into sum 0 and the last two into sum 1.
static inline int sum_of_lane(int lane) { return lane / 2 % 2; }

static inline float larger(float a, float b) { return a > b ? a : b; }
INLINE AVX2 float square_root(float value) { return _mm_cvtss_f32(_mm_sqrt_ss(_mm_set_ss(value))); }  // without libm

// The smallest scale at which each value fits in int8 and neither sum can overflow. NaN if any value is not finite.
INLINE AVX2 float block_scale(const float *values) {
  float lane_sums[LANES] = {0};  // of squares, as are the peaks
  float lane_peaks[LANES] = {0};
  for (int at = 0; at < BLOCK; at += LANES) {
    for (int lane = 0; lane < LANES; lane++) {
      const float square = values[at + lane] * values[at + lane];
      lane_sums[lane] += square;
      lane_peaks[lane] = larger(square, lane_peaks[lane]);
    }
  }
  float sums[2] = {0};
  float peak = 0x1p-100f;  // so that a block of zeros has a scale to divide by
  for (int lane = 0; lane < LANES; lane++) {
    sums[sum_of_lane(lane)] += lane_sums[lane];
    peak = larger(lane_peaks[lane], peak);
  }
  if (!__builtin_isfinite(sums[0] + sums[1])) return __builtin_nanf("");
  return larger(square_root(peak) / INT8_MAX, square_root(larger(sums[0], sums[1])) / MAX_INPUT_NORM);
}

INLINE AVX2 void quantize_block(const float *inputs, const float *factors, Block *block) {
  float values[BLOCK];
  for (int at = 0; at < BLOCK; at++) values[at] = inputs[at] * factors[at];
  block->scale = block_scale(values);
  const float inverse_scale = 1 / block->scale;
  __m256i lane_totals = _mm256_setzero_si256();
  for (int at = 0; at < BLOCK; at += LANES) {
    const __m256i int32s = _mm256_cvtps_epi32(_mm256_loadu_ps(values + at) * inverse_scale);
    const __m128i int16s = _mm_packs_epi32(_mm256_castsi256_si128(int32s), _mm256_extracti128_si256(int32s, 1));
    _mm_storel_epi64((void *)(block->values + at), _mm_packs_epi16(int16s, int16s));
    lane_totals = _mm256_add_epi32(lane_totals, int32s);
  }
  block->initial_sums[0] = 0;
  block->initial_sums[1] = 0;
  for (int lane = 0; lane < LANES; lane++) {
    block->initial_sums[sum_of_lane(lane)] -= ZERO_POINT * (int16_t)((__v8si)lane_totals)[lane];
  }
}

static AVX2 void quantize_row(const void *context, int row, int thread) {
  (void)thread;
  const Matmul job = *(const Matmul *)context;
  const size_t first = (size_t)row * job.blocks;
  for (size_t block = 0; block < (size_t)job.blocks; block++) {
    quantize_block(job.inputs + (first + block) * BLOCK, job.factors + block * BLOCK, job.quantized + first + block);
  }
}

static inline const void *panel_weights(const Matmul *job, size_t panel) {
  return job->weights + panel * job->blocks * BLOCK * PANEL;
}

static inline float *panel_results(const Matmul *job, size_t row, size_t panel) {
  return job->results + (row * job->panels + panel) * PANEL;
}

// The sums may wrap on the way, since they end in range. This is assembly, or GCC 12 would run out of registers.
INLINE AVX2 void multiply_add(__m256i *sums, __m256i four_inputs, __m256i weights) {
  __m256i products;
  __asm__("vpmaddubsw %2, %3, %1; vpaddw %1, %0, %0" : "+x"(*sums), "=&x"(products) : "x"(four_inputs), "x"(weights));
}

// Multiplies `rows` rows, from row `first`, by one panel, and prefetches some of the next panel meanwhile.
INLINE AVX2 void multiply_tile_avx2(const Matmul *job, size_t panel, size_t first, const int rows, Ahead *next_panel) {
  const size_t blocks = job->blocks;
  const __m256i_u *weights = panel_weights(job, panel);
  __m256 totals[AVX2_TILE][2] = {0};  // for each half of the panel
  Ahead ahead = *next_panel;
  for (const Block *block = job->quantized + first * blocks, *end = block + blocks; block < end; block++) {
    __m256i sums[AVX2_TILE][2];
    UNROLLED for (int row = 0; row < rows; row++) {
      sums[row][0] = sums[row][1] = _mm256_broadcastd_epi32(_mm_loadu_si32(block[row * blocks].initial_sums));
    }
    for (int at = 0; at < BLOCK; at += 4) {
      const __m256i low_half = *weights++;
      const __m256i high_half = *weights++;
      fetch(&ahead);
      UNROLLED for (int row = 0; row < rows; row++) {
        const __m256i four_inputs = _mm256_broadcastd_epi32(_mm_loadu_si32(block[row * blocks].values + at));
        multiply_add(&sums[row][0], four_inputs, low_half);
        multiply_add(&sums[row][1], four_inputs, high_half);
      }
    }
    UNROLLED for (int row = 0; row < rows; row++) {
      UNROLLED for (int half = 0; half < 2; half++) {
        const __m256 both_sums = _mm256_cvtepi32_ps(_mm256_madd_epi16(sums[row][half], _mm256_set1_epi16(1)));
        totals[row][half] = _mm256_fmadd_ps(both_sums, _mm256_set1_ps(block[row * blocks].scale), totals[row][half]);
      }
    }
  }
  UNROLLED for (int row = 0; row < rows; row++) {
    UNROLLED for (int half = 0; half < 2; half++) {
      const __m256 scales = _mm256_loadu_ps(job->scales + panel * PANEL + half * LANES);
      _mm256_storeu_ps(panel_results(job, first + row, panel) + half * LANES, totals[row][half] * scales);
    }
  }
  *next_panel = ahead;
}

static AVX2 void multiply_panel_avx2(const void *context, int panel, int thread) {
  (void)thread;
  const Matmul job = *(const Matmul *)context;
  int tiles = (job.rows + AVX2_TILE - 1) / AVX2_TILE;
  Ahead next_panel = ahead_at(panel_weights(&job, panel + 1), tiles);
  for (int first = 0; tiles; tiles--) {
    const int rows = (job.rows - first) / tiles;  // the tiles are as even as can be
    // Each size gets a copy of the tile's code, because only a constant size keeps the sums in registers.
    UNROLLED for (int size = 1; size <= AVX2_TILE; size++) {
      if (rows == size) multiply_tile_avx2(&job, panel, first, size, &next_panel);
    }
    first += rows;
  }
}

// As `multiply_tile_avx2`, with a whole panel in one vector.
INLINE AVX512 void multiply_tile_avx512(const Matmul *job, size_t panel, size_t first, const int rows,
                                        Ahead *next_panel) {
  const size_t blocks = job->blocks;
  const __m512i_u *weights = panel_weights(job, panel);
  __m512 totals[AVX512_TILE] = {0};
  Ahead ahead = *next_panel;
  for (const Block *block = job->quantized + first * blocks, *end = block + blocks; block < end; block++) {
    __m512i sums[AVX512_TILE];
    UNROLLED for (int row = 0; row < rows; row++) {
      sums[row] = _mm512_broadcastd_epi32(_mm_loadu_si32(block[row * blocks].initial_sums));
    }
    for (int at = 0; at < BLOCK; at += 4) {
      const __m512i channels = *weights++;
      fetch(&ahead);
      UNROLLED for (int row = 0; row < rows; row++) {
        __m512i four_inputs = _mm512_broadcastd_epi32(_mm_loadu_si32(block[row * blocks].values + at));
        __asm__("vpmaddubsw %1, %2, %1; vpaddw %1, %0, %0" : "+v"(sums[row]), "+v"(four_inputs) : "v"(channels));
      }
    }
    UNROLLED for (int row = 0; row < rows; row++) {
      const __m512 both_sums = _mm512_cvtepi32_ps(_mm512_madd_epi16(sums[row], _mm512_set1_epi16(1)));
      totals[row] = _mm512_fmadd_ps(both_sums, _mm512_set1_ps(block[row * blocks].scale), totals[row]);
    }
  }
  UNROLLED for (int row = 0; row < rows; row++) {
    const __m512 scales = _mm512_loadu_ps(job->scales + panel * PANEL);
    _mm512_storeu_ps(panel_results(job, first + row, panel), totals[row] * scales);
  }
  *next_panel = ahead;
}

static AVX512 void multiply_panel_avx512(const void *context, int panel, int thread) {
  (void)thread;
  const Matmul job = *(const Matmul *)context;
  int tiles = (job.rows + AVX512_TILE - 1) / AVX512_TILE;
  Ahead next_panel = ahead_at(panel_weights(&job, panel + 1), tiles);
  for (int first = 0; tiles; tiles--) {
    const int rows = (job.rows - first) / tiles;
    UNROLLED for (int size = 1; size <= AVX512_TILE; size++) {
      if (rows == size) multiply_tile_avx512(&job, panel, first, size, &next_panel);
    }
    first += rows;
  }
}

// Computes `job->results`. It needs AVX2, and at least one row.
EXPORTED void distillation_matmul(Pool *pool, const Matmul *job) {
  pool_run(pool, quantize_row, job, job->rows);
  pool_run(pool, job->use_avx512 ? multiply_panel_avx512 : multiply_panel_avx2, job, job->panels);
}
#else
typedef int NothingHere;  // C forbids an empty file
#endif
