// Block-masked attention in float32, with the contract of pallas_kernels.attention.
//
// Queries that see the same keys go through them together. So rows whose texts begin with the same pages go through
// those as one, and then each through its own.
//
// The keys are cut into blocks by their positions, whether they are stored or new, and taken in the order of those. So
// a query's result is the same bits in any batch, tree or chunk.

#include <algorithm>
#include <cmath>
#include <vector>

#include "narrow.h"
#include "parallel.h"
#include "softmax.h"

namespace attention {

constexpr int kMaxVectors = 2;       // of queries per task: each key that is loaded serves them all
constexpr int kSpan = kMaxVectors * kLanes;
constexpr int64_t kWorthSharing = 64;  // keys

// Up to kSpan queries of one key head that lie side by side and see the same stored text.
struct Unit {
  int64_t first;  // of the batch's tokens times the group of heads
  int lanes;
  const int32_t* table;
  int64_t length;
};

// The running softmax of up to kSpan queries, which it can hand on to another.
template <typename Softmax>
class Lanes {
  static constexpr int N = Softmax::kVectors;

 public:
  Lanes(const Problem& p, int64_t head, const Unit* units, const Unit* end, std::vector<Floats>& storage)
      : p_(p), head_(head) {
    const int64_t group = p.heads / p.kv_heads, dim = p.dim;
    const int64_t vectors = dim * Softmax::kQueries / kLanes;
    storage.resize(2 * vectors + (p.store.precision == kFloat32Precision ? 0 : 2 * kKeys * dim / kLanes));
    std::fill_n(storage.data(), 2 * vectors, Floats{});
    widened_ = reinterpret_cast<float*>(storage.data() + 2 * vectors);
    float* queries = reinterpret_cast<float*>(storage.data());
    softmax.queries = storage.data(), softmax.sums = storage.data() + vectors, softmax.dim = dim, softmax.count = 0;
    softmax.cap = p.cap;
    std::fill_n(softmax.peak, N, Splat(-1e30f));
    std::fill_n(softmax.total, N, Floats{});
    for (const Unit* unit = units; unit < end; ++unit) {
      for (int64_t query = unit->first; query < unit->first + unit->lanes; ++query, ++lanes_) {
        const int i = lanes_;
        token_[i] = query / group;
        offset_[i] = (token_[i] * p.heads + head * group + query % group) * dim;
        horizon_[i / kLanes][i % kLanes] = p.positions[token_[i]] - p.window;
        earliest_ = std::min<int64_t>(earliest_, p.positions[token_[i]] - p.window + 1);
        for (int64_t d = 0; d < dim; ++d) queries[softmax.Index(d, i)] = p.queries[offset_[i] + d];
      }
    }
  }

  // Goes on from where the lanes of `other` stand, from its lane `first`.
  template <typename Other>
  void Resume(Other& other, int first) {
    for (int i = 0, j = first; i < lanes_; ++i, ++j) {
      softmax.peak[i / kLanes][i % kLanes] = other.softmax.peak[j / kLanes][j % kLanes];
      softmax.total[i / kLanes][i % kLanes] = other.softmax.total[j / kLanes][j % kLanes];
      for (int64_t d = 0; d < p_.dim; ++d) Sum(d, i) = other.Sum(d, j);
    }
  }

