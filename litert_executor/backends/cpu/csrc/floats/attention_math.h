// The arithmetic of attention.c, for vectors.h.
// No float is ever added to one of another lane, so a result does not depend on where in a vector it lay.

enum { KEY_PANEL = LANES * COLUMNS };

#define LARGEST_HALF 65504.f

INLINE void add_products(Floats (*sums)[COLUMNS], const float *left, size_t left_stride, const char *right,
                         const int rows, const int is_half) {
  Floats cached[COLUMNS];
  UNROLLED for (int column = 0; column < COLUMNS; column++) {
    if (is_half) cached[column] = LOAD_HALVES(right + 2 * column * LANES);
    if (!is_half) cached[column] = AT(right + 4 * column * LANES);
  }
  UNROLLED for (int row = 0; row < rows; row++) {
    const Floats factor = SPREAD(left[row * left_stride]);
    UNROLLED for (int column = 0; column < COLUMNS; column++) {
      sums[row][column] = FMA(factor, cached[column], sums[row][column]);
    }
    UNROLLED for (int column = 0; column < COLUMNS; column++) {
      if (rows > 3) FINISH_HERE(sums[row][column]);
    }
  }
}

INLINE void multiply_rows(const Matmul *p, const int rows, const int is_half) {
  const size_t bytes = is_half ? 2 : 4, left_stride = p->left_stride, right_stride = p->right_stride * bytes;
  const float *left = p->left, *end = left + p->depth;
  const char *right = p->right, *ahead = p->ahead;
  Ahead later = *p->later;
  Floats sums[QUERY_TILE][COLUMNS];
  UNROLLED for (int row = 0; row < rows; row++) {
    UNROLLED for (int column = 0; column < COLUMNS; column++) {
      sums[row][column] = SPREAD(0);
      if (p->resumes) sums[row][column] = AT(p->sums + row * p->sums_stride + column * LANES);
    }
  }
  for (; left < end - 1; left += 2, right += 2 * right_stride, ahead += 2 * KEY_PANEL * bytes) {
    UNROLLED for (size_t line = 0; line < 2 * KEY_PANEL * bytes; line += LINE) {
      __builtin_prefetch(ahead + line);
      fetch(&later);
    }
    add_products(sums, left, left_stride, right, rows, is_half);
    add_products(sums, left + 1, left_stride, right + right_stride, rows, is_half);
  }
  if (left < end) add_products(sums, left, left_stride, right, rows, is_half);
  UNROLLED for (int row = 0; row < rows; row++) {
    UNROLLED for (int column = 0; column < COLUMNS; column++) {
      AT(p->sums + row * p->sums_stride + column * LANES) = sums[row][column];
    }
  }
  *p->later = later;
}

static TARGET void multiply(const Matmul *p, int rows, int is_half) {
  UNROLLED for (int known = 1; known <= QUERY_TILE; known++) {  // with both as constants, the sums stay in registers
    if (rows == known && is_half) multiply_rows(p, known, 1);
    if (rows == known && !is_half) multiply_rows(p, known, 0);
  }
}

// Turns scores, in place, into exp(score - the largest) * 2^23 as whole numbers, whose sum is exact in any order.
static TARGET void weigh(float *scores, int count, Partial *partial) {
  Floats tops[2] = {SPREAD(-INFINITE), SPREAD(-INFINITE)};
  for (int slot = 0; slot < count; slot += 2 * LANES) {
    UNROLLED for (int half = 0; half < 2; half++) tops[half] = MAX(tops[half], AT(scores + slot + half * LANES));
  }
  tops[0] = MAX(tops[0], tops[1]);
  float top = -INFINITE;
  UNROLLED for (int lane = 0; lane < LANES; lane++) top = tops[0][lane] > top ? tops[0][lane] : top;

  // Adding 2^23 rounds a float to a whole number, which its low bits then hold.
  const Floats unit = SPREAD(0x1p23f), rounder = SPREAD(0x1p23f + 127 + 23);
  Words totals = {0};
  for (int slot = 0; slot < count; slot += LANES) {
    const Floats power = MAX((AT(scores + slot) - top) * LOG2_E, SPREAD(-30));
    const Floats exponent = power + rounder, rest = power - (exponent - rounder);
    const Floats weight = FMA(exp2_near_zero(rest), (Floats)((Words)exponent << 23), unit);
    totals += (Words)weight - (Words)unit;
    AT(scores + slot) = weight - unit;
  }
  uint32_t total = 0;
  UNROLLED for (int lane = 0; lane < LANES; lane++) total += totals[lane];
  partial->top = top;
  partial->total = (float)total;
}

// Adds what a query took from a segment to what it took from the earlier ones.
static TARGET void merge(Partial *whole, const Partial *part, int size) {
  if (!part->total) return;
  const int rises = part->top > whole->top;
  const float lower = exp2_clamped(SPREAD(__builtin_fabsf(whole->top - part->top) * -LOG2_E))[0];
  const float before = rises ? lower : 1, now = rises ? 1 : lower;
  for (int channel = 0; channel < size; channel += LANES) {
    AT(whole->sums + channel) = AT(whole->sums + channel) * before + AT(part->sums + channel) * now;
  }
  whole->total = whole->total * before + part->total * now;
  whole->top = rises ? part->top : whole->top;
}

static TARGET void rotate(float *restrict to, const float *from, const float *cos, const float *sin, int size) {
  const int half = size / 2;
  for (int at = 0; at < half; at++) to[at] = from[at] * cos[at] + from[at + half] * sin[at];
  for (int at = half; at < size; at++) to[at] = from[at] * cos[at] + from[at - half] * sin[at];
}

// Rounds to float16, in whole vectors, and returns whether all were in its range. The others are clamped all the same:
// an infinity left in a slot would spoil later passes, which multiply hidden slots by a weight of 0.
static TARGET int narrow(char *to, const float *from, int size) {
  int fits = 1;
  for (int at = 0; at < size; at++) fits &= __builtin_fabsf(from[at]) <= LARGEST_HALF;
  for (int at = 0; at < size; at += LANES) {
    const Floats raised = MAX(AT(from + at), SPREAD(-LARGEST_HALF)), negated = MAX(-raised, SPREAD(-LARGEST_HALF));
    STORE_HALVES(to + 2 * at, -negated);
  }
  return fits;
}
