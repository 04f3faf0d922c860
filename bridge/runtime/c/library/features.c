// Choose the build for this CPU. The names are those of targets/host.py.
#include <stdio.h>
#include <string.h>

#include "library.h"

#ifdef __x86_64__
#include <cpuid.h>
#include <sys/syscall.h>
#include <unistd.h>

enum { EAX, EBX, ECX, EDX };
// The registers that the system must save, as bits of XCR0.
enum { XMM = 0, YMM = 0x6, ZMM = 0xE6, TMM = 0x60000 };

static const struct Feature {
  const char* name;
  unsigned leaf, subleaf, word, bit, state;
} FEATURES[] = {
    {"sse3", 1, 0, ECX, 0, XMM},
    {"pclmul", 1, 0, ECX, 1, XMM},
    {"ssse3", 1, 0, ECX, 9, XMM},
    {"fma", 1, 0, ECX, 12, YMM},
    {"sse4.1", 1, 0, ECX, 19, XMM},
    {"sse4.2", 1, 0, ECX, 20, XMM},
    {"movbe", 1, 0, ECX, 22, XMM},
    {"popcnt", 1, 0, ECX, 23, XMM},
    {"avx", 1, 0, ECX, 28, YMM},
    {"f16c", 1, 0, ECX, 29, YMM},
    {"bmi", 7, 0, EBX, 3, XMM},
    {"avx2", 7, 0, EBX, 5, YMM},
    {"bmi2", 7, 0, EBX, 8, XMM},
    {"avx512f", 7, 0, EBX, 16, ZMM},
    {"avx512dq", 7, 0, EBX, 17, ZMM},
    {"avx512ifma", 7, 0, EBX, 21, ZMM},
    {"avx512cd", 7, 0, EBX, 28, ZMM},
    {"avx512bw", 7, 0, EBX, 30, ZMM},
    {"avx512vl", 7, 0, EBX, 31, ZMM},
    {"avx512vbmi", 7, 0, ECX, 1, ZMM},
    {"avx512vbmi2", 7, 0, ECX, 6, ZMM},
    {"gfni", 7, 0, ECX, 8, XMM},
    {"vpclmulqdq", 7, 0, ECX, 10, YMM},
    {"avx512vnni", 7, 0, ECX, 11, ZMM},
    {"avx512bitalg", 7, 0, ECX, 12, ZMM},
    {"avx512vpopcntdq", 7, 0, ECX, 14, ZMM},
    {"avx512fp16", 7, 0, EDX, 23, ZMM},
    {"amx-tile", 7, 0, EDX, 24, TMM},
    {"amx-int8", 7, 0, EDX, 25, TMM},
    {"avxvnni", 7, 1, EAX, 4, YMM},
    {"avx512bf16", 7, 1, EAX, 5, ZMM},
    {"lzcnt", 0x80000001, 0, ECX, 5, XMM},
    {"sse4a", 0x80000001, 0, ECX, 6, XMM},
    {"xop", 0x80000001, 0, ECX, 11, YMM},
    {"fma4", 0x80000001, 0, ECX, 16, YMM},
    {"tbm", 0x80000001, 0, ECX, 21, XMM},
};

static bool has_bit(unsigned leaf, unsigned subleaf, unsigned word, unsigned bit) {
  unsigned words[4];
  return __get_cpuid_count(leaf, subleaf, words, words + 1, words + 2, words + 3) && words[word] >> bit & 1;
}

// Linux stops a process that uses AMX without asking. Its answer holds for all threads and forks.
static bool may_use_tiles(void) {
  enum { REQUEST_PERMISSION = 0x1023, TILE_DATA = 18 };
  return syscall(SYS_arch_prctl, REQUEST_PERMISSION, TILE_DATA) == 0;
}

static bool is_present(const struct Feature* feature) {
  unsigned saved = 0;
  if (has_bit(1, 0, ECX, 27)) __asm__("xgetbv" : "=a"(saved) : "c"(0) : "edx");
  return (saved & feature->state) == feature->state &&
         has_bit(feature->leaf, feature->subleaf, feature->word, feature->bit) &&
         (feature->state != TMM || may_use_tiles());
}
#else
#include <sys/auxv.h>

static const struct Feature {
  const char* name;
  unsigned word, bit;
} FEATURES[] = {
    {"lse", AT_HWCAP, 8},   {"fullfp16", AT_HWCAP, 10},    {"rdm", AT_HWCAP, 12},     {"complxnum", AT_HWCAP, 14},
    {"sha3", AT_HWCAP, 17}, {"dotprod", AT_HWCAP, 20},     {"sve", AT_HWCAP, 22},     {"fp16fml", AT_HWCAP, 23},
    {"sve2", AT_HWCAP2, 1}, {"sve-bitperm", AT_HWCAP2, 4}, {"fptoint", AT_HWCAP2, 8}, {"i8mm", AT_HWCAP2, 13},
    {"bf16", AT_HWCAP2, 14},
};

static bool is_present(const struct Feature* feature) { return getauxval(feature->word) >> feature->bit & 1; }
#endif

static bool has(const char* name) {
  for (size_t i = 0; i < sizeof FEATURES / sizeof *FEATURES; ++i) {
    if (!strcmp(FEATURES[i].name, name)) return is_present(&FEATURES[i]);
  }
  return false;
}

int bridge_library_choose(void) {
  for (int number = 0; builds[number].target; ++number) {
    char missing[512] = "";
    for (const char* const* name = builds[number].features; *name; ++name) {
      const size_t used = strlen(missing);
      if (!has(*name)) snprintf(missing + used, sizeof missing - used, "%s%s", used ? ", " : "", *name);
    }
    if (!*missing) return number;
    fail("RuntimeError",
         "The model was compiled for \"%s\", and this CPU lacks %s. Compile it with a target for this CPU too",
         builds[number].target, missing);
  }
  return -1;
}
