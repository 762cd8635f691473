// Products with weights: by themselves, and as the two halves of a layer with all that lies between them.
//
// XLA takes a few microseconds for each small operation, in which no weights are read. A half is therefore one call.
#include <cmath>

#include "lora.h"
#include "matmul.h"
#include "narrow.h"

using matmul::Block;
using matmul::Gather;
using matmul::Input;
using matmul::kPanel;
using matmul::Multiply;

namespace {

template <typename Wanted>
std::vector<int64_t> Places(int64_t count, Wanted wanted) {
  std::vector<int64_t> places;
  for (int64_t row = 0; row < count; ++row)
    if (wanted(row)) places.push_back(row);
  return places;
}

bool AllZero(const float* x, int64_t width) {
  if (x[0] != 0) return false;
  uint32_t bits = 0, word;
  for (int64_t at = 0; at < width; ++at) std::memcpy(&word, x + at, 4), bits |= word;
  return !(bits << 1);
}

// A long row is cleared without being read into the caches.
void Clear(float* row, int64_t size) {
  if (size < 8192 || size % 4 || reinterpret_cast<uintptr_t>(row) % 16) std::fill_n(row, size, 0.0f);
  else StreamZeros(row, size);
}

// The input's rows belong in these `places` among `rows` rows. The others get zeros.
void Scatter(const Pool& pool, const Input& x, const std::vector<int64_t>& places, int64_t rows, const Matrix* matrices,
             float* const* results, int count, const float* units = nullptr) {
  for (int64_t row = 0, next = 0; row < rows; ++row) {
    if (next < x.rows && places[next] == row) ++next;
    else for (int i = 0; i < count; ++i) Clear(results[i] + row * matrices[i].outs, matrices[i].outs);
  }
  Multiply(pool, x, matrices, count, [&](int i, Block& block) {
    block.Each([&](int64_t row, int64_t out, float value) {
      results[i][places[row] * matrices[i].outs + out] = value * (units ? units[places[row]] : 1);
    });
  });
}

}  // namespace

bool HasPairProducts() {
#ifdef __AVX512VNNI__
  return FastPairs();
#else
  return false;
#endif
}

void Project(const Pool& pool, Rows x, const Matrix* matrices, float* const* results, int count, const float* units) {
  const auto places = Places(x.count, [&](int64_t row) { return !AllZero(x[row], x.width); });
  const Input input = Gather(pool, matrices->kind, places.size(), x.width, [&](int64_t row, float*) { return x[places[row]]; });
  Scatter(pool, input, places, x.count, matrices, results, count, units);
}

void ProjectChosen(const Pool& pool, const float* x, int64_t width, const Matrix& m, const int32_t* ids, int64_t count, float* result) {
  const Input input(m.kind, 1, width);
  input.Set(0, x);
  Team::Run(pool, matmul::Parts(count, kPanel), [&](int64_t panel) {
    const int64_t first = panel * kPanel, outs = std::min(kPanel, count - first);
    for (int64_t i = first; i < first + outs; ++i)  // The processor cannot foresee these rows.
      for (int64_t at = 0; at < m.row_bytes; at += matmul::kLineBytes) __builtin_prefetch(m.weights + ids[i] * m.row_bytes + at);
    float sums[kPanel];
    matmul::Panel(m, input, [&](int64_t o) { return ids[first + std::min(o, outs - 1)]; }).Compute(0, width, {m.weights}, sums);
    std::copy_n(sums, outs, result + first);
  });
}

namespace layer {
namespace {

float* Normalise(const Norm& norm, const float* x, int64_t size, float* to) {
  Floats squares = {};
  int64_t at = 0;
  for (; at + kLanes <= size; at += kLanes) squares += LoadFloats(x + at) * LoadFloats(x + at);
  float sum = Sum(squares);
  for (; at < size; ++at) sum += x[at] * x[at];
  const float factor = 1 / std::sqrt(sum / size + norm.epsilon), offset = norm.offset;
  for (at = 0; at < size; ++at) to[at] = x[at] * factor * (norm.weight[at] + offset);
  return to;
}

INLINE Floats Gate(const Gating& g, Floats gate, Floats up) {
  const Floats limit = Splat(g.limit);
  gate = Select(gate > limit, limit, gate), up = Select(up > limit, limit, Select(up < -limit, -limit, up));
  const Floats x = gate * (g.slope + g.cubic * gate * gate), small = Exp(Select(x < 0, x, -x));
  return gate * Select(x < 0, small, Splat(1)) / (1 + small) * (up + g.offset);
}

using Additions = std::vector<float>;  // [real rows, outs]

// A half of a layer reads the stream's real rows, normed, and adds a product to them.
class Half {
 public:
  Half(const Pool& pool, const Stream& s)
      : places(Places(s.x.count, [&](int64_t row) { return s.real[row]; })), pool_(pool), s_(s) {}

