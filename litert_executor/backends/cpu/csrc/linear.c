// The matmul of linear.h. It quantizes the rows, and then gives tiles of rows and panels of weights to a micro-kernel.
#include "linear.h"

#include <stdlib.h>
#include <string.h>

enum {
  MAX_ROWS = 2048,
  TILED_TASK_BYTES = 48 << 10,  // of weights, which stay in the processor's cache for all the tiles
  TASK_BYTES = 256 << 10,       // for a single tile. Taking a task stalls the streams of weights.
  MIN_TASKS = 4,                // for each thread, so that all finish at about the same time
  PREFETCH_BYTES = 1024,        // in each plane, ahead of a single tile
};

enum { ONE = 0x3c00 };  // in float16

struct Linear {
  Pool *pool;
  const InstructionSet *set;
  char *quantized;  // the inputs of the current operation, tile by tile
  size_t quantized_bytes;
  int scored_row;
  float row_scales[MAX_ROWS];
  int32_t row_terms[MAX_ROWS];
  uint16_t ones[MAX_INPUTS / WEIGHT_BLOCK * PANEL];  // the block scales of a matrix without any
};

typedef struct {
  Linear *linear;
  const float *inputs, *norm, *residual;  // the last two are NULL if the plan has none
  float *outputs;
  const char *packed;
  const MicroKernel *kernel;
  LinearPlan plan;
  MatrixLayout layout;
  size_t row_bytes;  // quantized
  int rows, tiles, task_panels;
  int panel_outputs;
  Rounding rounding;  // if the plan has static scales
} Job;

// The tiles are as even as can be, since one of few rows is slow.
static int first_row(const Job *job, int tile) { return tile * job->rows / job->tiles; }

// A task is a tile. The norm's factor goes into a row's scale, since the quantized values do not depend on it.
static void quantize_tile(const void *context, int tile, int thread) {
  const Job *job = context;
  Linear *linear = job->linear;
  const FloatKernels *floats = linear->set->floats;
  const float *norm = job->norm;
  const int size = job->plan.shape.inputs, first = first_row(job, tile), rows = first_row(job, tile + 1) - first;
  void *quantized = linear->quantized + first * job->row_bytes;
  (void)thread;
  for (int index = 0, row = first; index < rows; index++, row++) {
    const float *from = job->inputs + (size_t)row * size;
    const float norm_factor = norm ? floats->rms_factor(from, size, job->plan.epsilon) : 1;
    const float input_scale = job->plan.input_scale, static_factor = norm_factor / input_scale;
    const float *factor = input_scale ? &static_factor : NULL;
    float scale;
    if (bits_of(job->plan.shape.format) < 8) {
      scale = floats->quantize_for_int4((Int4Inputs *)quantized + index, rows, from, norm, size, factor);
    } else {
      Int8Inputs *to = (Int8Inputs *)quantized + index;
      scale = floats->quantize_for_int8(to, rows, from, norm, size, factor);
      if (job->kernel->prepare_row) linear->row_terms[row] = job->kernel->prepare_row(to, job->layout.steps, rows);
    }
    linear->row_scales[row] = scale * (input_scale ? input_scale : norm_factor);
  }
}

// Multiplies the tile that begins at row `first` with one panel, and writes the outputs.
static void multiply_panel(const Job *job, Tile *tile, int first, size_t panel) {
  const Channels *channels = (const Channels *)(job->packed + job->layout.channels) + panel;
  __builtin_prefetch(channels->scales);
  __builtin_prefetch(channels->biases);
  __builtin_prefetch(channels->terms);
  tile->weights = job->packed + panel * tile->steps * LINE;
  const uint16_t *block_scales = (const uint16_t *)(job->packed + job->layout.block_scales);
  tile->block_scales = job->layout.blocks ? block_scales + panel * job->layout.blocks * PANEL : job->linear->ones;
  tile->channel_terms = channels->terms;
  _Alignas(LINE) float sums[MAX_TILE_ROWS][PANEL];
  job->kernel->multiply(tile, sums);

  const size_t outputs = job->plan.shape.outputs, share = job->panel_outputs;
  const size_t corner = first * outputs + panel * share;
  const Epilogue epilogue = {
      .rows = tile->rows,
      .count = least(share, outputs - panel * share),
      .gate = job->plan.gate,
      .channels = channels,
      .row_scales = job->linear->row_scales + first,
      .rounding = job->plan.input_scale ? &job->rounding : NULL,
      .residual = job->residual ? job->residual + corner : NULL,
      .outputs = job->outputs + corner,
      .stride = outputs,
  };
  job->linear->set->floats->finish(&epilogue, sums);
}

// A task is some panels, with all the rows. While several tiles go over them, the next task's are prefetched.
static void multiply_panels(const void *context, int task, int thread) {
  const Job *job = context;
  const int begin = task * job->task_panels, end = least(begin + job->task_panels, job->layout.panels);
  const size_t panel_bytes = job->layout.steps * LINE;  // in one plane
  const size_t ahead = job->tiles == 1 ? begin * panel_bytes + PREFETCH_BYTES : end * panel_bytes;
  Tile tile = {.steps = job->layout.steps, .plane_bytes = job->layout.plane_bytes};
  tile.bits = bits_of(job->plan.shape.format);
  tile.block_steps = job->layout.steps / most(job->layout.blocks, 1);
  tile.ahead = ahead_at(job->packed + ahead, job->tiles);
  (void)thread;
  for (int index = 0, first = 0; index < job->tiles; index++, first += tile.rows) {
    tile.rows = first_row(job, index + 1) - first;
    tile.inputs = job->linear->quantized + first * job->row_bytes;
    tile.row_terms = job->linear->row_terms + first;
    for (int panel = begin; panel < end; panel++) multiply_panel(job, &tile, first, panel);
  }
}

