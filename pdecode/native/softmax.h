// Attention's running softmax over blocks of keys, in two forms: for many queries, and for up to four.
//
// Both give a query the same bits. A score adds its dimensions in order, and the sums add their keys in order, so a key
// that the query does not see changes nothing.
#pragma once

#include <algorithm>
#include <cmath>

#include "simd.h"

namespace attention {

constexpr int kKeys = 32;            // positions in a block, which is one softmax update
constexpr int kChains = kRegisters / 4;  // independent sums in flight, per vector of queries
constexpr int kFew = 4;
constexpr int kMostKeys = 2 * kLanes * kKeys;  // in a block: a tree's queries may each see their own

// In `peak`, `total` and `visible`, each lane of N vectors is one query.
template <int N>
struct Running {
  static constexpr int kVectors = N;
  const Floats* queries;
  Floats* sums;
  int64_t dim;
  Floats peak[N], total[N];
  // The block of keys that waits for Flush.
  Ints visible[kMostKeys][N];
  const float *keys[kMostKeys], *values[kMostKeys];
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
    Floats weights[kMostKeys][N], decay[N];
    for (int at = 0; at < count; at += kChains) {
      Floats scores[kChains][N] = {};
      const float* key[kChains];
      UNROLL for (int j = 0; j < kChains; ++j) key[j] = keys[std::min(at + j, count - 1)];
      for (int64_t d = 0; d < dim; ++d, next_key += kChains) {
        __builtin_prefetch(next_key);
        UNROLL for (int j = 0; j < kChains; ++j) UNROLL for (int n = 0; n < N; ++n)
          scores[j][n] = Fma(queries[d * N + n], Splat(key[j][d]), scores[j][n]);
      }
      UNROLL for (int j = 0; j < kChains; ++j) UNROLL for (int n = 0; n < N; ++n) weights[at + j][n] = scores[j][n];
    }
    for (int n = 0; n < N; ++n) {
      Floats top = peak[n];
      if (cap) for (int j = 0; j < count; ++j) weights[j][n] = Capped(weights[j][n], cap);
      for (int j = 0; j < count; ++j) top = Max(weights[j][n] = Select(visible[j][n], weights[j][n], Splat(-INFINITY)), top);
      Floats sum = {};
      for (int j = 0; j < count; ++j) sum += weights[j][n] = Exp(weights[j][n] - top);
      decay[n] = Exp(peak[n] - top);
      peak[n] = top, total[n] = Fma(total[n], decay[n], sum);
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
          mixed[i][n] = Fma(weights[j][n], Splat(value[i]), mixed[i][n]);
      }
      UNROLL for (int i = 0; i < kChains; ++i) UNROLL for (int n = 0; n < N; ++n) sums[(d + i) * N + n] = mixed[i][n];
    }
    count = 0;
  }
};

// `queries` and `sums` are [queries, dim], so no lane is idle. For the scores, each lane is a key.
struct Few : Running<1> {
  static constexpr int kQueries = kFew, kSide = kRegisters / 8, kAtOnce = 16 / kLanes;  // vectors of values, and of keys
  static bool Suits(int lanes, int64_t dim) { return lanes <= kFew && dim % (kSide * kLanes) == 0; }
  int64_t Index(int64_t d, int query) const { return query * dim + d; }

  void Flush(const float* next_key, const float* next_value) {
    if (!count) return;
    const int64_t vectors = dim / kLanes;
    const float* const numbers = reinterpret_cast<const float*>(queries);
    Floats weights[kFew][kMostKeys / kLanes], top[kFew];
    UNROLL for (int q = 0; q < kFew; ++q) top[q] = Splat(peak[0][q]);
    for (int at = 0; at < count; at += kAtOnce * kLanes) {
      Floats scores[kAtOnce][kFew] = {}, part[kFew];
      const float* key[kAtOnce][kLanes];
      UNROLL for (int j = 0; j < kAtOnce * kLanes; ++j) key[j / kLanes][j % kLanes] = keys[std::min(at + j, count - 1)];
      for (int64_t d = 0; d < dim; d += kFew) UNROLL for (int n = 0; n < kAtOnce; ++n) {
        UNROLL for (int line = 0; line < kFew * kLanes; line += 16, next_key += 16) __builtin_prefetch(next_key);
        LoadColumns([&](int j) { return key[n][j] + d; }, part);
        UNROLL for (int i = 0; i < kFew; ++i) UNROLL for (int q = 0; q < kFew; ++q)
          scores[n][q] = Fma(Splat(numbers[q * dim + d + i]), part[i], scores[n][q]);
        Forget();  // no register is left to keep the queries in
      }
      UNROLL for (int n = 0; n < kAtOnce; ++n) {
        const int first = at + n * kLanes;
        LoadColumns([&](int j) { return reinterpret_cast<const float*>(visible[std::min(first + j, count - 1)]); }, part);
        UNROLL for (int q = 0; q < kFew; ++q) {
          const Ints seen = (Ints)part[q] & (LaneNumbers() < count - first);
          weights[q][first / kLanes] = Select(seen, cap ? Capped(scores[n][q], cap) : scores[n][q], Splat(-INFINITY));
          top[q] = Max(weights[q][first / kLanes], top[q]);
        }
      }
    }
    Floats tops = peak[0], sum = {};
    UNROLL for (int q = 0; q < kFew; ++q) {
      UNROLL for (int apart = 1; apart < kLanes; apart *= 2) top[q] = Max(top[q], Shuffle(top[q], LaneNumbers() ^ apart));
      for (int at = 0; at < count; at += kLanes) weights[q][at / kLanes] = Exp(weights[q][at / kLanes] - top[q]);
      tops[q] = top[q][0];
    }
    auto weight = [&](int q, int j) { return reinterpret_cast<const float*>(weights[q])[j]; };
    const Floats decay = Exp(peak[0] - tops);
    float added[kFew] = {};
    for (int64_t v = 0; v < vectors; v += kSide) {
      Floats mixed[kFew][kSide];
      UNROLL for (int q = 0; q < kFew; ++q) UNROLL for (int i = 0; i < kSide; ++i)
        mixed[q][i] = sums[q * vectors + v + i] * decay[q];
      for (int j = 0; j < count; ++j) {
        if (!v) UNROLL for (int q = 0; q < kFew; ++q) added[q] += weight(q, j);
        UNROLL for (int i = 0; i < kSide; ++i, next_value += kLanes) {
          __builtin_prefetch(next_value);
          const Floats part = LoadFloats(values[j] + (v + i) * kLanes);
          UNROLL for (int q = 0; q < kFew; ++q) mixed[q][i] = Fma(Splat(weight(q, j)), part, mixed[q][i]);
        }
      }
      UNROLL for (int q = 0; q < kFew; ++q) UNROLL for (int i = 0; i < kSide; ++i) sums[q * vectors + v + i] = mixed[q][i];
    }
    UNROLL for (int q = 0; q < kFew; ++q) sum[q] = added[q];
    peak[0] = tops, total[0] = Fma(total[0], decay, sum);
    count = 0;
  }
};

}  // namespace attention
