// The caller never waits for a worker to arrive: it takes whatever tasks are left. So a worker that sleeps, or that has
// lost its core to XNNPACK's threads or to another process, delays nobody unless it holds a task.
//
// The system preempts a thread at the end of its time slice, which would nearly always be inside a task. So a worker
// offers its core well before that, between two tasks. If no other thread wants the core, that costs one system call.
#define _GNU_SOURCE
#include "pool.h"

#include <stdatomic.h>
#include <string.h>

#include "system.h"
#include "threading.h"

enum {
  TURN_MICROSECONDS = 500,         // between a worker's offers of its core. Linux's time slice on two cores is 1,400.
  IDLE_TURN_MICROSECONDS = 200,    // the same for an idle worker, which may be keeping the caller from that very core
  PATIENCE_MICROSECONDS = 200,     // for which the caller spins on a worker, beyond the time of two tasks
  SPINS_A_LOOK = 32,               // between two looks at the clock
  CONTENDED_RATIO = 4,             // a worker rests unless it keeps its core this many times as long as it loses it
  SHORTEST_REST_MILLISECONDS = 8,
  MOST_REST_DOUBLINGS = 3,
};

typedef struct {
  int32_t begin, end;
} Tasks;

// One thread's share of a run. It has a cache line of its own: one takes up to 250 ns to move between cores.
typedef struct {
  // The owner takes from the front, so that it reads memory in order, and others take from the back.
  _Alignas(CACHE_LINE_BYTES) _Atomic Tasks left;
  atomic_bool is_away;  // whether the owner sleeps or has offered its core. The caller then takes from the front.
  Task *task;
  const void *job;
  Thread worker;
} Share;

struct Pool {
  int threads;
  int started_workers;
  int spin_microseconds;
  int64_t process;  // a forked child has none of the workers
  atomic_int numbered_workers;
  atomic_int sleeping_workers;
  bool is_closing;  // guarded by the mutex
  Mutex mutex;
  Condition has_tasks;
  Condition has_finished;
  _Alignas(CACHE_LINE_BYTES) atomic_int unfinished_tasks;
  atomic_bool is_caller_asleep;
  Share shares[];
};

// What only a worker itself knows. The times are in microseconds.
typedef struct {
  int thread;
  int rest_doublings;
  int64_t turn_start;   // when it last woke, or offered its core
  int64_t run_start;    // just before it found the tasks that it is running
  int64_t last_return;  // when it last got its core back from another thread
} Worker;

static bool is_empty(Share *share) {
  const Tasks left = share->left;
  return left.begin == left.end;
}

// Runs one task of a share, unless it has none. Whoever holds a task may read the job, which lasts until its last task
// is counted as finished.
static bool run_one(Share *share, bool from_front, int thread) {
  Tasks left = share->left;
  while (left.begin < left.end) {
    const Tasks rest = from_front ? (Tasks){left.begin + 1, left.end} : (Tasks){left.begin, left.end - 1};
    if (atomic_compare_exchange_weak(&share->left, &left, rest)) {
      share->task(share->job, from_front ? left.begin : rest.end, thread);
      return true;
    }
  }
  return false;
}

static void wake(Pool *pool, Condition *condition) {
  mutex_lock(&pool->mutex);  // so that no thread is between its last look and its sleep
  mutex_unlock(&pool->mutex);
  condition_broadcast(condition);
}

// Runs a worker's own tasks and then the others', until none is left or its turn ends. The clock costs a few percent of
// a short task, so it is read again only when about half of the time left should have passed.
static void take_tasks(Pool *pool, Worker *worker) {
  int finished = 0;
  int64_t next_look = 1;
  bool has_time = true;
  for (int step = 0; step < pool->threads; step++) {
    Share *share = &pool->shares[(worker->thread + step) % pool->threads];
    while (has_time && run_one(share, step == 0, worker->thread)) {
      if (++finished < next_look) continue;
      const int64_t now = microseconds_now();
      const int64_t time_left = worker->turn_start + TURN_MICROSECONDS - now;
      next_look = finished + finished * time_left / 2 / (now - worker->run_start + 1);
      has_time = time_left > 0;
    }
  }
  const bool has_ended_run = finished && atomic_fetch_sub(&pool->unfinished_tasks, finished) == finished;
  if (has_ended_run && pool->is_caller_asleep) wake(pool, &pool->has_finished);
}

// Lets another thread have this core, if one wants it, and then begins a new turn.
//
// A worker that keeps losing its core rests too, for longer each time. While it waits to run, the system counts it as
// load, and may make the caller share a core instead. After a rest, the system looks for an idle core for it.
static void offer_core(Share *own, Worker *worker, int64_t now) {
  own->is_away = true;
  thread_yield();
  worker->turn_start = microseconds_now();
  const int64_t lost = worker->turn_start - now;
  if (lost >= TURN_MICROSECONDS) {
    const int64_t kept = now - worker->last_return;
    if (kept < CONTENDED_RATIO * lost) {
      thread_sleep(SHORTEST_REST_MILLISECONDS << worker->rest_doublings);
      if (worker->rest_doublings < MOST_REST_DOUBLINGS) worker->rest_doublings++;
      worker->turn_start = microseconds_now();
    } else {
      worker->rest_doublings = 0;
    }
    worker->last_return = worker->turn_start;
  }
  own->is_away = false;
}

