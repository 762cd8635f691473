// The XLA FFI entry points of the CPU kernels. calls.py supplies matching types and shapes, in the order read here.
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
    const bool grouped = scales.dimensions().size() == 2;
    const Kind kind = type == ffi::S8   ? grouped ? kGroupedInt8 : kInt8
                      : type == ffi::U8 ? grouped ? kGroupedInt4 : kInt4
                      : type == ffi::BF16 ? kBfloat16 : kFloat32;
    const int64_t outs = weights.dimensions()[0];
    return {kind, Data<char>(weights), outs, int64_t(weights.size_bytes()) / outs, Data<void>(scales), Data<float>(Next())};
  }

  layer::Norm NextNorm() { return {Data<float>(Next()), Attribute<float>("epsilon"), Attribute<float>("offset")}; }
  layer::Stream NextStream() {
    layer::Stream stream{NextRows(), Data<bool>(Next()), NextNorm(), Attribute<float>("scale"), Data<float>(NextResult())};
    const int32_t loras = Attribute<int32_t>("loras");
    if (loras) stream.adapted = Data<bool>(Next());
    for (int32_t i = 0; i < loras; ++i) stream.loras[i] = {NextMatrix(), NextMatrix()};
    return stream;
  }

  // The last operands: a mask, positions, a layer's index, and perhaps a store.
  attention::Problem NextProblem(int64_t heads, const ffi::AnyBuffer& keys) {
    const auto shape = keys.dimensions();
    attention::Problem problem{nullptr, nullptr, nullptr, Data<bool>(Next()), Data<int32_t>(Next()), {},
                               shape[0], shape[1], heads, shape[2], shape[3], Attribute<int32_t>("window")};
    const int64_t layer = *Data<int32_t>(Next());
    if (taken == operands.size()) return problem;
    const ffi::AnyBuffer all_keys = Next(), all_values = Next(), table = Next();
    const auto stored = all_keys.dimensions();
    const int64_t offset = layer * (all_keys.element_count() / stored[0]);
    problem.store = {Data<float>(all_keys) + offset, Data<float>(all_values) + offset, Data<int32_t>(table),
                     Data<int32_t>(Next()), stored[1], stored[3], table.dimensions()[1], table.dimensions()[2]};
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

void ChosenRows(Call& call) {
  const Rows x = call.NextRows();
  const Matrix matrix = call.NextMatrix();
  const ffi::AnyBuffer ids = call.Next(), counts = call.Next();
  ProjectChosen(x, matrix, Data<int32_t>(ids), Data<int32_t>(counts), ids.dimensions()[1], Data<float>(call.NextResult()));
}

void TakeRows(Call& call) {
  const ffi::AnyBuffer weights = call.Next(), ids = call.Next();
  const int64_t rows = weights.dimensions()[0], width = weights.dimensions()[1];
  const uint16_t* from = Data<uint16_t>(weights);
  uint32_t* to = Data<uint32_t>(call.NextResult());
  for (const int32_t *id = Data<int32_t>(ids), *end = id + ids.element_count(); id < end; ++id)
    for (int64_t k = 0; k < width; ++k) *to++ = *id < 0 || *id >= rows ? 0 : uint32_t(from[*id * width + k]) << 16;
}

void Largest(Call& call) {
  const ffi::AnyBuffer values = call.NextResult(), ids = call.NextResult();
  const Rows x = call.NextRows();
  TopK(x, Data<bool>(call.Next()), values.dimensions().back(), Data<float>(values), Data<int32_t>(ids));
}

void Contending(Call& call) {
  const Rows centres = call.NextRows(), factors = call.NextRows();
  const float *radii = Data<float>(call.Next()), *slack = Data<float>(call.Next());
  const ffi::AnyBuffer ids = call.NextResult(), counts = call.NextResult();
  Contenders(centres, radii, slack, factors, ids.dimensions().back(), Data<int32_t>(ids), Data<int32_t>(counts));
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
                           call.Attribute<float>("query_scale"), call.Attribute<bool>("packed"),
                           Data<float>(keys), Data<float>(values)};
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
  layer::Experts(call.pool, x, ids, shares, gate, up, down, Data<float>(call.NextResult()));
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
HANDLER(chosen_rows, ChosenRows);
HANDLER(take_rows, TakeRows);
HANDLER(top_k, Largest);
HANDLER(contenders, Contending);
HANDLER(attention, Attention);
HANDLER(mix, Mix);
HANDLER(feed_forward, FeedForward);
HANDLER(experts, Experts);
#pragma GCC visibility pop