  // A last block that is not full stays waiting.
  void AddStored(const int32_t* table, int64_t from, int64_t to) {
    const Store& s = p_.store;
    const int64_t dim = p_.dim, bytes = dim * BytesOf(s.precision);
    auto place = [&](int64_t position) {
      const int64_t page = std::clamp<int64_t>(table[position / s.page_size], 0, s.pages - 1);
      return ((page * p_.kv_heads + head_) * s.page_size + position % s.page_size) * bytes;
    };
    if (const int64_t first = std::max(from, earliest_); first < to)  // later blocks are asked for by the one before
      for (int64_t at = place(first), end = at + std::min<int64_t>(to - first, kKeys) * bytes; at < end; at += 64)
        __builtin_prefetch(s.keys + at), __builtin_prefetch(s.values + at);
    for (int64_t position = std::max(from, earliest_); position < to;) {
      const int64_t at = place(position);
      const int64_t end = std::min({to, (position / s.page_size + 1) * s.page_size, (position / kKeys + 1) * kKeys});
      const float *key = reinterpret_cast<const float*>(s.keys + at), *value = reinterpret_cast<const float*>(s.values + at);
      if (s.precision != kFloat32Precision) {
        float* const spare = widened_ + softmax.count * dim;
        Widen(s.precision, s.keys + at, (end - position) * dim, spare), key = spare;
        Widen(s.precision, s.values + at, (end - position) * dim, spare + kKeys * dim), value = spare + kKeys * dim;
      }
      for (block_ = position / kKeys; position < end; ++position, key += dim, value += dim) {
        for (int n = 0; n < N; ++n) softmax.visible[softmax.count][n] = horizon_[n] < int32_t(position);
        softmax.keys[softmax.count] = key, softmax.values[softmax.count++] = value;
      }
      if (position % kKeys) continue;
      const int64_t next = position < to ? place(position) : at;
      softmax.Flush(reinterpret_cast<const float*>(s.keys + next), reinterpret_cast<const float*>(s.values + next));
    }
  }

  // For lanes of one row.
  void AddNew() {
    const int64_t first = token_[0] / p_.tokens * p_.tokens;
    const int32_t* positions = p_.positions + first;
    thread_local std::vector<int32_t> seen;
    seen.clear();
    for (int64_t key = 0; key < p_.tokens; ++key)
      for (int64_t token = token_[lanes_ - 1]; token >= token_[0]; --token)
        if (p_.mask[token * p_.tokens + key]) {
          seen.push_back(key);
          break;
        }
    auto earlier = [&](int32_t a, int32_t b) { return positions[a] < positions[b]; };
    if (!std::is_sorted(seen.begin(), seen.end(), earlier)) std::stable_sort(seen.begin(), seen.end(), earlier);
    for (const int32_t key : seen) {
      if (positions[key] / kKeys != block_ || softmax.count == kMostKeys) Flush();
      block_ = positions[key] / kKeys;
      int32_t allowed[N * kLanes] = {};
      for (int i = 0; i < lanes_; ++i) allowed[i] = -int(p_.mask[token_[i] * p_.tokens + key]);
      std::memcpy(softmax.visible[softmax.count], allowed, sizeof allowed);
      for (int n = 0; n < N; ++n) softmax.visible[softmax.count][n] &= horizon_[n] < positions[key];
      const int64_t at = ((first + key) * p_.kv_heads + head_) * p_.dim;
      softmax.keys[softmax.count] = p_.keys + at, softmax.values[softmax.count++] = p_.values + at;
    }
  }

  void Flush() { softmax.Flush(p_.keys, p_.values); }

  void Write() {
    for (int i = 0; i < lanes_; ++i) {
      float total = softmax.total[i / kLanes][i % kLanes];
      if (p_.sinks) total += std::exp(p_.sinks[offset_[i] / p_.dim % p_.heads] - softmax.peak[i / kLanes][i % kLanes]);
      const float scale = total == 0 ? 0 : 1 / total;
      for (int64_t d = 0; d < p_.dim; ++d) p_.result[offset_[i] + d] = Sum(d, i) * scale;
    }
  }

  float& Sum(int64_t d, int lane) { return reinterpret_cast<float*>(softmax.sums)[softmax.Index(d, lane)]; }
  Softmax softmax;

