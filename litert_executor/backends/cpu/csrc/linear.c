// The quantized matmul of linear.h. It quantizes the rows, and then multiplies tiles of rows with panels of weights.
#include "linear.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

struct Linear {
  Pool *pool;
  char *quantized;  // scratch: a Row for each row of the current operation
  size_t bytes;
  int uses_avx512;
};

void linear_destroy(Linear *linear) {
  free(linear->quantized);
  free(linear);
}

#if defined(__x86_64__)
#include <cpuid.h>
#include <immintrin.h>

#define TARGET __attribute__((target("avx2,fma,f16c")))
#define AVX512_TARGET __attribute__((target("avx2,fma,f16c,avx512f,avx512bw")))
#define INLINE static inline __attribute__((always_inline)) TARGET
#define SPLAT _mm256_set1_ps

enum {
  LANES = 8,
  PANEL = 2 * LANES,
  TILE = 6,  // rows that are multiplied in one pass over a panel
  AVX512_TILE = 8,  // with AVX-512
  WINOGRAD_TILE = 4,  // up to this many rows, there are enough registers for Winograd's method
  MAX_QUANTIZED = INT16_MAX - 128,  // of an input, so that adding a weight cannot overflow
  BLOCK = 32,  // inputs that share a scale, at 4 bits
  BLOCK_BYTES = PANEL * (BLOCK / 2 + sizeof(uint16_t)),
  BLOCK_TILE = 4,  // rows at 4 bits, where unpacking takes registers too
  FEW_ROWS = 4 * TILE,    // up to this many, a task is one panel, so that little is prefetched in vain
  TASK_BYTES = 48 << 10,  // of weights otherwise, which stay in the processor's cache for all the rows
  PREFETCH_BYTES = 2048,  // ahead of a single tile. The processor's own prefetching stops at each page.
  MAX_ROWS = 2048,
  MAX_INPUTS = 1 << 16,
  MAX_OUTPUTS = 1 << 24,
  MAX_SUM = (1 << 24) - 2 * MAX_INPUTS,  // of a row's quantized magnitudes: times 128, it fits in 32 bits
};

// 32 inputs of a row, quantized to 8 bits for int4 weights.
typedef struct {
  int8_t quants[BLOCK];
  float scale;
  int32_t start;  // the sums' first value: two int16s that cancel the 8 that is added to each weight
} Block;

// One row of quantized inputs.
typedef struct {
  _Alignas(32) float scale;
  int32_t winograd;  // at 8 bits: the sum of quants[i] * quants[i + 2], for the first two of every four
  _Alignas(32) int16_t quants[];  // [inputs], padded; or, at 4 bits, the row's blocks
} Row;

typedef struct {
  LinearPlan plan;
  const Tensor *operands;
  char *quantized;
  size_t depth, row_bytes, weight_bytes, panel_bytes;
  int uses_avx512, tile, rows, panels, panels_per_task;
} Job;

static Row *row_at(const Job *job, int row) { return (Row *)(job->quantized + row * job->row_bytes); }

// A mask of the first `count` lanes, for loads and stores at a row's end.
INLINE __m256i lanes_below(int count) {
  return _mm256_cmpgt_epi32(_mm256_set1_epi32(count), _mm256_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7));
}

INLINE __m256 load(const float *from, int count) {
  return count >= LANES ? _mm256_loadu_ps(from) : _mm256_maskload_ps(from, lanes_below(count));
}

INLINE __m256 load_input(const Job *job, const float *row, int at) {
  __m256 values = load(row + at, job->plan.inputs - at);
  if (job->plan.norms) values *= load((float *)job->operands[NORM].data + at, job->plan.inputs - at);
  return values;
}

