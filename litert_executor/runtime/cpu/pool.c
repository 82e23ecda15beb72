// XNNPACK has threads of its own on the same cores, and LiteRT 2.3 does not lend them. So ours sleep almost at once,
// and the caller never waits for one to wake: it takes whatever tasks are left.
#define _GNU_SOURCE
#include "pool.h"

#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <unistd.h>

#ifndef WORKER_SPINS
#define WORKER_SPINS 200
#endif
enum { CALLER_SPINS = 4000 };

struct Pool {
  Task *task;
  const void *job;
  atomic_int unclaimed, unfinished, numbered;
  int is_closing, started;
  pid_t process;  // a forked child has none of the threads
  pthread_mutex_t lock;
  pthread_cond_t wake;
  pthread_t workers[];
};

static void relax(void) {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  __asm__ volatile("isb");
#endif
}

// Whoever holds a task may read the job, which lasts until its last task is finished.
static void take_tasks(Pool *pool, int thread) {
  for (int left = pool->unclaimed; left > 0;) {
    if (atomic_compare_exchange_weak(&pool->unclaimed, &left, left - 1)) {
      pool->task(pool->job, left - 1, thread);
      pool->unfinished--;
      left = pool->unclaimed;
    }
  }
}

static void *work(void *argument) {
  Pool *pool = argument;
  for (int thread = ++pool->numbered, is_closing = 0; !is_closing;) {
    take_tasks(pool, thread);
    for (int spin = 0; spin < WORKER_SPINS && !pool->unclaimed; spin++) relax();
    if (pool->unclaimed) continue;
    pthread_mutex_lock(&pool->lock);
    if (!pool->unclaimed && !pool->is_closing) pthread_cond_wait(&pool->wake, &pool->lock);
    is_closing = pool->is_closing;
    pthread_mutex_unlock(&pool->lock);
  }
  return NULL;
}

Pool *pool_create(int threads) {
  Pool *pool = calloc(1, sizeof(Pool) + threads * sizeof(pthread_t));
  if (!pool) return NULL;
  pool->process = getpid();
  pthread_mutex_init(&pool->lock, NULL);
  pthread_cond_init(&pool->wake, NULL);

  sigset_t every, before;  // signals are for the app's threads
  sigfillset(&every);
  pthread_sigmask(SIG_SETMASK, &every, &before);
  while (pool->started < threads - 1 && !pthread_create(&pool->workers[pool->started], NULL, work, pool)) {
    pool->started++;
  }
  pthread_sigmask(SIG_SETMASK, &before, NULL);
  if (pool->started == threads - 1) return pool;
  pool_destroy(pool);
  return NULL;
}

void pool_destroy(Pool *pool) {
  if (pool->process == getpid()) {
    pthread_mutex_lock(&pool->lock);
    pool->is_closing = 1;
    pthread_cond_broadcast(&pool->wake);
    pthread_mutex_unlock(&pool->lock);
    while (pool->started) pthread_join(pool->workers[--pool->started], NULL);
    pthread_cond_destroy(&pool->wake);
    pthread_mutex_destroy(&pool->lock);
  }
  free(pool);
}

void pool_run(Pool *pool, Task *task, const void *job, int tasks) {
  pool->task = task;
  pool->job = job;
  pool->unfinished = tasks;
  pool->unclaimed = tasks;
  if (pool->started && tasks > 1 && pool->process == getpid()) {
    pthread_mutex_lock(&pool->lock);  // so that no worker is between its last look and its sleep
    pthread_mutex_unlock(&pool->lock);
    pthread_cond_broadcast(&pool->wake);
  }
  take_tasks(pool, 0);
  for (int spin = 0; pool->unfinished; spin += spin < CALLER_SPINS) {
    if (spin < CALLER_SPINS) {
      relax();
    } else {
      sched_yield();
    }
  }
}
