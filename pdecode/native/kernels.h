// What the kernels take. The files that include this are compiled side by side, and only one sees XLA's headers.
#pragma once

#include <cstdint>
#include <functional>

// XLA's threads.
struct Pool {
  int64_t threads;
  std::function<void(void (*)())> schedule;
};

// How a row of weights is stored; see formats.h.
enum Kind { kFloat32, kBfloat16, kInt8, kInt4, kGroupedInt8, kGroupedInt4 };

struct Matrix {
  Kind kind;
  const char* weights;  // [outs, row_bytes]
  int64_t outs, row_bytes;
  const void* scales;  // null, float32 [outs], or bfloat16 [outs, groups] for the grouped kinds
  const float* bias;   // null, or [outs]
};

struct Rows {
  const float* values;  // [count, width]
  int64_t count, width;
  const float* operator[](int64_t row) const { return values + row * width; }
};

// results[i] = x @ matrices[i].T, for matrices of one kind. A row of zeros costs nothing.
void Project(const Pool& pool, Rows x, const Matrix* matrices, float* const* results, int count);

// result[row, i] = x[row] . m[ids[row, i]] for i < counts[row], and 0 after: the same bits as Project gives.
void ProjectChosen(Rows x, const Matrix& m, const int32_t* ids, const int32_t* counts, int64_t slots, float* result);

// Each row's k largest values and their places, largest and then earliest first. NaN counts as -infinity.
// Of a row that is not `wanted`, only the first k are looked at.
void TopK(Rows x, const bool* wanted, int64_t k, float* values, int32_t* ids);

// The tokens whose upper bound reaches the largest lower one: how many for each row, and the first `slots` of them.
// With a row's four factors, the bounds are centres + f0 +- (radii * f1 + slack * f2 + f3). If any is not finite, none.
void Contenders(Rows centres, const float* radii, const float* slack, Rows factors, int64_t slots, int32_t* ids,
                int32_t* counts);

namespace attention {

struct Store {                     // one layer of it
  const float *keys, *values;      // [pages, kv_heads, page_size, dim]
  const int32_t *table, *lengths;  // [batch, runs, width] and [batch, runs]
  int64_t pages, page_size = 1, runs = 1, width;
};

struct Problem {
  const float *queries, *keys, *values;  // [batch, tokens, heads or kv_heads, dim]
  const bool* mask;                      // [batch, tokens, tokens]
  const int32_t* positions;              // [batch, tokens]
  Store store;
  int64_t batch, tokens, heads, kv_heads, dim;
  int32_t window;
  float* result;
};

void Attend(const Pool& pool, const Problem& problem);

}  // namespace attention

namespace layer {

struct Norm {
  const float* weight;  // null: there is no norm
  float epsilon, offset;
};

struct Lora {
  Matrix down, up;
};

// The residual stream before and after one half of a layer. Padding passes through untouched.
struct Stream {
  Rows x;
  const bool* real;  // [count]
  Norm norm;
  float scale;  // of what the half adds
  float* result;
  const bool* adapted;  // null, or [count]: the rows that the LoRAs act on. The others come out as they would without
  Lora loras[4];        // if so, one for each of the half's matrices
};

struct Mixer {
  Matrix inputs[3], output;  // queries, keys and values
  Norm query_norm, key_norm;
  const float *cos, *sin, *growth;  // null, or [count, dim / 2] twice and [count]
  float query_scale;
  bool packed;  // whether a row holds several texts
  float *keys, *values;
};

// `problem` lacks its queries, keys, values and result.
void Mix(const Pool& pool, const Stream& stream, const Mixer& mixer, attention::Problem problem);

// down(silu(gate(x)) * up(x))
void FeedForward(const Pool& pool, const Stream& stream, const Matrix& gate, const Matrix& up, const Matrix& down);

// result[row] = the sum of shares[row, i] times that, for the experts ids[row, i] that are not -1. The matrices hold the
// experts one after another, and only those that some row chose are read.
void Experts(const Pool& pool, Rows x, const int32_t* ids, Rows shares, const Matrix& gate, const Matrix& up,
             const Matrix& down, float* result);

}  // namespace layer
