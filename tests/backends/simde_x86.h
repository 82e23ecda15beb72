// Lets a processor with only AVX2 run the kernels for AVX-512 and VNNI, through SIMDe's emulation of their intrinsics.
// Build with: -mavx2 -mfma -mf16c -include simde_x86.h
#define _GNU_SOURCE
#include <immintrin.h>

#define SIMDE_ENABLE_NATIVE_ALIASES
#include <simde/x86/avx512.h>

#define X86_TARGET(features)
#define EMULATED_FEATURES (AVX_VNNI | AVX512 | AVX512_VNNI)
#define PIN(vector)
#define UNROLLED  // the emulated intrinsics would take minutes to compile

// AVX-VNNI has AVX-512's instructions under other names.
#define _mm256_dpwssd_avx_epi32 simde_mm256_dpwssd_epi32
#define _mm256_dpbusd_avx_epi32 simde_mm256_dpbusd_epi32

// SIMDe 0.8 lacks this one, which is AVX2's on both halves.
#define _mm512_cvtps_ph(x, rounding)                                             \
  _mm256_set_m128i(_mm256_cvtps_ph(simde__m512_to_private(x).m256[1], rounding), \
                   _mm256_cvtps_ph(simde__m512_to_private(x).m256[0], rounding))
