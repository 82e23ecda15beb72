// The micro-kernels for x86 with AVX-512 VNNI: Cascade Lake, Ice Lake and later Xeons, and Zen 4 and later.
#include "matmul/matmul.h"

#if defined(__x86_64__)
#include "x86_512.h"

#define TARGET X86_TARGET(",avx512f,avx512bw,avx512vnni")
enum { INT8_ROWS = 8, INT4_ROWS = 8, LATENCY = 5 };

#define ADD_PAIRS _mm512_dpwssd_epi32
#define ADD_QUADS _mm512_dpbusd_epi32
#define BLOCK_START(inputs) SPREAD_INT((inputs).offset)
#define BLOCK_SUM(sums) (sums)
#include "matmul/x86_tiles.h"

const MatmulKernels matmul_avx512_vnni = {INT8_KERNEL, INT4_KERNEL, INT8_BLOCKS_KERNEL};
#endif
