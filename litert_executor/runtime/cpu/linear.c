#include "linear.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

struct Linear {
  Pool *pool;
  char *rounded;  // a Row for each row of the operation at hand
  size_t bytes;
};

void linear_destroy(Linear *linear) {
  free(linear->rounded);
  free(linear);
}

#if defined(__x86_64__)
#include <cpuid.h>
#include <immintrin.h>

#define TARGET __attribute__((target("avx2,fma")))
#define INLINE static inline __attribute__((always_inline)) TARGET
#define SPREAD _mm256_set1_ps

enum {
  LANES = 8,
  PANEL = 2 * LANES,
  TILE = 6,  // rows that share one reading of a panel
  FEW_ROWS = 4 * TILE,    // up to here a task is one panel, so that little is fetched in vain
  TASK_BYTES = 48 << 10,  // of weights otherwise, which stay in the processor's cache for all the rows
  AHEAD = 2048,  // bytes at which one tile fetches weights. The processor's own fetching stops at each page.
  MOST_ROWS = 2048,
  MOST_INPUTS = 1 << 16,
  MOST_OUTPUTS = 1 << 24,
  LARGEST_SUM = (1 << 24) - 2 * MOST_INPUTS,  // of a row's magnitudes: rounded, and times 128, it fits in 32 bits
};

typedef struct {
  _Alignas(32) float step;
  _Alignas(32) int16_t steps[];  // [inputs], padded
} Row;

typedef struct {
  LinearPlan plan;
  const Tensor *operands;
  char *rounded;
  size_t depth, row_bytes, panel_bytes;
  int rows, panels, panels_a_task;
} Job;

static Row *row_at(const Job *job, int row) { return (Row *)(job->rounded + row * job->row_bytes); }

// The lanes that are left of `count`, for loads and stores at a row's end.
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

// The norm's factor goes into the step, since rounding does not depend on a row's scale.
INLINE void round_row(const Job *job, int index) {
  const int inputs = job->plan.inputs;
  const float *from = (float *)job->operands[ROWS].data + (size_t)index * inputs;
  __m256 squares = SPREAD(0), sums = SPREAD(0), peaks = SPREAD(0);
  for (int at = 0; at < inputs; at += LANES) {
    const __m256 plain = load(from + at, inputs - at), size = _mm256_andnot_ps(SPREAD(-0.f), load_input(job, from, at));
    squares += plain * plain, sums += size, peaks = _mm256_max_ps(peaks, size);
  }
  float square = 0, sum = 0, peak = 0x1p-100f;
  for (int lane = 0; lane < LANES; lane++) {
    square += squares[lane], sum += sums[lane], peak = peaks[lane] > peak ? peaks[lane] : peak;
  }
  const float step = peak / INT16_MAX > sum / LARGEST_SUM ? peak / INT16_MAX : sum / LARGEST_SUM;  // NaN goes on
  Row *row = row_at(job, index);
  row->step = job->plan.norms ? step / sqrtf(square / inputs + job->plan.epsilon) : step;
  for (int at = 0; at < inputs; at += LANES) {
    const __m256i wide = _mm256_cvtps_epi32(load_input(job, from, at) * (1 / step));
    *(__m128i *)(row->steps + at) = _mm_packs_epi32(_mm256_castsi256_si128(wide), _mm256_extracti128_si256(wide, 1));
  }
}

// A task is a tile of rows.
static TARGET void round_rows(const void *context, int task, int thread) {
  const Job job = *(const Job *)context;
  (void)thread;
  for (int row = task * TILE; row < least((task + 1) * TILE, job.rows); row++) round_row(&job, row);
}

