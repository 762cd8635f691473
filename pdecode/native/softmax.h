// Attention's running softmax over blocks of keys, in two forms: for many queries, and for up to four.
#pragma once

#include <algorithm>
#include <cmath>

#include "simd.h"

namespace attention {

constexpr int kKeys = 32;            // per softmax update
constexpr int kChains = kLanes / 2;  // independent sums in flight, per vector of queries
constexpr int kFew = 4;

// In `peak`, `total` and `visible`, each lane of N vectors is one query.
template <int N>
struct Running {
  static constexpr int kVectors = N;
  const Floats* queries;
  Floats* sums;
  int64_t dim;
  Floats peak[N], total[N];
  // The block of keys that waits for Flush.
  Ints visible[kKeys][N];
  const float *keys[kKeys], *values[kKeys];
  int count;
  float cap;
};

// Returns cap * tanh(scores / cap), from an exponential that cannot overflow.
inline Floats Capped(Floats scores, float cap) {
  const Floats decayed = Exp(Max(scores, -scores) * (-2 / cap)), size = cap * (1 - decayed) / (1 + decayed);
  return Select(scores < 0, -size, size);
}

// `queries` and `sums` are [dim, queries], so nothing is reduced across lanes.
template <int N>
struct Many : Running<N> {
  static constexpr int kQueries = N * kLanes;
  int64_t Index(int64_t d, int query) const { return d * kQueries + query; }

  // Takes in the waiting keys. Meanwhile it prefetches the block that comes next.
  void Flush(const float* next_key, const float* next_value) {
    auto& [queries, sums, dim, peak, total, visible, keys, values, count, cap] = static_cast<Running<N>&>(*this);
    if (!count) return;
    Floats weights[kKeys][N], decay[N];
    for (int at = 0; at < count; at += kChains) {
      Floats scores[kChains][N] = {};
      const float* key[kChains];
      UNROLL for (int j = 0; j < kChains; ++j) key[j] = keys[std::min(at + j, count - 1)];
      for (int64_t d = 0; d < dim; ++d, next_key += kChains) {
        __builtin_prefetch(next_key);
        UNROLL for (int j = 0; j < kChains; ++j) UNROLL for (int n = 0; n < N; ++n)
          scores[j][n] += queries[d * N + n] * key[j][d];
      }
      UNROLL for (int j = 0; j < kChains; ++j) UNROLL for (int n = 0; n < N; ++n) weights[at + j][n] = scores[j][n];
    }
    for (int n = 0; n < N; ++n) {
      Floats top = peak[n], sum = {};
      if (cap) for (int j = 0; j < count; ++j) weights[j][n] = Capped(weights[j][n], cap);
      for (int j = 0; j < count; ++j) top = Max(weights[j][n] = Select(visible[j][n], weights[j][n], Splat(-INFINITY)), top);
      for (int j = 0; j < count; ++j) sum += weights[j][n] = Exp(weights[j][n] - top);
      decay[n] = Exp(peak[n] - top);
      peak[n] = top, total[n] = total[n] * decay[n] + sum;
    }
    for (int64_t d = 0; d < dim; d += kChains) {
      Floats mixed[kChains][N];
      UNROLL for (int i = 0; i < kChains; ++i) UNROLL for (int n = 0; n < N; ++n)
        mixed[i][n] = sums[(d + i) * N + n] * decay[n];
      for (int j = 0; j < count; ++j, next_value += kChains) {
        __builtin_prefetch(next_value);
        const float* value = values[j] + d;
        asm("" : "+r"(value));  // one base register: the compiler would otherwise spend one on each offset
        UNROLL for (int i = 0; i < kChains; ++i) UNROLL for (int n = 0; n < N; ++n)
          mixed[i][n] += weights[j][n] * value[i];
      }
      UNROLL for (int i = 0; i < kChains; ++i) UNROLL for (int n = 0; n < N; ++n) sums[(d + i) * N + n] = mixed[i][n];
    }
    count = 0;
  }
};

// `queries` and `sums` are [queries, dim], so no lane is idle. A vector of scores is [kSide keys, kFew queries].
struct Few : Running<1> {
  static constexpr int kQueries = kFew, kSide = kLanes / kFew;
  static bool Suits(int lanes, int64_t dim) { return lanes <= kFew && dim % (kSide * kLanes) == 0; }
  int64_t Index(int64_t d, int query) const { return query * dim + d; }

  void Flush(const float* next_key, const float* next_value) {
    if (!count) return;
    const int64_t vectors = dim / kLanes;
    const Ints lanes = LaneNumbers();
    const Floats before = Shuffle(peak[0], lanes % kFew);
    Floats weights[kKeys / kSide], top = before, sum = {};
    for (int at = 0; at < count; at += kSide) {
      Floats scores[kLanes] = {};
      Ints seen = {};
      const float* key[kSide];
      UNROLL for (int j = 0; j < kSide; ++j) {
        const int taken = std::min(at + j, count - 1);
        key[j] = keys[taken];
        seen |= (Ints)Shuffle((Floats)visible[taken][0], lanes % kFew) & (lanes / kFew == taken - at);
      }
      for (int64_t v = 0; v < vectors; ++v) UNROLL for (int j = 0; j < kSide; ++j, next_key += kLanes) {
        __builtin_prefetch(next_key);
        const Floats part = LoadFloats(key[j] + v * kLanes);
        UNROLL for (int q = 0; q < kFew; ++q) scores[j * kFew + q] += queries[q * vectors + v] * part;
      }
      const Floats summed = cap ? Capped(SumEach(scores), cap) : SumEach(scores);
      top = Max(weights[at / kSide] = Select(seen, summed, Splat(-INFINITY)), top);
    }
    UNROLL for (int apart = kFew; apart < kLanes; apart *= 2) top = Max(top, Shuffle(top, lanes ^ apart));
    for (int at = 0; at < count; at += kSide) sum += weights[at / kSide] = Exp(weights[at / kSide] - top);
    UNROLL for (int apart = kFew; apart < kLanes; apart *= 2) sum += Shuffle(sum, lanes ^ apart);
    const Floats decay = Exp(before - top);
    peak[0] = top, total[0] = total[0] * decay + sum;
    for (int64_t v = 0; v < vectors; v += kSide) {
      Floats mixed[kFew][kSide];
      UNROLL for (int q = 0; q < kFew; ++q) UNROLL for (int i = 0; i < kSide; ++i)
        mixed[q][i] = sums[q * vectors + v + i] * decay[q];
      for (int j = 0; j < count; ++j) UNROLL for (int i = 0; i < kSide; ++i, next_value += kLanes) {
        __builtin_prefetch(next_value);
        const Floats part = LoadFloats(values[j] + (v + i) * kLanes);
        UNROLL for (int q = 0; q < kFew; ++q) mixed[q][i] += reinterpret_cast<float*>(weights)[j * kFew + q] * part;
      }
      UNROLL for (int q = 0; q < kFew; ++q) UNROLL for (int i = 0; i < kSide; ++i) sums[q * vectors + v + i] = mixed[q][i];
    }
    count = 0;
  }
};

}  // namespace attention
