// The vectors of AVX2, for the files that are written for any width.
#include "x86.h"

#define LANES 8
typedef __m256i Ints;
typedef __m256 Floats;

#define SPREAD_INT _mm256_set1_epi32
#define WIDEN_BYTES(from) _mm256_cvtepi8_epi16(_mm_loadu_si128((const void *)(from)))
#define LOAD_HALVES(from) _mm256_cvtph_ps(_mm_loadu_si128((const void *)(from)))
#define STORE_HALVES(to, floats) _mm_storeu_si128((void *)(to), _mm256_cvtps_ph(floats, 0))
#define TO_FLOATS _mm256_cvtepi32_ps
#define FMA _mm256_fmadd_ps
#define MAX _mm256_max_ps
#define SQRT _mm256_sqrt_ps
