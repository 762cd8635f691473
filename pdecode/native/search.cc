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

void Contenders(Rows centres, const float* radii, const float* slack, Rows factors, int64_t slots, int32_t* ids,
                int32_t* counts) {
  std::fill_n(ids, centres.count * slots, 0);
  for (int64_t row = 0; row < centres.count; ++row, ids += slots) {
    const float offset = factors[row][0], first = factors[row][1], second = factors[row][2], least = factors[row][3];
    // One sweep: the floor only rises, so what is found under it can be dropped at once.
    std::vector<std::pair<int32_t, float>> found;
    float floor = -INFINITY;
    Floats check = {};
    for (int64_t at = 0; at < centres.width; at += kLanes) {
      const int size = std::min<int64_t>(kLanes, centres.width - at);
      const Floats centre = LoadFirst(centres[row] + at, size) + offset;
      const Floats error = LoadFirst(radii + at, size) * first + LoadFirst(slack + at, size) * second + least;
      const Floats low = centre - error, high = centre + error;
      check += 0 * high;
      for (uint32_t bits = Bits(high >= floor) & ((1u << size) - 1); bits; bits &= bits - 1) {
        const int lane = __builtin_ctz(bits);
        floor = std::max(floor, low[lane]), found.push_back({at + lane, high[lane]});
      }
    }
    int32_t& count = counts[row] = 0;
    if (Sum(check) != 0) continue;
    for (const auto& [id, high] : found)
      if (high >= floor && count++ < slots) ids[count - 1] = id;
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
