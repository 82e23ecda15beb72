// XNNPACK may have threads of its own on the same cores, and LiteRT 2.3 does not lend them. So the caller never waits
// for one of ours to wake: it takes whatever tasks are left.
#define _GNU_SOURCE
#include "pool.h"

#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

enum { CALLER_SPINS = 4000, SPINS_A_LOOK = 32, APART = 128 };

// The tasks that are left of a thread's share. It takes them from the front, so that it reads memory in order, and
// others take from the back. Each share has a cache line of its own: one takes up to 250 ns to move between cores.
typedef struct {
  int32_t begin, end;
} Tasks;

typedef struct {
  _Alignas(APART) _Atomic Tasks left;
  Task *task;
  const void *job;
  pthread_t worker;
} Share;

struct Pool {
  int threads, started, microseconds, is_closing;
  atomic_int numbered, sleeping;
  pid_t process;  // a forked child has none of the threads
  pthread_mutex_t lock;
  pthread_cond_t wake;
  _Alignas(APART) atomic_int unfinished;
  Share shares[];
};

static void relax(void) {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  __asm__ volatile("isb");
#endif
}

static int is_empty(Share *share) {
  const Tasks left = share->left;
  return left.begin == left.end;
}

// Whoever holds a task may read the job, which lasts until its last task is counted as finished.
static void take_tasks(Pool *pool, int thread) {
  int finished = 0;
  for (int turn = 0; turn < pool->threads; turn++) {
    Share *share = &pool->shares[(thread + turn) % pool->threads];
    for (Tasks left = share->left; left.begin < left.end;) {
      if (atomic_compare_exchange_weak(&share->left, &left, ((Tasks){left.begin + !turn, left.end - !!turn}))) {
        share->task(share->job, turn ? left.end - 1 : left.begin, thread);
        finished++;
        left = share->left;
      }
    }
  }
  if (finished) pool->unfinished -= finished;
}

static long long now(void) {
  struct timespec time;
  clock_gettime(CLOCK_MONOTONIC, &time);
  return time.tv_sec * 1000000LL + time.tv_nsec / 1000;
}

static void *work(void *argument) {
  Pool *pool = argument;
  const int thread = ++pool->numbered;
  Share *own = &pool->shares[thread];
  for (int is_closing = 0; !is_closing;) {
    take_tasks(pool, thread);
    for (const long long end = now() + pool->microseconds; is_empty(own) && now() < end;) {
      for (int spin = 0; spin < SPINS_A_LOOK && is_empty(own); spin++) relax();
    }
    if (!is_empty(own)) continue;
    pthread_mutex_lock(&pool->lock);
    pool->sleeping++;  // before the last look, so that the caller sees this, or this thread sees the tasks
    if (is_empty(own) && !pool->is_closing) pthread_cond_wait(&pool->wake, &pool->lock);
    pool->sleeping--;
    is_closing = pool->is_closing;
    pthread_mutex_unlock(&pool->lock);
  }
  return NULL;
}

Pool *pool_create(int threads, int microseconds) {
  const size_t bytes = sizeof(Pool) + threads * sizeof(Share);
  Pool *pool = threads > 0 ? aligned_alloc(APART, bytes) : NULL;
  if (!pool) return NULL;
  memset(pool, 0, bytes);
  pool->threads = threads;
  pool->microseconds = microseconds;
  pool->process = getpid();
  pthread_mutex_init(&pool->lock, NULL);
  pthread_cond_init(&pool->wake, NULL);

  sigset_t every, before;  // signals are for the app's threads
  sigfillset(&every);
  pthread_sigmask(SIG_SETMASK, &every, &before);
  while (pool->started < threads - 1 && !pthread_create(&pool->shares[pool->started + 1].worker, NULL, work, pool)) {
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
    while (pool->started) pthread_join(pool->shares[pool->started--].worker, NULL);
    pthread_cond_destroy(&pool->wake);
    pthread_mutex_destroy(&pool->lock);
  }
  free(pool);
}

int pool_threads(const Pool *pool) { return pool->threads; }
int pool_is_awake(const Pool *pool) { return !pool->sleeping; }

void pool_run(Pool *pool, Task *task, const void *job, int tasks) {
  if (tasks == 1) {
    task(job, 0, 0);
    return;
  }
  pool->unfinished = tasks;
  for (int64_t thread = pool->threads - 1; thread >= 0; thread--) {
    Share *share = &pool->shares[thread];
    share->task = task;
    share->job = job;
    share->left = (Tasks){thread * tasks / pool->threads, (thread + 1) * tasks / pool->threads};
  }
  if (pool->sleeping && pool->process == getpid()) {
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
