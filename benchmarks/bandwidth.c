// Prints the most bytes a second that some threads can read from memory: bandwidth THREADS
#define _GNU_SOURCE
#include <pthread.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <time.h>

enum { BYTES = 1 << 30, MAX_THREADS = 256, MAX_STREAMS = 8, TRIES = 5 };

typedef uint64_t Line __attribute__((vector_size(64)));

// A thread reads its share as several streams side by side, since one stream may leave most of the bandwidth unused.
typedef struct {
  const Line *lines;
  size_t count;
  int streams;
  volatile uint64_t result;
  pthread_t thread;
} Share;

static inline __attribute__((always_inline)) void read_streams(Share *share, const int streams) {
  const size_t length = (share->count / streams - 1) | 1;  // odd, so that the streams use different cache sets
  uint64_t total = 0;
  for (size_t at = 0; at < length; at++) {
    for (int stream = 0; stream < streams; stream++) total += share->lines[stream * length + at][0];
  }
  share->result = total;
}

static void *read_share(void *argument) {
  Share *share = argument;
  _Pragma("GCC unroll 4") for (int streams = 1; streams <= MAX_STREAMS; streams *= 2) {
    if (streams == share->streams) read_streams(share, streams);
  }
  return NULL;
}

static double seconds(void) {
  struct timespec time;
  clock_gettime(CLOCK_MONOTONIC, &time);
  return time.tv_sec + time.tv_nsec * 1e-9;
}

int main(int count, char **arguments) {
  const int threads = count == 2 ? atoi(arguments[1]) : 0;
  Line *memory = mmap(NULL, BYTES, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (threads < 1 || threads > MAX_THREADS || memory == MAP_FAILED) return 1;
  madvise(memory, BYTES, MADV_HUGEPAGE);
  memset(memory, 1, BYTES);

  const size_t lines = BYTES / sizeof(Line) / threads;
  Share shares[MAX_THREADS];
  double best = 0;
  for (int try = 0; try < TRIES; try++) {
    for (int streams = 1; streams <= MAX_STREAMS; streams *= 2) {
      const double start = seconds();
      for (int index = 0; index < threads; index++) {
        shares[index] = (Share){.lines = memory + index * lines, .count = lines, .streams = streams};
        if (pthread_create(&shares[index].thread, NULL, read_share, &shares[index])) return 1;
      }
      for (int index = 0; index < threads; index++) pthread_join(shares[index].thread, NULL);
      const double speed = BYTES / (seconds() - start);
      best = speed > best ? speed : best;
    }
  }
  printf("%.0f\n", best);
  return 0;
}
