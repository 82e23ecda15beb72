// The micro-kernels for x86 with AVX2, from Haswell and Zen 1 on.
#include "matmul/matmul.h"

#if defined(__x86_64__)
#include "x86_256.h"

#define TARGET X86_TARGET("")
enum { INT8_ROWS = 4, INT4_ROWS = 6, LATENCY = 1 };

// Half a block's products fit in 16 bits, so they are widened only once a block.
#define ADD_PAIRS(sums, inputs, weights) _mm256_add_epi32(sums, _mm256_madd_epi16(inputs, weights))
#define ADD_QUADS(sums, weights, inputs) _mm256_add_epi16(sums, _mm256_maddubs_epi16(weights, inputs))
#define BLOCK_START(inputs) spread((inputs).half_offsets)
#define BLOCK_SUM(sums) _mm256_madd_epi16(sums, _mm256_set1_epi16(1))
#include "matmul/x86_tiles.h"

// sums += (a + w) * (b + v). It is in assembly because it needs all 16 registers, and compilers spill some sums.
// Were it not volatile, clang would hoist the next rows' loads above it, and spill too.
ALWAYS_INLINE TARGET void add_winograd_products(Ints sums[2], Ints a, Ints b, const Ints v[2], const Ints w[2]) {
  Ints left, right;
  __asm__ volatile(
      "vpaddw %[w0], %[a], %[left]; vpaddw %[v0], %[b], %[right]; vpaddw %[w1], %[a], %[a]; vpaddw %[v1], %[b], %[b];"
      "vpmaddwd %[left], %[right], %[left]; vpmaddwd %[a], %[b], %[a];"
      "vpaddd %[left], %[sum0], %[sum0]; vpaddd %[a], %[sum1], %[sum1]"
      : [sum0] "+x"(sums[0]), [sum1] "+x"(sums[1]), [a] "+&x"(a), [b] "+&x"(b), [left] "=&x"(left), [right] "=&x"(right)
      : [v0] "x"(v[0]), [v1] "x"(v[1]), [w0] "x"(w[0]), [w1] "x"(w[1]));
}

// Winograd (1968): (a + w) * (b + v) is a * v + b * w, apart from a * b and v * w, which are known beforehand. That is
// as many instructions, but half as many multiply, and those have only one or two of a core's ports.
// Of every four inputs, a is one of the first two, and b lies two further on. The sums wrap around, and end in range.
ALWAYS_INLINE TARGET void multiply_winograd_rows(Tile *tile, float (*results)[PANEL], const int rows) {
  const size_t plane_bytes = tile->plane_bytes;
  const Int8Inputs *inputs = tile->inputs;
  Ahead ahead = tile->ahead;
  Ints sums[INT8_ROWS][COLUMNS] = {0};
  for (const char *step = tile->weights, *end = step + tile->steps * LINE; step < end; step += LINE, inputs += rows) {
    fetch_step(&ahead, plane_bytes);
    UNROLLED for (int plane = 0; plane < PLANES; plane++) {
      const char *line = step + plane * plane_bytes;
      Ints v[COLUMNS], w[COLUMNS];
      UNROLLED for (int column = 0; column < COLUMNS; column++) {
        v[column] = WIDEN_BYTES(line + 2 * column * LANES);
        w[column] = WIDEN_BYTES(line + 2 * column * LANES + 2 * PANEL);
      }
      UNROLLED for (int row = 0; row < rows; row++) {
        const Ints a = spread(&inputs[row].values[4 * plane]), b = spread(&inputs[row].values[4 * plane + 2]);
        add_winograd_products(sums[row], a, b, v, w);
      }
    }
  }
  const Words *channel_terms = (const Words *)tile->channel_terms;
  UNROLLED for (int row = 0; row < rows; row++) {
    UNROLLED for (int column = 0; column < COLUMNS; column++) {
      const Words sum = (Words)sums[row][column] - channel_terms[column] - (uint32_t)tile->row_terms[row];
      _mm256_storeu_ps(&results[row][column * LANES], TO_FLOATS((Ints)sum));
    }
  }
  tile->ahead = ahead;
}

static TARGET void multiply_winograd(Tile *tile, float (*results)[PANEL]) {
  WITH_CONSTANT_ROWS(multiply_winograd_rows, INT8_ROWS, tile, results)
}

// Adds each a * b of 16 values to some lane.
ALWAYS_INLINE TARGET Ints add_terms(Ints sums, Ints values) {
  return ADD_PAIRS(sums, values, _mm256_srli_epi64(values, 32));
}

ALWAYS_INLINE TARGET uint32_t sum_of_lanes(Ints sums) {
  uint32_t total = 0;
  for (int lane = 0; lane < LANES; lane++) total += ((Words)sums)[lane];
  return total;
}

static TARGET int32_t row_term(Int8Inputs *row, int steps, int stride) {
  Ints sums = {0};
  for (int step = 0; step < steps; step++) sums = add_terms(sums, _mm256_loadu_si256((void *)&row[step * stride]));
  return sum_of_lanes(sums);
}

static TARGET int32_t channel_term(const int8_t *weights, int count) {
  Ints sums = {0};
  for (int at = 0; at < count; at += STEP_BYTES) sums = add_terms(sums, WIDEN_BYTES(weights + at));
  return sum_of_lanes(sums);
}

const MatmulKernels matmul_avx2 = {
    .int8 = {.max_rows = INT8_ROWS,
             .group = 2,
             .multiply = multiply_winograd,
             .prepare_row = row_term,
             .channel_term = channel_term},
    .int4 = INT4_KERNEL,
    .int8_blocks = INT8_BLOCKS_KERNEL,  // Winograd's terms would have to be stored for each block
};
#endif
