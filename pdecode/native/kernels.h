// What the kernels take. The files that include this are compiled side by side, and only one sees XLA's headers.
#pragma once

#include <algorithm>
#include <cstdint>
#include <functional>
#include <vector>

// XLA's threads.
struct Pool {
  int64_t threads;
  std::function<void(void (*)())> schedule;
};

// How a row of weights is stored; see formats.h for the first six, integers.h for the next two, and codes.h.
enum Kind { kFloat32, kBfloat16, kBfloat16Pairs, kInt8, kSketchInt8, kSketchInt4, kGroupedInt8, kGroupedInt4, kCodedInt8, kCodedFp8, kCodedInt4, kCodedFp4 };
enum Precision { kFloat32Precision, kBfloat16Precision, kFp8Precision };
enum ScaleType { kScaleFloat32, kScaleBfloat16, kScaleFloat16 };

// Whether this processor multiplies kBfloat16Pairs, and faster than it widens them.
bool HasPairProducts();

struct Matrix {
  Kind kind;
  const char* weights;  // [outs, row_bytes]
  int64_t outs, row_bytes;
  const void* scales;   // null, float32 [outs], or [outs, groups]
  const float* bias;    // null, or [outs]
  const int8_t* zeros;  // null, or [outs, groups]
  int64_t groups;       // 0 where a row has one scale or none
  ScaleType scale_type;
};

struct Rows {
  const float* values;  // [count, width]
  int64_t count, width;
  const float* operator[](int64_t row) const { return values + row * width; }
};

// results[i] = x @ matrices[i].T, for matrices of one kind. A row of zeros costs nothing. `units` is null, or has a factor for each row.
void Project(const Pool& pool, Rows x, const Matrix* matrices, float* const* results, int count, const float* units = nullptr);

// result[i] = x . m[ids[i]] for so many ids: the same bits as Project gives.
void ProjectChosen(const Pool& pool, const float* x, int64_t width, const Matrix& m, const int32_t* ids, int64_t count, float* result);

// Each row's k largest values and their places, largest and then earliest first. NaN counts as -infinity.
// Of a row that is not `wanted`, only the first k are looked at.
void TopK(Rows x, const bool* wanted, int64_t k, float* values, int32_t* ids);

// The certified head's search. A token's score is its logit plus its noise. Its logit is x . head[token], and at most
// centre + f0 + radius * f1 + slack * f2 + f3, with the row's four factors.
struct Search {
  Rows x, centres, factors;
  const float *radii, *slack;
  const float *temperatures, *margins;  // [rows], as are the next. The noise is Gumbel's, times the temperature.
  const uint32_t *first_salts, *second_salts;
  const int32_t* ranks;
  Matrix head;
};

// Lists the tokens whose score is above its row's `rank`-th best, or within its margin and rounding of it. For each row it
// gives the first `slots` of them, their number, and how many logits it computed. If a bound is not finite, it lists none.
void Contenders(const Pool& pool, const Search& search, int64_t slots, int32_t* ids, int32_t* counts, int32_t* computed);

// Each row's sum, the sum of its squares, or its log-sum-exp. None depends on the other rows.
enum Terms { kValues, kSquares, kExponentials };
void Totals(Rows x, Terms terms, float* result);

namespace attention {

struct Store {                     // one layer of it
  const char *keys, *values;       // [pages, kv_heads, page_size, dim]
  const int32_t *table, *lengths;  // [batch, runs, width] and [batch, runs]
  int64_t pages, page_size = 1, runs = 1, width;
  Precision precision;
};

struct Problem {
  const float *queries, *keys, *values;  // [batch, tokens, heads or kv_heads, dim]
  const float* sinks;                    // null, or [heads]: one more score, whose value is zero
  const bool* mask;                      // [batch, tokens, tokens]
  const int32_t* positions;              // [batch, tokens]
  Store store;
  int64_t batch, tokens, heads, kv_heads, dim;
  int32_t window;
  float cap;  // a score s counts as cap * tanh(s / cap); 0 for none
  float* result;
};

void Attend(const Pool& pool, const Problem& problem);

}  // namespace attention

