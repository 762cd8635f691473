// Block-masked attention in float32, with the contract of pallas_kernels.attention.
//
// Each lane of a vector is one query, so the running softmax needs no reduction across lanes.
#pragma once

#include <cmath>
#include <vector>

#include "parallel.h"
#include "simd.h"

namespace attention {

constexpr int kKeys = 32;            // per softmax update
constexpr int kChains = kLanes / 2;  // independent sums in flight, per vector of queries
constexpr int kMaxVectors = 2;       // of queries per task: each key that is loaded serves them all

struct Stored {                // one layer of a cache or prefix
  const float *keys, *values;  // [rows, kv_heads, capacity, dim]
  const int32_t *lengths, *rows;
  int64_t capacity;
};

struct Problem {
  const float *queries, *keys, *values;  // [batch, tokens, heads or kv_heads, dim]
  const bool* mask;                      // [batch, tokens, tokens]
  const int32_t* positions;              // [batch, tokens]
  Stored stored[2];                      // the prefix, then the cache
  int64_t batch, tokens, heads, kv_heads, dim;
  int32_t window;
  float* result;
};

template <int N>
struct RunningSoftmax {
  const Floats* queries;  // [dim, N]
  Floats* sums;           // [dim, N]
  int64_t dim;
  Floats peak[N], total[N];
  // The block of keys that waits for Flush.
  Ints visible[kKeys][N];
  const float *keys[kKeys], *values[kKeys];
  int count;

  // Takes in the waiting keys. Meanwhile it prefetches the block that follows them in a store.
  void Flush() {
    if (!count) return;
    Floats weights[kKeys][N], decay[N];
    const float *next_key = keys[count - 1] + dim, *next_value = values[count - 1] + dim;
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

  // Adds a key whose `visible[count]` has been filled.
  INLINE void Add(const float* key, const float* value) {
    keys[count] = key, values[count] = value;
    if (++count == kKeys) Flush();
  }
};

// Attends N vectors of the queries that share a key head, starting at query `first`.
template <int N>
void AttendVectors(const Problem& p, int64_t row, int64_t head, int64_t first) {
  const int64_t group = p.heads / p.kv_heads, dim = p.dim;
  const int lanes = std::min<int64_t>(N * kLanes, p.tokens * group - first);
  thread_local std::vector<Floats> storage;
  storage.assign(2 * dim * N, Floats{});
  Floats *queries = storage.data(), *sums = queries + dim * N;
  RunningSoftmax<N> softmax{queries, sums, dim};
  std::fill_n(softmax.peak, N, Splat(-1e30f));

  int64_t token[N * kLanes], offset[N * kLanes], earliest = INT32_MAX;
  Ints horizon[N] = {};  // a key at this position or before is out of the window
  for (int i = 0; i < lanes; ++i) {
    token[i] = row * p.tokens + (first + i) / group;
    offset[i] = (token[i] * p.heads + head * group + (first + i) % group) * dim;
    horizon[i / kLanes][i % kLanes] = p.positions[token[i]] - p.window;
    earliest = std::min<int64_t>(earliest, p.positions[token[i]] - p.window + 1);
    for (int64_t d = 0; d < dim; ++d) reinterpret_cast<float*>(queries + d * N)[i] = p.queries[offset[i] + d];
  }

  int64_t start = 0;
  for (const Stored& s : p.stored) {
    if (!s.capacity) continue;
    const int64_t length = std::min<int64_t>(s.lengths[row], s.capacity);
    const int64_t base = (s.rows[row] * p.kv_heads + head) * s.capacity;
    for (int64_t slot = std::max<int64_t>(0, earliest - start); slot < length; ++slot) {
      for (int n = 0; n < N; ++n) softmax.visible[softmax.count][n] = horizon[n] < int32_t(start + slot);
      softmax.Add(s.keys + (base + slot) * dim, s.values + (base + slot) * dim);
    }
    start += length;
  }
  for (int64_t key = 0; key < p.tokens; ++key) {
    int32_t allowed[N * kLanes] = {}, any = 0;
    for (int i = 0; i < lanes; ++i) any |= allowed[i] = -int(p.mask[token[i] * p.tokens + key]);
    if (!any) continue;
    const int64_t index = row * p.tokens + key, at = (index * p.kv_heads + head) * dim;
    std::memcpy(softmax.visible[softmax.count], allowed, sizeof allowed);
    for (int n = 0; n < N; ++n) softmax.visible[softmax.count][n] &= horizon[n] < p.positions[index];
    softmax.Add(p.keys + at, p.values + at);
  }
  softmax.Flush();

  for (int i = 0; i < lanes; ++i) {
    const float total = softmax.total[i / kLanes][i % kLanes], scale = total == 0 ? 0 : 1 / total;
    for (int64_t d = 0; d < dim; ++d) p.result[offset[i] + d] = reinterpret_cast<float*>(sums + d * N)[i] * scale;
  }
}

inline void Attend(xla::ffi::ThreadPool& pool, const Problem& p) {
  constexpr int kSpan = kMaxVectors * kLanes;
  const int64_t queries = p.tokens * (p.heads / p.kv_heads), spans = (queries + kSpan - 1) / kSpan;
  Team::Run(pool, p.batch * p.kv_heads * spans, [&](int64_t task) {
    const int64_t first = task % spans * kSpan;
    const auto attend = queries - first > kLanes ? AttendVectors<kMaxVectors> : AttendVectors<1>;
    attend(p, task / spans / p.kv_heads, task / spans % p.kv_heads, first);
  });
}

}  // namespace attention
