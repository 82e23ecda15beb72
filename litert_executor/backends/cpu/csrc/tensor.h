// What the kernels share.
//
// Results are the same bits on every processor. So the kernels use only operations that IEEE 754 rounds exactly, in a
// fixed order, and nothing from the system's maths library. Build with -ffp-contract=off: a compiler that fuses
// operations as it likes would round differently for each processor.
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

#if defined(__SANITIZE_ADDRESS__) || defined(__SANITIZE_THREAD__)
#define UNROLLED  // a sanitizer would take a minute to compile the unrolled loops
#elif !defined(UNROLLED)
#define UNROLLED _Pragma("GCC unroll 8")
#endif
#define ALWAYS_INLINE static inline __attribute__((always_inline))

// Memory that will be read later, and is fetched bit by bit while the processor computes.
typedef struct {
  const char *address;
  size_t step;
} Ahead;

// For a loop that reads its own memory `times` over, and calls `fetch` once for each cache line that it reads.
static inline Ahead ahead_at(const char *address, int times) { return (Ahead){address, (LINE + times - 1) / times}; }

ALWAYS_INLINE void fetch(Ahead *ahead) {
  __builtin_prefetch(ahead->address);
  ahead->address += ahead->step;
}

static inline int least(int a, int b) { return a < b ? a : b; }
static inline int most(int a, int b) { return a > b ? a : b; }
static inline size_t rounded_up(size_t size, size_t step) { return (size + step - 1) / step * step; }
static inline int is_within(int value, int low, int high) { return low <= value && value <= high; }

#endif
