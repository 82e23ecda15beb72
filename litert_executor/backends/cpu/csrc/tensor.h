// What the kernels share.
#ifndef LITERT_EXECUTOR_TENSOR_H_
#define LITERT_EXECUTOR_TENSOR_H_

#include <stddef.h>

typedef enum { OK, BAD_SHAPE, NO_MEMORY, OUT_OF_RANGE } Status;

typedef struct {
  void *data;
  size_t bytes;
} Tensor;

// The first operands of every operation: what it is to do, and a tensor of which only the shape counts.
enum { PLAN, LIKE_RESULT };

enum { LINE = 64 };  // bytes in a cache line

#define UNROLLED _Pragma("GCC unroll 8")

// Taylor's series of 2^x, the highest power first. From -0.5 to 0.5 it is as good as a float.
static const float TWO_TO_THE[] = {
    1.54035304e-4f, 1.33335581e-3f, 9.61812911e-3f, 5.55041087e-2f, 0.240226507f, 0.693147181f, 1,
};

// Memory that will be read later, and is fetched bit by bit while the processor computes.
typedef struct {
  const char *address;
  size_t step;
} Ahead;

// For a loop that reads its own memory `times` over, and calls `fetch` once for each cache line that it reads.
static inline Ahead ahead_at(const char *address, int times) { return (Ahead){address, (LINE + times - 1) / times}; }

static inline void fetch(Ahead *ahead) {
  __builtin_prefetch(ahead->address);
  ahead->address += ahead->step;
}

static inline int least(int a, int b) { return a < b ? a : b; }
static inline int most(int a, int b) { return a > b ? a : b; }
static inline size_t rounded_up(size_t size, size_t step) { return (size + step - 1) / step * step; }
static inline int is_within(int value, int low, int high) { return low <= value && value <= high; }

#endif
