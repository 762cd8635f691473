// Vectors of the widest kind that the build targets: AVX-512 or AVX2.
#pragma once

#include <immintrin.h>

#include <cstdint>
#include <cstring>
#include <initializer_list>

#ifdef __AVX512F__
constexpr int kLanes = 16;
#else
constexpr int kLanes = 8;
#endif

using Floats = float __attribute__((vector_size(4 * kLanes)));
using Ints = int32_t __attribute__((vector_size(4 * kLanes)));
using Words = uint32_t __attribute__((vector_size(4 * kLanes)));

#define INLINE inline __attribute__((always_inline))
#define UNROLL _Pragma("GCC unroll 16")

INLINE Floats Splat(float x) { return x - Floats{}; }
INLINE Floats Select(Ints mask, Floats a, Floats b) { return (Floats)((mask & (Ints)a) | (~mask & (Ints)b)); }
INLINE Floats Max(Floats a, Floats b) { return Select(a > b, a, b); }

INLINE Words Load(const char* bytes) {
  Words words;
  std::memcpy(&words, bytes, sizeof words);
  return words;
}

INLINE Floats LoadFloats(const float* values) { return (Floats)Load(reinterpret_cast<const char*>(values)); }

// Lane i of the result is lane places[i] of x.
INLINE Floats Shuffle(Floats x, Ints places) {
#ifdef __AVX512F__
  return _mm512_permutexvar_ps((__m512i)places, x);
#else
  return _mm256_permutevar8x32_ps(x, (__m256i)places);
#endif
}

// a * b + sum, from registers and in the order written. A compiler would load b again for each product, or spill.
INLINE Floats MultiplyAdd(Floats a, Floats b, Floats sum) {
  asm volatile("vfmadd231ps %1, %2, %0" : "+v"(sum) : "v"(a), "v"(b));
  return sum;
}

// Sums of neighbouring lanes: those of `a`, then those of `b`.
INLINE Floats AddPairs(Floats a, Floats b) {
#ifdef __AVX512F__
  const Ints even = {0, 2, 4, 6, 8, 10, 12, 14, 16, 18, 20, 22, 24, 26, 28, 30};
  return _mm512_permutex2var_ps(a, (__m512i)even, b) + _mm512_permutex2var_ps(a, (__m512i)(even + 1), b);
#else
  return (Floats)_mm256_permute4x64_pd((__m256d)_mm256_hadd_ps(a, b), 0xD8);
#endif
}

// Lane i of the result is the sum of v[i]. Every sum is taken in the same order, whatever its place.
template <int N = kLanes>
INLINE Floats SumEach(const Floats* v) {
  if constexpr (N == 1) return v[0];
  else return AddPairs(SumEach<N / 2>(v), SumEach<N / 2>(v + N / 2));
}

// e^x for x <= 0, to float32 rounding: 2^n times a Taylor series on |r| <= ln(2) / 2.
INLINE Floats Exp(Floats x) {
  const Floats rounder = Splat(12582912.0f);  // 1.5 * 2^23: adding it rounds to an integer
  const Floats shifted = x * 1.44269504f + rounder, n = shifted - rounder;
  const Floats r = x - n * 0.693359375f + n * 2.12194440e-4f;
  Floats series = Splat(1.0f / 5040);
  for (float c : {1.0f / 720, 1.0f / 120, 1.0f / 24, 1.0f / 6, 0.5f, 1.0f, 1.0f}) series = series * r + c;
  return Select(x < -87.0f, Floats{}, series * (Floats)(((Words)shifted + 127) << 23));
}
