// The vectors of AVX-512, for the files that are written for any width.
#include "x86.h"

#define LANES 16
typedef __m512i Ints;
typedef __m512 Floats;

#define SPREAD_INT _mm512_set1_epi32
#define WIDEN_BYTES(from) _mm512_cvtepi8_epi16(_mm256_loadu_si256((const void *)(from)))
#define LOAD_HALVES(from) _mm512_cvtph_ps(_mm256_loadu_si256((const void *)(from)))
#define STORE_HALVES(to, floats) _mm256_storeu_si256((void *)(to), _mm512_cvtps_ph(floats, 0))
#define TO_FLOATS _mm512_cvtepi32_ps
#define FMA _mm512_fmadd_ps
#define MAX _mm512_max_ps
#define SQRT _mm512_sqrt_ps
