// Products with the int8 and int4 weights that pdecode makes, in integer instructions.
//
// Each row of x is rounded by itself, to a byte for each value and a scale for each block of 32. A block's products are
// then exact, and the blocks are added in order. So a row's result still does not depend on the other rows.
//
// A lane is an output. The weights are turned that way in registers, once for all the rows of x.
#pragma once

#include <algorithm>

#include "kernels.h"
#include "narrow.h"
#include "simd.h"

namespace matmul {

constexpr int kBlock = 32, kSideBySide = kRegisters / 16;  // vectors of outputs, which share each load of x

inline bool RoundsInputs(Kind kind) { return kind == kGroupedInt8 || kind == kGroupedInt4; }

struct RoundedBlock {
  int32_t codes[kBlock / 4];
  int32_t start;  // of its sum, which takes away what was added to the weights to make them unsigned
  float scale;    // It is not finite if any of the values was not.
};

// A row of x goes to every `step`-th block of `to`. A byte of int4 has an even column in its low half, and the next in
// its high one, so there a block's even columns come first.
inline void RoundRow(Kind kind, const float* values, int64_t width, RoundedBlock* to, int64_t step) {
  using Bytes = int8_t __attribute__((vector_size(kLanes)));
  constexpr int kVectors = kBlock / kLanes;
  for (const float* const end = values + width; values < end; values += kBlock, to += step) {
    Floats x[kVectors], sum = {};
    UNROLL for (int v = 0; v < kVectors; v += 2) {
      const Floats a = LoadFloats(values + v * kLanes), b = LoadFloats(values + (v + 1) * kLanes);
      if (kind == kGroupedInt4) x[v / 2] = EveryOther<0>(a, b), x[(kVectors + v) / 2] = EveryOther<1>(a, b);
      else x[v] = a, x[v + 1] = b;
    }
    Ints sizes = {};  // as bits, among which a NaN is the largest
    auto raise = [&](Ints other) { sizes = (Ints)Select(other > sizes, (Floats)other, (Floats)sizes); };
    UNROLL for (int v = 0; v < kVectors; ++v) raise((Ints)x[v] & INT32_MAX);
    UNROLL for (int apart = kLanes / 2; apart; apart /= 2) raise((Ints)Shuffle((Floats)sizes, LaneNumbers() ^ apart));
    const float largest = FromBits(sizes[0]), inverse = largest > 1e-30f ? 127 / largest : 0;
    const Floats rounder = Splat(12582912.0f);  // Adding it leaves the nearest integer in the low bits.
    UNROLL for (int v = 0; v < kVectors; ++v) {
      const Floats shifted = Fma(x[v], Splat(inverse), rounder);
      const Bytes codes = __builtin_convertvector((Ints)shifted, Bytes);
      std::memcpy(to->codes + v * kLanes / 4, &codes, kLanes);
      sum += shifted - rounder;
    }
    to->start = BitsOf(rounder[0]) - BitsOf(rounder[0] + Sum(sum) * (kind == kGroupedInt4 ? 8 : kByteOffset));
    to->scale = largest / 127;
  }
}

// Lane j of scales[i] is the scale of group `first` + i in row rows[j], for up to eight groups.
inline void LoadScales(const Matrix& m, const int64_t* rows, int64_t first, Floats* scales) {
  auto own = [&](int j) { return static_cast<const uint16_t*>(m.scales) + rows[j] * m.groups + first; };
  Floats pairs[4];
  if (rows[kLanes - 1] * m.groups + first + 8 <= m.outs * m.groups) {
    LoadColumns([&](int j) { return reinterpret_cast<const float*>(own(j)); }, pairs);
  } else {  // Eight would run past the matrix's end.
    float padded[kLanes][4] = {};
    for (int j = 0; j < kLanes; ++j) std::memcpy(padded[j], own(j), 2 * std::min<int64_t>(8, m.groups - first));
    LoadColumns([&](int j) { return padded[j]; }, pairs);
  }
  UNROLL for (int i = 0; i < 4; ++i) scales[2 * i] = (Floats)((Words)pairs[i] << 16), scales[2 * i + 1] = (Floats)((Words)pairs[i] & 0xFFFF0000u);
}

// Adds the products of kSideBySide * kLanes `rows` of weights, which rise, over their groups from `first` to `last`. The
// `count` rows of x have their blocks `step` apart, and their sums `apart`. It calls `prefetch` with the bytes that it reads.
template <int Bits, typename Prefetch>
INLINE void IntegerTiles(const Matrix& m, const int64_t* rows, int64_t first, int64_t last, const RoundedBlock* x, int64_t count,
                         int64_t step, float* sums, int64_t apart, Prefetch prefetch) {
  constexpr int kBlocksInGroup = Bits / 4, kBlockBytes = kBlock * Bits / 8;
  const char* starts[kSideBySide][kLanes];
  for (int j = 0; j < kSideBySide * kLanes; ++j) starts[j / kLanes][j % kLanes] = m.weights + rows[j] * m.row_bytes;
  Floats scales[kSideBySide][8];
  for (int64_t block = first * kBlocksInGroup; block < last * kBlocksInGroup; ++block) {
    const int64_t done = block - first * kBlocksInGroup;
    for (int v = 0; v < kSideBySide && done % (8 * kBlocksInGroup) == 0; ++v) LoadScales(m, rows + v * kLanes, block / kBlocksInGroup, scales[v]);
    Floats scale[kSideBySide];
    Words weights[kSideBySide][8];
    UNROLL for (int v = 0; v < kSideBySide; ++v) {
      prefetch(kLanes * kBlockBytes);
      Floats words[8];
      UNROLL for (int at = 0; at < kBlockBytes; at += 16)
        LoadColumns([&](int j) { return reinterpret_cast<const float*>(starts[v][j] + block * kBlockBytes + at); }, words + at / 4);
      UNROLL for (int i = 0; i < 8; ++i)
        weights[v][i] = Bits == 4 ? (Words)words[i % 4] >> i / 4 * 4 & 0x0F0F0F0F : (Words)words[i] ^ kByteOffset * 0x01010101u;
      scale[v] = scales[v][done / kBlocksInGroup % 8];
    }
    float* sum = sums;
    for (const RoundedBlock *own = x + block * step, *end = own + count; own < end; ++own, sum += apart) {
      Ints products[kSideBySide];
      UNROLL for (int v = 0; v < kSideBySide; ++v) products[v] = DotBytes<Bits>(weights[v], own->codes, own->start + Ints{});
      const Floats size = Splat(own->scale);
      UNROLL for (int v = 0; v < kSideBySide; ++v)
        Store(sum + v * kLanes, Fma(AsFloats(products[v]), scale[v] * size, LoadFloats(sum + v * kLanes)));
    }
  }
}

}  // namespace matmul
