// x @ W.T in float32. W is an ordinary row-major [out, in] array, which is never copied or repacked.
//
// Each lane of a sum takes its columns in order, and the lanes are added last. So a row of the result does not depend
// on how many other rows there are, or on how the work is cut up.
#pragma once

#include <algorithm>
#include <vector>

#include "formats.h"
#include "parallel.h"

namespace matmul {

constexpr int kRows = 6;                           // of the largest tile, with a register for each sum
constexpr int64_t kPanel = 32, kStripsPerTask = 11;  // a task's outputs, and its strips of rows
constexpr int64_t kLineBytes = 64, kLeadBytes = 6144;
constexpr int64_t kColumns = 768;  // so many of a tile's rows of x stay in the nearest cache

// Into how many parts of at most `size` a `count` falls.
constexpr int64_t Parts(int64_t count, int64_t size) { return (count + size - 1) / size; }

// Rows of x, as a kind of matrix reads them: in strips of up to kRows, whose vectors alternate. A thread has one
// input at a time.
class Input {
 public:
  Input(Kind kind, int64_t rows, int64_t width);
  void Set(int64_t row, const float* values) const;
  int64_t FirstRow(int64_t strip) const { return rows * strip / strips; }
  int Rows(int64_t strip) const { return FirstRow(strip + 1) - FirstRow(strip); }
  Floats* Strip(int64_t strip) const { return data_ + FirstRow(strip) * vectors_; }
  const Kind kind;
  const int64_t rows, width, strips;

