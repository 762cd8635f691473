// x @ W.T in float32 for few rows of x. W is an ordinary row-major [out, in] array, widened in registers.
//
// A 32-bit word of W holds several narrow weights, so one load gives several vectors ("parts"). x is reordered once
// to match. A row of the result does not depend on how many other rows there are. Rows of zeros, which is what padding
// and idle rows are made into, are left out: a pass then costs what its real tokens cost, whatever its shape.
#pragma once

#include <numeric>
#include <vector>

#include "parallel.h"
#include "simd.h"

namespace matmul {

constexpr int kOuts = kLanes / 4, kRows = 6;  // the largest tile, with a register for each sum
constexpr int64_t kVectorBytes = 4 * kLanes, kLineBytes = 64, kPrefetchBytes = 6144;
constexpr int64_t kOutsPerTask = 32, kRowsPerTask = 64;

struct Matrix {
  const char* weights;
  int64_t outs, row_bytes;
  float* result;  // [rows, outs]
};

// Bits is the width of a weight: float32, bfloat16, int8 or int4.
template <int Bits>
INLINE Floats Widen(Words words, int part) {
  if constexpr (Bits == 32) return (Floats)words;
  else if constexpr (Bits == 16) return (Floats)(part ? words & 0xFFFF0000u : words << 16);
  else return __builtin_convertvector((Ints)(words << (32 - Bits * (part + 1))) >> (32 - Bits), Floats);
}

template <int Bits>
class Input {
 public:
  static constexpr int kParts = 32 / Bits, kSpan = kParts * kLanes;

  // Takes the rows of x that `places` names.
  Input(const float* x, const std::vector<int64_t>& places, int64_t width)
      : stride((width + kSpan - 1) / kSpan * kParts), places(places.data()) {
    const int64_t rows = places.size();
    thread_local std::vector<Floats> storage;
    if (storage.size() < size_t(rows * stride)) storage.resize(rows * stride);
    data_ = storage.data();
    for (int64_t row = 0; row < rows; ++row) {
      for (int64_t at = 0; at < width; at += kSpan) {
        float span[kSpan] = {};
        if (at + kSpan <= width) std::memcpy(span, x + places[row] * width + at, sizeof span);
        else std::memcpy(span, x + places[row] * width + at, 4 * (width - at));
        float* to = reinterpret_cast<float*>(data_ + row * stride + at / kLanes);
        for (int lane = 0; lane < kLanes; ++lane)
          UNROLL for (int part = 0; part < kParts; ++part) to[part * kLanes + lane] = span[lane * kParts + part];
      }
    }
  }
  const Floats* Row(int64_t row) const { return data_ + row * stride; }
  const int64_t stride, *const places;