INLINE void quantize_block(const Job *job, const float *row, int at, Block *block) {
  __m256 values[BLOCK / LANES], peaks = SPLAT(0x1p-100f);
  UNROLLED for (int part = 0; part < BLOCK / LANES; part++) {
    values[part] = load_input(job, row, at + part * LANES);
    peaks = _mm256_max_ps(peaks, _mm256_andnot_ps(SPLAT(-0.f), values[part]));
  }
  peaks = _mm256_max_ps(peaks, _mm256_permute2f128_ps(peaks, peaks, 1));
  peaks = _mm256_max_ps(peaks, _mm256_permute_ps(peaks, 0x4e));
  peaks = _mm256_max_ps(peaks, _mm256_permute_ps(peaks, 0xb1));
  __m256i whole[BLOCK / LANES];
  UNROLLED for (int part = 0; part < BLOCK / LANES; part++) {
    whole[part] = _mm256_cvtps_epi32(values[part] * (127 / peaks));
  }
  const __m256i mixed =
      _mm256_packs_epi16(_mm256_packs_epi32(whole[0], whole[1]), _mm256_packs_epi32(whole[2], whole[3]));
  const __m256i quants = _mm256_permutevar8x32_epi32(mixed, _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7));
  __m256i sums = _mm256_maddubs_epi16(_mm256_set1_epi8(8), quants);
  sums = _mm256_add_epi16(sums, _mm256_permute2x128_si256(sums, sums, 1));
  sums = _mm256_add_epi16(sums, _mm256_shuffle_epi32(sums, 0x4e));
  sums = _mm256_add_epi16(sums, _mm256_shuffle_epi32(sums, 0xb1));
  _mm256_storeu_si256((void *)block->quants, quants);
  block->scale = peaks[0] / 127;
  block->start = _mm256_extract_epi32(_mm256_sub_epi16(_mm256_setzero_si256(), sums), 0);
}

// The norm's factor goes into the row's scale, since the quantized values do not depend on it.
INLINE void quantize_row(const Job *job, int index) {
  const int inputs = job->plan.inputs;
  const float *from = (float *)job->operands[ROWS].data + (size_t)index * inputs;
  __m256 squares = SPLAT(0), sums = SPLAT(0), peaks = SPLAT(0);
  for (int at = 0; at < inputs; at += LANES) {
    const __m256 plain = load(from + at, inputs - at), size = _mm256_andnot_ps(SPLAT(-0.f), load_input(job, from, at));
    squares += plain * plain, sums += size, peaks = _mm256_max_ps(peaks, size);
  }
  float square = 0, sum = 0, peak = 0x1p-100f;
  for (int lane = 0; lane < LANES; lane++) {
    square += squares[lane], sum += sums[lane], peak = peaks[lane] > peak ? peaks[lane] : peak;
  }
  float scale = peak / MAX_QUANTIZED > sum / MAX_SUM ? peak / MAX_QUANTIZED : sum / MAX_SUM;  // keeps a NaN
  if (job->plan.bits == 4) scale = isfinite(scale) ? 1 : NAN;  // each block has its own
  Row *row = row_at(job, index);
  row->scale = job->plan.norms ? scale / sqrtf(square / inputs + job->plan.epsilon) : scale;
  if (job->plan.bits == 4) {
    for (int at = 0; at < inputs; at += BLOCK) quantize_block(job, from, at, (Block *)row->quants + at / BLOCK);
    return;
  }
  __m128i winograd = _mm_setzero_si128();
  for (int at = 0; at < inputs; at += LANES) {
    const __m256i wide = _mm256_cvtps_epi32(load_input(job, from, at) * (1 / scale));
    const __m128i quants = _mm_packs_epi32(_mm256_castsi256_si128(wide), _mm256_extracti128_si256(wide, 1));
    *(__m128i *)(row->quants + at) = quants;
    winograd = _mm_add_epi32(winograd, _mm_madd_epi16(quants, _mm_srli_epi64(quants, 32)));
  }
  row->winograd = _mm_cvtsi128_si32(_mm_add_epi32(winograd, _mm_srli_si128(winograd, 8)));
}

// A task is a tile of rows.
static TARGET void quantize_rows(const void *context, int task, int thread) {
  const Job job = *(const Job *)context;
  (void)thread;
  for (int row = task * TILE; row < least((task + 1) * TILE, job.rows); row++) quantize_row(&job, row);
}

