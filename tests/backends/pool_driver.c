// Runs one scenario on the thread pool, and prints the numbers that test_pool.py checks.
//
// It includes pool.c, so that it can watch a worker offer its core, set the clock, and make a thread fail to start.
#define _GNU_SOURCE
#include <stdatomic.h>
#include <string.h>

#include "threading.h"

enum { MOST_TASKS = 64 };

static atomic_int has_worker_begun;
static atomic_int is_worker_away;
static atomic_int may_worker_return = 1;
static int threads_that_start = 1000;
static int running_threads;
static int64_t pretended_time;  // 0 for the real one
static int pretended_loss;      // how long an offer of the core then takes

static int64_t pretended_now(void) { return pretended_time ? pretended_time : microseconds_now(); }

static void pretended_sleep(int milliseconds) {
  if (pretended_time) {
    pretended_time += 1000 * milliseconds;
    printf("%d ", milliseconds);
  } else {
    thread_sleep(milliseconds);
  }
}

static void watched_yield(void) {
  if (pretended_time) pretended_time += pretended_loss;
  if (has_worker_begun) is_worker_away = 1;
  do thread_yield();
  while (is_worker_away && !may_worker_return);
}

static bool limited_start(Thread *thread) {
  if (running_threads == threads_that_start || !thread_start(thread)) return false;
  running_threads++;
  return true;
}

static void counted_join(Thread *thread) {
  thread_join(thread);
  running_threads--;
}

#define microseconds_now pretended_now
#define thread_sleep pretended_sleep
#define thread_yield watched_yield
#define thread_start limited_start
#define thread_join counted_join
#include "pool.c"
#undef thread_yield

static int runs_of[MOST_TASKS];  // not atomic, so that a thread sanitizer checks the pool's ordering

static void pass_time(int microseconds) {
  for (const int64_t end = microseconds_now() + microseconds; microseconds_now() < end;) thread_yield();
}

static void count(const void *microseconds, int task, int thread) {
  (void)thread;
  pass_time(*(const int *)microseconds);
  runs_of[task]++;
}

// Prints how many tasks there were, and how many of them ran once. Some runs find the workers asleep.
static void share_tasks(int threads) {
  Pool *pool = pool_create(threads, 20);
  int given = 0;
  int ran_once = 0;
  for (int run = 0; run < 4 * MOST_TASKS; run++) {
    const int tasks = run % MOST_TASKS;
    const int microseconds = run % 3;
    memset(runs_of, 0, sizeof runs_of);
    pool_run(pool, count, &microseconds, tasks);
    given += tasks;
    for (int task = 0; task < MOST_TASKS; task++) ran_once += runs_of[task] == 1;
    if (run % 16 == 0) pass_time(100);
  }
  pool_destroy(pool);
  printf("%d %d", given, ran_once);
}

static void finish_after_caller_sleeps(const void *job, int task, int thread) {
  const Pool *pool = job;
  if (thread) has_worker_begun = 1;
  while (thread ? !pool->is_caller_asleep : !has_worker_begun) thread_yield();
  runs_of[task]++;
}

// Prints how often each of two tasks has run.
static void hold_task(void) {
  Pool *pool = pool_create(2, 20);
  pool_run(pool, finish_after_caller_sleeps, pool, 2);
  printf("%d %d", runs_of[0], runs_of[1]);
  pool_destroy(pool);
}

static void outlast_turn(const void *job, int task, int thread) {
  (void)job;
  if (thread) {
    has_worker_begun = 1;
    pass_time(TURN_MICROSECONDS);
  } else {
    while (!is_worker_away) thread_yield();
    printf("%d ", task);
  }
}

// The worker loses its core when it offers it, until the run is over. Prints the tasks that the caller ran, in order.
static void lose_core(int tasks) {
  may_worker_return = 0;
  Pool *pool = pool_create(2, 20);
  pool_run(pool, outlast_turn, NULL, tasks);
  may_worker_return = 1;
  pool_destroy(pool);
}

// A worker keeps its core for `kept` microseconds, and then loses it for `lost`, seven times. Prints its rests.
static void contend(int kept, int lost) {
  static Share share;
  Worker worker = {0};
  pretended_time = 1000000;
  pretended_loss = lost;
  for (int turn = 0; turn < 7; turn++) {
    pretended_time += kept;
    offer_core(&share, &worker, pretended_time);
  }
}

// Prints whether there is a pool, and how many threads are left running.
static void fail_to_start(int threads) {
  threads_that_start = threads - 2;
  const Pool *pool = pool_create(threads, 20);
  printf("%d %d", pool != NULL, running_threads);
}

// Prints the remainder of an address by 128, the sum of new pages, and whether impossible sizes are refused.
static void allocate(size_t bytes) {
  unsigned char *memory = aligned_new(bytes);
  unsigned char *pages = pages_new(bytes);
  if (!memory || !pages) return;
  int sum = 0;
  for (size_t at = 0; at < bytes; at++) sum += pages[at];
  memset(memory, 1, bytes);
  memset(pages, 1, bytes);
  printf("%d %d %d", (int)((uintptr_t)memory % 128), sum, !aligned_new(SIZE_MAX / 4) && !pages_new(SIZE_MAX / 4));
  aligned_delete(memory);
  pages_delete(pages, bytes);
}

int main(int count, char **words) {
  const int number = count > 2 ? atoi(words[2]) : 0;
  if (!strcmp(words[1], "share_tasks")) share_tasks(number);
  if (!strcmp(words[1], "hold_task")) hold_task();
  if (!strcmp(words[1], "lose_core")) lose_core(number);
  if (!strcmp(words[1], "contend")) contend(number, atoi(words[3]));
  if (!strcmp(words[1], "fail_to_start")) fail_to_start(number);
  if (!strcmp(words[1], "allocate")) allocate(number);
  return 0;
}
