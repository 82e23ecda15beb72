#include "packing.h"

#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>

enum {
  MAX_OUTPUTS = 1 << 24,
  PLANE_SKEW = 17 * LINE,  // keeps the planes of a matrix out of each other's sets in the processor's caches
  TASK_PANELS = 8,
};

typedef struct {
  MatrixShape shape;
  MatrixLayout layout;
  const MicroKernel *kernel;
  const LayerSource *layers;
  char *packed;
  size_t channel_bytes;  // of one channel's weights in the source
  atomic_int *lacks_memory;
} Job;

MatrixLayout matrix_layout(MatrixShape shape) {
  MatrixLayout layout = {0};
  if (!is_within(shape.layers, 1, 2) || !is_within(shape.inputs, 1, MAX_INPUTS)) return layout;
  if (!is_within(shape.outputs, 1, MAX_OUTPUTS)) return layout;
  const int format = shape.format, bits = bits_of(format);
  const int is_by_channel = format == FORMAT_INT2_BY_CHANNEL || format == FORMAT_INT4_BY_CHANNEL;
  if (!is_by_channel && ((bits != 4 && bits != 8) || (format != bits && format != KEPT + bits))) return layout;
  if (format != FORMAT_INT8 && shape.inputs % (WEIGHT_BLOCK * blocks_in_step(bits))) return layout;
  layout.steps = (shape.inputs * bits / 8 - 1) / STEP_BYTES + 1;
  layout.blocks = has_blocks(format) ? shape.inputs / WEIGHT_BLOCK : 0;
  layout.panels = (shape.outputs - 1) / (PANEL / shape.layers) + 1;
  const size_t panels = layout.panels;
  layout.plane_bytes = panels * layout.steps * LINE + PLANE_SKEW;
  layout.block_scales = PLANES * layout.plane_bytes;
  layout.channels = layout.block_scales + rounded_up(panels * layout.blocks * PANEL * sizeof(uint16_t), LINE);
  layout.bytes = layout.channels + layout.panels * sizeof(Channels);
  return layout;
}

size_t matrix_bytes(const MatrixShape *shape) { return matrix_layout(*shape).bytes; }

// Writes one panel's lines, from each channel's weights. With a constant `group`, the loops become shuffles.
ALWAYS_INLINE void interleave(const Job *job, char *to, const char *const weights[PANEL], const int group) {
  uint8_t flip = job->kernel->flip;
  if (job->shape.format == FORMAT_INT2_BY_CHANNEL) flip |= flip >> 2;
  const size_t plane_bytes = job->layout.plane_bytes;
  for (int step = 0, steps = job->layout.steps; step < steps; step++, to += LINE) {
    uint8_t given[PANEL][STEP_BYTES], lines[PANEL * STEP_BYTES];
    for (int channel = 0; channel < PANEL; channel++) {
      memcpy(given[channel], weights[channel] + step * STEP_BYTES, STEP_BYTES);
    }
    _Pragma("GCC unroll 1") for (int channel = 0; channel < PANEL; channel++) {
      for (int at = 0; at < STEP_BYTES; at += group) {
        memcpy(lines + at * PANEL + channel * group, given[channel] + at, group);
      }
    }
    for (int plane = 0; plane < PLANES; plane++) {
      for (int at = 0; at < LINE; at++) to[plane * plane_bytes + at] = lines[plane * LINE + at] ^ flip;
    }
  }
}

static uint16_t *block_scales_of(const Job *job, size_t panel) {
  return (uint16_t *)(job->packed + job->layout.block_scales) + panel * job->layout.blocks * PANEL;
}

// The bytes of a layer's scales that come before those of its blocks.
static size_t channel_scale_bytes(const Job *job) {
  return job->shape.format == FORMAT_INT4 ? 0 : job->shape.outputs * sizeof(float);
}

// Copies the scales and the bias of one output to its place in a panel.
static void pack_channel(const Job *job, const LayerSource *layer, size_t output, size_t panel, int channel) {
  Channels *channels = (Channels *)(job->packed + job->layout.channels) + panel;
  const char *scales = layer->scales.data, *biases = layer->biases.data;
  if (layer->biases.bytes) memcpy(&channels->biases[channel], biases + output * sizeof(float), sizeof(float));
  channels->scales[channel] = 1;
  if (job->shape.format != FORMAT_INT4) {
    const size_t index = layer->scales.bytes == sizeof(float) ? 0 : output;
    memcpy(&channels->scales[channel], scales + index * sizeof(float), sizeof(float));
  }
  if (job->shape.format == FORMAT_INT2_BY_CHANNEL) channels->scales[channel] /= 4;
  if (!job->layout.blocks) return;
  const size_t blocks = job->layout.blocks;
  const char *from = scales + channel_scale_bytes(job) + output * blocks * sizeof(uint16_t);
  uint16_t *to = block_scales_of(job, panel) + channel;
  for (size_t block = 0; block < blocks; block++) memcpy(to + block * PANEL, from + block * sizeof *to, sizeof *to);
}

// Undoes the complement of each block with a negative scale. A channel's scales are a panel apart.
static char *restore_int4(char *restrict to, const char *restrict digits, const uint16_t *scales, int blocks) {
  for (int block = 0; block < blocks; block++) {
    const char mask = -(scales[block * PANEL] >> 15);
    for (int at = 0; at < STEP_BYTES; at++) to[block * STEP_BYTES + at] = digits[block * STEP_BYTES + at] ^ mask;
  }
  return to;
}