  Input Read(Kind kind) const {
    return Gather(pool_, kind, places.size(), s_.x.width, [&](int64_t row, float* spare) { return Normed(places[row], spare); });
  }

  // What each of the first `count` LoRAs adds to its product with the normed stream; none without LoRAs.
  std::vector<Additions> Adapt(int count) const {
    return Through(0, count, s_.x.width, [&](int64_t row, float* to) { Normed(row, to); });
  }

  void AddTo(float* values, const Additions& additions, float scale = 1) const {
    for (size_t row = 0, outs = additions.size() / std::max<size_t>(places.size(), 1); row < places.size(); ++row)
      for (size_t out = 0; out < outs; ++out) values[places[row] * outs + out] += scale * additions[row * outs + out];
  }

  // Adds the product with the half's last matrix, which has this `index`.
  void Add(float* values, int64_t width, const Matrix& m, int index) const {
    const Rows inner{values, s_.x.count, width};
    for (int64_t row : places) RoundTo(s_.operands, values + row * width, width);
    for (int64_t row = 0; row < s_.x.count; ++row)
      if (!s_.real[row]) std::copy_n(s_.x[row], m.outs, s_.result + row * m.outs);
    const Input x = Gather(pool_, m.kind, places.size(), inner.width, [&](int64_t row, float*) { return inner[places[row]]; });
    Multiply(pool_, x, &m, 1, [&](int, Block& block) {
      block.Each([&](int64_t row, int64_t out, float value) {
        s_.result[places[row] * m.outs + out] = s_.x[places[row]][out] + s_.scale * value;
      });
    });
    auto copy = [&](int64_t row, float* to) { std::copy_n(inner[row], width, to); };
    for (const Additions& additions : Through(index, 1, width, copy)) AddTo(s_.result, additions, s_.scale);
  }

  const std::vector<int64_t> places;

 private:
  float* Normed(int64_t row, float* to) const {
    RoundTo(s_.operands, Normalise(s_.norm, s_.x[row], s_.x.width, to), s_.x.width);
    return to;
  }

  // Runs the real rows, which `fetch` writes, through so many of the LoRAs, from the `first`.
  std::vector<Additions> Through(int first, int count, int64_t width, const std::function<void(int64_t, float*)>& fetch) const {
    if (s_.loras.each.empty()) return {};
    std::vector<Additions> all(count);
    std::vector<float*> results;
    std::vector<int32_t> slots;
    for (int64_t row : places) slots.push_back(s_.loras.slots[row]);
    for (int i = 0; i < count; ++i) all[i].resize(places.size() * s_.loras.each[first + i].Outs()), results.push_back(all[i].data());
    lora::Run(pool_, {&s_.loras.each[first], count, s_.loras.operands, width, results.data()}, slots,
              [&](int64_t row, float* to) { fetch(places[row], to); });
    return all;
  }

