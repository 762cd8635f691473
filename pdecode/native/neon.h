// What simd.h needs of a 64-bit Arm processor: NEON, with its dot products if it has those.
#pragma once

#include <arm_neon.h>

INLINE Floats Fma(Floats a, Floats b, Floats sum) { return vfmaq_f32(sum, a, b); }
INLINE Floats MultiplyAdd(Floats a, Floats b, Floats sum) { return Fma(a, b, sum); }
INLINE Floats WidenHalves(Halves halves) { return vcvt_f32_f16(vreinterpret_f16_s16(halves)); }
INLINE float HalfToFloat(uint16_t bits) { return WidenHalves(vdup_n_s16(bits))[0]; }
INLINE void Pause() { asm volatile("isb"); }  // `yield` does nothing on most cores
inline void StreamZeros(float* to, int64_t count) { std::memset(to, 0, 4 * count); }

INLINE Halves LoadBytesAsHalves(const char* bytes) {
  int32_t four;
  std::memcpy(&four, bytes, 4);
  return vget_low_s16(vmovl_s8(vreinterpret_s8_s32(vdup_n_s32(four))));
}

INLINE Ints LoadBytes(const char* bytes) { return vmovl_s16(LoadBytesAsHalves(bytes)); }
INLINE uint32_t Bits(Ints mask) { return vaddvq_s32(mask & 1 << LaneNumbers()); }
INLINE uint8x16_t BytesOfLanes(Ints lanes) { return (uint8x16_t)(lanes * 0x04040404 + 0x03020100); }
INLINE Floats Shuffle(Floats x, Ints places) { return (Floats)vqtbl1q_u8((uint8x16_t)x, BytesOfLanes(places)); }

INLINE Floats LookUp(const Floats* table, Ints codes) {
  const uint8x16x4_t bytes = {{(uint8x16_t)table[0], (uint8x16_t)table[1], (uint8x16_t)table[2], (uint8x16_t)table[3]}};
  return (Floats)vqtbl4q_u8(bytes, BytesOfLanes(codes & 15));
}

template <int First>
INLINE Floats EveryOther(Floats a, Floats b) { return First ? vuzp2q_f32(a, b) : vuzp1q_f32(a, b); }

template <int N>
INLINE Floats AddNeighbours(Floats a, Floats b) { return vpaddq_f32(a, b); }

template <typename Row>
INLINE void LoadColumns(Row row, Floats* columns) {
  Floats rows[4];
  UNROLL for (int j = 0; j < 4; ++j) std::memcpy(rows + j, row(j), sizeof *rows);
  const Floats even[] = {EveryOther<0>(rows[0], rows[1]), EveryOther<0>(rows[2], rows[3])};
  const Floats odd[] = {EveryOther<1>(rows[0], rows[1]), EveryOther<1>(rows[2], rows[3])};
  columns[0] = EveryOther<0>(even[0], even[1]), columns[2] = EveryOther<1>(even[0], even[1]);
  columns[1] = EveryOther<0>(odd[0], odd[1]), columns[3] = EveryOther<1>(odd[0], odd[1]);
}

constexpr int kByteOffset = 0;

template <int Bits>
INLINE Ints DotBytes(const Words* weights, const int32_t* x, Ints sum) {
  const int32x4_t fours[] = {vld1q_s32(x), vld1q_s32(x + 4)};
  UNROLL for (int i = 0; i < 8; ++i) {
    const int8x16_t w = (int8x16_t)weights[i], four = (int8x16_t)vdupq_n_s32(fours[i / 4][i % 4]);
#ifdef __ARM_FEATURE_DOTPROD
    sum = vdotq_s32(sum, w, four);
#else
    sum = vpadalq_s16(sum, vpaddq_s16(vmull_s8(vget_low_s8(w), vget_low_s8(four)), vmull_high_s8(w, four)));
#endif
  }
  return sum;
}

INLINE Ints DotShorts(Shorts a, Shorts b, Ints sum) {
  const int16x8_t x = (int16x8_t)a, y = (int16x8_t)b;
  return sum + (Ints)vpaddq_s32(vmull_s16(vget_low_s16(x), vget_low_s16(y)), vmull_high_s16(x, y));
}