INLINE __m256 silu(__m256 x) {
  const __m256 power = _mm256_min_ps(_mm256_max_ps(x * -1.44269504f, SPLAT(-100)), SPLAT(100));
  const __m256 whole = _mm256_round_ps(power, _MM_FROUND_TO_NEAREST_INT | _MM_FROUND_NO_EXC), rest = power - whole;
  __m256 series = SPLAT(0);
  UNROLLED for (size_t term = 0; term < sizeof TWO_TO_THE / sizeof(float); term++) {
    series = _mm256_fmadd_ps(series, rest, SPLAT(TWO_TO_THE[term]));
  }
  return x / (1 + series * (__m256)_mm256_slli_epi32(_mm256_cvtps_epi32(whole + 127), 23));
}

INLINE void store_result(const Job *job, int row, int channel, __m256 values) {
  const size_t at = (size_t)row * job->plan.outputs + channel;
  const int count = job->plan.outputs - channel;
  if (count <= 0) return;
  float *to = (float *)job->operands[LINEAR_RESULT].data + at;
  if (job->plan.adds) values += load((float *)job->operands[RESIDUAL].data + at, count);
  if (count >= LANES) {
    _mm256_storeu_ps(to, values);
  } else {
    _mm256_maskstore_ps(to, lanes_below(count), values);
  }
}

// In assembly, since GCC 12 would hoist all the multiplications of an iteration, and then run out of registers.
INLINE void add_products(__m256i *sums, __m256i pair, __m256i weights) {
  __m256i products;
  __asm__("vpmaddwd %2, %3, %1; vpaddd %1, %0, %0" : "+x"(*sums), "=&x"(products) : "x"(pair), "x"(weights));
}

INLINE void multiply_tile(const Job *job, const char *weights, int first, const int rows, __m256 (*result)[2],
                          Ahead *prefetch) {
  const size_t row_bytes = job->row_bytes;
  Ahead ahead = *prefetch;
  const char *quants = (char *)row_at(job, first)->quants;
  __m256i sums[TILE][2];
  UNROLLED for (int row = 0; row < rows; row++) sums[row][0] = sums[row][1] = _mm256_setzero_si256();
  for (const char *end = weights + job->depth * PANEL; weights < end; weights += 4 * PANEL, quants += 8) {
    fetch(&ahead);
    UNROLLED for (int pair = 0; pair < 2; pair++) {
      const __m256i low = _mm256_cvtepi8_epi16(_mm_loadu_si128((const void *)(weights + 2 * pair * PANEL)));
      const __m256i high = _mm256_cvtepi8_epi16(_mm_loadu_si128((const void *)(weights + (2 * pair + 1) * PANEL)));
      UNROLLED for (int row = 0; row < rows; row++) {
        const __m256i both = _mm256_broadcastd_epi32(_mm_loadu_si32(quants + row * row_bytes + 4 * pair));
        add_products(&sums[row][0], both, low);
        add_products(&sums[row][1], both, high);
      }
    }
  }
  UNROLLED for (int row = 0; row < rows; row++) {
    result[row][0] = _mm256_cvtepi32_ps(sums[row][0]), result[row][1] = _mm256_cvtepi32_ps(sums[row][1]);
  }
  *prefetch = ahead;
}

// Gives the same sums as multiply_tile. It cannot be inlined into code that must run without AVX-512.
static AVX512_TARGET void multiply_avx512(const Job *job, const char *weights, int first, int rows, __m256 (*result)[2],
                                      Ahead *prefetch) {
  const size_t row_bytes = job->row_bytes;
  Ahead ahead = *prefetch;
  const char *quants = (char *)row_at(job, first)->quants;
  UNROLLED for (int known = 1; known <= AVX512_TILE; known++) {  // with a constant, the sums stay in registers
    if (rows != known) continue;
    __m512i sums[AVX512_TILE];
    UNROLLED for (int row = 0; row < known; row++) sums[row] = _mm512_setzero_si512();
    for (const char *end = weights + job->depth * PANEL; weights < end; weights += 4 * PANEL, quants += 8) {
      fetch(&ahead);
      UNROLLED for (int pair = 0; pair < 2; pair++) {
        const __m512i all = _mm512_cvtepi8_epi16(_mm256_loadu_si256((const void *)(weights + 2 * pair * PANEL)));
        UNROLLED for (int row = 0; row < known; row++) {
          __m512i both = _mm512_broadcastd_epi32(_mm_loadu_si32(quants + row * row_bytes + 4 * pair));
          __asm__("vpmaddwd %1, %2, %1; vpaddd %1, %0, %0" : "+v"(sums[row]), "+v"(both) : "v"(all));
        }
      }
    }
    UNROLLED for (int row = 0; row < known; row++) _mm512_storeu_ps(result[row], _mm512_cvtepi32_ps(sums[row]));
  }
  *prefetch = ahead;
}

