// Prints the most bytes a second that some threads can read from memory: bandwidth THREADS
#define _GNU_SOURCE
#include <pthread.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <time.h>

enum { BYTES = 1 << 30, MAX_THREADS = 64, MAX_STREAMS = 8, TRIES = 2 };
enum { STREAM_LINES = (1 << 14) + 37 };  // no power of two, so that the streams use different cache sets

typedef uint64_t Vector __attribute__((vector_size(32)));
typedef Vector Line[2];

// A thread reads its share as several streams side by side, since one stream may leave most of the bandwidth unused.
typedef struct {
  Line *lines;
  size_t count;
  int streams;
  volatile uint64_t result;
  pthread_t thread;
} Share;

static inline __attribute__((always_inline)) void read_streams(Share *share, const int streams) {
  Vector total = {0};
  for (Line *lines = share->lines; lines < share->lines + share->count; lines += streams * STREAM_LINES) {
    for (size_t at = 0; at < STREAM_LINES; at++) {
      _Pragma("GCC unroll 8") for (int stream = 0; stream < streams; stream++) {
        const Vector *line = lines[stream * STREAM_LINES + at];
        total += line[0] ^ line[1];
      }
    }
  }
  share->result = total[0] + total[1] + total[2] + total[3];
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

  const size_t round = MAX_STREAMS * STREAM_LINES, lines = BYTES / sizeof(Line) / threads / round * round;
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
      const double speed = lines * sizeof(Line) * threads / (seconds() - start);
      best = speed > best ? speed : best;
    }
  }
  printf("%.0f\n", best);
  return 0;
}
