// x @ W.T in float32, or as integers.h does it. W is an ordinary row-major [out, in] array, which is never copied or repacked.
//
// Each lane of a sum takes its columns in order, and the lanes are added last. So a row of the result does not depend
// on how many other rows there are, or on how the work is cut up.
#pragma once

#include <algorithm>
#include <vector>

#include "codes.h"
#include "formats.h"
#include "integers.h"
#include "parallel.h"

namespace matmul {

constexpr int kRows = 6;                           // of the largest tile, with a register for each sum
constexpr int64_t kPanel = 32, kStripsPerTask = 11;  // a task's outputs, and its strips of rows
// A panel takes a segment of rows from each of so many distant parts of a matrix. Intel's cores read several such
// streams faster than one.
constexpr int kStreams = kLanes > 8 ? 4 : 1, kSegment = kPanel / kStreams;
constexpr int64_t kLineBytes = 64, kLeadBytes = kStreams > 1 ? 1024 : 6144;
constexpr int64_t kColumns = 768;  // so many of a tile's rows of x stay in the nearest cache
constexpr int64_t kRoundedBytes = 12288;  // and so many of all its rounded rows

// Into how many parts of at most `size` a `count` falls.
constexpr int64_t Parts(int64_t count, int64_t size) { return (count + size - 1) / size; }

// Rows of x, as a kind of matrix reads them: in strips of up to kRows, whose vectors alternate, or else rounded. A
// thread has one input at a time.
class Input {
 public:
  Input(Kind kind, int64_t rows, int64_t width);
  void Set(int64_t row, const float* values) const;
  int64_t FirstRow(int64_t strip) const { return rows * strip / strips; }
  int Rows(int64_t strip) const { return FirstRow(strip + 1) - FirstRow(strip); }
  Floats* Strip(int64_t strip) const { return data_ + FirstRow(strip) * vectors_; }
  RoundedBlock* Rounded() const { return reinterpret_cast<RoundedBlock*>(data_); }  // [width / kBlock, rows]
  const Kind kind;
  const int64_t rows, width, strips;

 private:
  int64_t vectors_;  // of each row
  Floats* data_;
};

// Asks for weights ahead of their use, in the order in which they lie: `pace` bytes for each cache line that is read.
struct Prefetcher {
  const char* ahead;
  int64_t pace, apart;  // from one stream to the next

