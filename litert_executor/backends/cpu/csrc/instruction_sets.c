#include "instruction_sets.h"

#if defined(__x86_64__)
#include <cpuid.h>

#include "x86.h"

enum { AVX2 = 1, AVX_VNNI = 2, AVX512 = 4, AVX512_VNNI = 8 };

static int has_all(unsigned bits, unsigned wanted) { return (bits & wanted) == wanted; }

static unsigned read_features(void) {
  enum { SAVES_YMM = 0x6, SAVES_ZMM = 0xe6, AVX_VNNI_BIT = 1 << 4 };
  unsigned a, b, c, d, saved;  // `saved` has the registers that the operating system keeps for a thread
  if (!__get_cpuid(1, &a, &b, &c, &d) || !has_all(c, bit_OSXSAVE | bit_FMA | bit_F16C)) return 0;
  __asm__("xgetbv" : "=a"(saved), "=d"(d) : "c"(0));
  if (!has_all(saved, SAVES_YMM) || !__get_cpuid_count(7, 0, &a, &b, &c, &d) || !(b & bit_AVX2)) return 0;
  unsigned features = AVX2 | EMULATED_FEATURES;
  if (has_all(saved, SAVES_ZMM) && has_all(b, bit_AVX512F | bit_AVX512BW)) features |= AVX512;
  if (c & bit_AVX512VNNI) features |= AVX512_VNNI;
  if (a >= 1 && __get_cpuid_count(7, 1, &a, &b, &c, &d) && (a & AVX_VNNI_BIT)) features |= AVX_VNNI;
  return features;
}

#elif defined(__aarch64__)
enum { DOT = 1, I8MM = 2 };

#if defined(__APPLE__)
#include <sys/sysctl.h>

// Apple's cores multiply no faster by smmla than by sdot, whose kernels have less to shuffle. So I8MM is left out.
static unsigned read_features(void) {
  int has_dot = 0;
  sysctlbyname("hw.optional.arm.FEAT_DotProd", &has_dot, &(size_t){sizeof has_dot}, NULL, 0);
  return has_dot ? DOT : 0;
}

#elif defined(_WIN32)
__declspec(dllimport) int IsProcessorFeaturePresent(unsigned long feature);  // windows.h clashes with our names

static unsigned read_features(void) {
  enum { PF_ARM_V82_DP = 43, PF_ARM_V82_I8MM = 66 };
  return (IsProcessorFeaturePresent(PF_ARM_V82_DP) ? DOT : 0) | (IsProcessorFeaturePresent(PF_ARM_V82_I8MM) ? I8MM : 0);
}

#else
#include <sys/auxv.h>

static unsigned read_features(void) {
  enum { DOT_BIT = 1 << 20, I8MM_BIT = 1 << 13 };  // HWCAP_ASIMDDP and HWCAP2_I8MM, which older headers lack
  return (getauxval(AT_HWCAP) & DOT_BIT ? DOT : 0) | (getauxval(AT_HWCAP2) & I8MM_BIT ? I8MM : 0);
}
#endif

#else
static unsigned read_features(void) { return 0; }
#endif

static const InstructionSet TABLE[] = {
#if defined(__x86_64__)
    {"avx512_vnni", AVX512 | AVX512_VNNI, &floats_avx512, &matmul_avx512_vnni},
    {"avx_vnni", AVX_VNNI, &floats_avx2, &matmul_avx_vnni},
    {"avx512", AVX512, &floats_avx512, &matmul_avx512},
    {"avx2", AVX2, &floats_avx2, &matmul_avx2},
#elif defined(__aarch64__)
    {"neon_i8mm", DOT | I8MM, &floats_neon, &matmul_neon_i8mm},
    {"neon_dot", DOT, &floats_neon, &matmul_neon_dot},
    {"neon", 0, &floats_neon, &matmul_neon},
#endif
    {"scalar", 0, &floats_scalar, &matmul_scalar},
};

const InstructionSet *instruction_set(int number) {
  const unsigned features = read_features();
  for (const InstructionSet *set = TABLE; set < TABLE + sizeof TABLE / sizeof *TABLE; set++) {
    if ((features & set->needs) == set->needs && number-- == 0) return set;
  }
  return NULL;
}

const char *instruction_set_name(int number) {
  const InstructionSet *set = instruction_set(number);
  return set ? set->name : NULL;
}