// A weight is 16 * high + low + 8.
static char *restore_int8(char *restrict to, const char *restrict digits, int blocks) {
  const uint8_t *highs = (const uint8_t *)digits, *lows = highs + blocks * STEP_BYTES;
  for (int block = 0; block < blocks; block++, highs += STEP_BYTES, lows += STEP_BYTES) {
    uint8_t weights[WEIGHT_BLOCK];
    for (int pair = 0; pair < STEP_BYTES; pair++) {
      weights[2 * pair] = (highs[pair] << 4 | (lows[pair] & 15)) ^ 8;
      weights[2 * pair + 1] = ((highs[pair] & 0xf0) | lows[pair] >> 4) ^ 8;
    }
    memcpy(to + block * WEIGHT_BLOCK, weights, WEIGHT_BLOCK);
  }
  return to;
}

// Lays each step's two blocks over each other, as matmul.h describes.
static char *overlay_int2(char *restrict to, const char *restrict stored, int steps) {
  for (int at = 0; at < steps * STEP_BYTES; at += STEP_BYTES) {
    const uint8_t *first = (const uint8_t *)stored + at, *second = first + STEP_BYTES / 2;
    uint8_t step[STEP_BYTES];
    for (int index = 0; index < STEP_BYTES / 2; index++) {
      const uint8_t a = first[index], b = second[index];
      step[2 * index] = (a & 0x03) | (b & 0x03) << 2 | (a & 0x0c) << 2 | (b & 0x0c) << 4;
      step[2 * index + 1] = (a & 0x30) >> 4 | (b & 0x30) >> 2 | (a & 0xc0) >> 2 | (b & 0xc0);
    }
    memcpy(to + at, step, STEP_BYTES);
  }
  return to;
}

// `padded` has zeros [PANEL, steps * STEP_BYTES], for the channels that cannot be read where the source has them.
static void pack_panel(const Job *job, size_t panel, char *padded) {
  const size_t steps = job->layout.steps, share = PANEL / job->shape.layers;
  Channels *channels = memset((Channels *)(job->packed + job->layout.channels) + panel, 0, sizeof(Channels));
  const int blocks = job->layout.blocks;
  uint16_t *block_scales = memset(block_scales_of(job, panel), 0, blocks * PANEL * sizeof(uint16_t));
  const char *weights[PANEL];
  for (int channel = 0; channel < PANEL; channel++) {
    const LayerSource *layer = &job->layers[channel / share];
    const size_t output = panel * share + channel % share;
    char *own_padded = padded + channel * steps * STEP_BYTES;
    if (output >= (size_t)job->shape.outputs) {
      weights[channel] = memset(own_padded, 0, job->channel_bytes);
      continue;
    }
    pack_channel(job, layer, output, panel, channel);
    const char *stored = (const char *)layer->weights.data + output * job->channel_bytes;
    if (job->shape.format == FORMAT_KEPT_INT4) {
      weights[channel] = restore_int4(own_padded, stored, block_scales + channel, blocks);
    } else if (job->shape.format == FORMAT_KEPT_INT8) {
      weights[channel] = restore_int8(own_padded, stored, blocks);
    } else if (job->shape.format == FORMAT_INT2_BY_CHANNEL) {
      weights[channel] = overlay_int2(own_padded, stored, steps);
    } else {
      weights[channel] = job->channel_bytes % STEP_BYTES ? memcpy(own_padded, stored, job->channel_bytes) : stored;
    }
    if (job->kernel->channel_term) {
      channels->terms[channel] = job->kernel->channel_term((const int8_t *)weights[channel], steps * STEP_BYTES);
    }
  }
  char *to = job->packed + panel * steps * LINE;
  UNROLLED for (int group = 1; group <= 8; group *= 2) {
    if (group == job->kernel->group) interleave(job, to, weights, group);
  }
}

static void pack_panels(const void *context, int task, int thread) {
  const Job *job = context;
  (void)thread;
  char *padded = calloc(PANEL * job->layout.steps, STEP_BYTES);
  if (!padded) *job->lacks_memory = 1;
  const int end = least((task + 1) * TASK_PANELS, job->layout.panels);
  for (int panel = task * TASK_PANELS; padded && panel < end; panel++) pack_panel(job, panel, padded);
  free(padded);
}

static int fits(const LayerSource *layer, const Job *job) {
  const size_t outputs = job->shape.outputs, floats = outputs * sizeof(float), scales = layer->scales.bytes;
  if (layer->weights.bytes != outputs * job->channel_bytes) return 0;
  if (layer->biases.bytes && layer->biases.bytes != floats) return 0;
  if (!job->layout.blocks && scales == sizeof(float)) return 1;
  return scales == channel_scale_bytes(job) + outputs * job->layout.blocks * sizeof(uint16_t);
}

Status matrix_pack(Pool *pool, int instructions, const MatrixShape *shape, const LayerSource *layers,
                   const Tensor *packed) {
  const MatrixLayout layout = matrix_layout(*shape);
  const InstructionSet *set = instruction_set(instructions);
  if (!set || !layout.bytes || packed->bytes != layout.bytes) return BAD_SHAPE;
  atomic_int lacks_memory = 0;
  const size_t channel_bytes = shape->inputs * bits_of(shape->format) / 8;
  const MicroKernel *kernel = micro_kernel(set, shape->format);
  const Job job = {*shape, layout, kernel, layers, packed->data, channel_bytes, &lacks_memory};
  for (int index = 0; index < shape->layers; index++) {
    if (!fits(&layers[index], &job)) return BAD_SHAPE;
  }
  pool_run(pool, pack_panels, &job, (layout.panels - 1) / TASK_PANELS + 1);
  return lacks_memory ? NO_MEMORY : OK;
}
