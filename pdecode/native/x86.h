// What simd.h needs of an x86 processor: AVX-512, with VNNI if it has that, or AVX2.
#pragma once

#include <immintrin.h>

#ifdef __AVX512F__
#define WIDEST(name) _mm512_##name
using Register = __m512i;
#else
#define WIDEST(name) _mm256_##name
using Register = __m256i;
#endif

INLINE Floats Fma(Floats a, Floats b, Floats sum) { return WIDEST(fmadd_ps)(a, b, sum); }

INLINE Floats MultiplyAdd(Floats a, Floats b, Floats sum) {
  asm volatile("vfmadd231ps %1, %2, %0" : "+v"(sum) : "v"(a), "v"(b));
  return sum;
}

INLINE float HalfToFloat(uint16_t bits) { return _cvtsh_ss(bits); }
INLINE void Pause() { _mm_pause(); }

inline void StreamZeros(float* to, int64_t count) {
  for (int64_t at = 0; at < count; at += 4) _mm_stream_ps(to + at, _mm_setzero_ps());
  _mm_sfence();
}

#ifdef __AVX512F__

INLINE Ints LoadBytes(const char* bytes) { return (Ints)_mm512_cvtepi8_epi32(_mm_loadu_si128(reinterpret_cast<const __m128i*>(bytes))); }
INLINE uint32_t Bits(Ints mask) { return _mm512_test_epi32_mask((__m512i)mask, (__m512i)mask); }
INLINE Floats Shuffle(Floats x, Ints places) { return _mm512_permutexvar_ps((__m512i)places, x); }
INLINE Floats LookUp(const Floats* table, Ints codes) { return Shuffle(table[0], codes); }
INLINE Floats WidenHalves(Halves halves) { return _mm512_cvtph_ps((__m256i)halves); }
INLINE Halves LoadBytesAsHalves(const char* bytes) { return (Halves)_mm256_cvtepi8_epi16(_mm_loadu_si128(reinterpret_cast<const __m128i*>(bytes))); }

template <int First>
INLINE Floats EveryOther(Floats a, Floats b) { return _mm512_permutex2var_ps(a, (__m512i)(2 * LaneNumbers() + First), b); }

template <int N>
INLINE Floats AddNeighbours(Floats a, Floats b) { return EveryOther<0>(a, b) + EveryOther<1>(a, b); }

// Four numbers from each of the rows j, j + 4, ...
template <typename Row>
INLINE Floats LoadFours(Row row, int j) {
  Floats fours = _mm512_broadcast_f32x4(_mm_loadu_ps(row(j)));
  UNROLL for (int part = 1; part < 4; ++part) fours = _mm512_mask_broadcast_f32x4(fours, 15 << 4 * part, _mm_loadu_ps(row(4 * part + j)));
  return fours;
}

// Each byte of x, negated where that of `signs` is negative.
INLINE Register WithSigns(Register x, Register signs) { return _mm512_mask_sub_epi8(x, _mm512_movepi8_mask(signs), Register{}, x); }

#else

INLINE Ints LoadBytes(const char* bytes) { return (Ints)_mm256_cvtepi8_epi32(_mm_loadl_epi64(reinterpret_cast<const __m128i*>(bytes))); }
INLINE uint32_t Bits(Ints mask) { return _mm256_movemask_ps((__m256)mask); }
INLINE Floats Shuffle(Floats x, Ints places) { return _mm256_permutevar8x32_ps(x, (__m256i)places); }
INLINE Floats LookUp(const Floats* table, Ints codes) { return _mm256_blendv_ps(Shuffle(table[0], codes), Shuffle(table[1], codes), (Floats)(codes << 28)); }
INLINE Floats WidenHalves(Halves halves) { return _mm256_cvtph_ps((__m128i)halves); }
INLINE Halves LoadBytesAsHalves(const char* bytes) { return (Halves)_mm_cvtepi8_epi16(_mm_loadl_epi64(reinterpret_cast<const __m128i*>(bytes))); }

template <int First>
INLINE Floats EveryOther(Floats a, Floats b) {
  return (Floats)_mm256_permute4x64_pd((__m256d)_mm256_shuffle_ps(a, b, First ? 0xDD : 0x88), 0xD8);
}

