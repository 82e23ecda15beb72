#include "rowwise.h"

#include <stdlib.h>
#include <string.h>

enum { TASK_FLOATS = 1 << 13, MAX_SIZE = 1 << 24 };

struct Rowwise {
  Pool *pool;
  const FloatKernels *floats;
};

typedef struct {
  RowwisePlan plan;
  const FloatKernels *floats;
  const float *from;
  float *to;
  size_t rows, task_rows;
  int results;  // of a row
} Job;

// sin(angle + quarter_turns * pi / 2). It is computed in double, and is as good as a float for angles below 2^20.
static float shifted_sine(float angle, int quarter_turns) {
  if (!(__builtin_fabsf(angle) < 0x1p30f)) return __builtin_nanf("");
  const double quarter_high = 0x1.921fb544p0, quarter_low = 6.077100506506192e-11;  // the first has few bits
  const double rounder = 0x1.8p52;
  const double quarters = angle / quarter_high + rounder - rounder;
  const double rest = angle - quarters * quarter_high - quarters * quarter_low;
  const int quadrant = ((int)quarters + quarter_turns) & 3;

  double sine = 1, cosine = 1;  // Taylor's series, from the highest power down
  UNROLLED for (int power = 12; power; power -= 2) {
    sine = 1 - sine * (rest * rest * (1.0 / (power * (power + 1))));
    cosine = 1 - cosine * (rest * rest * (1.0 / (power * (power - 1))));
  }
  const double value = quadrant % 2 ? cosine : sine * rest;
  return (float)(quadrant < 2 ? value : -value);
}

static void run_task(const void *context, int task, int thread) {
  const Job *job = context;
  const size_t first = task * job->task_rows, left = job->rows - first;
  const int rows = left < job->task_rows ? left : job->task_rows;
  const int function = job->plan.function, size = job->plan.size;
  const float *from = job->from + first * size;
  float *to = job->to + first * job->results;
  (void)thread;
  if (function < COSINE) {
    job->floats->activate(to, from, rows, function);
    return;
  }
  for (int row = 0; row < rows; row++, from += size, to += job->results) {
    if (function == COSINE || function == SINE) {
      *to = shifted_sine(*from, function == COSINE);
    } else if (function == RMS_NORM) {
      const float factor = job->floats->rms_factor(from, size, job->plan.epsilon);
      for (int at = 0; at < size; at++) to[at] = from[at] * factor;
    } else {
      *to = job->floats->sum(from, size) / (function == MEAN ? size : 1);
    }
  }
}

// A plan comes from a file, so nothing in it is trusted.
Status rowwise_run(const Rowwise *rowwise, const Tensor operands[ROWWISE_OPERANDS]) {
  const Tensor input = operands[ROWWISE_INPUT], result = operands[ROWWISE_RESULT];
  Job job = {.floats = rowwise->floats, .from = input.data, .to = result.data};
  if (operands[PLAN].bytes != sizeof(RowwisePlan)) return BAD_SHAPE;
  memcpy(&job.plan, operands[PLAN].data, sizeof(RowwisePlan));
  const int function = job.plan.function, size = job.plan.size;
  if (!is_within(function, SILU, MEAN) || !is_within(size, 1, function < RMS_NORM ? 1 : MAX_SIZE)) return BAD_SHAPE;
  job.rows = input.bytes / sizeof(float) / size;
  job.results = function == RMS_NORM ? size : 1;
  if (!job.rows || input.bytes != job.rows * size * sizeof(float)) return BAD_SHAPE;
  if (result.bytes != job.rows * job.results * sizeof(float)) return BAD_SHAPE;
  job.task_rows = most(TASK_FLOATS / size, 1);
  pool_run(rowwise->pool, run_task, &job, (job.rows - 1) / job.task_rows + 1);
  return OK;
}

Rowwise *rowwise_create(Pool *pool, int instructions) {
  const InstructionSet *set = instruction_set(instructions);
  Rowwise *rowwise = set ? malloc(sizeof(Rowwise)) : NULL;
  if (rowwise) *rowwise = (Rowwise){pool, set->floats};
  return rowwise;
}

void rowwise_destroy(Rowwise *rowwise) { free(rowwise); }
