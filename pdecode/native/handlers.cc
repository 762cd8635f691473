// The XLA FFI entry points of the CPU kernels. calls.py supplies matching types and shapes, in the order read here.
#include <cstring>
#include <vector>

#include "kernels.h"
#include "xla/ffi/api/ffi.h"

namespace ffi = xla::ffi;

namespace {

template <typename T>
T* Data(const ffi::AnyBuffer& buffer) {
  return buffer.element_count() ? static_cast<T*>(buffer.untyped_data()) : nullptr;
}

// A call's operands and results, taken in turn. An empty array stands for an operand that is absent.
struct Call {
  ffi::RemainingArgs operands;
  ffi::RemainingRets results;
  ffi::Dictionary attributes;
  Pool pool;
  size_t taken = 0, given = 0;
  Kind bfloat16 = kBfloat16;

  ffi::AnyBuffer Next() { return *operands.get<ffi::AnyBuffer>(taken++); }
  ffi::AnyBuffer NextResult() { return **results.get<ffi::AnyBuffer>(given++); }
  template <typename T>
  T Attribute(const char* name) { return *attributes.get<T>(name); }

  Rows NextRows() {
    const ffi::AnyBuffer x = Next();
    const int64_t width = x.dimensions().back();
    return {Data<float>(x), int64_t(x.element_count()) / width, width};
  }

  Matrix NextMatrix() {
    const ffi::AnyBuffer weights = Next(), scales = Next();
    const ffi::DataType type = weights.element_type();
    const int64_t outs = weights.dimensions()[0], row_bytes = weights.size_bytes() / outs;
    Matrix m{kFloat32, Data<char>(weights), outs, row_bytes, Data<void>(scales), Data<float>(Next()), Data<int8_t>(Next())};
    m.groups = scales.dimensions().size() == 2 ? scales.dimensions()[1] : 0;
    m.scale_type = scales.element_type() == ffi::BF16 ? kScaleBfloat16 : scales.element_type() == ffi::F16 ? kScaleFloat16 : kScaleFloat32;
    auto own = [&](int64_t group_bytes) { return m.scale_type == kScaleBfloat16 && !m.zeros && row_bytes == m.groups * group_bytes; };
    m.kind = type == ffi::S8         ? !m.groups ? kInt8 : own(64) ? kGroupedInt8 : kCodedInt8
             : type == ffi::U8       ? !m.groups ? kSketchInt4 : own(16) ? kGroupedInt4 : kCodedInt4
             : type == ffi::U16      ? kCodedFp4
             : type == ffi::F8E4M3FN ? kCodedFp8
             : type == ffi::BF16     ? bfloat16 : kFloat32;
    return m;
  }

  layer::Norm NextNorm() { return {Data<float>(Next()), Attribute<float>("epsilon"), Attribute<float>("offset")}; }
  layer::Loras NextLoras() {
    const int32_t count = Attribute<int32_t>("loras");
    layer::Loras loras{count ? Data<int32_t>(Next()) : nullptr, {}, Precision(Attribute<int32_t>("operands"))};
    for (int32_t i = 0; i < count; ++i) {
      const Matrix down = NextMatrix(), up = NextMatrix();
      const ffi::AnyBuffer ranks = Next();
      loras.each.push_back({down, up, Data<int32_t>(ranks), int64_t(ranks.element_count())});
    }
    return loras;
  }

  layer::Stream NextStream() {
    layer::Stream stream{NextRows(), Data<bool>(Next()), NextNorm(), Attribute<float>("scale"), Data<float>(NextResult()),
                         Precision(Attribute<int32_t>("operands"))};
    stream.loras = NextLoras();
    if (stream.operands == kBfloat16Precision && HasPairProducts()) bfloat16 = kBfloat16Pairs;
    return stream;
  }

  delta::Layout NextLayout(const ffi::AnyBuffer& matrices) {
    const ffi::AnyBuffer texts = Next();
    const auto own = matrices.dimensions();
    return {own[1], own[2] * own[3], own[3], own[4], own[5], texts.dimensions()[0], texts.dimensions()[1],
            Data<int32_t>(texts), Data<int32_t>(Next()), Data<int32_t>(Next())};
  }

