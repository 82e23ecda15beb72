// The arithmetic along a row, for vectors.h: norms, quantization and activations.

enum {
  ROW_VECTORS = ROW_LANES / LANES,
  MAX_MAGNITUDES = (1 << 24) - (1 << 17),  // the sum of a row's quantized magnitudes: times 128, it fits in 32 bits
};

#define SMALLEST_PEAK 0x1p-80f  // gives a row of zeros a scale

// The next 16 floats of a row, with zeros past its end.
INLINE void load_lanes(Floats lanes[ROW_VECTORS], const float *row, int at, int size) {
  float padded[ROW_LANES];
  const float *from = row + at;
  if (size - at < ROW_LANES) {
    for (int lane = 0; lane < ROW_LANES; lane++) padded[lane] = at + lane < size ? from[lane] : 0;
    from = padded;
  }
  UNROLLED for (int part = 0; part < ROW_VECTORS; part++) lanes[part] = AT(from + part * LANES);
}

// The same, times the weights of a norm, if there are any.
INLINE void load_weighted(Floats lanes[ROW_VECTORS], const float *row, const float *weights, int at, int size) {
  load_lanes(lanes, row, at, size);
  if (!weights) return;
  Floats factors[ROW_VECTORS];
  load_lanes(factors, weights, at, size);
  UNROLLED for (int part = 0; part < ROW_VECTORS; part++) lanes[part] *= factors[part];
}

INLINE float sum_of_lanes(const Floats lanes[ROW_VECTORS]) {
  float sums[ROW_LANES];
  memcpy(sums, lanes, sizeof sums);
  UNROLLED for (int half = ROW_LANES / 2; half; half /= 2) {
    UNROLLED for (int lane = 0; lane < half; lane++) sums[lane] += sums[lane + half];
  }
  return sums[0];
}

// The largest of some magnitudes. They compare as their bits do, and so a NaN is larger than any number.
INLINE float peak_of(const void *floats, const int count) {
  int32_t bits[2 * ROW_LANES], largest = 0;
  memcpy(bits, floats, count * sizeof(float));
  _Pragma("GCC unroll 1") for (int at = 0; at < count; at++) largest = most(largest, bits[at] & INT32_MAX);
  float peak;
  memcpy(&peak, &largest, sizeof peak);
  return peak < SMALLEST_PEAK ? SMALLEST_PEAK : peak;
}

// Rounds to whole numbers, with ties to even. Their low 16 bits are right for magnitudes below 2^22.
INLINE Words rounded(Floats x) { return (Words)(x + 0x1.8p23f); }

INLINE Floats within_int8(Floats x) { return -MAX(-MAX(x, SPREAD(INT8_MIN)), SPREAD(-INT8_MAX)); }

static TARGET float sum_of_row(const float *row, int size) {
  Floats sums[ROW_VECTORS] = {0}, lanes[ROW_VECTORS];
  for (int at = 0; at < size; at += ROW_LANES) {
    load_lanes(lanes, row, at, size);
    UNROLLED for (int part = 0; part < ROW_VECTORS; part++) sums[part] += lanes[part];
  }
  return sum_of_lanes(sums);
}

// 1 / sqrt(mean(row * row) + epsilon)
static TARGET float rms_factor(const float *row, int size, float epsilon) {
  Floats squares[ROW_VECTORS] = {0}, lanes[ROW_VECTORS];
  for (int at = 0; at < size; at += ROW_LANES) {
    load_lanes(lanes, row, at, size);
    UNROLLED for (int part = 0; part < ROW_VECTORS; part++) squares[part] += lanes[part] * lanes[part];
  }
  return 1 / SQRT(SPREAD(sum_of_lanes(squares) / size + epsilon))[0];
}

static TARGET float quantize_for_int8(Int8Inputs *to, int stride, const float *row, const float *weights, int size,
                                      const float *factor) {
  Floats sums[ROW_VECTORS] = {0}, peaks[ROW_VECTORS] = {0}, lanes[ROW_VECTORS];
  for (int at = 0; at < size; at += ROW_LANES) {
    load_weighted(lanes, row, weights, at, size);
    UNROLLED for (int part = 0; part < ROW_VECTORS; part++) {
      const Floats magnitudes = (Floats)((Words)lanes[part] & INT32_MAX);
      sums[part] += magnitudes;
      peaks[part] = MAX(peaks[part], magnitudes);
    }
  }
  const float by_peak = peak_of(peaks, ROW_LANES) / MAX_QUANTIZED, by_sum = sum_of_lanes(sums) / MAX_MAGNITUDES;
  if (!__builtin_isfinite(by_sum)) {
    for (int at = 0; at < size; at += ROW_LANES, to += stride) *to = (Int8Inputs){0};
    return __builtin_nanf("");
  }

  const float scale = by_peak > by_sum ? by_peak : by_sum, inverse = factor ? *factor : 1 / scale;
  for (int at = 0; at < size; at += ROW_LANES, to += stride) {
    load_weighted(lanes, row, weights, at, size);
    union {
      Words vectors[ROW_VECTORS];
      uint32_t words[ROW_LANES];
    } whole;
    UNROLLED for (int part = 0; part < ROW_VECTORS; part++) {
      Floats scaled = lanes[part] * inverse;
      if (factor) scaled = within_int8(scaled);
      whole.vectors[part] = rounded(scaled);
    }
    _Pragma("GCC unroll 1") for (int lane = 0; lane < ROW_LANES; lane++) to->values[lane] = whole.words[lane];
  }
  return factor ? 1 : scale;
}