INLINE __m256 silu(__m256 x) {
  const __m256 power = _mm256_min_ps(_mm256_max_ps(x * -1.44269504f, SPREAD(-100)), SPREAD(100));
  const __m256 whole = _mm256_round_ps(power, _MM_FROUND_TO_NEAREST_INT | _MM_FROUND_NO_EXC), rest = power - whole;
  __m256 series = SPREAD(0);
  UNROLLED for (size_t term = 0; term < sizeof TWO_TO_THE / sizeof(float); term++) {
    series = _mm256_fmadd_ps(series, rest, SPREAD(TWO_TO_THE[term]));
  }
  return x / (1 + series * (__m256)_mm256_slli_epi32(_mm256_cvtps_epi32(whole + 127), 23));
}

INLINE void put(const Job *job, int row, int channel, __m256 values) {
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

// In assembly, since GCC 12 would put all the products of a step first, and then run out of registers.
INLINE void add_products(__m256i *sums, __m256i pair, __m256i weights) {
  __m256i products;
  __asm__("vpmaddwd %2, %3, %1; vpaddd %1, %0, %0" : "+x"(*sums), "=&x"(products) : "x"(pair), "x"(weights));
}

INLINE void multiply_tile(const Job *job, const char *weights, int first, const int rows, __m256i (*result)[2],
                          Ahead *coming) {
  const size_t row_bytes = job->row_bytes;
  Ahead ahead = *coming;
  const char *steps = (char *)row_at(job, first)->steps;
  __m256i sums[TILE][2];
  UNROLLED for (int row = 0; row < rows; row++) sums[row][0] = sums[row][1] = _mm256_setzero_si256();
  for (const char *end = weights + job->depth * PANEL; weights < end; weights += 4 * PANEL, steps += 8) {
    fetch(&ahead);
    UNROLLED for (int pair = 0; pair < 2; pair++) {
      const __m256i low = _mm256_cvtepi8_epi16(_mm_loadu_si128((const void *)(weights + 2 * pair * PANEL)));
      const __m256i high = _mm256_cvtepi8_epi16(_mm_loadu_si128((const void *)(weights + (2 * pair + 1) * PANEL)));
      UNROLLED for (int row = 0; row < rows; row++) {
        const __m256i both = _mm256_broadcastd_epi32(_mm_loadu_si32(steps + row * row_bytes + 4 * pair));
        add_products(&sums[row][0], both, low);
        add_products(&sums[row][1], both, high);
      }
    }
  }
  UNROLLED for (int row = 0; row < rows; row++) result[row][0] = sums[row][0], result[row][1] = sums[row][1];
  *coming = ahead;
}

INLINE void multiply_panel(const Job *job, int panel, int first, int rows, Ahead *ahead) {
  const char *weights = (char *)job->operands[WEIGHTS].data + panel * job->panel_bytes;
  const float *scales = (const float *)(weights + job->depth * PANEL), *biases = scales + PANEL;
  __m256i sums[TILE][2];
  UNROLLED for (int known = 1; known <= TILE; known++) {  // with a constant, the sums stay in registers
    if (rows == known) multiply_tile(job, weights, first, known, sums, ahead);
  }
  for (int row = 0; row < rows; row++) {
    __m256 halves[2];
    UNROLLED for (int half = 0; half < 2; half++) {
      const __m256 scale = _mm256_loadu_ps(scales + half * LANES) * row_at(job, first + row)->step;
      halves[half] = _mm256_cvtepi32_ps(sums[row][half]) * scale + _mm256_loadu_ps(biases + half * LANES);
      if (!job->plan.gates) put(job, first + row, panel * PANEL + half * LANES, halves[half]);
    }
    if (job->plan.gates) put(job, first + row, panel * LANES, silu(halves[0]) * halves[1]);
  }
}

// A task is some panels, with all the rows.
static TARGET void multiply(const void *context, int task, int thread) {
  const Job job = *(const Job *)context;
  const int begin = task * job.panels_a_task, end = least(begin + job.panels_a_task, job.panels);
  int tiles = (job.rows + TILE - 1) / TILE;
  const char *weights = (char *)job.operands[WEIGHTS].data + begin * job.panel_bytes;
  Ahead ahead = ahead_at(weights + (tiles == 1 ? AHEAD : (end - begin) * job.panel_bytes), tiles);
  (void)thread;
  for (int first = 0; tiles; tiles--) {
    const int rows = (job.rows - first) / tiles;  // as even as can be
    for (int panel = begin; panel < end; panel++) multiply_panel(&job, panel, first, rows, &ahead);
    first += rows;
  }
}

// A plan comes from a file, so nothing in it is trusted.
static int is_sound(const LinearPlan *plan, const Tensor *operands) {
  if (!is_within(plan->rows, 1, MOST_ROWS) || !is_within(plan->inputs, 1, MOST_INPUTS)) return 0;
  const size_t inputs = plan->inputs * sizeof(float), results = (size_t)plan->rows * plan->outputs * sizeof(float);
  return is_within(plan->outputs, 1, MOST_OUTPUTS) && operands[LINEAR_RESULT].bytes == results &&
         operands[ROWS].bytes == plan->rows * inputs && (!plan->norms || operands[NORM].bytes == inputs) &&
         (!plan->adds || operands[RESIDUAL].bytes == results);
}

Status linear_run(Linear *linear, const Tensor operands[LINEAR_OPERANDS], int used) {
  Job job = {.operands = operands};
  if (operands[PLAN].bytes != sizeof(LinearPlan)) return BAD_SHAPE;
  memcpy(&job.plan, operands[PLAN].data, sizeof(LinearPlan));
  if (!is_sound(&job.plan, operands) || used < 1) return BAD_SHAPE;
  job.rows = least(job.plan.rows, used);
  job.depth = rounded_up(job.plan.inputs, LANES);
  job.row_bytes = sizeof(Row) + rounded_up(job.depth * sizeof(int16_t), sizeof(Row));
  job.panel_bytes = PANEL * (job.depth + 2 * sizeof(float));
  job.panels = (job.plan.outputs - 1) / (job.plan.gates ? LANES : PANEL) + 1;
  job.panels_a_task = job.rows > FEW_ROWS ? most(TASK_BYTES / job.panel_bytes, 1) : 1;
  if (operands[WEIGHTS].bytes != job.panels * job.panel_bytes) return BAD_SHAPE;

  if (job.rows * job.row_bytes > linear->bytes) {
    free(linear->rounded);
    linear->rounded = aligned_alloc(sizeof(Row), job.plan.rows * job.row_bytes);
    linear->bytes = linear->rounded ? job.plan.rows * job.row_bytes : 0;
    if (!linear->rounded) return NO_MEMORY;
  }
  job.rounded = linear->rounded;
  pool_run(linear->pool, round_rows, &job, (job.rows + TILE - 1) / TILE);
  pool_run(linear->pool, multiply, &job, (job.panels - 1) / job.panels_a_task + 1);
  const size_t row_bytes = job.plan.outputs * sizeof(float);
  memset((char *)operands[LINEAR_RESULT].data + job.rows * row_bytes, 0, (job.plan.rows - job.rows) * row_bytes);
  return OK;
}

static int can_run(void) { return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma"); }

int linear_pays(void) {
  unsigned a, b, c, d;
  const int has_avx_vnni = __get_cpuid_count(7, 1, &a, &b, &c, &d) && (a & 1 << 4);
  return can_run() && !has_avx_vnni && !__builtin_cpu_supports("avx512f");
}

#else
static int can_run(void) { return 0; }
int linear_pays(void) { return 0; }

Status linear_run(Linear *linear, const Tensor operands[LINEAR_OPERANDS], int used) {
  return (void)linear, (void)operands, (void)used, BAD_SHAPE;
}
#endif

Linear *linear_create(Pool *pool) {
  Linear *linear = can_run() ? calloc(1, sizeof(Linear)) : NULL;
  if (linear) linear->pool = pool;
  return linear;
}
