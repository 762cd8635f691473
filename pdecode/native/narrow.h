// bfloat16 and fp8 (e4m3) as activations and as the cache. The arithmetic stays float32.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstring>

#include "kernels.h"

inline uint32_t BitsOf(float x) {
  uint32_t bits;
  return std::memcpy(&bits, &x, 4), bits;
}

inline float FromBits(uint32_t bits) {
  float x;
  return std::memcpy(&x, &bits, 4), x;
}

// The nearest number with so many bits fewer in its mantissa; of two, the even one.
inline float WithoutBits(float x, int dropped) {
  const uint32_t bits = BitsOf(x), last = 1u << dropped;
  return x != x ? x : FromBits((bits + last / 2 - 1 + (bits >> dropped & 1)) & -last);
}

// Rounds in place. For fp8 it does what pallas_kernels.fp8.rounded does.
inline void RoundTo(Precision precision, float* x, int64_t count) {
  if (precision == kBfloat16Precision)
    for (int64_t at = 0; at < count; ++at) x[at] = WithoutBits(x[at], 16);
  if (precision == kFp8Precision)
    for (int64_t at = 0; at < count; ++at) {
      const float within = std::isinf(x[at]) ? NAN : std::clamp(x[at], -448.0f, 448.0f);
      x[at] = std::fabs(within) < 0x1p-6f ? std::nearbyint(within * 512) / 512 : WithoutBits(within, 20);
    }
}

constexpr int64_t BytesOf(Precision precision) { return precision == kFloat32Precision ? 4 : precision == kFp8Precision ? 1 : 2; }

inline void Widen(Precision precision, const char* __restrict from, int64_t count, float* __restrict to) {
  if (precision == kBfloat16Precision)
    for (int64_t at = 0; at < count; ++at) to[at] = FromBits(reinterpret_cast<const uint16_t*>(from)[at] << 16);
  else
    for (int64_t at = 0; at < count; ++at) {
      const int32_t size = from[at] & 127;
      const uint32_t normal = (size + (120 << 3)) << 20, small = BitsOf(size * 0x1p-9f);
      to[at] = FromBits((size == 127 ? 0x7FC00000 : size < 8 ? small : normal) | (from[at] & 128u) << 24);
    }
}
