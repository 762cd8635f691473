// Vectors of the widest kind that the build targets: AVX-512, AVX2 or NEON. Only x86.h and neon.h name instructions.
#pragma once

#include <cstdint>
#include <cstring>
#include <initializer_list>

#if defined(__AVX512F__)
constexpr int kLanes = 16, kRegisters = 32;
#elif defined(__aarch64__)
constexpr int kLanes = 4, kRegisters = 32;
#else
constexpr int kLanes = 8, kRegisters = 16;
#endif

using Floats = float __attribute__((vector_size(4 * kLanes)));
using Ints = int32_t __attribute__((vector_size(4 * kLanes)));
using Words = uint32_t __attribute__((vector_size(4 * kLanes)));
using Shorts = int16_t __attribute__((vector_size(4 * kLanes)));
using Halves = int16_t __attribute__((vector_size(2 * kLanes)));

#define INLINE inline __attribute__((always_inline))
#define UNROLL _Pragma("GCC unroll 16")

// 0, 1, 2, ...
INLINE Ints LaneNumbers() {
  Ints lanes;
  UNROLL for (int lane = 0; lane < kLanes; ++lane) lanes[lane] = lane;
  return lanes;
}

// Each processor's file defines these.

// a * b + sum, rounded once wherever it stands. A compiler that fuses by itself may do so in one place and not another.
INLINE Floats Fma(Floats a, Floats b, Floats sum);
// The same, from registers and in the order written. A compiler would load b again for each product, or spill.
INLINE Floats MultiplyAdd(Floats a, Floats b, Floats sum);
// A signed byte for each lane.
INLINE Ints LoadBytes(const char* bytes);
INLINE Halves LoadBytesAsHalves(const char* bytes);
// These read their bits as float16.
INLINE Floats WidenHalves(Halves halves);
INLINE float HalfToFloat(uint16_t bits);
// A bit for each lane of a comparison.
INLINE uint32_t Bits(Ints mask);
// Lane i of the result is lane places[i] of x.
INLINE Floats Shuffle(Floats x, Ints places);
// One of 16 values for the low four bits of each lane.
INLINE Floats LookUp(const Floats* table, Ints codes);
// Every other lane from `First`: those of `a`, then those of `b`.
template <int First>
INLINE Floats EveryOther(Floats a, Floats b);
// A step of SumEach: `a` and `b` each hold the partial sums of N / 2 vectors, and the result those of all N.
template <int N>
INLINE Floats AddNeighbours(Floats a, Floats b);
// Lane j of columns[i] is row(j)[i], for the first four columns of kLanes rows.
template <typename Row>
INLINE void LoadColumns(Row row, Floats* columns);
// Adds to each lane of `sum` the exact products of its four bytes in weights[i] with the signed bytes of x[i], for eight
// values of i. No byte of x is -128. Weights of 4 bits are unsigned, and those of 8 have had `kByteOffset` added.
template <int Bits>
INLINE Ints DotBytes(const Words* weights, const int32_t* x, Ints sum);
// Adds to each lane of `sum` the products of its two halves in a and b.
INLINE Ints DotShorts(Shorts a, Shorts b, Ints sum);
// Clears a multiple of four aligned floats without reading them into the caches.
inline void StreamZeros(float* to, int64_t count);
// One turn of a loop that waits.
INLINE void Pause();

#ifdef __aarch64__
#include "neon.h"
#else
#include "x86.h"
#endif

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

// What is in memory must be loaded again, and so holds no register meanwhile.
INLINE void Forget() { asm volatile("" ::: "memory"); }

// Lane i of the result is the sum of v[i * Step]. Every sum is taken in the same order, whatever its place.
template <int Step = 1, int N = kLanes>
INLINE Floats SumEach(const Floats* v) {
  if constexpr (N == 1) return v[0];
  else return AddNeighbours<N>(SumEach<Step, N / 2>(v), SumEach<Step, N / 2>(v + Step * N / 2));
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
