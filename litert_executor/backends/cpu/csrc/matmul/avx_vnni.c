// The micro-kernels for x86 with AVX-VNNI and no AVX-512: Intel's laptops and desktops from Alder Lake on.
#include "matmul/matmul.h"

#if defined(__x86_64__)
#include "x86_256.h"

#define TARGET X86_TARGET(",avxvnni")
enum { INT8_ROWS = 6, INT4_ROWS = 4, LATENCY = 5 };

#define ADD_PAIRS _mm256_dpwssd_avx_epi32
#define ADD_QUADS _mm256_dpbusd_avx_epi32
#define BLOCK_START(inputs) SPREAD_INT((inputs).offset)
#define BLOCK_SUM(sums) (sums)
#include "matmul/x86_tiles.h"

const MatmulKernels matmul_avx_vnni = {INT8_KERNEL, INT4_KERNEL, INT8_BLOCKS_KERNEL};
#endif
