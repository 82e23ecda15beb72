// A pool of threads that share numbered tasks with their caller.
#ifndef LITERT_EXECUTOR_POOL_H_
#define LITERT_EXECUTOR_POOL_H_

#include "system.h"

typedef struct Pool Pool;
typedef void Task(const void *job, int task, int thread);

// `threads` counts the caller, which is thread 0. An idle one spins for `microseconds`, and then sleeps. Returns NULL
// if they cannot be started. A worker leaves its core to any other thread that wants it, and the rest take its tasks.
EXPORTED Pool *pool_create(int threads, int microseconds);
EXPORTED void pool_destroy(Pool *pool);

int pool_threads(const Pool *pool);
int pool_is_awake(const Pool *pool);

// Runs every task, and returns when all are done. As a rule a thread runs neighbours, in order. Use it from one thread
// at a time.
void pool_run(Pool *pool, Task *task, const void *job, int tasks);

#endif