// Each block has a scale of its own, so the row's is 1.
static TARGET float quantize_for_int4(Int4Inputs *to, int stride, const float *row, const float *weights, int size,
                                      const float *factor) {
  enum { COUNT = 2 * ROW_LANES };
  for (int at = 0; at < size; at += COUNT, to += stride) {
    Floats lanes[2 * ROW_VECTORS];
    load_weighted(lanes, row + at, weights ? weights + at : NULL, 0, COUNT);
    load_weighted(lanes + ROW_VECTORS, row + at, weights ? weights + at : NULL, ROW_LANES, COUNT);
    const float peak = peak_of(lanes, COUNT), inverse = factor ? *factor : 127 / peak;
    union {
      Words vectors[2 * ROW_VECTORS];
      uint32_t words[COUNT];
    } whole;
    UNROLLED for (int part = 0; part < 2 * ROW_VECTORS; part++) {
      Floats scaled = lanes[part] * inverse;
      if (factor) scaled = within_int8(scaled);
      whole.vectors[part] = rounded(scaled);
    }
    int16_t sum = 0;
    _Pragma("GCC unroll 1") for (int pair = 0; pair < ROW_LANES; pair++) {
      to->evens[pair] = whole.words[2 * pair];
      to->odds[pair] = whole.words[2 * pair + 1];
      sum += to->evens[pair] + to->odds[pair];
    }
    to->scale = factor ? 1 + (peak - peak) : peak / 127;  // either keeps a NaN
    to->offset = -8 * sum;
    to->half_offsets[0] = to->half_offsets[1] = -4 * sum;
  }
  return 1;
}

// Most are a ratio to 1 + e^-y, for some y. Where x is not in the numerator, adding x - x keeps a NaN.
INLINE Floats activated(Floats x, Activation activation) {
  switch (activation) {
    case SILU:
      return x / (1 + exp2_clamped(x * -LOG2_E));
    case GELU:  // y is 2 * sqrt(2 / pi) * (x + 0.044715 * x^3)
      return x / (1 + exp2_clamped((x + 0.044715f * x * x * x) * (-1.59576912f * LOG2_E)));
    case SIGMOID:
      return 1 / (1 + exp2_clamped(x * -LOG2_E)) + (x - x);
    case TANH:
      return 2 / (1 + exp2_clamped(x * (-2 * LOG2_E))) - 1 + (x - x);
    default:
      return 1 / SQRT(x);
  }
}

static TARGET void activate(float *to, const float *from, int size, Activation activation) {
  int at = 0;
  for (; at + LANES <= size; at += LANES) AT(to + at) = activated(AT(from + at), activation);
  for (; at < size; at++) to[at] = activated(SPREAD(from[at]), activation)[0];
}

// What the channels from `at` on are after a QUANTIZE and a DEQUANTIZE. Adding x - x keeps a NaN.
INLINE Floats as_int8(Floats x, const Rounding *rounding, int at) {
  const Floats whole = (Floats)rounded(within_int8(x * AT(rounding->inverses + at))) - 0x1.8p23f;
  return whole * AT(rounding->scales + at) + (x - x);
}

// With a constant gate and count, a row's values stay in registers.
INLINE void finish_rows(const Epilogue *epilogue, float (*sums)[PANEL], const Activation gate, const int count) {
  enum { VECTORS = PANEL / LANES, HALF = PANEL / 2 };
  const Epilogue e = *epilogue;
  for (int row = 0; row < e.rows; row++) {
    union {
      Floats vectors[VECTORS + 1];  // where a vector is a whole panel, one that starts at its second half reads on
      float floats[PANEL];
    } values;
    values.vectors[VECTORS] = SPREAD(0);
    UNROLLED for (int at = 0; at < PANEL; at += LANES) {
      const Floats scales = AT(e.channels->scales + at) * e.row_scales[row];
      values.vectors[at / LANES] = AT(sums[row] + at) * scales + AT(e.channels->biases + at);
      if (e.rounding) values.vectors[at / LANES] = as_int8(values.vectors[at / LANES], e.rounding, at);
    }
    UNROLLED for (int at = 0; at < HALF; at += LANES) {
      Floats *own = &values.vectors[at / LANES];
      if (gate) *own = activated(*own, gate) * AT(values.floats + HALF + at);
    }

    const size_t first = row * e.stride;
    int at = 0;
    UNROLLED for (; at + LANES <= count; at += LANES) {
      if (e.residual) values.vectors[at / LANES] += AT(e.residual + first + at);
      AT(e.outputs + first + at) = values.vectors[at / LANES];
    }
    for (; at < count; at++) {
      e.outputs[first + at] = e.residual ? values.floats[at] + e.residual[first + at] : values.floats[at];
    }
  }
}

static TARGET void finish(const Epilogue *epilogue, float (*sums)[PANEL]) {
  if (epilogue->count == PANEL) {
    finish_rows(epilogue, sums, NO_ACTIVATION, PANEL);
  } else if (epilogue->count == PANEL / 2 && epilogue->gate == SILU) {
    finish_rows(epilogue, sums, SILU, PANEL / 2);
  } else if (epilogue->count == PANEL / 2 && epilogue->gate == GELU) {
    finish_rows(epilogue, sums, GELU, PANEL / 2);
  } else {
    finish_rows(epilogue, sums, epilogue->gate, epilogue->count);
  }
}
