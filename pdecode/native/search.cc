// Searches over the vocabulary. Nearly every vector holds nothing of interest, and costs one comparison.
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