 private:
  int64_t vectors_;  // of each row
  Floats* data_;
};

// The stretch of some rows of weights that a tile goes through.
struct Stretch {
  const char* weights[kPanel];
  const uint16_t* scales[kPanel];
  int64_t outs;
};

// Asks for weights ahead of their use, in the order in which they lie: `pace` bytes for each cache line that is read.
struct Prefetcher {
  const char* ahead;
  int64_t pace;
};

using Sums = Floats[kPanel][kRows];

// Adds the products of `count` spans, from span `first` of the weights, to `sums`, or starts them if `fresh`.
template <typename F, int Rows>
void Tiles(const Stretch& w, int64_t first, int64_t count, const Floats* x, bool fresh, Prefetcher& prefetcher,
           Sums& sums) {
  constexpr int kOuts = Rows <= 2 || kLanes > 8 ? 4 : 2;
  const char* ahead = prefetcher.ahead;
  const int64_t pace = prefetcher.pace;
  for (int64_t out = 0; out < w.outs; out += kOuts) {
    Floats held[kOuts][Rows], (*const kept)[kRows] = sums + out;
    const char* weights[kOuts];
    const uint16_t* scales[kOuts];
    UNROLL for (int o = 0; o < kOuts; ++o) {
      weights[o] = w.weights[out + o], scales[o] = w.scales[out + o];
      UNROLL for (int n = 0; n < Rows; ++n) (F::kGroup ? kept[o][n] : held[o][n]) = fresh ? Floats{} : kept[o][n];
    }
    const Floats* values = x;
    for (int64_t span = first; span < first + count; ++span, values += F::kVectors * Rows) {
      UNROLL for (int line = 0; line < kOuts * F::kSpanBytes; line += kLineBytes, ahead += pace) __builtin_prefetch(ahead);
      if constexpr (F::kVectors > F::kParts)
        UNROLL for (int o = 0; o < kOuts; ++o) UNROLL for (int n = 0; n < Rows; ++n) held[o][n] = values[F::kParts * Rows + n];
      UNROLL for (int part = 0; part < F::kParts; ++part) {
        const bool starts = F::kGroup && F::kVectors == F::kParts && !part;
        Floats wide[kOuts];
        UNROLL for (int o = 0; o < kOuts; ++o) wide[o] = F::Widen(weights[o] + span * F::kSpanBytes, part);
        UNROLL for (int n = 0; n < Rows; ++n) {
          const Floats value = values[part * Rows + n];
          UNROLL for (int o = 0; o < kOuts; ++o) held[o][n] = starts ? wide[o] * value : MultiplyAdd(wide[o], value, held[o][n]);
        }
        if constexpr (Rows > 4) Forget();  // no register is left to keep the words in
      }
      if constexpr (F::kGroup) {
        UNROLL for (int o = 0; o < kOuts; ++o) {
          const Floats scale = F::Scales(scales[o] + span * (F::kSpan / F::kGroup));
          UNROLL for (int n = 0; n < Rows; ++n) kept[o][n] = MultiplyAdd(held[o][n], scale, kept[o][n]);
        }
        Forget();
      }
    }
    if constexpr (!F::kGroup) UNROLL for (int o = 0; o < kOuts; ++o) UNROLL for (int n = 0; n < Rows; ++n) kept[o][n] = held[o][n];
  }
  prefetcher.ahead = ahead;
}

// A row of x goes to every `step`-th vector of `to`.
template <typename F>
void Arrange(const float* values, int64_t width, Floats* to, int step) {
  float rest[F::kSpan] = {};
  for (int64_t at = 0; at < width; at += F::kSpan) {
    const bool whole = at + F::kSpan <= width;
    if (!whole) std::memcpy(rest, values + at, 4 * (width - at));
    Floats vectors[F::kVectors];
    F::Arrange(whole ? values + at : rest, vectors);
    UNROLL for (int vector = 0; vector < F::kVectors; ++vector, to += step) *to = vectors[vector];
  }
}

// A format, for code that is compiled only once.
struct Routines {
  int span, span_bytes, group, vectors;
  decltype(&Arrange<Float32>) arrange;
  decltype(&Tiles<Float32, 1>) tiles[kRows];
};

template <typename F>
constexpr Routines kRoutines = {F::kSpan, F::kSpanBytes, F::kGroup, F::kVectors, Arrange<F>,
                                {Tiles<F, 1>, Tiles<F, 2>, Tiles<F, 3>, Tiles<F, 4>, Tiles<F, 5>, Tiles<F, 6>}};
// In the order of `Kind`.
constexpr Routines kKinds[] = {kRoutines<Float32>, kRoutines<Bfloat16>,    kRoutines<Int8>,
                               kRoutines<Int4>,    kRoutines<GroupedInt8>, kRoutines<GroupedInt4>};

inline Input::Input(Kind kind, int64_t rows, int64_t width)
    : kind(kind), rows(rows), width(width), strips(Parts(rows, kRows)) {
  vectors_ = Parts(width, kKinds[kind].span) * kKinds[kind].vectors;
  thread_local std::vector<Floats> storage;
  if (storage.size() < size_t(rows * vectors_)) storage.resize(rows * vectors_);
  data_ = storage.data();
}

inline void Input::Set(int64_t row, const float* values) const {
  const int64_t strip = ((row + 1) * strips - 1) / rows;
  kKinds[kind].arrange(values, width, Strip(strip) + row - FirstRow(strip), Rows(strip));
}

// An input whose rows come from `values_of(row, spare)`, which may use the `width` floats of `spare`.
template <typename ValuesOf>
Input Gather(const Pool& pool, Kind kind, int64_t rows, int64_t width, ValuesOf values_of) {
  const Input x(kind, rows, width);
  Team::Run(pool, x.strips, [&](int64_t strip) {
    thread_local std::vector<float> spare;
    spare.resize(width);
    for (int64_t row = x.FirstRow(strip); row < x.FirstRow(strip + 1); ++row) x.Set(row, values_of(row, spare.data()));
  });
  return x;
}

// The products of up to kPanel rows of weights, whose numbers `row_of` gives, with rows of x.
class Panel {
 public:
  template <typename RowOf>
  Panel(const Matrix& m, const Input& x, int64_t outs, RowOf row_of) : f_(kKinds[m.kind]), x_(x), m_(m) {
    const int64_t groups = f_.group ? x.width / f_.group : 0;
    w_.outs = outs;
    for (int64_t o = 0; o < kPanel; ++o) {
      const int64_t row = row_of(std::min(o, outs - 1));
      w_.weights[o] = m.weights + row * m.row_bytes;
      w_.scales[o] = static_cast<const uint16_t*>(m.scales) + row * groups;
    }
  }

  // Writes a strip's rows of kPanel results, of which those past `outs` mean nothing.
  void Compute(int64_t strip, int64_t columns, Prefetcher prefetcher, float* results) const {
    Sums sums;
    const int rows = x_.Rows(strip);
    const int64_t spans = m_.row_bytes / f_.span_bytes, steps = Parts(x_.width, columns);
    for (int64_t step = 0; step < steps; ++step) {
      const int64_t first = spans * step / steps, count = spans * (step + 1) / steps - first;
      f_.tiles[rows - 1](w_, first, count, x_.Strip(strip) + first * f_.vectors * rows, !step, prefetcher, sums);
    }
    if (spans * f_.span < x_.width) AddRest(spans, strip, sums);
    std::memset(sums + w_.outs, 0, (kPanel - w_.outs) * sizeof *sums);
    for (int64_t out = 0; out < w_.outs; out += kLanes)
      for (int n = 0; n < rows; ++n) Store(results + n * kPanel + out, SumEach<kRows>(sums[out] + n));
  }

