#include "rowwise.h"

#include <stdlib.h>
#include <string.h>

enum { TASK_FLOATS = 1 << 13 };

struct Rowwise {
  Pool *pool;
  const FloatKernels *floats;
};

typedef struct {
  RowwisePlan plan;
  const FloatKernels *floats;
  const float *from;
  float *to;
  size_t count, task_floats;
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
  const size_t begin = task * job->task_floats, left = job->count - begin;
  const int count = left < job->task_floats ? left : job->task_floats;
  const int function = job->plan.function, size = job->plan.size;
  const float *from = job->from + begin;
  float *to = job->to + begin;
  (void)thread;
  if (function == RMS_NORM) {
    for (const float *end = from + count; from < end; from += size, to += size) {
      const float factor = job->floats->rms_factor(from, size, job->plan.epsilon);
      for (int at = 0; at < size; at++) to[at] = from[at] * factor;
    }
  } else if (function == COSINE || function == SINE) {
    for (int at = 0; at < count; at++) to[at] = shifted_sine(from[at], function == COSINE);
  } else {
    job->floats->activate(to, from, count, function);
  }
}

// A plan comes from a file, so nothing in it is trusted.
Status rowwise_run(const Rowwise *rowwise, const Tensor operands[ROWWISE_OPERANDS]) {
  const Tensor input = operands[ROWWISE_INPUT], result = operands[ROWWISE_RESULT];
  Job job = {.floats = rowwise->floats, .from = input.data, .to = result.data, .count = input.bytes / sizeof(float)};
  if (operands[PLAN].bytes != sizeof(RowwisePlan)) return BAD_SHAPE;
  memcpy(&job.plan, operands[PLAN].data, sizeof(RowwisePlan));
  if (!is_within(job.plan.function, SILU, SINE) || !is_within(job.plan.size, 1, 1 << 24)) return BAD_SHAPE;
  if (!job.count || input.bytes != result.bytes || job.count % job.plan.size) return BAD_SHAPE;
  job.task_floats = job.plan.function == RMS_NORM ? rounded_up(TASK_FLOATS, job.plan.size) : TASK_FLOATS;
  pool_run(rowwise->pool, run_task, &job, (job.count - 1) / job.task_floats + 1);
  return OK;
}

Rowwise *rowwise_create(Pool *pool, int instructions) {
  const InstructionSet *set = instruction_set(instructions);
  Rowwise *rowwise = set ? malloc(sizeof(Rowwise)) : NULL;
  if (rowwise) *rowwise = (Rowwise){pool, set->floats};
  return rowwise;
}

void rowwise_destroy(Rowwise *rowwise) { free(rowwise); }