 private:
  const Problem& p_;
  const int64_t head_;
  int lanes_ = 0;
  int64_t block_ = 0;  // of the keys that wait
  float* widened_;     // a block of a narrow cache
  int64_t token_[N * kLanes], offset_[N * kLanes], earliest_ = INT32_MAX;
  Ints horizon_[N] = {};  // a key at this position or before is out of the window
};

// Units whose first `shared` keys are the same.
struct Bundle {
  const Unit *units, *end;
  int lanes;
  int64_t shared;
};

// Takes a unit through what it does not share with the `common` lanes, among which its own begin at `lane`.
template <typename Softmax, typename Common>
void Finish(const Problem& p, int64_t head, const Unit& unit, Common* common, int lane, int64_t shared) {
  thread_local std::vector<Floats> storage;
  Lanes<Softmax> own(p, head, &unit, &unit + 1, storage);
  if (common) own.Resume(*common, lane);
  own.AddStored(unit.table, shared, unit.length);
  own.AddNew();
  own.Flush();
  own.Write();
}

template <int M>
void AttendBundle(const Problem& p, int64_t head, const Bundle& bundle) {
  using Common = Lanes<Many<M>>;
  auto finish = [&](const Unit& unit, Common* common, int lane, int64_t shared) {
    if (Few::Suits(unit.lanes, p.dim)) Finish<Few>(p, head, unit, common, lane, shared);
    else if (unit.lanes <= kLanes) Finish<Many<1>>(p, head, unit, common, lane, shared);
    else Finish<Many<kMaxVectors>>(p, head, unit, common, lane, shared);
  };
  if (bundle.units + 1 == bundle.end) return finish(*bundle.units, nullptr, 0, 0);
  thread_local std::vector<Floats> storage;
  Common common(p, head, bundle.units, bundle.end, storage);
  common.AddStored(bundle.units->table, 0, bundle.shared);
  common.Flush();
  int lane = 0;
  for (const Unit* unit = bundle.units; unit < bundle.end; lane += unit++->lanes)
    finish(*unit, &common, lane, bundle.shared);
}

// The keys that two units share from the start, in whole pages and whole blocks.
inline int64_t Shared(const Unit& a, const Unit& b, int64_t page_size) {
  const int64_t pages = std::min(a.length, b.length) / page_size;
  return (std::mismatch(a.table, a.table + pages, b.table).first - a.table) * page_size / kKeys * kKeys;
}

// Leaves padding out, and gives it zeros.
inline std::vector<Unit> FindUnits(const Problem& p) {
  const Store& s = p.store;
  const int64_t group = p.heads / p.kv_heads;
  std::vector<Unit> units;
  for (int64_t token = 0; token < p.batch * p.tokens; ++token) {
    if (!std::memchr(p.mask + token * p.tokens, true, p.tokens)) {
      std::fill_n(p.result + token * p.heads * p.dim, p.heads * p.dim, 0.0f);
      continue;
    }
    const int64_t run = token / (p.tokens / s.runs);
    const int64_t length = s.table ? std::clamp<int64_t>(s.lengths[run], 0, s.width * s.page_size) : 0;
    const int32_t* table = s.table + run * s.width;
    bool joins = token % p.tokens && !units.empty() && units.back().first + units.back().lanes == token * group &&
                 units.back().length == length &&
                 std::equal(table, table + (length + s.page_size - 1) / s.page_size, units.back().table);
    for (int64_t query = token * group; query < (token + 1) * group; ++query, joins = true) {
      if (joins && units.back().lanes < kSpan) ++units.back().lanes;
      else units.push_back({query, 1, table, length});
    }
  }
  return units;
}

void Attend(const Pool& pool, const Problem& p) {
  const int64_t page_size = p.store.page_size;
  std::vector<Unit> units = FindUnits(p);
  std::stable_sort(units.begin(), units.end(), [&](const Unit& a, const Unit& b) {
    return std::lexicographical_compare(a.table, a.table + a.length / page_size, b.table, b.table + b.length / page_size);
  });
  std::vector<Bundle> bundles;
  for (const Unit& unit : units) {
    if (!bundles.empty() && bundles.back().lanes + unit.lanes <= kSpan) {
      Bundle& last = bundles.back();
      const int64_t shared = std::min(last.shared, Shared(*last.units, unit, page_size));
      if (shared >= kWorthSharing && (last.end - last.units == 1 || 2 * shared > last.shared)) {
        last = {last.units, &unit + 1, last.lanes + unit.lanes, shared};
        continue;
      }
    }
    bundles.push_back({&unit, &unit + 1, unit.lanes, unit.length});
  }
  Team::Run(pool, bundles.size() * p.kv_heads, [&](int64_t task) {
    const Bundle& bundle = bundles[task % bundles.size()];
    (bundle.lanes > kLanes ? AttendBundle<kMaxVectors> : AttendBundle<1>)(p, task / bundles.size(), bundle);
  });
}

}  // namespace attention
