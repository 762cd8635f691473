// The gated delta rule for a tree, as models/delta_rule.py gives it: the system is solved a token at a time.
#include <algorithm>
#include <cmath>
#include <numeric>
#include <vector>

#include "parallel.h"
#include "simd.h"

namespace delta {
namespace {

float Dot(const float* a, const float* b, int64_t size) {
  Floats sums = {};
  for (int64_t at = 0; at < size; at += kLanes) {
    const int count = std::min<int64_t>(size - at, kLanes);
    sums += LoadFirst(a + at, count) * LoadFirst(b + at, count);
  }
  return Sum(sums);
}

INLINE void AddScaled(float* __restrict to, float factor, const float* __restrict values, int64_t size) {
  for (int64_t at = 0; at < size; ++at) to[at] += factor * values[at];
}

}  // namespace

void Run(const Pool& pool, const Layout& s, const float* matrices, const Pass& p) {
  std::vector<int64_t> depths(s.batch * s.tokens), order(depths.size());
  for (size_t token = 0; token < depths.size(); ++token) depths[token] = std::count(p.mask + token * s.tokens, p.mask + (token + 1) * s.tokens, true);
  std::iota(order.begin(), order.end(), 0);
  for (auto row = order.begin(); row < order.end(); row += s.tokens)
    std::stable_sort(row, row + s.tokens, [&](int64_t a, int64_t b) { return depths[a] < depths[b]; });
  Team::Run(pool, s.batch * s.heads, [&](int64_t task) {
    const int64_t first = task / s.heads * s.tokens, head = task % s.heads;
    auto key = [&](const float* all, int64_t token) { return all + (token * s.heads + head) / s.group * s.keys; };
    std::vector<float> totals(s.tokens);
    for (int64_t turn = first; turn < first + s.tokens; ++turn) {
      const int64_t token = order[turn], at = token * s.heads + head, text = s.texts[token];
      float *result = p.results + at * s.values, *update = p.updates + at * s.values;
      std::fill_n(result, s.values, 0.0f), std::fill_n(update, s.values, 0.0f);
      if (!depths[token]) continue;
      const bool* sees = p.mask + token * s.tokens;
      const float *query = key(p.queries, token), *own = key(p.keys, token);
      float& total = totals[token - first];
      for (int64_t j = 0; j < s.tokens; ++j) total += sees[j] ? p.decays[(first + j) * s.heads + head] : 0;
      auto recall = [&](float of_key, float of_query, const float* values) {
        AddScaled(update, of_key, values, s.values), AddScaled(result, of_query, values, s.values);
      };
      const float *matrix = matrices + s.Matrix(text, head), left = std::exp(total);
      for (int64_t d = 0; s.starts[text] > 0 && d < s.keys; ++d) recall(left * own[d], left * query[d], matrix + d * s.values);
      for (int64_t j = 0; j < s.tokens; ++j) {
        if (!sees[j] || depths[first + j] >= depths[token]) continue;
        const float *earlier = key(p.keys, first + j), between = std::exp(total - totals[j]);
        recall(between * Dot(own, earlier, s.keys), between * Dot(query, earlier, s.keys), p.updates + ((first + j) * s.heads + head) * s.values);
      }
      for (int64_t v = 0; v < s.values; ++v) update[v] = p.strengths[at] * (p.values[at * s.values + v] - update[v]);
      AddScaled(result, Dot(query, own, s.keys), update, s.values);
    }
  });
}

void Commit(const Pool& pool, const Layout& s, int64_t layers, float* matrices, const Steps& steps) {
  const int64_t all = s.batch * s.tokens;
  std::vector<int64_t> kept;
  for (int64_t token = 0; token < all; ++token)
    if (steps.offsets[token] < steps.counts[s.texts[token]]) kept.push_back(token);
  auto place = [&](int64_t token) { return std::pair(s.texts[token], steps.offsets[token]); };
  std::sort(kept.begin(), kept.end(), [&](int64_t a, int64_t b) { return place(a) < place(b); });
  Team::Run(pool, layers * s.heads, [&](int64_t task) {
    const int64_t layer = task / s.heads, head = task % s.heads;
    std::vector<float> left(kept.size());  // of each token's update, once those that follow it have decayed it
    for (size_t begin = 0, end; begin < kept.size(); begin = end) {
      const int64_t text = s.texts[kept[begin]];
      for (end = begin; end < kept.size() && s.texts[kept[end]] == text;) ++end;
      auto at = [&](size_t index) { return (layer * all + kept[index]) * s.heads + head; };
      float total = 0;
      for (size_t index = end; index-- > begin; total += steps.decays[at(index)]) left[index] = std::exp(total);
      float *row = matrices + layer * s.LayerSize() + s.Matrix(text, head), decay = std::exp(total);
      if (!s.starts[text]) std::fill_n(row, s.keys * s.values, 0.0f);
      for (int64_t d = 0; d < s.keys; ++d, row += s.values) {
        for (int64_t v = 0; v < s.values; ++v) row[v] *= decay;
        for (size_t index = begin; index < end; ++index)
          AddScaled(row, left[index] * steps.keys[at(index) / s.group * s.keys + d], steps.updates + at(index) * s.values, s.values);
      }
    }
  });
}

}  // namespace delta