  INLINE void operator()(int bytes) {
    UNROLL for (int line = 0; line < bytes; line += kStreams * kLineBytes, ahead += pace)
      UNROLL for (int stream = 0; stream < kStreams; ++stream) __builtin_prefetch(ahead + stream * apart);
  }
};

using Sums = Floats[kPanel][kRows];

// Adds the products of `count` spans of kPanel `rows` of weights, from span `first`, to `sums`, or starts them if `fresh`.
template <typename F, int Rows>
void Tiles(const char* const* rows, int64_t first, int64_t count, const Floats* x, bool fresh, Prefetcher& prefetcher, Sums& sums) {
  constexpr int kOuts = Rows <= 2 || kRegisters > 16 ? 4 : 2, kStep = kPanel / kOuts;
  Prefetcher prefetch = prefetcher;
  for (int64_t tile = 0; tile < kStep; ++tile) {
    const int64_t out = kStreams > 1 ? tile : tile * kOuts, step = kStreams > 1 ? kStep : 1;
    Floats held[kOuts][Rows];
    const char* weights[kOuts];
    UNROLL for (int o = 0; o < kOuts; ++o) {
      weights[o] = rows[out + o * step];
      UNROLL for (int n = 0; n < Rows; ++n) held[o][n] = fresh ? Floats{} : sums[out + o * step][n];
    }
    const Floats* values = x;
    for (int64_t span = first; span < first + count; ++span, values += F::kParts * Rows) {
      prefetch(kOuts * F::kSpanBytes);
      UNROLL for (int part = 0; part < F::kParts; ++part) {
        Floats wide[kOuts];
        UNROLL for (int o = 0; o < kOuts; ++o) wide[o] = F::Widen(weights[o] + span * F::kSpanBytes, part);
        UNROLL for (int n = 0; n < Rows; ++n) {
          const Floats value = values[part * Rows + n];
          UNROLL for (int o = 0; o < kOuts; ++o) held[o][n] = F::Accumulate(wide[o], value, held[o][n]);
        }
        if constexpr (Rows > 4) Forget();  // no register is left to keep the words in
      }
    }
    UNROLL for (int o = 0; o < kOuts; ++o) UNROLL for (int n = 0; n < Rows; ++n) sums[out + o * step][n] = held[o][n];
  }
  prefetcher = prefetch;
}

// A row of x goes to every `step`-th vector of `to`.
template <typename F>
void Arrange(const float* values, int64_t width, Floats* to, int step) {
  float rest[F::kSpan] = {};
  for (int64_t at = 0; at < width; at += F::kSpan) {
    const bool whole = at + F::kSpan <= width;
    if (!whole) std::memcpy(rest, values + at, 4 * (width - at));
    Floats vectors[F::kParts];
    F::Arrange(whole ? values + at : rest, vectors);
    UNROLL for (int vector = 0; vector < F::kParts; ++vector, to += step) *to = vectors[vector];
  }
}

// A format, for code that is compiled only once.
struct Routines {
  int span, span_bytes, vectors;
  decltype(&Arrange<Float32>) arrange;
  decltype(&Tiles<Float32, 1>) tiles[kRows];
};

template <typename F, typename Order = F>
constexpr Routines kRoutines = {F::kSpan, F::kSpanBytes, F::kParts, Arrange<Order>,
                                {Tiles<F, 1>, Tiles<F, 2>, Tiles<F, 3>, Tiles<F, 4>, Tiles<F, 5>, Tiles<F, 6>}};
// In the order of `Kind`. The coded kinds take only the arrangement from here, and the rounded ones only their room.
constexpr Routines kKinds[] = {kRoutines<Float32>, kRoutines<Bfloat16>, kRoutines<Bfloat16Pairs>, kRoutines<Int8>,
                               kRoutines<Sketch<8>>, kRoutines<Sketch<4>>,
                               kRoutines<Float32>, kRoutines<Float32>,  kRoutines<Float32>, kRoutines<Float32>,
                               kRoutines<Float32, Bfloat16>, kRoutines<Float32, Bfloat16>};

struct CodedRoutines {
  decltype(&CodedTiles<kCodedInt8, 1, kRows>) tiles[kRows];
};

template <Kind K>
constexpr CodedRoutines kCodedRoutines = {{CodedTiles<K, 1, kRows>, CodedTiles<K, 2, kRows>, CodedTiles<K, 3, kRows>,
                                           CodedTiles<K, 4, kRows>, CodedTiles<K, 5, kRows>, CodedTiles<K, 6, kRows>}};
constexpr CodedRoutines kCoded[] = {kCodedRoutines<kCodedInt8>, kCodedRoutines<kCodedFp8>, kCodedRoutines<kCodedInt4>};

inline Input::Input(Kind kind, int64_t rows, int64_t width)
    : kind(kind), rows(rows), width(width), strips(Parts(rows, kRows)) {
  vectors_ = Parts(width, kKinds[kind].span) * kKinds[kind].vectors;
  thread_local std::vector<Floats> storage;
  if (storage.size() < size_t(rows * vectors_)) storage.resize(rows * vectors_);
  data_ = storage.data();
}

inline void Input::Set(int64_t row, const float* values) const {
  if (RoundsInputs(kind)) return RoundRow(kind, values, width, Rounded() + row, rows);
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

// The products of kPanel rows of weights, whose numbers `row_of` gives, with rows of x.
class Panel {
 public:
  template <typename RowOf>
  Panel(const Matrix& m, const Input& x, RowOf row_of) : f_(kKinds[m.kind]), x_(x), m_(m) {
    int64_t last = 0;
    for (int64_t o = 0; o < kPanel; ++o) {
      const int64_t row = rows_[o] = std::clamp<int64_t>(row_of(o), 0, m.outs - 1);
      w_[o] = m.weights + row * m.row_bytes;
      last = std::max(last, row);
    }
    // A last span may run on into the next row, where x has zeros, unless that row could hold an infinity.
    const bool runs_on = m.kind >= kInt8 && (m.outs - 1 - last) * m.row_bytes >= f_.span_bytes;
    spans_ = (m.row_bytes + runs_on * (f_.span_bytes - 1)) / f_.span_bytes;
  }

  // Writes a strip's rows of kPanel results.
  void Compute(int64_t strip, int64_t columns, Prefetcher prefetcher, float* results) const {
    Sums sums;
    const int rows = x_.Rows(strip);
    const int64_t steps = IsCoded(m_.kind) ? 0 : Parts(x_.width, columns);
    for (int64_t first = 0; !steps && first < x_.width; first += columns)
      kCoded[std::min(m_.kind, kCodedInt4) - kCodedInt8].tiles[rows - 1](
          m_, rows_, kPanel, first, std::min(first + columns, x_.width), x_.Strip(strip), m_.row_bytes, sums);
    for (int64_t step = 0; step < steps; ++step) {
      const int64_t first = spans_ * step / steps, count = spans_ * (step + 1) / steps - first;
      f_.tiles[rows - 1](w_, first, count, x_.Strip(strip) + first * f_.vectors * rows, !step, prefetcher, sums);
    }
    if (steps && spans_ * f_.span < x_.width) AddRest(spans_, strip, sums);
    for (int64_t out = 0; out < kPanel && (m_.kind == kSketchInt8 || m_.kind == kSketchInt4); ++out)
      for (int n = 0; n < rows; ++n) sums[out][n] = AsFloats((Ints)sums[out][n]);
    for (int64_t out = 0; out < kPanel; out += kLanes)
      for (int n = 0; n < rows; ++n) Store(results + n * kPanel + out, SumEach<kRows>(sums[out] + n));
  }

  // Writes kPanel results for so many rounded rows from the `first`.
  template <int Bits>
  __attribute__((noinline)) void ComputeRounded(int64_t first, int64_t count, Prefetcher prefetcher, float* results) const {
    const int64_t groups = std::max<int64_t>(kRoundedBytes / (count * sizeof(RoundedBlock) * Bits / 4) / 8, 1) * 8;
    std::fill_n(results, count * kPanel, 0.0f);
    for (int64_t group = 0; group < m_.groups; group += groups)
      for (int64_t out = 0; out < kPanel; out += kSideBySide * kLanes)
        IntegerTiles<Bits>(m_, rows_ + out, group, std::min(group + groups, m_.groups), x_.Rounded() + first, count, x_.rows,
                           results + out, kPanel, [&](int bytes) { prefetcher(bytes); });
  }

 private:
  // The columns after the last whole span, from a padded copy.
  __attribute__((noinline)) void AddRest(int64_t spans, int64_t strip, Sums& sums) const {
    char bytes[kPanel][8 * kLanes] = {};
    const char* rest[kPanel];
    for (int64_t o = 0; o < kPanel; ++o) {
      std::memcpy(bytes[o], w_[o] + spans * f_.span_bytes, m_.row_bytes - spans * f_.span_bytes);
      rest[o] = bytes[o];
    }
    Prefetcher none{m_.weights};
    const int rows = x_.Rows(strip);
    f_.tiles[rows - 1](rest, 0, 1, x_.Strip(strip) + spans * f_.vectors * rows, false, none, sums);
  }

  const Routines& f_;
  const Input& x_;
  const Matrix& m_;
  const char* w_[kPanel];
  int64_t rows_[kPanel], spans_;
};

// One task's part of a product: a panel, for some strips, which hold the rows from `first` to `last`.
struct Part {
  int64_t panel, first_strip, strips, first, last;
};

class Block : public Part {
 public:
  // With the matrix's scales and bias.
  __attribute__((noinline)) Block(const Part& part, const Matrix& m, const Input& x)
      : Part(part), outs_(m.outs), apart_(Parts(m.outs, kPanel) * kSegment) {
    const Panel rows(m, x, [&](int64_t o) { return Out(o / kSegment) + o % kSegment; });
    // The strips share the prefetching of the next panel, so that memory stays busy during all the arithmetic.
    const int64_t pace = Parts(kLineBytes, strips);
    // A lone strip reads whole rows of weights, and prefetches just ahead, unless it outgrows the nearest cache.
    const bool in_columns = strips > 1 || (x.rows > 3 && x.rows * x.width > 2 * kRows * kColumns);
    const int64_t near = kStreams > 1 ? kLeadBytes << (x.rows > 1) : std::max(kLeadBytes, 4 * m.row_bytes);
    const int64_t lead = in_columns ? kSegment * m.row_bytes : near;
    for (int64_t stream = 0, bytes = m.groups ? ScaleBytes(m) : 0; stream < kStreams; ++stream)
      for (int64_t at = 0; at < kSegment * bytes; at += kLineBytes)
        __builtin_prefetch(static_cast<const char*>(m.scales) + (Out(stream) + kSegment) * bytes + at);
    const Prefetcher next_panel{m.weights + (Out(0) + kSegment) * m.row_bytes, kLineBytes, apart_ * m.row_bytes};
    if (m.kind == kGroupedInt8) rows.ComputeRounded<8>(first, last - first, next_panel, values_);
    if (m.kind == kGroupedInt4) rows.ComputeRounded<4>(first, last - first, next_panel, values_);
    for (int64_t strip = 0; strip < strips && !RoundsInputs(m.kind); ++strip) {
      const char* ahead = m.weights + Out(0) * m.row_bytes + kSegment * m.row_bytes * strip / strips + lead;
      rows.Compute(first_strip + strip, in_columns ? kColumns : x.width, {ahead, pace, apart_ * m.row_bytes},
                   Row(x.FirstRow(first_strip + strip)));
    }
    const float* scales = m.groups ? nullptr : static_cast<const float*>(m.scales);
    if (scales) Each([&](int64_t, int64_t out, float& value) { value *= scales[out]; });
    if (m.bias) Each([&](int64_t, int64_t out, float& value) { value += m.bias[out]; });
  }

  float* Row(int64_t row) { return values_ + (row - first) * kPanel; }

  // Calls `visit(row, output, value)`.
  template <typename Visit>
  INLINE void Each(Visit visit) {
    for (int64_t stream = 0; stream < kStreams; ++stream) {
      const int64_t out = Out(stream), count = std::min<int64_t>(kSegment, outs_ - out);
      for (int64_t row = first; row < last; ++row) {
        float* values = Row(row) + stream * kSegment;
        if (count == kSegment) _Pragma("GCC ivdep") for (int o = 0; o < kSegment; ++o) visit(row, out + o, values[o]);
        else _Pragma("GCC unroll 1") for (int o = 0; o < count; ++o) visit(row, out + o, values[o]);
      }
    }
  }

 private:
  int64_t Out(int64_t stream) const { return stream * apart_ + panel * kSegment; }

  const int64_t outs_, apart_;
  float values_[kStripsPerTask * kRows * kPanel];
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
    const int64_t first = x.strips * part / parts, last = x.strips * (part + 1) / parts;
    Block block({panel, first, last - first, x.FirstRow(first), x.FirstRow(last)}, matrices[index], x);
    finish(index, block);
  });
}

}  // namespace matmul