// Winograd (1968): (a + w) * (b + v) is a * v + b * w, apart from a * b and v * w, which are known beforehand. That is
// as many instructions, but half as many multiply, and Zen 1, Zen 2 and Haswell have only one port for those.
INLINE void add_winograd_products(__m256i *sums, const __m256i inputs[2], __m256i first, __m256i second) {
  __m256i left, right;
  __asm__("vpaddw %3, %6, %1; vpaddw %4, %5, %2; vpmaddwd %1, %2, %1; vpaddd %1, %0, %0"
          : "+x"(*sums), "=&x"(left), "=&x"(right)
          : "x"(inputs[0]), "x"(inputs[1]), "x"(first), "x"(second));
}

// Gives the same sums as multiply_tile: they wrap around on the way, and end in range.
INLINE void multiply_winograd(const Job *job, const char *weights, int first, const int rows, __m256 (*result)[2],
                             Ahead *prefetch) {
  const size_t row_bytes = job->row_bytes;
  Ahead ahead = *prefetch;
  const char *quants = (char *)row_at(job, first)->quants;
  __m256i sums[WINOGRAD_TILE][2];
  UNROLLED for (int row = 0; row < rows; row++) sums[row][0] = sums[row][1] = _mm256_setzero_si256();
  for (const char *end = weights + job->depth * PANEL; weights < end; weights += 4 * PANEL, quants += 8) {
    fetch(&ahead);
    __m256i wide[4];
    UNROLLED for (int part = 0; part < 4; part++) {
      wide[part] = _mm256_cvtepi8_epi16(_mm_loadu_si128((const void *)(weights + part * PANEL)));
    }
    UNROLLED for (int row = 0; row < rows; row++) {
      const char *own = quants + row * row_bytes;
      const __m256i inputs[] = {_mm256_broadcastd_epi32(_mm_loadu_si32(own)),
                                _mm256_broadcastd_epi32(_mm_loadu_si32(own + 4))};
      add_winograd_products(&sums[row][0], inputs, wide[0], wide[2]);
      add_winograd_products(&sums[row][1], inputs, wide[1], wide[3]);
    }
  }
  const __m256i_u *winograd = (const void *)(weights + 2 * PANEL * sizeof(float));
  UNROLLED for (int row = 0; row < rows; row++) {
    UNROLLED for (int half = 0; half < 2; half++) {
      const __m256i known = _mm256_add_epi32(winograd[half], _mm256_set1_epi32(row_at(job, first + row)->winograd));
      result[row][half] = _mm256_cvtepi32_ps(_mm256_sub_epi32(sums[row][half], known));
    }
  }
  *prefetch = ahead;
}

// Half a block's products fit in 16 bits, so they are widened only once a block.
INLINE void add_narrow_products(__m256i *sums, __m256i four, __m256i weights) {
  __m256i products;
  __asm__("vpmaddubsw %2, %3, %1; vpaddw %1, %0, %0" : "+x"(*sums), "=&x"(products) : "x"(four), "x"(weights));
}

