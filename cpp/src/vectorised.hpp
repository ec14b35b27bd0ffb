// Choosing the instructions for a loop at run time: AVX2 where the processor has it, unless the
// environment variable PACELINE_PORTABLE is 1. Both ways give the same bits.
#pragma once

#include <cstdlib>
#include <cstring>

#if defined(__x86_64__) && defined(__GNUC__) && !defined(_WIN32)
#define PACELINE_HAS_AVX2_PATH 1
#else
#define PACELINE_HAS_AVX2_PATH 0
#endif

namespace paceline {

#if PACELINE_HAS_AVX2_PATH

inline bool use_avx2() {
  static const bool chosen = [] {
    const char* portable = std::getenv("PACELINE_PORTABLE");
    return !(portable && std::strcmp(portable, "1") == 0) && __builtin_cpu_supports("avx2");
  }();
  return chosen;
}

// `flatten` compiles the very same loop again, for the wider registers.
template <class Loop>
__attribute__((target("avx2"), flatten)) auto run_with_avx2(Loop loop) {
  return loop();
}

template <class Loop>
auto vectorised(Loop loop) {
  return use_avx2() ? run_with_avx2(loop) : loop();
}

#else

inline bool use_avx2() { return false; }

template <class Loop>
auto vectorised(Loop loop) {
  return loop();
}

#endif

}  // namespace paceline