namespace delta {

// Matrices are [pages, heads, keys, values] for each layer. So many heads as a `group` share their keys and queries.
struct Layout {
  int64_t pages, heads, group, keys, values, batch, tokens;
  const int32_t* texts;            // [batch, tokens] which one each token continues
  const int32_t *table, *starts;   // [texts] its page, and its tokens so far; with none, its matrices count as zeros
  int64_t LayerSize() const { return pages * heads * keys * values; }
  int64_t Matrix(int64_t text, int64_t head) const { return (std::clamp<int64_t>(table[text], 0, pages - 1) * heads + head) * keys * values; }
};

struct Pass {  // [batch, tokens, heads, ...]
  const float *queries, *keys, *values, *strengths, *decays;
  const bool* mask;  // [batch, tokens, tokens] a token's ancestors and itself
  float *results, *updates;
};

struct Steps {  // [layers, batch, tokens, heads, ...]
  const float *keys, *updates, *decays;
  const int32_t *offsets, *counts;  // [batch, tokens] and [texts]: a token is kept if its offset is under its text's count
};

void Run(const Pool& pool, const Layout& layout, const float* matrices, const Pass& pass);
void Commit(const Pool& pool, const Layout& layout, int64_t layers, float* matrices, const Steps& steps);

}  // namespace delta

namespace layer {

struct Norm {
  const float* weight;  // null: there is no norm
  float epsilon, offset;
};

// One LoRA, or a bank of them. A bank is in float32, its `up` is transposed, and each slot has an equal share of the rows.
struct Lora {
  Matrix down, up;
  const int32_t* ranks;  // null, or [slots]: the rows of each slot that are in use
  int64_t slots;
  int64_t Outs() const { return ranks ? up.row_bytes / sizeof(float) : up.outs; }
};

struct Loras {
  const int32_t* slots;  // [rows] which of a bank a row gets, from 1. With 0 it comes out as it would without a LoRA.
  std::vector<Lora> each;
  Precision operands;  // to which the low-rank values are rounded
};

// results[i] = what the i-th LoRA adds to the product with x.
void Adapt(const Pool& pool, Rows x, const Loras& loras, float* const* results);

// The residual stream before and after one half of a layer. Padding passes through untouched.
struct Stream {
  Rows x;
  const bool* real;  // [count]
  Norm norm;
  float scale;  // of what the half adds
  float* result;
  Precision operands;  // to which the products' inputs, and the queries, keys and values, are rounded
  Loras loras;         // one for each of the half's matrices, or none
};

struct Mixer {
  Matrix inputs[3], output;  // queries, keys and values
  Norm query_norm, key_norm;
  const float *cos, *sin, *growth;  // null, or [count, pairs] twice and [count]
  int32_t pairs;
  float query_scale;
  float *keys, *values;
  Precision cached;  // to which they are rounded after that
};

// `problem` lacks its queries, keys, values and result.
void Mix(const Pool& pool, const Stream& stream, const Mixer& mixer, attention::Problem problem);

// down(silu(gate(x)) * up(x))
void FeedForward(const Pool& pool, const Stream& stream, const Matrix& gate, const Matrix& up, const Matrix& down);

// As calls.py describes it.
struct Gating {
  float slope = 1, cubic = 0, limit = __builtin_inff(), offset = 0;
};

// result[row] = the sum of shares[row, i] times the like, for the experts ids[row, i] that are not -1. The matrices hold the
// experts one after another, and only those that some row chose are read.
void Experts(const Pool& pool, Rows x, const int32_t* ids, Rows shares, const Matrix& gate, const Matrix& up,
             const Matrix& down, Gating gating, float* result);

}  // namespace layer
