// What LoRAs add to products. Rows are grouped by their adapter, so an adapter is read once and an unused one never.
#pragma once

#include <map>
#include <vector>

#include "matmul.h"
#include "narrow.h"

namespace lora {

constexpr int64_t kRowsPerTask = 24;
constexpr int64_t kMostExpanded = 64;  // columns

// result[rows, outs] = x @ m.T, for a float32 matrix of few columns, in fours. A lane is an output, so none are added up.
inline void Expand(const Pool& pool, Rows x, const Matrix& m, float* result) {
  constexpr int64_t kOutsPerTask = 256;
  Team::Run(pool, matmul::Parts(m.outs, kOutsPerTask), [&](int64_t task) {
    for (int64_t out = task * kOutsPerTask; out < std::min(m.outs, (task + 1) * kOutsPerTask); out += kLanes) {
      const float* weights = reinterpret_cast<const float*>(m.weights) + out * x.width;
      Floats columns[kMostExpanded];
      for (int64_t at = 0; at < x.width; at += 4) LoadColumns([&](int j) { return weights + j * x.width + at; }, columns + at);
      for (int64_t row = 0; row < x.count; ++row) {
        Floats sum = {};
        for (int64_t at = 0; at < x.width; ++at) sum = Fma(columns[at], Splat(x[row][at]), sum);
        Store(result + row * m.outs + out, sum);
      }
    }
  });
}

// An adapter is too short for the processor to foresee. So its rows are read a few at a time, and each line that is read
// asks for one more of what comes next, which begins at `ahead`.
constexpr int kTogether = 4;

// result[Count] = x @ weights.T, for float32 weights [Count, width]. A panel would be mostly padding.
template <int Count>
void Reduce(const float* x, int64_t width, const float* weights, const float* ahead, float* result) {
  Floats sums[Count] = {};
  int64_t at = 0;
  for (; at + kLanes <= width; at += kLanes) UNROLL for (int i = 0; i < Count; ++i) {
    __builtin_prefetch(ahead + Count * at + i * kLanes);
    sums[i] = Fma(LoadFloats(weights + i * width + at), LoadFloats(x + at), sums[i]);
  }
  for (int i = 0; i < Count; ++i) {
    result[i] = Sum(sums[i]);
    for (int64_t rest = at; rest < width; ++rest) result[i] += weights[i * width + rest] * x[rest];
  }
}

// result[outs] += x @ weights, for weights [Count, outs]. It adds in the order of `Expand`, and so gives the same bits.
template <int Count>
void Combine(const float* x, int64_t outs, const float* weights, const float* ahead, float* result) {
  int64_t out = 0;
  for (; out + kLanes <= outs; out += kLanes) {
    Floats sum = LoadFloats(result + out);
    UNROLL for (int i = 0; i < Count; ++i) {
      __builtin_prefetch(ahead + Count * out + i * kLanes);
      sum = Fma(LoadFloats(weights + i * outs + out), Splat(x[i]), sum);
    }
    Store(result + out, sum);
  }
  for (; out < outs; ++out)
    for (int i = 0; i < Count; ++i) result[out] += weights[i * outs + out] * x[i];
}

// So many LoRAs that take the same rows, and their results [rows, outs], which start as zeros.
struct Problem {
  const layer::Lora* loras;
  int count;
  Precision operands;
  int64_t width;
  float* const* results;
};

// One slot of a bank, or a whole LoRA.
struct Slot {
  Slot(const layer::Lora& lora, int32_t slot) : lora(lora), down(lora.down), outs(lora.Outs()) {
    const int64_t first = lora.ranks ? (slot - 1) * (down.outs / lora.slots) : 0;
    if (lora.ranks) down.weights += first * down.row_bytes, down.outs = slot <= lora.slots ? lora.ranks[slot - 1] : 0;
    downs = reinterpret_cast<const float*>(down.weights), ups = reinterpret_cast<const float*>(lora.up.weights) + first * outs;
  }

  // low[rows, rank] = x @ down.T
  void Down(const Pool& pool, Rows x, float* low) const {
    if (down.kind != kFloat32) return Project(pool, x, &down, &low, 1);
    for (int64_t at = 0, step, rank = down.outs; at < rank; at += step) {
      step = at + kTogether <= rank ? kTogether : 1;
      const float *own = downs + at * x.width, *ahead = at + step < rank ? own + step * x.width : ups;
      for (int64_t row = 0; row < x.count; ++row) (step > 1 ? Reduce<kTogether> : Reduce<1>)(x[row], x.width, own, ahead, low + row * rank + at);
    }
  }

  // result[rows[i]] = low[i] @ up.T, where the result starts as zeros. `next` is what its thread will read afterwards.
  void Up(const Pool& pool, Rows low, const int64_t* rows, const float* next, float* result) const {
    if (!lora.ranks) {
      std::vector<float> all(low.count * outs);
      float* const high = all.data();
      const bool narrow = lora.up.kind == kFloat32 && low.width <= kMostExpanded && low.width % 4 == 0 && outs % kLanes == 0;
      narrow ? Expand(pool, low, lora.up, high) : Project(pool, low, &lora.up, &high, 1);
      for (int64_t row = 0; row < low.count; ++row) std::copy_n(high + row * outs, outs, result + rows[row] * outs);
      return;
    }
    for (int64_t at = 0, step; at < low.width; at += step) {
      step = at + kTogether <= low.width ? kTogether : 1;
      const float *own = ups + at * outs, *ahead = at + step < low.width ? own + step * outs : next;
      for (int64_t row = 0; row < low.count; ++row)
        (step > 1 ? Combine<kTogether> : Combine<1>)(low[row] + at, outs, own, ahead, result + rows[row] * outs);
    }
  }

  const layer::Lora& lora;
  Matrix down;
  const int64_t outs;
  const float *downs, *ups;
};

// `fetch(row, to)` writes a row's input. The products are small, so each runs in one thread unless it is the only one.
inline void Run(const Pool& pool, const Problem& p, const std::vector<int32_t>& slots, const std::function<void(int64_t, float*)>& fetch) {
  std::map<int32_t, std::vector<int64_t>> by_slot;
  for (size_t row = 0; row < slots.size(); ++row)
    if (slots[row] > 0) by_slot[slots[row]].push_back(row);
  std::vector<std::pair<const int64_t*, int64_t>> groups;  // of rows with one slot
  for (const auto& [slot, rows] : by_slot)
    for (size_t at = 0; at < rows.size(); at += kRowsPerTask) groups.emplace_back(&rows[at], std::min<int64_t>(kRowsPerTask, rows.size() - at));
  const int64_t tasks = groups.size() * p.count;
  auto slot_of = [&](int64_t task) { return Slot(p.loras[task % p.count], slots[*groups[task / p.count].first]); };
  Team::Run(pool, tasks, [&](int64_t task) {
    const auto [rows, count] = groups[task / p.count];
    const Slot slot = slot_of(task);
    const int64_t rank = slot.down.outs;
    if (!rank) return;
    thread_local std::vector<float> scratch;
    scratch.resize(std::max<size_t>(scratch.size(), count * (p.width + rank)));
    float *const x = scratch.data(), *const low = x + count * p.width;
    for (int64_t row = 0; row < count; ++row) fetch(rows[row], x + row * p.width);
    slot.Down(pool, {x, count, p.width}, low);
    RoundTo(p.operands, low, count * rank);
    slot.Up(pool, {low, count, rank}, rows, slot_of(std::min(task + 1, tasks - 1)).downs, p.results[task % p.count]);
  });
}

}  // namespace lora
