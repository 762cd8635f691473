// The ways in which a row of weights is stored, and how each is widened to float32 in registers.
//
// A row is read a span at a time, and a span gives kParts vectors. Where one load serves several of them, their lanes
// are not neighbouring columns, and x is reordered once to match.
#pragma once

#include "simd.h"

namespace matmul {

template <int Bits, int Parts, bool Interleaved>
struct Format {
  static constexpr int kParts = Parts, kSpan = Parts * kLanes, kSpanBytes = kSpan * Bits / 8;

  static INLINE Floats Accumulate(Floats weights, Floats x, Floats sum) { return MultiplyAdd(weights, x, sum); }

  static INLINE void Arrange(const float* span, Floats* to) {
    UNROLL for (int part = 0; part < Parts; ++part) to[part] = LoadFloats(span + part * kLanes);
    UNROLL for (int sorted = 1; Interleaved && sorted < Parts; sorted *= 2) {
      Floats dealt[Parts];
      UNROLL for (int pair = 0; pair < Parts / 2; ++pair) {
        dealt[pair] = EveryOther<0>(to[2 * pair], to[2 * pair + 1]);
        dealt[Parts / 2 + pair] = EveryOther<1>(to[2 * pair], to[2 * pair + 1]);
      }
      UNROLL for (int part = 0; part < Parts; ++part) to[part] = dealt[part];
    }
  }
};

struct Float32 : Format<32, 2, false> {
  static INLINE Floats Widen(const char* span, int part) { return (Floats)Load(span + 4 * kLanes * part); }
};

struct Bfloat16 : Format<16, 2, true> {
  static INLINE Floats Widen(const char* span, int part) {
    return (Floats)(part ? Load(span) & 0xFFFF0000u : Load(span) << 16);
  }
};

#ifdef __AVX512VNNI__
// For an x that is bfloat16 too. Nothing is widened: a lane holds two columns of each.
struct Bfloat16Pairs : Bfloat16 {
  static constexpr int kParts = 1;
  static INLINE Floats Widen(const char* span, int) { return (Floats)Load(span); }
  static INLINE Floats Accumulate(Floats weights, Floats x, Floats sum) { return MultiplyAddPairs(weights, x, sum); }

  static INLINE void Arrange(const float* span, Floats* to) {
    Floats columns[2];
    Bfloat16::Arrange(span, columns);
    *to = (Floats)((Words)columns[0] >> 16 | (Words)columns[1] & 0xFFFF0000u);
  }
};
#else
using Bfloat16Pairs = Bfloat16;
#endif

struct Int8 : Format<8, 4, false> {
  static INLINE Floats Widen(const char* span, int part) { return AsFloats(LoadBytes(span + kLanes * part)); }
};

// The head's sketches: two's complement, with an even column in the low half of a byte. x holds whole numbers of 16 bits,
// two to a lane, and so small in all that no sum overflows. The sums are integers.
template <int Bits>
struct Sketch {
  static constexpr int kParts = 16 / Bits, kSpan = 2 * kParts * kLanes, kSpanBytes = 4 * kLanes;

  static INLINE Floats Widen(const char* span, int part) { return (Floats)((Shorts)Load(span) << (16 - Bits * (part + 1)) >> (16 - Bits)); }
  static INLINE Floats Accumulate(Floats weights, Floats x, Floats sum) { return (Floats)DotShorts((Shorts)weights, (Shorts)x, (Ints)sum); }

  static INLINE void Arrange(const float* span, Floats* to) {
    Floats columns[2 * kParts];
    Format<Bits, 2 * kParts, true>::Arrange(span, columns);
    auto whole = [&](int part) { return (Words)__builtin_convertvector(columns[part], Ints); };
    UNROLL for (int part = 0; part < kParts; ++part) to[part] = (Floats)(whole(part) & 0xFFFF | whole(kParts + part) << 16);
  }
};

}  // namespace matmul