  // The last operands: sinks, a mask, positions, a layer's index, and perhaps a store.
  attention::Problem NextProblem(int64_t heads, const ffi::AnyBuffer& keys) {
    const auto shape = keys.dimensions();
    attention::Problem problem{nullptr, nullptr, nullptr, Data<float>(Next()), Data<bool>(Next()), Data<int32_t>(Next()), {},
                               shape[0], shape[1], heads, shape[2], shape[3], Attribute<int32_t>("window"),
                               Attribute<float>("cap")};
    const int64_t layer = *Data<int32_t>(Next());
    if (taken == operands.size()) return problem;
    const ffi::AnyBuffer all_keys = Next(), all_values = Next(), table = Next();
    const auto stored = all_keys.dimensions();
    const int64_t offset = layer * (all_keys.size_bytes() / stored[0]);
    problem.store = {Data<char>(all_keys) + offset, Data<char>(all_values) + offset, Data<int32_t>(table),
                     Data<int32_t>(Next()), stored[1], stored[3], table.dimensions()[1], table.dimensions()[2]};
    const ffi::DataType type = all_keys.element_type();
    problem.store.precision = type == ffi::F32 ? kFloat32Precision : type == ffi::BF16 ? kBfloat16Precision : kFp8Precision;
    return problem;
  }
};

void Matmul(Call& call) {
  const Rows x = call.NextRows();
  std::vector<Matrix> matrices;
  std::vector<float*> results;
  while (call.taken < call.operands.size())
    matrices.push_back(call.NextMatrix()), results.push_back(Data<float>(call.NextResult()));
  Project(call.pool, x, matrices.data(), results.data(), matrices.size());
}

void BankedLora(Call& call) {
  const Rows x = call.NextRows();
  const layer::Loras loras = call.NextLoras();
  std::vector<float*> results;
  while (call.given < call.results.size()) results.push_back(Data<float>(call.NextResult()));
  layer::Adapt(call.pool, x, loras, results.data());
}

void SketchProduct(Call& call) {
  const Rows x = call.NextRows();
  const float* steps = Data<float>(call.Next());
  Matrix sketch = call.NextMatrix();
  if (sketch.kind == kInt8) sketch.kind = kSketchInt8;
  float* const result = Data<float>(call.NextResult());
  Project(call.pool, x, &sketch, &result, 1, steps);
}

void ChosenRows(Call& call) {
  const Rows x = call.NextRows();
  const Matrix matrix = call.NextMatrix();
  const ffi::AnyBuffer ids = call.Next(), counts = call.Next();
  const int64_t slots = ids.dimensions()[1];
  float* const result = Data<float>(call.NextResult());
  std::fill_n(result, x.count * slots, 0.0f);
  for (int64_t row = 0; row < x.count; ++row)
    ProjectChosen(call.pool, x[row], x.width, matrix, Data<int32_t>(ids) + row * slots,
                  std::min<int64_t>(Data<int32_t>(counts)[row], slots), result + row * slots);
}

void TakeRows(Call& call) {
  const ffi::AnyBuffer weights = call.Next(), ids = call.Next();
  const int64_t rows = weights.dimensions()[0], width = weights.dimensions()[1];
  const uint16_t* from = Data<uint16_t>(weights);
  uint32_t* to = Data<uint32_t>(call.NextResult());
  for (const int32_t *id = Data<int32_t>(ids), *end = id + ids.element_count(); id < end; ++id)
    for (int64_t k = 0; k < width; ++k) *to++ = *id < 0 || *id >= rows ? 0 : uint32_t(from[*id * width + k]) << 16;
}

void SetRows(Call& call) {
  const ffi::AnyBuffer stored = call.Next(), at = call.Next(), rows = call.Next();  // The first shares its memory with the result.
  char* const to = Data<char>(call.NextResult());
  for (size_t i = 0; i < at.element_count(); ++i) {
    const size_t bytes = rows.size_bytes() / at.element_count(), place = Data<uint32_t>(at)[i] * bytes;
    if (place < stored.size_bytes()) std::memcpy(to + place, Data<char>(rows) + i * bytes, bytes);
  }
}

void Largest(Call& call) {
  const ffi::AnyBuffer values = call.NextResult(), ids = call.NextResult();
  const Rows x = call.NextRows();
  TopK(x, Data<bool>(call.Next()), values.dimensions().back(), Data<float>(values), Data<int32_t>(ids));
}

void Totalling(Call& call) {
  const Rows x = call.NextRows();
  Totals(x, Terms(call.Attribute<int32_t>("terms")), Data<float>(call.NextResult()));
}

void Contending(Call& call) {
  auto next = [&] { return Data<float>(call.Next()); };
  const Search search{call.NextRows(), call.NextRows(), call.NextRows(), next(), next(), next(), next(),
                      Data<uint32_t>(call.Next()), Data<uint32_t>(call.Next()), Data<int32_t>(call.Next()), call.NextMatrix()};
  const ffi::AnyBuffer ids = call.NextResult(), counts = call.NextResult();
  Contenders(call.pool, search, ids.dimensions().back(), Data<int32_t>(ids), Data<int32_t>(counts), Data<int32_t>(call.NextResult()));
}

void Attention(Call& call) {
  const ffi::AnyBuffer queries = call.Next(), keys = call.Next(), values = call.Next();
  attention::Problem problem = call.NextProblem(queries.dimensions()[2], keys);
  problem.queries = Data<float>(queries), problem.keys = Data<float>(keys), problem.values = Data<float>(values);
  problem.result = Data<float>(call.NextResult());
  attention::Attend(call.pool, problem);
}

void Mix(Call& call) {
  const layer::Stream stream = call.NextStream();
  const ffi::AnyBuffer keys = call.NextResult(), values = call.NextResult();
  const layer::Mixer mixer{{call.NextMatrix(), call.NextMatrix(), call.NextMatrix()}, call.NextMatrix(),
                           call.NextNorm(), call.NextNorm(),
                           Data<float>(call.Next()), Data<float>(call.Next()), Data<float>(call.Next()),
                           call.Attribute<int32_t>("pairs"), call.Attribute<float>("query_scale"),
                           Data<float>(keys), Data<float>(values), Precision(call.Attribute<int32_t>("cached"))};
  layer::Mix(call.pool, stream, mixer, call.NextProblem(mixer.inputs->outs / keys.dimensions()[3], keys));
}

void FeedForward(Call& call) {
  const layer::Stream stream = call.NextStream();
  const Matrix gate = call.NextMatrix(), up = call.NextMatrix(), down = call.NextMatrix();
  layer::FeedForward(call.pool, stream, gate, up, down);
}

void Experts(Call& call) {
  const Rows x = call.NextRows(), shares = call.NextRows();
  const int32_t* ids = Data<int32_t>(call.Next());
  const Matrix gate = call.NextMatrix(), up = call.NextMatrix(), down = call.NextMatrix();
  const layer::Gating gating{call.Attribute<float>("slope"), call.Attribute<float>("cubic"), call.Attribute<float>("limit"),
                             call.Attribute<float>("offset")};
  layer::Experts(call.pool, x, ids, shares, gate, up, down, gating, Data<float>(call.NextResult()));
}

void DeltaRule(Call& call) {
  const ffi::AnyBuffer matrices = call.Next();
  const delta::Layout layout = call.NextLayout(matrices);
  const int64_t layer = *Data<int32_t>(call.Next());
  auto next = [&] { return Data<float>(call.Next()); };
  delta::Run(call.pool, layout, Data<float>(matrices) + layer * layout.LayerSize(),
             {next(), next(), next(), next(), next(), Data<bool>(call.Next()), Data<float>(call.NextResult()), Data<float>(call.NextResult())});
}

void DeltaCommit(Call& call) {
  const ffi::AnyBuffer matrices = call.Next();  // which share their memory with the result
  const delta::Layout layout = call.NextLayout(matrices);
  auto next = [&] { return Data<float>(call.Next()); };
  delta::Commit(call.pool, layout, matrices.dimensions()[0], Data<float>(call.NextResult()),
                {next(), next(), next(), Data<int32_t>(call.Next()), Data<int32_t>(call.Next())});
}

template <void (*Kernel)(Call&)>
ffi::Error Run(ffi::ThreadPool threads, ffi::RemainingArgs operands, ffi::RemainingRets results, ffi::Dictionary attributes) {
  Call call{operands, results, attributes, {threads.num_threads(), [&](void (*task)()) { threads.Schedule([task] { task(); }); }}};
  Kernel(call);
  return ffi::Error::Success();
}

using Body = decltype(&Run<Matmul>);

}  // namespace

#define HANDLER(name, Kernel)                                   \
  XLA_FFI_DEFINE_HANDLER_SYMBOL(pdecode_##name, Body(Run<Kernel>), \
                                ffi::Ffi::Bind().Ctx<ffi::ThreadPool>().RemainingArgs().RemainingRets().Attrs())

#pragma GCC visibility push(default)
HANDLER(matmul, Matmul);
HANDLER(banked_lora, BankedLora);
HANDLER(sketch_product, SketchProduct);
HANDLER(chosen_rows, ChosenRows);
HANDLER(take_rows, TakeRows);
HANDLER(set_rows, SetRows);
HANDLER(top_k, Largest);
HANDLER(totals, Totalling);
HANDLER(contenders, Contending);
HANDLER(attention, Attention);
HANDLER(mix, Mix);
HANDLER(feed_forward, FeedForward);
HANDLER(experts, Experts);
HANDLER(delta_rule, DeltaRule);
HANDLER(delta_commit, DeltaCommit);
#pragma GCC visibility pop