// Returns whether the worker has tasks, or else should sleep.
static bool spin_until_tasks(Pool *pool, Worker *worker) {
  Share *own = &pool->shares[worker->thread];
  const int64_t idle_start = microseconds_now();
  for (int64_t now = idle_start;; now = microseconds_now()) {
    const bool is_idle = now - idle_start >= IDLE_TURN_MICROSECONDS;
    if (now - worker->turn_start >= (is_idle ? IDLE_TURN_MICROSECONDS : TURN_MICROSECONDS)) {
      offer_core(own, worker, now);
      now = worker->turn_start;
    }
    worker->run_start = now;
    for (int spin = 0; spin < SPINS_A_LOOK; spin++) {
      if (!is_empty(own)) return true;
      relax();
    }
    if (now - idle_start >= pool->spin_microseconds) return false;
  }
}

// Returns whether the pool is still open.
static bool sleep_until_tasks(Pool *pool, Share *own) {
  own->is_away = true;
  mutex_lock(&pool->mutex);
  pool->sleeping_workers++;  // before the last look, so that the caller sees this, or this thread sees the tasks
  if (is_empty(own) && !pool->is_closing) condition_wait(&pool->has_tasks, &pool->mutex);
  pool->sleeping_workers--;
  const bool is_open = !pool->is_closing;
  mutex_unlock(&pool->mutex);
  own->is_away = false;
  return is_open;
}

static void work(void *argument) {
  Pool *pool = argument;
  Worker worker = {.thread = ++pool->numbered_workers};
  while (sleep_until_tasks(pool, &pool->shares[worker.thread])) {
    worker.turn_start = microseconds_now();
    worker.run_start = worker.turn_start;
    do {
      take_tasks(pool, &worker);
    } while (spin_until_tasks(pool, &worker));
  }
}

static bool init_locks(Pool *pool) {
  if (!mutex_init(&pool->mutex)) return false;
  if (condition_init(&pool->has_tasks)) {
    if (condition_init(&pool->has_finished)) return true;
    condition_destroy(&pool->has_tasks);
  }
  mutex_destroy(&pool->mutex);
  return false;
}

Pool *pool_create(int threads, int microseconds) {
  if (threads < 1) return NULL;
  const size_t bytes = sizeof(Pool) + threads * sizeof(Share);
  Pool *pool = aligned_new(bytes);
  if (!pool) return NULL;
  memset(pool, 0, bytes);
  pool->threads = threads;
  pool->spin_microseconds = microseconds;
  pool->process = process_id();
  if (!init_locks(pool)) {
    aligned_delete(pool);
    return NULL;
  }
  for (int thread = 1; thread < threads; thread++) {
    Thread *worker = &pool->shares[thread].worker;
    worker->run = work;
    worker->argument = pool;
    if (!thread_start(worker)) {
      pool_destroy(pool);
      return NULL;
    }
    pool->started_workers++;
  }
  return pool;
}

void pool_destroy(Pool *pool) {
  if (pool->process == process_id()) {
    mutex_lock(&pool->mutex);
    pool->is_closing = true;
    mutex_unlock(&pool->mutex);
    condition_broadcast(&pool->has_tasks);
    for (int thread = 1; thread <= pool->started_workers; thread++) thread_join(&pool->shares[thread].worker);
    condition_destroy(&pool->has_finished);
    condition_destroy(&pool->has_tasks);
    mutex_destroy(&pool->mutex);
  }
  aligned_delete(pool);
}

int pool_threads(const Pool *pool) { return pool->threads; }
int pool_is_awake(const Pool *pool) { return !pool->sleeping_workers; }

static bool finishes_soon(Pool *pool) {
  for (int spin = 0; spin < SPINS_A_LOOK; spin++) {
    if (!pool->unfinished_tasks) return true;
    relax();
  }
  return false;
}

// Waits for the tasks that workers hold. One that takes far longer than the caller's own has probably been preempted.
// The caller then sleeps, so that the system can give that worker this core.
static void wait_for_workers(Pool *pool, int64_t run_start, int own_tasks) {
  if (finishes_soon(pool)) return;
  const int64_t wait_start = microseconds_now();
  const int64_t task_microseconds = own_tasks ? (wait_start - run_start) / own_tasks : 0;
  const int64_t spin_end = wait_start + 2 * task_microseconds + PATIENCE_MICROSECONDS;
  while (microseconds_now() < spin_end) {
    if (finishes_soon(pool)) return;
  }

  mutex_lock(&pool->mutex);
  pool->is_caller_asleep = true;  // before the last look, so that the last worker sees this, or the caller sees 0
  while (pool->unfinished_tasks) condition_wait(&pool->has_finished, &pool->mutex);
  pool->is_caller_asleep = false;
  mutex_unlock(&pool->mutex);
}

void pool_run(Pool *pool, Task *task, const void *job, int tasks) {
  if (tasks == 1 || pool->threads == 1) {
    for (int index = 0; index < tasks; index++) task(job, index, 0);
    return;
  }
  pool->unfinished_tasks = tasks;
  for (int64_t thread = pool->threads - 1; thread >= 0; thread--) {
    Share *share = &pool->shares[thread];
    share->task = task;
    share->job = job;
    share->left = (Tasks){thread * tasks / pool->threads, (thread + 1) * tasks / pool->threads};
  }
  if (pool->sleeping_workers && pool->process == process_id()) wake(pool, &pool->has_tasks);

  const int64_t run_start = microseconds_now();
  int finished = 0;
  for (int thread = 0; thread < pool->threads; thread++) {
    Share *share = &pool->shares[thread];
    while (run_one(share, thread == 0 || share->is_away, 0)) finished++;
  }
  if (atomic_fetch_sub(&pool->unfinished_tasks, finished) != finished) wait_for_workers(pool, run_start, finished);
}