// A plan comes from a file, so nothing in it is trusted.
static int is_valid(const LinearPlan *plan, size_t matrix_bytes, Tensor weights, const Tensor *operands) {
  if (!matrix_bytes || plan->first_line < 0 || (size_t)plan->first_line * LINE + matrix_bytes > weights.bytes) return 0;
  if (!is_within(plan->rows, 1, MAX_ROWS)) return 0;
  if (plan->shape.layers == 2 ? !is_within(plan->gate, SILU, GELU) : plan->gate != NO_ACTIVATION) return 0;
  const size_t inputs = plan->shape.inputs * sizeof(float);
  const size_t results = (size_t)plan->rows * plan->shape.outputs * sizeof(float);
  return operands[LINEAR_RESULT].bytes == results && operands[ROWS].bytes == plan->rows * inputs &&
         (!plan->norms || operands[NORM].bytes == inputs) && (!plan->adds || operands[RESIDUAL].bytes == results);
}

static Status reserve_quantized(Linear *linear, size_t bytes) {
  if (bytes <= linear->quantized_bytes) return OK;
  aligned_delete(linear->quantized);
  linear->quantized = aligned_new(bytes);
  linear->quantized_bytes = linear->quantized ? bytes : 0;
  return linear->quantized ? OK : NO_MEMORY;
}

Status linear_run(Linear *linear, Tensor weights, const Tensor operands[LINEAR_OPERANDS], int used) {
  Job job = {.linear = linear};
  if (operands[PLAN].bytes != sizeof(LinearPlan) || used < 1) return BAD_SHAPE;
  memcpy(&job.plan, operands[PLAN].data, sizeof(LinearPlan));
  const MatrixShape shape = job.plan.shape;
  job.layout = matrix_layout(shape);
  if (!is_valid(&job.plan, job.layout.bytes, weights, operands)) return BAD_SHAPE;

  const size_t first = job.plan.needs_one_row ? linear->scored_row : 0;
  if (first >= (size_t)job.plan.rows) return BAD_SHAPE;
  job.rows = job.plan.needs_one_row ? 1 : least(job.plan.rows, used);
  job.inputs = (const float *)operands[ROWS].data + first * shape.inputs;
  job.norm = job.plan.norms ? operands[NORM].data : NULL;
  job.residual = job.plan.adds ? (const float *)operands[RESIDUAL].data + first * shape.outputs : NULL;
  job.outputs = (float *)operands[LINEAR_RESULT].data + first * shape.outputs;

  job.packed = (const char *)weights.data + (size_t)job.plan.first_line * LINE;
  job.kernel = micro_kernel(linear->set, shape.format);
  const int bits = bits_of(shape.format);
  job.row_bytes = job.layout.steps * (bits < 8 ? blocks_in_step(bits) * sizeof(Int4Inputs) : sizeof(Int8Inputs));
  job.panel_outputs = PANEL / shape.layers;
  for (int channel = 0; job.plan.input_scale && channel < PANEL; channel++) {
    job.rounding.scales[channel] = job.plan.output_scales[channel / job.panel_outputs];
    job.rounding.inverses[channel] = 1 / job.rounding.scales[channel];
  }
  job.tiles = (job.rows - 1) / job.kernel->max_rows + 1;
  const int even_share = job.layout.panels / (MIN_TASKS * pool_threads(linear->pool));
  const int task_bytes = job.tiles == 1 ? TASK_BYTES : TILED_TASK_BYTES;
  job.task_panels = most(least(task_bytes / (job.layout.steps * PLANES * LINE), even_share), 1);
  if (reserve_quantized(linear, job.plan.rows * job.row_bytes)) return NO_MEMORY;

  pool_run(linear->pool, quantize_tile, &job, job.tiles);
  pool_run(linear->pool, multiply_panels, &job, (job.layout.panels - 1) / job.task_panels + 1);
  const size_t result_bytes = shape.outputs * sizeof(float);
  memset(operands[LINEAR_RESULT].data, 0, first * result_bytes);
  memset((char *)job.outputs + job.rows * result_bytes, 0, (job.plan.rows - first - job.rows) * result_bytes);
  return OK;
}

void linear_score_row(Linear *linear, int row) { linear->scored_row = row; }

Linear *linear_create(Pool *pool, int instructions) {
  const InstructionSet *set = instruction_set(instructions);
  Linear *linear = set ? calloc(1, sizeof(Linear)) : NULL;
  if (!linear) return NULL;
  linear->pool = pool;
  linear->set = set;
  for (size_t at = 0; at < sizeof linear->ones / sizeof *linear->ones; at++) linear->ones[at] = ONE;
  return linear;
}

void linear_destroy(Linear *linear) {
  aligned_delete(linear->quantized);
  free(linear);
}
