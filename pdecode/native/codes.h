// The forms that quantised checkpoints have: any size of group, three types of scale, and zero points.
//
// Bytes are read in the order of float32, and half bytes in that of bfloat16: the even columns of a span, then the odd.
#pragma once

#include <algorithm>

#include "kernels.h"
#include "narrow.h"
#include "simd.h"

namespace matmul {

inline bool IsCoded(Kind kind) { return kind >= kCodedInt8; }
inline int64_t ScaleBytes(const Matrix& m) { return m.groups ? m.groups * (m.scale_type == kScaleFloat32 ? 4 : 2) : 4; }

INLINE float GroupScale(const Matrix& m, int64_t at) {
  if (m.scale_type == kScaleFloat32) return static_cast<const float*>(m.scales)[at];
  const uint16_t bits = static_cast<const uint16_t*>(m.scales)[at];
  return m.scale_type == kScaleFloat16 ? HalfToFloat(bits) : FromBits(uint32_t(bits) << 16);
}

// An e4m3 number in each lane, over 256: its bits are those of a half, moved by one place.
INLINE Floats LoadFp8(const char* bytes) { return WidenHalves(LoadBytesAsHalves(bytes) << 7 & int16_t(0xBF80)); }

alignas(64) constexpr float kInt4Values[] = {-8, -7, -6, -5, -4, -3, -2, -1, 0, 1, 2, 3, 4, 5, 6, 7};
alignas(64) constexpr float kFp4Values[] = {0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6};

// Adds the products of some `rows` of weights with x, over the columns from `first` to `last`, to sums[out][row of x].
// It prefetches the weights that lie `ahead` bytes further.
template <Kind K, int Rows, int MostRows>
void CodedTiles(const Matrix m, const int64_t* rows, int64_t outs, int64_t first, int64_t last, const Floats* x,
                int64_t ahead, Floats (*sums)[MostRows]) {
  constexpr int kPerByte = K == kCodedInt4 ? 2 : 1, kOuts = (kLanes > 8 ? 2 : 1) * (Rows <= kLanes / 4 ? 2 : 1);
  const int64_t size = m.row_bytes * kPerByte / std::max<int64_t>(m.groups, 1), first_group = first / size;
  const float* nibbles = m.kind == kCodedFp4 ? kFp4Values : kInt4Values;
  for (int64_t out = 0, step = outs / kOuts; out < step; ++out) {
    Floats held[kOuts][Rows];
    UNROLL for (int o = 0; o < kOuts; ++o) UNROLL for (int n = 0; n < Rows; ++n) held[o][n] = first ? sums[out + o * step][n] : Floats{};
    for (int64_t group = first_group, at = first; at < last; ++group) {
      Floats factors[kOuts][std::max(2, 16 / kLanes)];  // a scale and an offset, or the values of the half bytes
      const char* codes[kOuts];
      UNROLL for (int o = 0; o < kOuts; ++o) {
        const int64_t row = rows[out + o * step], index = row * m.groups + group;
        const float scale = m.groups ? GroupScale(m, index) : 1, offset = m.zeros ? -scale * m.zeros[index] : 0;
        codes[o] = m.weights + row * m.row_bytes;
        if constexpr (kPerByte == 1) factors[o][0] = Splat(K == kCodedFp8 ? 256 * scale : scale), factors[o][1] = Splat(offset);
        else UNROLL for (int part = 0; part < 16 / kLanes; ++part) factors[o][part] = LoadFloats(nibbles + part * kLanes) * scale + offset;
      }
      for (const int64_t end = std::min(last, (group + 1) * size); at < end; at += kPerByte * kLanes)
        UNROLL for (int o = 0; o < kOuts; ++o) {
          const char* own = codes[o] + at / kPerByte;
          __builtin_prefetch(own + ahead);
          UNROLL for (int part = 0; part < kPerByte; ++part) {
            const Floats wide = K == kCodedFp8    ? LoadFp8(own) * factors[o][0]
                                : K == kCodedInt8 ? MultiplyAdd(AsFloats(LoadBytes(own)), factors[o][0], factors[o][1])
                                                  : LookUp(factors[o], LoadBytes(own) >> 4 * part);
            UNROLL for (int n = 0; n < Rows; ++n) held[o][n] = Fma(wide, x[(at / kLanes + part) * Rows + n], held[o][n]);
          }
        }
    }
    UNROLL for (int o = 0; o < kOuts; ++o) UNROLL for (int n = 0; n < Rows; ++n) sums[out + o * step][n] = held[o][n];
  }
}

}  // namespace matmul