 private:
  // The columns after the last whole span, from a padded copy.
  __attribute__((noinline)) void AddRest(int64_t spans, int64_t strip, Sums& sums) const {
    char bytes[kPanel][8 * kLanes] = {};
    uint16_t scales[kPanel][4] = {};
    Stretch rest = w_;
    for (int64_t o = 0; o < kPanel; ++o) {
      std::memcpy(bytes[o], w_.weights[o] + spans * f_.span_bytes, m_.row_bytes - spans * f_.span_bytes);
      if (f_.group) std::copy(w_.scales[o] + spans * f_.span / f_.group, w_.scales[o] + x_.width / f_.group, scales[o]);
      rest.weights[o] = bytes[o], rest.scales[o] = scales[o];
    }
    Prefetcher none{m_.weights, 0};
    const int rows = x_.Rows(strip);
    f_.tiles[rows - 1](rest, 0, 1, x_.Strip(strip) + spans * f_.vectors * rows, false, none, sums);
  }

  const Routines& f_;
  const Input& x_;
  const Matrix& m_;
  Stretch w_;
};

// One task's part of a product: its outputs from `out`, for some strips, which hold the rows from `first` to `last`.
struct Part {
  int64_t out, outs, first_strip, strips, first, last;
};

struct Block : Part {
  float values[kStripsPerTask * kRows * kPanel];

  float* Row(int64_t row) { return values + (row - first) * kPanel; }

  // With the matrix's scales and bias.
  __attribute__((noinline)) Block(const Part& part, const Matrix& m, const Input& x) : Part(part) {
    const Panel panel(m, x, outs, [&](int64_t o) { return out + o; });
    // The strips share the prefetching of the next panel, so that memory stays busy during all the arithmetic.
    const int64_t pace = Parts(kLineBytes, strips);
    const int64_t lead = strips > 1 ? kPanel * m.row_bytes : std::max(kLeadBytes, 4 * m.row_bytes);
    if (const int group = kKinds[m.kind].group) {
      const char* scales = static_cast<const char*>(m.scales) + 2 * (out + kPanel) * (x.width / group);
      for (int64_t at = 0; at < 2 * kPanel * (x.width / group); at += kLineBytes) __builtin_prefetch(scales + at);
    }
    for (int64_t strip = 0; strip < strips; ++strip) {
      const Prefetcher prefetcher{m.weights + (out + kPanel * strip / strips) * m.row_bytes + lead, pace};
      panel.Compute(first_strip + strip, strips > 1 ? kColumns : x.width, prefetcher, Row(x.FirstRow(first_strip + strip)));
    }
    const float* scales = kKinds[m.kind].group ? nullptr : static_cast<const float*>(m.scales);
    for (int64_t row = first; row < last; ++row) {
      if (scales) for (int64_t o = 0; o < outs; ++o) Row(row)[o] *= scales[out + o];
      if (m.bias) for (int64_t o = 0; o < outs; ++o) Row(row)[o] += m.bias[out + o];
    }
  }
};

// Calls `finish(index of the matrix, block)` for each block of x times some matrices of one kind, as one parallel job.
template <typename Finish>
void Multiply(const Pool& pool, const Input& x, const Matrix* matrices, int count, Finish finish) {
  auto panels_of = [&](int index) { return Parts(matrices[index].outs, kPanel); };
  int64_t panels = 0;
  for (int index = 0; index < count; ++index) panels += panels_of(index);
  const int64_t parts = Parts(x.strips, kStripsPerTask);
  Team::Run(pool, panels * parts, [&](int64_t task) {
    int64_t panel = task % panels, part = task / panels;
    int index = 0;
    for (; panel >= panels_of(index); ++index) panel -= panels_of(index);
    const int64_t out = panel * kPanel, first = x.strips * part / parts, last = x.strips * (part + 1) / parts;
    const int64_t outs = std::min(kPanel, matrices[index].outs - out);
    Block block({out, outs, first, last - first, x.FirstRow(first), x.FirstRow(last)}, matrices[index], x);
    finish(index, block);
  });
}

}  // namespace matmul
