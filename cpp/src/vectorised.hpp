// Choosing the instructions for a loop at run time: AVX-512 or AVX2 where the processor has them.
// The environment variables PACELINE_PORTABLE=1 and PACELINE_NO_AVX512=1 rule out both, or the
// first. All ways give the same bits.
#pragma once

#include <cstdlib>
#include <cstring>

#if defined(__x86_64__) && defined(__GNUC__) && !defined(_WIN32)
#define PACELINE_HAS_AVX_PATHS 1
#else
#define PACELINE_HAS_AVX_PATHS 0
#endif

namespace paceline {

enum class Instructions { portable, avx2, avx512 };

#if PACELINE_HAS_AVX_PATHS

inline Instructions instructions() {
  static const Instructions chosen = [] {
    const auto is_set = [](const char* name) {
      const char* value = std::getenv(name);
      return value && std::strcmp(value, "1") == 0;
    };
    if (is_set("PACELINE_PORTABLE") || !__builtin_cpu_supports("avx2"))
      return Instructions::portable;
    const bool has_512 = __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
    return has_512 && !is_set("PACELINE_NO_AVX512") ? Instructions::avx512 : Instructions::avx2;
  }();
  return chosen;
}

// `flatten` compiles the very same loop again, for the wider registers.
template <class Loop>
__attribute__((target("avx2"), flatten)) auto run_with_avx2(Loop loop) {
  return loop();
}

template <class Loop>
__attribute__((target("avx512f,avx512dq,avx512vl"), flatten)) auto run_with_avx512(Loop loop) {
  return loop();
}

template <class Loop>
auto vectorised(Loop loop) {
  const Instructions chosen = instructions();
  if (chosen == Instructions::avx512) return run_with_avx512(loop);
  return chosen == Instructions::avx2 ? run_with_avx2(loop) : loop();
}

#else

inline Instructions instructions() { return Instructions::portable; }

template <class Loop>
auto vectorised(Loop loop) {
  return loop();
}

#endif

}  // namespace paceline
