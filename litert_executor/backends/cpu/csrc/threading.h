// Threads, locks and a clock, over Win32 or POSIX. Only pool.c includes this.
#ifndef LITERT_EXECUTOR_THREADING_H_
#define LITERT_EXECUTOR_THREADING_H_

#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>

// For a call that takes no resources, and so fails only if its object has been overwritten. To go on would let two
// threads write the same memory.
#define MUST(succeeds) ((succeeds) ? (void)0 : fail("litert-executor: a thread pool is corrupt: " #succeeds " fails\n"))

static inline void fail(const char *message) {
  fputs(message, stderr);
  abort();
}

// Tells the processor that this thread spins.
static inline void relax(void) {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  __asm__ volatile("isb");
#endif
}

#if defined(_WIN32)
#include <process.h>
#include <windows.h>

typedef SRWLOCK Mutex;
typedef CONDITION_VARIABLE Condition;

typedef struct {
  void (*run)(void *argument);
  void *argument;
  HANDLE handle;
} Thread;

static inline bool mutex_init(Mutex *mutex) {
  InitializeSRWLock(mutex);
  return true;
}

static inline void mutex_destroy(Mutex *mutex) { (void)mutex; }
static inline void mutex_lock(Mutex *mutex) { AcquireSRWLockExclusive(mutex); }
static inline void mutex_unlock(Mutex *mutex) { ReleaseSRWLockExclusive(mutex); }

static inline bool condition_init(Condition *condition) {
  InitializeConditionVariable(condition);
  return true;
}

static inline void condition_destroy(Condition *condition) { (void)condition; }
static inline void condition_broadcast(Condition *condition) { WakeAllConditionVariable(condition); }

static inline void condition_wait(Condition *condition, Mutex *mutex) {
  MUST(SleepConditionVariableSRW(condition, mutex, INFINITE, 0));
}

static inline unsigned __stdcall thread_main(void *started) {
  const Thread *thread = started;
  thread->run(thread->argument);
  return 0;
}

static inline bool thread_start(Thread *thread) {
  thread->handle = (HANDLE)_beginthreadex(NULL, 0, thread_main, thread, 0, NULL);
  return thread->handle != NULL;
}

static inline void thread_join(Thread *thread) {
  MUST(WaitForSingleObject(thread->handle, INFINITE) == WAIT_OBJECT_0);
  MUST(CloseHandle(thread->handle));
}

static inline void thread_yield(void) { SwitchToThread(); }  // its result says only whether another thread ran
static inline void thread_sleep(int milliseconds) { Sleep(milliseconds); }
static inline int64_t process_id(void) { return GetCurrentProcessId(); }

static inline int64_t microseconds_now(void) {
  LARGE_INTEGER ticks, ticks_a_second;
  MUST(QueryPerformanceCounter(&ticks) && QueryPerformanceFrequency(&ticks_a_second));
  return (int64_t)(ticks.QuadPart * 1e6 / ticks_a_second.QuadPart);
}

#else
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <time.h>
#include <unistd.h>

typedef pthread_mutex_t Mutex;
typedef pthread_cond_t Condition;

typedef struct {
  void (*run)(void *argument);
  void *argument;
  pthread_t handle;
} Thread;

static inline bool mutex_init(Mutex *mutex) { return pthread_mutex_init(mutex, NULL) == 0; }
static inline void mutex_destroy(Mutex *mutex) { MUST(pthread_mutex_destroy(mutex) == 0); }
static inline void mutex_lock(Mutex *mutex) { MUST(pthread_mutex_lock(mutex) == 0); }
static inline void mutex_unlock(Mutex *mutex) { MUST(pthread_mutex_unlock(mutex) == 0); }

static inline bool condition_init(Condition *condition) { return pthread_cond_init(condition, NULL) == 0; }
static inline void condition_destroy(Condition *condition) { MUST(pthread_cond_destroy(condition) == 0); }
static inline void condition_broadcast(Condition *condition) { MUST(pthread_cond_broadcast(condition) == 0); }

static inline void condition_wait(Condition *condition, Mutex *mutex) {
  MUST(pthread_cond_wait(condition, mutex) == 0);
}

static inline void *thread_main(void *started) {
  const Thread *thread = started;
  thread->run(thread->argument);
  return NULL;
}

// The thread blocks every signal, since those are for the app's threads.
static inline bool thread_start(Thread *thread) {
  sigset_t every, before;
  if (sigfillset(&every) || pthread_sigmask(SIG_SETMASK, &every, &before)) return false;
  const bool has_started = pthread_create(&thread->handle, NULL, thread_main, thread) == 0;
  MUST(pthread_sigmask(SIG_SETMASK, &before, NULL) == 0);
  return has_started;
}

static inline void thread_join(Thread *thread) { MUST(pthread_join(thread->handle, NULL) == 0); }
static inline void thread_yield(void) { sched_yield(); }  // if a sandbox refuses it, the thread only keeps its core
static inline int64_t process_id(void) { return getpid(); }

// For less than a second. It does no harm if it is cut short.
static inline void thread_sleep(int milliseconds) {
  nanosleep(&(struct timespec){.tv_nsec = milliseconds * 1000000L}, NULL);
}

static inline int64_t microseconds_now(void) {
  struct timespec time;
  MUST(clock_gettime(CLOCK_MONOTONIC, &time) == 0);
  return time.tv_sec * INT64_C(1000000) + time.tv_nsec / 1000;
}
#endif

#endif
