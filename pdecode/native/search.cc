// Searches and sums over the vocabulary. In a search, nearly every vector holds nothing of interest, and costs one comparison.
#include <algorithm>
#include <cmath>
#include <vector>

#include "kernels.h"
#include "simd.h"

void TopK(Rows x, const bool* wanted, int64_t k, float* values, int32_t* ids) {
  for (int64_t row = 0; row < x.count; ++row, values += k, ids += k) {
    auto insert = [&](int64_t place, int64_t id) {
      const float value = std::isnan(x[row][id]) ? -INFINITY : x[row][id];
      for (; place && values[place - 1] < value; --place) values[place] = values[place - 1], ids[place] = ids[place - 1];
      values[place] = value, ids[place] = id;
    };
    for (int64_t id = 0; id < k; ++id) insert(id, id);
    if (wanted && !wanted[row]) continue;
    int64_t at = k;
    for (; at + kLanes <= x.width; at += kLanes)
      for (uint32_t found = Bits(LoadFloats(x[row] + at) > values[k - 1]); found; found &= found - 1)
        if (const int64_t id = at + __builtin_ctz(found); x[row][id] > values[k - 1]) insert(k - 1, id);
    for (; at < x.width; ++at)
      if (x[row][at] > values[k - 1]) insert(k - 1, at);
  }
}

namespace {

// One row's noise, as in sampling/noise.py.
struct Noise {
  float temperature;
  uint32_t first, second;

  template <typename T>
  static T Mix(T x) {
    x = (x ^ x >> 16) * 0x85EBCA6Bu, x = (x ^ x >> 13) * 0xC2B2AE35u;
    return x ^ x >> 16;
  }

  template <typename T>
  T Hashed(T ids) const { return Mix(Mix(Mix(ids) ^ first) + second); }

  float Of(uint32_t id) const {
    return temperature * -std::log(-std::log1p(-std::min((Hashed(id) + 0.5f) * 0x1p-32f, 1 - 0x1p-24f)));
  }

  // For kLanes ids. The noise of a uniform u is under -log(u), and a float's bits are a logarithm that errs low.
  Floats AtMost(int32_t first_id) const {
    const Floats uniform = (AsFloats((Ints)(Hashed((Words)(LaneNumbers() + first_id)) >> 1)) + 0.25f) * 0x1p-31f;
    return temperature * (AsFloats(0x3F800000 - (Ints)uniform) * (0x1p-23f * 0.6932f) + 0x1p-10f);
  }
};

// Returns how many logits it computed, and leaves the row's contenders in `ids`.
int32_t SearchRow(const Pool& pool, const Search& s, int64_t row, std::vector<int32_t>& ids) {
  constexpr int64_t kSpareLeaders = 15;
  const int64_t vocab = s.centres.width, rank = std::clamp<int64_t>(s.ranks[row], 1, vocab);
  const float *centres = s.centres[row], *f = s.factors[row];
  const Noise noise{s.temperatures[row], s.first_salts[row], s.second_salts[row]};
  thread_local std::vector<float> noisy, scores, best;
  if (noise.temperature) {
    noisy.resize(vocab + kLanes);
    for (int64_t at = 0; at < vocab; at += kLanes)
      Store(&noisy[at], LoadFirst(centres + at, std::min<int64_t>(kLanes, vocab - at)) + noise.AtMost(at));
    centres = noisy.data();
  }
  // Scores the `ids`, and returns a level that every contender reaches.
  auto score = [&] {
    std::vector<int32_t> places(rank);
    scores.resize(ids.size()), best.resize(rank);
    ProjectChosen(pool, s.x[row], s.x.width, s.head, ids.data(), ids.size(), scores.data());
    for (size_t i = 0; noise.temperature && i < ids.size(); ++i) scores[i] += noise.Of(ids[i]);
    TopK({scores.data(), 1, int64_t(ids.size())}, nullptr, rank, best.data(), places.data());
    return best.back() - s.margins[row] - 0x1p-18f * std::abs(best.back());
  };
  ids.resize(std::min(rank + kSpareLeaders, vocab)), best.resize(ids.size());
  TopK({centres, 1, vocab}, nullptr, ids.size(), best.data(), ids.data());
  const float floor = score() - 0x1p-20f * std::abs(f[0]);  // Adding the noise has rounded the centres, which lack f0.

  Floats check = Splat(0 * floor);
  ids.clear();
  for (int64_t at = 0; at < vocab; at += kLanes) {
    const int size = std::min<int64_t>(kLanes, vocab - at);
    const Floats error = LoadFirst(s.radii + at, size) * f[1] + LoadFirst(s.slack + at, size) * f[2] + f[3];
    const Floats high = LoadFirst(centres + at, size) + f[0] + error;
    check += 0 * high;
    for (uint32_t bits = Bits(high >= floor) & ((1u << size) - 1); bits; bits &= bits - 1) ids.push_back(at + __builtin_ctz(bits));
  }
  const int64_t computed = ids.size();
  if (Sum(check) != 0 || computed < rank) return ids.clear(), 0;
  const float level = score();
  int64_t kept = 0;
  for (int64_t i = 0; i < computed; ++i)
    if (scores[i] >= level) ids[kept++] = ids[i];
  ids.resize(kept);
  return computed;
}

}  // namespace

void Contenders(const Pool& pool, const Search& search, int64_t slots, int32_t* ids, int32_t* counts, int32_t* computed) {
  thread_local std::vector<int32_t> found;
  std::fill_n(ids, search.x.count * slots, 0);
  for (int64_t row = 0; row < search.x.count; ++row) {
    computed[row] = SearchRow(pool, search, row, found), counts[row] = found.size();
    std::copy_n(found.data(), std::min<int64_t>(found.size(), slots), ids + row * slots);
  }
}

void Totals(Rows x, Terms terms, float* result) {
  // Returns `fold` over a row's vectors, in four chains. The last vector is filled up with `nothing`.
  auto over = [&](const float* row, float nothing, Floats first, auto fold, auto join) {
    Floats chains[4] = {first, first, first, first};
    int64_t at = 0;
    for (; at + 4 * kLanes <= x.width; at += 4 * kLanes)
      UNROLL for (int i = 0; i < 4; ++i) chains[i] = fold(LoadFloats(row + at + i * kLanes), chains[i]);
    for (; at < x.width; at += kLanes) {
      const int count = std::min<int64_t>(x.width - at, kLanes);
      chains[0] = fold(Select(LaneNumbers() < count, LoadFirst(row + at, count), Splat(nothing)), chains[0]);
    }
    Floats all = join(join(chains[0], chains[1]), join(chains[2], chains[3]));
    UNROLL for (int apart = kLanes / 2; apart; apart /= 2) all = join(all, Shuffle(all, LaneNumbers() ^ apart));
    return all[0];
  };
  auto add = [](Floats a, Floats b) { return a + b; };
  auto larger = [](Floats a, Floats b) { return Max(a, b); };
  for (int64_t row = 0; row < x.count; ++row) {
    if (terms == kValues) result[row] = over(x[row], 0, Floats{}, add, add);
    if (terms == kSquares) result[row] = over(x[row], 0, Floats{}, [](Floats a, Floats sum) { return Fma(a, a, sum); }, add);
    if (terms != kExponentials) continue;
    const float peak = over(x[row], -INFINITY, Splat(-INFINITY), larger, larger);
    result[row] = std::log(over(x[row], -INFINITY, Floats{}, [&](Floats a, Floats sum) { return sum + Exp(a - peak); }, add)) + peak;
  }
}
