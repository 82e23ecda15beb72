// The arithmetic of mixers.c, for vectors.h.
// No float is ever added to one of another lane, so a result does not depend on where in a vector it lay.

enum { STRIP_VECTORS = 4, STRIP_COLUMNS = STRIP_VECTORS * LANES };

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

// The functions below work on so many `vectors` of columns. With none, they work on one column, in the first lane.
INLINE Floats load_columns(const float *from, const int vectors) {
  if (vectors) return AT(from);
  return SPREAD(*from);
}

INLINE void store_columns(float *to, Floats floats, const int vectors) {
  if (vectors) AT(to) = floats;
  if (!vectors) *to = floats[0];
}

INLINE Floats updated(Floats state, float decay, float key, Floats delta) {
  return FMA(SPREAD(key), delta, state * decay);
}

// Keeps a few rows of the state in registers through all the updates.
INLINE void update_rows(const Strip *strip, const Update *updates, int count, int row, int column, const int rows,
                        const int vectors) {
  const int parts = vectors ? vectors : 1;
  const float *from = strip->from + row * strip->from_stride + column;
  float *to = strip->to + row * strip->to_stride + column;
  Floats states[2][STRIP_VECTORS];
  UNROLLED for (int at = 0; at < rows * parts; at++) {
    states[at / parts][at % parts] = load_columns(from + at / parts * strip->from_stride + at % parts * LANES, vectors);
  }
  for (const Update *update = updates; update < updates + count; update++) {
    const float *delta = update->delta + strip->first_column + column;
    UNROLLED for (int at = 0; at < rows * parts; at++) {
      Floats *state = &states[at / parts][at % parts];
      const Floats deltas = load_columns(delta + at % parts * LANES, vectors);
      *state = updated(*state, *update->decay, update->key[row + at / parts], deltas);
    }
  }
  UNROLLED for (int at = 0; at < rows * parts; at++) {
    store_columns(to + at / parts * strip->to_stride + at % parts * LANES, states[at / parts][at % parts], vectors);
  }
}

INLINE void update_across(const Strip *strip, const Update *updates, int count, int row, const int rows) {
  int column = 0;
  for (; column + STRIP_COLUMNS <= strip->columns; column += STRIP_COLUMNS) {
    update_rows(strip, updates, count, row, column, rows, STRIP_VECTORS);
  }
  for (; column < strip->columns; column++) update_rows(strip, updates, count, row, column, rows, 0);
}

static TARGET void update_strip(const Strip *strip, const Update *updates, int count) {
  const Strip own = *strip;
  int row = 0;
  for (; row + 2 <= own.key_size; row += 2) update_across(&own, updates, count, row, 2);
  if (row < own.key_size) update_across(&own, updates, count, row, 1);
}

INLINE void read_columns(Strip strip, const Update *update, Reading reading, int column, const int vectors,
                         const int updates) {
  const int parts = vectors ? vectors : 1;
  const float *from = strip.from + column, *keys = updates ? update->key : NULL, decay = updates ? *update->decay : 1;
  const float *delta = updates ? update->delta + strip.first_column + column : NULL;
  float *to = strip.to + column;
  Floats recalled[STRIP_VECTORS] = {0}, outputs[STRIP_VECTORS] = {0};
  for (int row = 0; row < strip.key_size; row++, from += strip.from_stride, to += strip.to_stride) {
    const Floats key = SPREAD(reading.key[row]), query = SPREAD(reading.query[row]);
    const float written = updates ? keys[row] : 0;
    UNROLLED for (int part = 0; part < parts; part++) {
      Floats state = load_columns(from + part * LANES, vectors);
      if (updates) {
        state = updated(state, decay, written, load_columns(delta + part * LANES, vectors));
        store_columns(to + part * LANES, state, vectors);
      }
      recalled[part] = FMA(key, state, recalled[part]);
      outputs[part] = FMA(query, state, outputs[part]);
    }
  }
  UNROLLED for (int part = 0; part < parts; part++) {
    store_columns(reading.recalled + column + part * LANES, recalled[part], vectors);
    store_columns(reading.output + column + part * LANES, outputs[part], vectors);
  }
}

// A strip has at most STRIP_COLUMNS here.
static TARGET void read_strip(const Strip *strip, const Update *update, const Reading *reading) {
  if (strip->columns == STRIP_COLUMNS) {
    if (update) read_columns(*strip, update, *reading, 0, STRIP_VECTORS, 1);
    if (!update) read_columns(*strip, update, *reading, 0, STRIP_VECTORS, 0);
    return;
  }
  for (int column = 0; column < strip->columns; column++) read_columns(*strip, update, *reading, column, 0, !!update);
}