INLINE void multiply_blocks(const Job *job, const char *weights, int first, const int rows, __m256 (*result)[2],
                            Ahead *prefetch) {
  const __m256i low = _mm256_set1_epi8(15), ones = _mm256_set1_epi16(1);
  const Block *blocks[BLOCK_TILE];
  Ahead ahead = *prefetch;
  UNROLLED for (int row = 0; row < rows; row++) {
    blocks[row] = (Block *)row_at(job, first + row)->quants;
    result[row][0] = result[row][1] = SPLAT(0);
  }
  for (const char *end = weights + job->weight_bytes; weights < end; weights += BLOCK_BYTES) {
    __m256i sums[BLOCK_TILE][2];
    UNROLLED for (int row = 0; row < rows; row++) sums[row][0] = sums[row][1] = _mm256_set1_epi32(blocks[row]->start);
    fetch(&ahead);
    UNROLLED for (int part = 0; part < BLOCK / 4; part++) {
      if (part % 2 == 0) fetch(&ahead);
      __m256i halves[2];
      UNROLLED for (int half = 0; half < 2; half++) {
        const __m256i both = _mm256_loadu_si256((const __m256i_u *)weights + part / 2 * 2 + half);
        halves[half] = (part % 2 ? _mm256_srli_epi16(both, 4) : both) & low;
      }
      UNROLLED for (int row = 0; row < rows; row++) {
        const __m256i four = _mm256_broadcastd_epi32(_mm_loadu_si32(blocks[row]->quants + 4 * part));
        add_narrow_products(&sums[row][0], four, halves[0]);
        add_narrow_products(&sums[row][1], four, halves[1]);
      }
    }
    UNROLLED for (int half = 0; half < 2; half++) {
      const __m256 scales = _mm256_cvtph_ps(_mm_loadu_si128((const __m128i_u *)(weights + PANEL * BLOCK / 2) + half));
      UNROLLED for (int row = 0; row < rows; row++) {
        const __m256 whole = _mm256_cvtepi32_ps(_mm256_madd_epi16(sums[row][half], ones));
        result[row][half] = _mm256_fmadd_ps(whole, scales * blocks[row]->scale, result[row][half]);
      }
    }
    UNROLLED for (int row = 0; row < rows; row++) blocks[row]++;
  }
  *prefetch = ahead;
}

INLINE void multiply_panel(const Job *job, int panel, int first, int rows, Ahead *ahead) {
  const char *weights = (char *)job->operands[WEIGHTS].data + panel * job->panel_bytes;
  const float *scales = (const float *)(weights + job->weight_bytes), *biases = scales + PANEL;
  __m256 sums[AVX512_TILE][2];
  if (job->uses_avx512) multiply_avx512(job, weights, first, rows, sums, ahead);
  UNROLLED for (int known = 1; known <= TILE; known++) {  // with a constant, the sums stay in registers
    if (rows != known || job->uses_avx512) continue;
    if (job->plan.bits == 8 && known <= WINOGRAD_TILE) multiply_winograd(job, weights, first, known, sums, ahead);
    if (job->plan.bits == 8 && known > WINOGRAD_TILE) multiply_tile(job, weights, first, known, sums, ahead);
    if (job->plan.bits == 4 && known <= BLOCK_TILE) multiply_blocks(job, weights, first, known, sums, ahead);
  }
  for (int row = 0; row < rows; row++) {
    __m256 halves[2];
    UNROLLED for (int half = 0; half < 2; half++) {
      const __m256 scale = _mm256_loadu_ps(scales + half * LANES) * row_at(job, first + row)->scale;
      halves[half] = sums[row][half] * scale + _mm256_loadu_ps(biases + half * LANES);
      if (!job->plan.gates) store_result(job, first + row, panel * PANEL + half * LANES, halves[half]);
    }
    if (job->plan.gates) store_result(job, first + row, panel * LANES, silu(halves[0]) * halves[1]);
  }
}

// A task is some panels, with all the rows.
static TARGET void multiply(const void *context, int task, int thread) {
  const Job job = *(const Job *)context;
  const int begin = task * job.panels_per_task, end = least(begin + job.panels_per_task, job.panels);
  int tiles = (job.rows + job.tile - 1) / job.tile;
  const char *weights = (char *)job.operands[WEIGHTS].data + begin * job.panel_bytes;
  Ahead ahead = ahead_at(weights + (tiles == 1 ? PREFETCH_BYTES : (end - begin) * job.panel_bytes), tiles);
  if (job.plan.bits == 4) ahead.step = (BLOCK_BYTES / 5 + tiles) / tiles;  // a block prefetches five times
  (void)thread;
  for (int first = 0; tiles; tiles--) {
    const int rows = (job.rows - first) / tiles;  // as even as can be
    for (int panel = begin; panel < end; panel++) multiply_panel(&job, panel, first, rows, &ahead);
    first += rows;
  }
}

