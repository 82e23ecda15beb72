// The micro-kernels for x86 with AVX-512 and no VNNI: Skylake's server cores.
#include "matmul/matmul.h"

#if defined(__x86_64__)
#include "x86_512.h"

#define TARGET X86_TARGET(",avx512f,avx512bw")
enum { INT8_ROWS = 8, INT4_ROWS = 8, LATENCY = 1 };

// Half a block's products fit in 16 bits, so they are widened only once a block.
#define ADD_PAIRS(sums, inputs, weights) _mm512_add_epi32(sums, _mm512_madd_epi16(inputs, weights))
#define ADD_QUADS(sums, weights, inputs) _mm512_add_epi16(sums, _mm512_maddubs_epi16(weights, inputs))
#define BLOCK_START(inputs) spread((inputs).half_offsets)
#define BLOCK_SUM(sums) _mm512_madd_epi16(sums, _mm512_set1_epi16(1))
#include "matmul/x86_tiles.h"

const MatmulKernels matmul_avx512 = {INT8_KERNEL, INT4_KERNEL, INT8_BLOCKS_KERNEL};
#endif