// A blend costs less than a shuffle.
template <int N>
INLINE Floats AddNeighbours(Floats a, Floats b) {
  if constexpr (N == 2) return _mm256_blend_ps(a, b, 0xAA) + _mm256_permute_ps(_mm256_blend_ps(b, a, 0xAA), 0xB1);
  else if constexpr (N == 4) return _mm256_blend_ps(a, b, 0xCC) + _mm256_shuffle_ps(a, b, 0x4E);
  else return _mm256_blend_ps(a, b, 0xF0) + _mm256_permute2f128_ps(a, b, 0x21);
}

template <typename Row>
INLINE Floats LoadFours(Row row, int j) { return _mm256_loadu2_m128(row(4 + j), row(j)); }

INLINE Register WithSigns(Register x, Register signs) { return _mm256_sign_epi8(x, signs); }

#endif

template <typename Row>
INLINE void LoadColumns(Row row, Floats* columns) {
  const Floats rows[] = {LoadFours(row, 0), LoadFours(row, 1), LoadFours(row, 2), LoadFours(row, 3)};
  const Floats low[] = {WIDEST(shuffle_ps)(rows[0], rows[1], 0x44), WIDEST(shuffle_ps)(rows[2], rows[3], 0x44)};
  const Floats high[] = {WIDEST(shuffle_ps)(rows[0], rows[1], 0xEE), WIDEST(shuffle_ps)(rows[2], rows[3], 0xEE)};
  columns[0] = WIDEST(shuffle_ps)(low[0], low[1], 0x88), columns[1] = WIDEST(shuffle_ps)(low[0], low[1], 0xDD);
  columns[2] = WIDEST(shuffle_ps)(high[0], high[1], 0x88), columns[3] = WIDEST(shuffle_ps)(high[0], high[1], 0xDD);
}

#ifdef __AVX512VNNI__
// Adds the products of both bfloat16 halves of each lane. Ask FastPairs first.
INLINE Floats MultiplyAddPairs(Floats a, Floats b, Floats sum) {
  asm volatile("vdpbf16ps %1, %2, %0" : "+v"(sum) : "v"(a), "v"(b));
  return sum;
}

// Only AMD's cores are known to do that at the rate of MultiplyAdd.
inline bool FastPairs() { return __builtin_cpu_supports("avx512bf16") && __builtin_cpu_is("amd"); }

INLINE Ints DotShorts(Shorts a, Shorts b, Ints sum) {
  asm volatile("vpdpwssd %1, %2, %0" : "+v"(sum) : "v"(a), "v"(b));
  return sum;
}

// x86 multiplies unsigned bytes by signed ones. With VNNI, a signed weight is made unsigned by adding 128.
constexpr int kByteOffset = 128;

template <int Bits>
INLINE Ints DotBytes(const Words* weights, const int32_t* x, Ints sum) {
  UNROLL for (int i = 0; i < 8; ++i) sum = (Ints)WIDEST(dpbusd_epi32)((Register)sum, (Register)weights[i], WIDEST(set1_epi32)(x[i]));
  return sum;
}
#else
INLINE Ints DotShorts(Shorts a, Shorts b, Ints sum) { return sum + (Ints)WIDEST(madd_epi16)((Register)a, (Register)b); }

constexpr int kByteOffset = 0;

// Without it, pairs of products are added in 16 bits. Those hold all the pairs of half bytes, but only one of whole ones.
template <int Bits>
INLINE Ints DotBytes(const Words* weights, const int32_t* x, Ints sum) {
  const Register ones = WIDEST(set1_epi16)(1);
  Register pairs = {};
  UNROLL for (int i = 0; i < 8; ++i) {
    const Register w = (Register)weights[i], four = WIDEST(set1_epi32)(x[i]);
    if constexpr (Bits == 4) pairs = WIDEST(add_epi16)(pairs, WIDEST(maddubs_epi16)(w, four));
    else sum += (Ints)WIDEST(madd_epi16)(WIDEST(maddubs_epi16)(WIDEST(abs_epi8)(w), WithSigns(four, w)), ones);
    if constexpr (Bits == 4) asm("" : "+v"(pairs));  // A compiler would first make all the products, and spill them.
    else asm("" : "+v"(sum));
  }
  return Bits == 4 ? sum + (Ints)WIDEST(madd_epi16)(pairs, ones) : sum;
}
#endif

#undef WIDEST
