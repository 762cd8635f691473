// The XLA FFI entry points of the CPU kernels. pdecode/native/calls.py supplies matching shapes.
#include <type_traits>

#include "attention.h"
#include "matmul.h"

namespace ffi = xla::ffi;
using F32 = ffi::Buffer<ffi::F32>;
using S32 = ffi::Buffer<ffi::S32>;

namespace {

// Calls `body` with the bits per weight as a compile-time constant. uint8 holds two int4 weights.
template <typename Body>
ffi::Error WithBits(ffi::DataType type, Body body) {
  switch (type) {
    case ffi::F32: body(std::integral_constant<int, 32>()); break;
    case ffi::BF16: body(std::integral_constant<int, 16>()); break;
    case ffi::S8: body(std::integral_constant<int, 8>()); break;
    case ffi::U8: body(std::integral_constant<int, 4>()); break;
    default: return ffi::Error::InvalidArgument("unsupported weight type");
  }
  return ffi::Error::Success();
}

matmul::Matrix AsMatrix(const ffi::AnyBuffer& weights, float* result) {
  const int64_t outs = weights.dimensions()[0];
  return {static_cast<const char*>(weights.untyped_data()), outs, int64_t(weights.size_bytes()) / outs, result};
}

ffi::Error Matmul(ffi::ThreadPool pool, F32 x, ffi::RemainingArgs weights, ffi::RemainingRets results) {
  std::vector<matmul::Matrix> matrices;
  for (size_t i = 0; i < weights.size(); ++i)
    matrices.push_back(AsMatrix(*weights.get<ffi::AnyBuffer>(i), (*results.get<F32>(i))->typed_data()));
  const int64_t width = x.dimensions().back();
  return WithBits(weights.get<ffi::AnyBuffer>(0)->element_type(), [&](auto bits) {
    matmul::Multiply<bits()>(pool, x.typed_data(), x.element_count() / width, width, matrices);
  });
}

ffi::Error ChosenRows(F32 x, ffi::AnyBuffer weights, S32 ids, S32 counts, ffi::Result<F32> result) {
  return WithBits(weights.element_type(), [&](auto bits) {
    matmul::MultiplyChosen<bits()>(x.typed_data(), x.dimensions()[0], x.dimensions()[1],
                                   AsMatrix(weights, result->typed_data()), ids.typed_data(), counts.typed_data(),
                                   ids.dimensions()[1]);
  });
}

ffi::Error TakeRows(ffi::Buffer<ffi::BF16> weights, S32 ids, ffi::Result<F32> result) {
  const int64_t rows = weights.dimensions()[0], width = weights.dimensions()[1];
  uint32_t* to = static_cast<uint32_t*>(result->untyped_data());
  for (size_t i = 0; i < ids.element_count(); ++i) {
    const int64_t id = ids.typed_data()[i];
    for (int64_t k = 0; k < width; ++k)
      *to++ = id < 0 || id >= rows ? 0 : uint32_t(weights.typed_data()[id * width + k]) << 16;
  }
  return ffi::Error::Success();
}

// `stored` is empty, or holds a store's keys, values, table and lengths.
ffi::Error Attention(ffi::ThreadPool pool, F32 queries, F32 keys, F32 values, ffi::Buffer<ffi::PRED> mask,
                     S32 positions, S32 layer, ffi::RemainingArgs stored, ffi::Result<F32> result, int32_t window) {
  const auto shape = queries.dimensions();
  attention::Problem problem{queries.typed_data(), keys.typed_data(), values.typed_data(), mask.typed_data(),
                             positions.typed_data(), {}, shape[0], shape[1], shape[2], keys.dimensions()[2], shape[3],
                             window, result->typed_data()};
  if (stored.size()) {
    const F32 all_keys = *stored.get<F32>(0), all_values = *stored.get<F32>(1);
    const S32 table = *stored.get<S32>(2);
    const int64_t offset = *layer.typed_data() * (all_keys.element_count() / all_keys.dimensions()[0]);
    problem.store = {all_keys.typed_data() + offset, all_values.typed_data() + offset, table.typed_data(),
                     stored.get<S32>(3)->typed_data(), all_keys.dimensions()[1], all_keys.dimensions()[3],
                     table.dimensions()[1], table.dimensions()[2]};
  }
  attention::Attend(pool, problem);
  return ffi::Error::Success();
}

}  // namespace

#pragma GCC visibility push(default)
XLA_FFI_DEFINE_HANDLER_SYMBOL(pdecode_matmul, Matmul,
                              ffi::Ffi::Bind().Ctx<ffi::ThreadPool>().Arg<F32>().RemainingArgs().RemainingRets());
XLA_FFI_DEFINE_HANDLER_SYMBOL(pdecode_chosen_rows, ChosenRows,
                              ffi::Ffi::Bind().Arg<F32>().Arg<ffi::AnyBuffer>().Arg<S32>().Arg<S32>().Ret<F32>());
XLA_FFI_DEFINE_HANDLER_SYMBOL(pdecode_take_rows, TakeRows,
                              ffi::Ffi::Bind().Arg<ffi::Buffer<ffi::BF16>>().Arg<S32>().Ret<F32>());
XLA_FFI_DEFINE_HANDLER_SYMBOL(pdecode_attention, Attention,
                              ffi::Ffi::Bind().Ctx<ffi::ThreadPool>().Arg<F32>().Arg<F32>().Arg<F32>()
                                  .Arg<ffi::Buffer<ffi::PRED>>().Arg<S32>().Arg<S32>().RemainingArgs().Ret<F32>()
                                  .Attr<int32_t>("window"));
#pragma GCC visibility pop
