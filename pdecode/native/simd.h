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

// Zeros after the first `count`.
INLINE Floats LoadFirst(const float* values, int count) {
  if (__builtin_expect(count == kLanes, 1)) return LoadFloats(values);
  float padded[kLanes] = {};
  std::memcpy(padded, values, 4 * count);
  return LoadFloats(padded);
}

INLINE void Store(float* to, Floats values) { std::memcpy(to, &values, sizeof values); }
INLINE Floats AsFloats(Ints values) { return __builtin_convertvector(values, Floats); }

// A signed byte for each lane.
INLINE Ints LoadBytes(const char* bytes) {
#ifdef __AVX512F__
  return (Ints)_mm512_cvtepi8_epi32(_mm_loadu_si128(reinterpret_cast<const __m128i*>(bytes)));
#else
  return (Ints)_mm256_cvtepi8_epi32(_mm_loadl_epi64(reinterpret_cast<const __m128i*>(bytes)));
#endif
}

// A bit for each lane of a comparison.
INLINE uint32_t Bits(Ints mask) {
#ifdef __AVX512F__
  return _mm512_test_epi32_mask((__m512i)mask, (__m512i)mask);
#else
  return _mm256_movemask_ps((__m256)mask);
#endif
}

// 0, 1, 2, ...
INLINE Ints LaneNumbers() {
  Ints lanes;
  UNROLL for (int lane = 0; lane < kLanes; ++lane) lanes[lane] = lane;
  return lanes;
}

// Lane i of the result is lane places[i] of x.
INLINE Floats Shuffle(Floats x, Ints places) {
#ifdef __AVX512F__
  return _mm512_permutexvar_ps((__m512i)places, x);
#else
  return _mm256_permutevar8x32_ps(x, (__m256i)places);
#endif
}

// Within each 16 bytes, byte i of the result is byte places[i] of x, or 0 where that has its top bit set.
INLINE Words ShuffleBytes(Words x, Words places) {
#ifdef __AVX512F__
  return (Words)_mm512_shuffle_epi8((__m512i)x, (__m512i)places);
#else
  return (Words)_mm256_shuffle_epi8((__m256i)x, (__m256i)places);
#endif
}

// a * b + sum, from registers and in the order written. A compiler would load b again for each product, or spill.
INLINE Floats MultiplyAdd(Floats a, Floats b, Floats sum) {
  asm volatile("vfmadd231ps %1, %2, %0" : "+v"(sum) : "v"(a), "v"(b));
  return sum;
}

// a * b + sum, rounded once wherever it stands. A compiler that fuses by itself may do so in one place and not another.
INLINE Floats Fma(Floats a, Floats b, Floats sum) {
#ifdef __AVX512F__
  return _mm512_fmadd_ps(a, b, sum);
#else
  return _mm256_fmadd_ps(a, b, sum);
#endif
}

// Lane j of columns[i] is row(j)[i], for the first four columns of kLanes rows.
template <typename Row>
INLINE void LoadColumns(Row row, Floats* columns) {
  Floats rows[4];
  UNROLL for (int j = 0; j < 4; ++j) {
#ifdef __AVX512F__
    rows[j] = _mm512_broadcast_f32x4(_mm_loadu_ps(row(j)));
    UNROLL for (int part = 1; part < 4; ++part)
      rows[j] = _mm512_mask_broadcast_f32x4(rows[j], 15 << 4 * part, _mm_loadu_ps(row(4 * part + j)));
#else
    rows[j] = _mm256_loadu2_m128(row(4 + j), row(j));
#endif
  }
#ifdef __AVX512F__
#define WITHIN_FOURS(a, b, places) _mm512_shuffle_ps(a, b, places)
#else
#define WITHIN_FOURS(a, b, places) _mm256_shuffle_ps(a, b, places)
#endif
  const Floats low[] = {WITHIN_FOURS(rows[0], rows[1], 0x44), WITHIN_FOURS(rows[2], rows[3], 0x44)};
  const Floats high[] = {WITHIN_FOURS(rows[0], rows[1], 0xEE), WITHIN_FOURS(rows[2], rows[3], 0xEE)};
  columns[0] = WITHIN_FOURS(low[0], low[1], 0x88), columns[1] = WITHIN_FOURS(low[0], low[1], 0xDD);
  columns[2] = WITHIN_FOURS(high[0], high[1], 0x88), columns[3] = WITHIN_FOURS(high[0], high[1], 0xDD);
#undef WITHIN_FOURS
}

// What is in memory must be loaded again, and so holds no register meanwhile.
INLINE void Forget() { asm volatile("" ::: "memory"); }

// Every other lane from `First`: those of `a`, then those of `b`.
template <int First>
INLINE Floats EveryOther(Floats a, Floats b) {
#ifdef __AVX512F__
  return _mm512_permutex2var_ps(a, (__m512i)(2 * LaneNumbers() + First), b);
#else
  return (Floats)_mm256_permute4x64_pd((__m256d)_mm256_shuffle_ps(a, b, First ? 0xDD : 0x88), 0xD8);
#endif
}

// Lane i of the result is the sum of v[i * Step]. Every sum is taken in the same order, whatever its place.
template <int Step = 1, int N = kLanes>
INLINE Floats SumEach(const Floats* v) {
  if constexpr (N == 1) return v[0];
  else {
    const Floats a = SumEach<Step, N / 2>(v), b = SumEach<Step, N / 2>(v + Step * N / 2);
#ifdef __AVX512F__
    return EveryOther<0>(a, b) + EveryOther<1>(a, b);
#else  // a blend costs less than a shuffle
    if constexpr (N == 2) return _mm256_blend_ps(a, b, 0xAA) + _mm256_permute_ps(_mm256_blend_ps(b, a, 0xAA), 0xB1);
    else if constexpr (N == 4) return _mm256_blend_ps(a, b, 0xCC) + _mm256_shuffle_ps(a, b, 0x4E);
    else return _mm256_blend_ps(a, b, 0xF0) + _mm256_permute2f128_ps(a, b, 0x21);
#endif
  }
}

INLINE float Sum(Floats x) {
  UNROLL for (int apart = kLanes / 2; apart; apart /= 2) x += Shuffle(x, LaneNumbers() ^ apart);
  return x[0];
}

// e^x for x <= 0, to float32 rounding: 2^n times a Taylor series on |r| <= ln(2) / 2.
INLINE Floats Exp(Floats x) {
  const Floats rounder = Splat(12582912.0f);  // 1.5 * 2^23: adding it rounds to an integer
  const Floats shifted = Fma(x, Splat(1.44269504f), rounder), n = shifted - rounder;
  const Floats r = Fma(n, Splat(2.12194440e-4f), Fma(n, Splat(-0.693359375f), x));
  Floats series = Splat(1.0f / 5040);
  for (float c : {1.0f / 720, 1.0f / 120, 1.0f / 24, 1.0f / 6, 0.5f, 1.0f, 1.0f}) series = Fma(series, r, Splat(c));
  return Select(x < -87.0f, Floats{}, series * (Floats)(((Words)shifted + 127) << 23));
}
