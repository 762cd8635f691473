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
  static constexpr int kGroup = 0;  // the columns that share a bfloat16 scale; 0: the whole row, or no scale
  static constexpr int kVectors = Parts;  // of x, for each span; one more is what a group's sum starts from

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

template <int Parts>
struct Bytes : Format<8, Parts, false> {
  static INLINE Floats Widen(const char* span, int part) { return AsFloats(LoadBytes(span + kLanes * part)); }
};

using Int8 = Bytes<4>;

// The head's sketch: two's complement, the even column in the low half of a byte.
struct Int4 : Format<4, 8, true> {
  static INLINE Floats Widen(const char* span, int part) { return AsFloats((Ints)(Load(span) << (28 - 4 * part)) >> 28); }
};

struct GroupedInt8 : Bytes<64 / kLanes> {
  static constexpr int kGroup = 64;
  static INLINE Floats Scales(const uint16_t* scales) {
    using Halves = uint16_t __attribute__((vector_size(4 * kLanes)));
    return (Floats)((Words)(Halves{} + *scales) << 16);
  }
};

// A weight is its half of a byte, less 8. A code is masked where it lies: x makes up for its place, and brings the sum
// that the 8 takes away.
struct GroupedInt4 : Format<4, 8, true> {
  static constexpr int kGroup = 32, kVectors = kParts + 1;

  static INLINE void Arrange(const float* span, Floats* to) {
    Format::Arrange(span, to);
    to[kParts] = Floats{};
    UNROLL for (int part = 0; part < kParts; ++part) {
      to[kParts] -= 8 * to[part];
      if (part < 7) to[part] *= 1.0f / (1 << 4 * part);
    }
  }
  static INLINE Floats Widen(const char* span, int part) {
    return AsFloats((Ints)(part < 7 ? Load(span) & (15u << 4 * part) : Load(span) >> 28));
  }
  static INLINE Floats Scales(const uint16_t* scales) {
    using Pairs = uint64_t __attribute__((vector_size(4 * kLanes)));
    uint64_t all = 0;
    std::memcpy(&all, scales, kLanes / 2);
    return (Floats)ShuffleBytes((Words)(Pairs{} + all), (Words)LaneNumbers() / 4 * 0x02020000 + 0x01008080);
  }
};

}  // namespace matmul