  const Pool& pool_;
  const Stream& s_;
};

float* Scratch(int64_t size) {
  thread_local std::vector<float> storage;
  if (storage.size() < size_t(size)) storage.resize(size);
  return storage.data();
}

// Calls `keep(row, output, value)` for gate(x) and up(x) under the gating, after `adjust(gates, ups)`.
template <typename Adjust, typename Keep>
void Gated(const Pool& pool, const Input& x, const Matrix& gate, const Matrix& up, Gating gating, Adjust adjust, Keep keep) {
  Multiply(pool, x, &gate, 1, [&](int, Block& gates) {
    Block ups(gates, up, x);
    adjust(gates, ups);
    for (int64_t row = ups.first; row < ups.last; ++row)
      for (int64_t o = 0; o < kPanel; o += kLanes)
        Store(ups.Row(row) + o, Gate(gating, LoadFloats(gates.Row(row) + o), LoadFloats(ups.Row(row) + o)));
    ups.Each(keep);
  });
}

// The `index`th piece of so many `outs`.
Matrix Piece(Matrix m, int64_t index, int64_t outs) {
  const int64_t first = index * outs;
  m.weights += first * m.row_bytes, m.outs = outs;
  if (m.scales) m.scales = static_cast<const char*>(m.scales) + first * matmul::ScaleBytes(m);
  if (m.zeros) m.zeros += first * m.groups;
  if (m.bias) m.bias += first;
  return m;
}

// Norms, scales and rotates some heads of one token.
void Turn(const Mixer& m, int64_t token, const Norm& norm, float scale, float* x, int64_t heads, int64_t dim) {
  const int64_t half = m.pairs;
  for (; heads--; x += dim) {
    if (norm.weight) Normalise(norm, x, dim, x);
    for (int64_t d = 0; d < dim; ++d) x[d] *= scale;
    if (!m.cos) continue;
    const float *cos = m.cos + token * half, *sin = m.sin + token * half;
    for (int64_t d = 0; d < half; ++d) {
      const float first = x[d], second = x[half + d];
      x[d] = first * cos[d] - second * sin[d], x[half + d] = second * cos[d] + first * sin[d];
    }
  }
}

}  // namespace

void Adapt(const Pool& pool, Rows x, const Loras& loras, float* const* results) {
  for (size_t i = 0; i < loras.each.size(); ++i) std::fill_n(results[i], x.count * loras.each[i].Outs(), 0.0f);
  lora::Run(pool, {loras.each.data(), int(loras.each.size()), loras.operands, x.width, results},
            {loras.slots, loras.slots + x.count}, [&](int64_t row, float* to) { std::copy_n(x[row], x.width, to); });
}

void Mix(const Pool& pool, const Stream& stream, const Mixer& m, attention::Problem p) {
  const Half half(pool, stream);
  const int64_t rows = stream.x.count, wide = p.heads * p.dim, narrow = p.kv_heads * p.dim;
  float* const results[] = {Scratch(2 * rows * wide), m.keys, m.values};
  const std::vector<Additions> additions = half.Adapt(3);
  const Input x = half.Read(m.inputs->kind);
  Scatter(pool, x, half.places, rows, m.inputs, results, 3);
  for (size_t i = 0; i < additions.size(); ++i) half.AddTo(results[i], additions[i]);
  Team::Run(pool, x.strips, [&](int64_t strip) {
    for (int64_t row = x.FirstRow(strip); row < x.FirstRow(strip + 1); ++row) {
      const int64_t token = half.places[row];
      float *keys = m.keys + token * narrow, *values = m.values + token * narrow;
      Turn(m, token, m.query_norm, m.query_scale * (m.cos ? m.growth[token] : 1), *results + token * wide, p.heads, p.dim);
      Turn(m, token, m.key_norm, 1, keys, p.kv_heads, p.dim);
      RoundTo(stream.operands, *results + token * wide, wide);
      for (float* own : {keys, values}) RoundTo(stream.operands, own, narrow), RoundTo(m.cached, own, narrow);
      for (int64_t d = 0; d < narrow; ++d) {  // as in Attention.attend
        const float zero = 0 * values[d];
        keys[d] += zero, values[d] = zero == 0 ? values[d] : 0;
      }
    }
  });
  p.queries = *results, p.keys = m.keys, p.values = m.values, p.result = *results + rows * wide;
  attention::Attend(pool, p);
  half.Add(p.result, wide, m.output, 3);
}

void FeedForward(const Pool& pool, const Stream& stream, const Matrix& gate, const Matrix& up, const Matrix& down) {
  const Half half(pool, stream);
  float* const inner = Scratch(stream.x.count * up.outs);
  const std::vector<Additions> additions = half.Adapt(2);
  const Input x = half.Read(gate.kind);
  auto adapt = [&](Block& gates, Block& ups) {
    for (size_t i = 0; i < additions.size(); ++i)
      (i ? ups : gates).Each([&](int64_t row, int64_t out, float& value) { value += additions[i][row * up.outs + out]; });
  };
  Gated(pool, x, gate, up, {}, adapt, [&](int64_t row, int64_t out, float value) { inner[half.places[row] * up.outs + out] = value; });
  half.Add(inner, up.outs, down, 2);
}

// A row's experts are added in the order of their numbers, so its result does not depend on the other rows.
void Experts(const Pool& pool, Rows x, const int32_t* ids, Rows shares, const Matrix& gate, const Matrix& up,
             const Matrix& down, Gating gating, float* result) {
  const int64_t count = down.outs / x.width, size = up.outs / count, chosen = shares.width;
  std::vector<std::vector<int64_t>> choices(count);
  for (int64_t at = 0; at < x.count * chosen; ++at)
    if (ids[at] >= 0 && ids[at] < count) choices[ids[at]].push_back(at);
  std::fill_n(result, x.count * x.width, 0.0f);
  for (int64_t expert = 0; expert < count; ++expert) {
    const std::vector<int64_t>& own = choices[expert];
    if (own.empty()) continue;
    float* const inner = Scratch(own.size() * size);
    const Input outer = Gather(pool, gate.kind, own.size(), x.width, [&](int64_t row, float*) { return x[own[row] / chosen]; });
    Gated(pool, outer, Piece(gate, expert, size), Piece(up, expert, size), gating, [](Block&, Block&) {},
          [&](int64_t row, int64_t out, float value) { inner[row * size + out] = value; });
    const Input gated = Gather(pool, down.kind, own.size(), size, [&](int64_t row, float*) { return inner + row * size; });
    const Matrix back = Piece(down, expert, x.width);
    Multiply(pool, gated, &back, 1, [&](int, Block& block) {
      block.Each([&](int64_t row, int64_t out, float value) { result[own[row] / chosen * x.width + out] += shares.values[own[row]] * value; });
    });
  }
}

}  // namespace layer