// A plan comes from a file, so nothing in it is trusted.
static int is_valid(const LinearPlan *plan, const Tensor *operands) {
  if (!is_within(plan->rows, 1, MAX_ROWS) || !is_within(plan->inputs, 1, MAX_INPUTS)) return 0;
  if (plan->bits != 8 && (plan->bits != 4 || plan->inputs % BLOCK)) return 0;
  const size_t inputs = plan->inputs * sizeof(float), results = (size_t)plan->rows * plan->outputs * sizeof(float);
  return is_within(plan->outputs, 1, MAX_OUTPUTS) && operands[LINEAR_RESULT].bytes == results &&
         operands[ROWS].bytes == plan->rows * inputs && (!plan->norms || operands[NORM].bytes == inputs) &&
         (!plan->adds || operands[RESIDUAL].bytes == results);
}

Status linear_run(Linear *linear, const Tensor operands[LINEAR_OPERANDS], int used) {
  Job job = {.operands = operands};
  if (operands[PLAN].bytes != sizeof(LinearPlan)) return BAD_SHAPE;
  memcpy(&job.plan, operands[PLAN].data, sizeof(LinearPlan));
  if (!is_valid(&job.plan, operands) || used < 1) return BAD_SHAPE;
  job.rows = least(job.plan.rows, used);
  job.depth = rounded_up(job.plan.inputs, LANES);
  job.row_bytes = sizeof(Row) + rounded_up(job.depth * sizeof(int16_t), sizeof(Row));
  job.uses_avx512 = linear->uses_avx512 && job.plan.bits == 8;
  job.tile = job.plan.bits == 4 ? BLOCK_TILE : job.uses_avx512 ? AVX512_TILE : TILE;
  job.weight_bytes = job.plan.bits == 4 ? job.depth / BLOCK * BLOCK_BYTES : job.depth * PANEL;
  job.panel_bytes = job.weight_bytes + PANEL * (2 * sizeof(float) + (job.plan.bits == 8) * sizeof(int32_t));
  job.panels = (job.plan.outputs - 1) / (job.plan.gates ? LANES : PANEL) + 1;
  job.panels_per_task = job.rows > FEW_ROWS ? most(TASK_BYTES / job.panel_bytes, 1) : 1;
  if (operands[WEIGHTS].bytes != job.panels * job.panel_bytes) return BAD_SHAPE;

  if (job.rows * job.row_bytes > linear->bytes) {
    free(linear->quantized);
    linear->quantized = aligned_alloc(sizeof(Row), job.plan.rows * job.row_bytes);
    linear->bytes = linear->quantized ? job.plan.rows * job.row_bytes : 0;
    if (!linear->quantized) return NO_MEMORY;
  }
  job.quantized = linear->quantized;
  pool_run(linear->pool, quantize_rows, &job, (job.rows + TILE - 1) / TILE);
  pool_run(linear->pool, multiply, &job, (job.panels - 1) / job.panels_per_task + 1);
  const size_t row_bytes = job.plan.outputs * sizeof(float);
  memset((char *)operands[LINEAR_RESULT].data + job.rows * row_bytes, 0, (job.plan.rows - job.rows) * row_bytes);
  return OK;
}

static int has_avx2(void) {
  unsigned a, b, c, d;
  const int has_f16c = __get_cpuid(1, &a, &b, &c, &d) && (c & bit_F16C);
  return has_f16c && __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
}

static int has_avx512(void) { return __builtin_cpu_supports("avx512bw"); }

int linear_pays(void) {
  unsigned a, b, c, d;
  const int has_avx_vnni = __get_cpuid_count(7, 1, &a, &b, &c, &d) && (a & 1 << 4);
  return has_avx2() && !has_avx_vnni && !__builtin_cpu_supports("avx512vnni");
}

#else
static int has_avx2(void) { return 0; }
static int has_avx512(void) { return 0; }
int linear_pays(void) { return 0; }

Status linear_run(Linear *linear, const Tensor operands[LINEAR_OPERANDS], int used) {
  return (void)linear, (void)operands, (void)used, BAD_SHAPE;
}
#endif

Linear *linear_create(Pool *pool, int avoids_avx512) {
  Linear *linear = has_avx2() ? calloc(1, sizeof(Linear)) : NULL;
  if (linear) linear->pool = pool, linear->uses_avx512 = !avoids_avx512 && has_avx512();
  return linear;
}
