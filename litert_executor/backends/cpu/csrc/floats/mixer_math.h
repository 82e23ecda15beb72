// The arithmetic of mixers.c, for vectors.h.
// No float is ever added to one of another lane, so a result does not depend on where in a vector it lay.

enum { STEP_VECTORS = 4 };  // across a tile of a state

// to[channel] = the sum of taps[tap, channel] * inputs[tap][channel], for the taps in order.
static TARGET void convolve(float *to, const float *const *inputs, const float *taps, size_t stride, int width,
                            int count) {
  int at = 0;
  for (; at + LANES <= count; at += LANES) {
    Floats sum = SPREAD(0);
    for (int tap = 0; tap < width; tap++) sum = FMA(AT(taps + tap * stride + at), AT(inputs[tap] + at), sum);
    AT(to + at) = sum;
  }
  for (; at < count; at++) {
    Floats sum = SPREAD(0);
    for (int tap = 0; tap < width; tap++) sum = FMA(SPREAD(taps[tap * stride + at]), SPREAD(inputs[tap][at]), sum);
    to[at] = sum[0];
  }
}

// exp(rate * softplus(x)). The logarithm in softplus is the series of 2 atanh.
static TARGET float decay(float x, float rate) {
  const float small = exp2_clamped(SPREAD(__builtin_fabsf(x) * -LOG2_E))[0];
  const float ratio = small / (small + 2), square = ratio * ratio;
  float series = 0;
  UNROLLED for (int power = 13; power > 0; power -= 2) series = series * square + 2.f / power;
  const float softplus = (x > 0 ? x : 0) + series * ratio;
  // Far less would change nothing either, but could lead to subnormal numbers, which are slow.
  return exp2_clamped(MAX(SPREAD(rate * softplus * LOG2_E), SPREAD(-40)))[0] + (x - x);
}

// With no `vectors`, a tile is the one column that is in the first lane.
INLINE Floats load_tile(const float *from, const int vectors) {
  if (vectors) return AT(from);
  return SPREAD(*from);
}

INLINE void store_tile(float *to, Floats floats, const int vectors) {
  if (vectors) AT(to) = floats;
  if (!vectors) *to = floats[0];
}

INLINE void step_tile(const Step *step, int column, const int vectors, const int updates, const int reads) {
  const Step s = *step;
  const int parts = vectors ? vectors : 1;
  const Floats factor = SPREAD(updates ? *s.update.decay : 1);
  Floats recalled[STEP_VECTORS] = {0}, outputs[STEP_VECTORS] = {0};
  for (int row = 0; row < s.key_size; row++) {
    const size_t first = (size_t)row * s.value_size + column;
    const Floats written = SPREAD(updates ? s.update.key[row] : 0);
    const Floats key = SPREAD(reads ? s.key[row] : 0), query = SPREAD(reads ? s.query[row] : 0);
    UNROLLED for (int part = 0; part < parts; part++) {
      Floats state = load_tile(s.from + first + part * LANES, vectors);
      if (updates) {
        state = FMA(written, load_tile(s.update.delta + column + part * LANES, vectors), state * factor);
        store_tile(s.to + first + part * LANES, state, vectors);
      }
      if (reads) {
        recalled[part] = FMA(key, state, recalled[part]);
        outputs[part] = FMA(query, state, outputs[part]);
      }
    }
  }
  UNROLLED for (int part = 0; reads && part < parts; part++) {
    store_tile(s.recalled + column + part * LANES, recalled[part], vectors);
    store_tile(s.output + column + part * LANES, outputs[part], vectors);
  }
}

INLINE void step_columns(const Step *step, const int updates, const int reads) {
  enum { TILE = STEP_VECTORS * LANES };
  int column = 0;
  for (; column + TILE <= step->value_size; column += TILE) step_tile(step, column, STEP_VECTORS, updates, reads);
  for (; column + LANES <= step->value_size; column += LANES) step_tile(step, column, 1, updates, reads);
  for (; column < step->value_size; column++) step_tile(step, column, 0, updates, reads);
}

static TARGET void step_state(const Step *step) {
  if (step->update.key && step->key) {
    step_columns(step, 1, 1);
  } else if (step->key) {
    step_columns(step, 0, 1);
  } else {
    step_columns(step, 1, 0);
  }
}