 private:
  Floats* data_;
};

// result[n * kOuts + o] is row n of x times weights[o]. Meanwhile it prefetches from `ahead`, `pace` bytes for each
// cache line that it reads.
template <int Bits, int Rows>
INLINE void Tile(const char* const* weights, int64_t bytes, const Floats* x, int64_t stride, const char* ahead,
                 int64_t pace, float* result) {
  constexpr int kSums = (Rows * kOuts + kLanes - 1) / kLanes * kLanes;
  Floats sums[kSums] = {};
  auto accumulate = [&](auto words_of) __attribute__((always_inline)) {
    UNROLL for (int part = 0; part < 32 / Bits; ++part, ++x) {
      Floats w[kOuts];
      UNROLL for (int o = 0; o < kOuts; ++o) w[o] = Widen<Bits>(Load(words_of(o)), part);
      UNROLL for (int n = 0; n < Rows; ++n) {
        const Floats value = x[n * stride];
        UNROLL for (int o = 0; o < kOuts; ++o) sums[n * kOuts + o] = MultiplyAdd(w[o], value, sums[n * kOuts + o]);
      }
      if constexpr (Rows > 4) asm volatile("" ::: "memory");  // no register is left to keep the words in
    }
  };
  int64_t at = 0;
  for (; at + kVectorBytes <= bytes; at += kVectorBytes) {
    UNROLL for (int line = 0; line < kOuts * kVectorBytes; line += kLineBytes, ahead += pace) __builtin_prefetch(ahead);
    accumulate([&](int o) { return weights[o] + at; });
  }
  if (at < bytes) {
    char rest[kOuts][kVectorBytes] = {};
    for (int o = 0; o < kOuts; ++o) std::memcpy(rest[o], weights[o] + at, bytes - at);
    accumulate([&](int o) { return rest[o]; });
  }
  UNROLL for (int first = 0; first < kSums; first += kLanes) {
    const Floats totals = SumEach(sums + first);
    std::memcpy(result + first, &totals, sizeof totals);
  }
}

// The tiles of `rows` rows from `row`, for the outputs from `out` to `end`.
template <int Bits, int Rows = kRows>
void Strip(const Matrix& m, const Input<Bits>& x, int64_t out, int64_t end, int64_t row, int rows, const char* ahead,
           int64_t pace) {
  if constexpr (Rows > 1) {
    if (rows < Rows) return Strip<Bits, Rows - 1>(m, x, out, end, row, rows, ahead, pace);
  }
  for (; out < end; out += kOuts, ahead += kOuts * m.row_bytes * pace / kLineBytes) {
    const char* weights[kOuts];
    for (int o = 0; o < kOuts; ++o) weights[o] = m.weights + std::min(out + o, end - 1) * m.row_bytes;
    float sums[2 * kLanes];
    Tile<Bits, Rows>(weights, m.row_bytes, x.Row(row), x.stride, ahead, pace, sums);
    UNROLL for (int n = 0; n < Rows; ++n) {
      float* to = m.result + x.places[row + n] * m.outs + out;
      if (out + kOuts <= end) std::memcpy(to, sums + n * kOuts, 4 * kOuts);
      else std::memcpy(to, sums + n * kOuts, 4 * (end - out));
    }
  }
}

// A strip of x stays in the nearest cache while the panel's weights, which are narrower, stream past it.
template <int Bits>
void Panel(const Matrix& m, const Input<Bits>& x, int64_t out, int64_t end, int64_t first, int64_t last) {
  const int64_t strips = (last - first + kRows - 1) / kRows, pace = (kLineBytes + strips - 1) / strips;
  // The strips share the prefetching of the next weights, so that memory stays busy during all the arithmetic.
  const int64_t lead = std::max(kPrefetchBytes, (strips > 1 ? kOutsPerTask : kOuts) * m.row_bytes);
  for (int64_t strip = 0; strip < strips; ++strip) {
    const int64_t row = first + (last - first) * strip / strips, next = first + (last - first) * (strip + 1) / strips;
    const char* ahead = m.weights + (out + kOutsPerTask * strip / strips) * m.row_bytes + lead;
    Strip(m, x, out, end, row, next - row, ahead, pace);
  }
}

inline bool AllZero(const float* x, int64_t width) {
  if (x[0] != 0) return false;
  uint32_t bits = 0, word;
  for (int64_t at = 0; at < width; ++at) std::memcpy(&word, x + at, 4), bits |= word;
  return !(bits << 1);
}

// One input times several matrices, as one parallel job.
template <int Bits>
void Multiply(xla::ffi::ThreadPool& pool, const float* values, int64_t all_rows, int64_t width,
              const std::vector<Matrix>& matrices) {
  std::vector<int64_t> places;
  for (int64_t row = 0; row < all_rows; ++row) {
    if (!AllZero(values + row * width, width)) places.push_back(row);
    else for (const Matrix& m : matrices) std::fill_n(m.result + row * m.outs, m.outs, 0.0f);
  }
  const int64_t rows = places.size();
  const Input<Bits> x(values, places, width);
  auto panels_of = [](const Matrix& m) { return (m.outs + kOutsPerTask - 1) / kOutsPerTask; };
  int64_t panels = 0;
  for (const Matrix& m : matrices) panels += panels_of(m);
  Team::Run(pool, panels * ((rows + kRowsPerTask - 1) / kRowsPerTask), [&](int64_t task) {
    const int64_t first = task / panels * kRowsPerTask;
    int64_t panel = task % panels;
    const Matrix* m = matrices.data();
    for (; panel >= panels_of(*m); ++m) panel -= panels_of(*m);
    const int64_t out = panel * kOutsPerTask;
    Panel(*m, x, out, std::min(out + kOutsPerTask, m->outs), first, std::min(first + kRowsPerTask, rows));
  });
}

// result[row, i] = x[row] . W[ids[row, i]] for i < counts[row], and 0 after: the same bits as Multiply gives.
template <int Bits>
void MultiplyChosen(const float* values, int64_t rows, int64_t width, const Matrix& m, const int32_t* ids,
                    const int32_t* counts, int64_t slots) {
  std::vector<int64_t> places(rows);
  std::iota(places.begin(), places.end(), 0);
  const Input<Bits> x(values, places, width);
  std::fill_n(m.result, rows * slots, 0.0f);
  for (int64_t row = 0; row < rows; ++row) {
    const int64_t count = std::min<int64_t>(counts[row], slots);
    for (int64_t i = 0; i < count; i += kOuts) {
      const char* weights[kOuts];
      for (int o = 0; o < kOuts; ++o) {
        const int64_t id = ids[row * slots + std::min(i + o, count - 1)];
        weights[o] = m.weights + std::clamp<int64_t>(id, 0, m.outs - 1) * m.row_bytes;
      }
      float sums[kLanes];
      Tile<Bits, 1>(weights, m.row_bytes, x.Row(row), x.stride, weights[0], 0, sums);
      std::memcpy(m.result + row * slots + i, sums, 4 * std::min<int64_t>(kOuts, count - i));
    }
  }
}

}  // namespace matmul
