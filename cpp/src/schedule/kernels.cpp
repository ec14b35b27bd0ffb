#include "schedule/kernels.hpp"

#include <cstring>

#include "vectorised.hpp"

#if PACELINE_HAS_AVX_PATHS
#include <immintrin.h>
#endif

namespace paceline {
namespace {

#if PACELINE_HAS_AVX_PATHS

// Compilers do not vectorise a loop with an early exit, so this one is spelled out. It may stop up
// to three values short at the end of the array.
__attribute__((target("avx2"))) std::size_t skip_within_avx2(const double* values,
                                                             std::size_t count, double low,
                                                             double high) {
  const __m256d lows = _mm256_set1_pd(low), highs = _mm256_set1_pd(high);
  std::size_t i = 0;
#pragma GCC unroll 4
  for (; i + 4 <= count; i += 4) {
    const __m256d four = _mm256_loadu_pd(values + i);
    const int outside = _mm256_movemask_pd(_mm256_or_pd(_mm256_cmp_pd(four, lows, _CMP_NGE_UQ),
                                                        _mm256_cmp_pd(four, highs, _CMP_NLT_UQ)));
    if (outside) return i + static_cast<std::size_t>(__builtin_ctz(static_cast<unsigned>(outside)));
  }
  return i;
}

// This one may stop up to fifteen short.
__attribute__((target("avx512f"))) std::size_t skip_within_avx512(const double* values,
                                                                  std::size_t count, double low,
                                                                  double high) {
  const __m512d lows = _mm512_set1_pd(low), highs = _mm512_set1_pd(high);
  std::size_t i = 0;
  for (; i + 16 <= count; i += 16) {
    const __m512d a = _mm512_loadu_pd(values + i), b = _mm512_loadu_pd(values + i + 8);
    __mmask8 within = _mm512_cmp_pd_mask(a, lows, _CMP_GE_OQ);
    within = _mm512_mask_cmp_pd_mask(within, a, highs, _CMP_LT_OQ);
    within = _mm512_mask_cmp_pd_mask(within, b, lows, _CMP_GE_OQ);
    if (_mm512_mask_cmp_pd_mask(within, b, highs, _CMP_LT_OQ) != 0xff) break;
  }
  return i;
}

#endif

template <class To, class From>
To same_bits(From from) {
  To to;
  std::memcpy(&to, &from, sizeof to);
  return to;
}

template <Shape kShape>
void fill_shaped(const Segment& shared, const double* steps, double* out, std::size_t count) {
  vectorised([&shared, steps, out, count] {
    const Segment segment = shared;  // A copy, which the stores to `out` cannot alias.
    for (std::size_t i = 0; i < count; ++i) out[i] = segment.shaped_at<kShape>(steps[i]);
  });
}

}  // namespace

std::string_view instruction_set() {
  constexpr std::string_view kNames[] = {"portable", "avx2", "avx512"};
  return kNames[static_cast<int>(instructions())];
}

bool load_steps(const double* steps, double* out, std::size_t count) {
  // Adding 1 to the exponent carries an infinity or a NaN into the sign bit.
  return !(vectorised([=] {
             std::uint64_t signs = 0;
             for (std::size_t i = 0; i < count; ++i) {
               const double step = steps[i] + 0.0;
               const auto bits = same_bits<std::uint64_t>(step);
               signs |= bits | (bits + (std::uint64_t{1} << 52));
               out[i] = step;
             }
             return signs;
           }) >>
           63);
}

bool load_steps(const std::int64_t* steps, double* out, std::size_t count) {
  // AVX2 cannot convert 64-bit integers. But one below 2^52, put in the low bits of the double
  // 2^52, makes their sum.
  const std::uint64_t all_bits = vectorised([=] {
    std::uint64_t seen = 0;
    for (std::size_t i = 0; i < count; ++i) {
      const auto step = static_cast<std::uint64_t>(steps[i]);
      out[i] = same_bits<double>(step | 0x4330000000000000) - 0x1p52;
      seen |= step;
    }
    return seen;
  });
  if (!(all_bits >> 52)) return true;
  for (std::size_t i = 0; i < count; ++i) out[i] = static_cast<double>(steps[i]);
  return load_steps(out, out, count);
}

std::size_t count_leading_within(const double* values, std::size_t count, double low, double high) {
  std::size_t i = 0;
#if PACELINE_HAS_AVX_PATHS
  if (instructions() == Instructions::avx512) i = skip_within_avx512(values, count, low, high);
  if (instructions() != Instructions::portable)
    i += skip_within_avx2(values + i, count - i, low, high);
#endif
  while (i < count && values[i] >= low && values[i] < high) ++i;
  return i;
}

void fill_segment(const Segment& segment, const double* steps, double* out, std::size_t count) {
  switch (segment.shape()) {
    case Shape::hold:
      return fill_shaped<Shape::hold>(segment, steps, out, count);
    case Shape::linear:
      return fill_shaped<Shape::linear>(segment, steps, out, count);
    case Shape::cosine:
      return fill_shaped<Shape::cosine>(segment, steps, out, count);
    case Shape::geometric:
      return fill_shaped<Shape::geometric>(segment, steps, out, count);
    case Shape::sqrt:
      return fill_shaped<Shape::sqrt>(segment, steps, out, count);
  }
}

}  // namespace paceline
