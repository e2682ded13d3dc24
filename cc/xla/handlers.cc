#include "xla/handlers.h"

#include "xla/ffi/api/ffi.h"

namespace kf {
namespace {

namespace ffi = xla::ffi;

template <class T>
T value_of(ffi::ErrorOr<T> found) {
  if (!found.has_value()) throw std::invalid_argument(found.error().message());
  return std::move(*found);
}

Tensor tensor_of(const ffi::AnyBuffer& buffer) {
  static const std::map<ffi::DataType, DType> kDTypes = {
      {ffi::F16, DType::kFloat16}, {ffi::BF16, DType::kBFloat16}, {ffi::F32, DType::kFloat32},
      {ffi::F64, DType::kFloat64}, {ffi::S64, DType::kInt64},     {ffi::U8, DType::kUInt8}};
  const auto dimensions = buffer.dimensions();
  if (buffer.element_type() == ffi::U32 && dimensions.size() == 2 && dimensions[1] == 2) {
    return {true, DType::kInt64, {dimensions[0]}, buffer.untyped_data()};
  }
  return {true, kDTypes.at(buffer.element_type()), Shape(dimensions.begin(), dimensions.end()),
          buffer.untyped_data()};
}

void run(const Kernel& kernel, Context context, ffi::RemainingArgs arguments,
         ffi::RemainingRets results, ffi::Dictionary attributes) {
  Call call(kernel);
  const int64_t present = value_of(attributes.get<int64_t>("present"));
  for (size_t i = 0, given = 0; i < call.inputs.size(); ++i) {
    if (present >> i & 1)
      call.inputs[i] = tensor_of(value_of(arguments.get<ffi::AnyBuffer>(given++)));
  }
  for (size_t i = 0; i < call.attributes.size(); ++i) {
    call.attributes[i] = value_of(attributes.get<int64_t>(kernel.attributes[i]));
  }
  call.infer();
  size_t taken = 0;
  auto next_result = [&] { return tensor_of(*value_of(results.get<ffi::AnyBuffer>(taken++))); };
  for (Tensor& output : call.outputs) {
    if (output.present) output.bind(next_result());
  }
  const Tensor workspace = next_result();
  context.workspace = workspace.data;
  context.workspace_bytes = workspace.shape.count();
  call.run(context);
}

ffi::Error run_named(Context context, ffi::RemainingArgs arguments, ffi::RemainingRets results,
                     ffi::Dictionary attributes) {
  std::string name;
  try {
    name = value_of(attributes.get<std::string_view>("kernel"));
    run(kernels().at(name), std::move(context), arguments, results, attributes);
    return ffi::Error::Success();
  } catch (const std::invalid_argument& error) {
    return ffi::Error::InvalidArgument("KerasFused>" + name + ": " + error.what());
  } catch (const std::exception& error) {
    return ffi::Error::Internal("KerasFused>" + name + ": " + error.what());
  }
}

ffi::Error run_on_cpu(ffi::ThreadPool pool, ffi::RemainingArgs arguments,
                      ffi::RemainingRets results, ffi::Dictionary attributes) {
  auto schedule = [&](std::function<void()> task) { pool.Schedule(std::move(task)); };
  return run_named({Platform::kCpu, nullptr, static_cast<int>(pool.num_threads()), schedule},
                   arguments, results, attributes);
}

ffi::Error run_on_cuda(void* stream, ffi::RemainingArgs arguments, ffi::RemainingRets results,
                       ffi::Dictionary attributes) {
  return run_named({Platform::kCuda, stream}, arguments, results, attributes);
}

XLA_FFI_DEFINE_HANDLER(
    kOnCpu, run_on_cpu,
    ffi::Ffi::Bind().Ctx<ffi::ThreadPool>().RemainingArgs().RemainingRets().Attrs());
XLA_FFI_DEFINE_HANDLER(
    kOnCuda, run_on_cuda,
    ffi::Ffi::Bind().Ctx<ffi::PlatformStream<void*>>().RemainingArgs().RemainingRets().Attrs(),
    {ffi::Traits::kCmdBufferCompatible});

}  // namespace

XLA_FFI_Handler* ffi_handler(Platform platform) {
  return platform == Platform::kCpu ? kOnCpu : kOnCuda;
}

}  // namespace kf
