// keras_fused's pybind11 module: the kernels' descriptions, their FFI handlers for JAX,
// launches for PyTorch, and timed calls on DLPack tensors. It loads none of those frameworks.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include "kernels/core/gpu.h"
#include "kernels/core/kernel.h"
#include "python/dlpack.h"
#include "python/openmp.h"
#ifdef KF_XLA
#include "xla/handlers.h"
#endif

namespace kf {
namespace {

namespace py = pybind11;
using Capsules = std::map<std::string, py::capsule>;
using Descriptions = std::map<std::string, std::pair<std::vector<int64_t>, std::string>>;
using Attributes = std::map<std::string, int64_t>;

const DLTensor& unwrap(const py::capsule& capsule) {
  require(capsule.name() == std::string_view("dltensor"), "Expected an unused DLPack capsule");
  return *capsule.get_pointer<DLTensor>();
}

Tensor tensor_of(const py::capsule& capsule, const DLDevice& device) {
  static const std::map<std::pair<int, int>, DType> kDTypes = {
      {{kDLFloat, 16}, DType::kFloat16},
      {{kDLBfloat, 16}, DType::kBFloat16},
      {{kDLFloat, 32}, DType::kFloat32},
      {{kDLFloat, 64}, DType::kFloat64},
      {{kDLInt, 64}, DType::kInt64},
      {{kDLUInt, 8}, DType::kUInt8},
      // NumPy and CuPy have no bfloat16, and hold its bits as uint16.
      {{kDLUInt, 16}, DType::kBFloat16}};
  const DLTensor& tensor = unwrap(capsule);
  const Shape shape(tensor.shape, tensor.shape + tensor.ndim);
  const auto dtype = kDTypes.find({tensor.dtype.code, tensor.dtype.bits});
  require(dtype != kDTypes.end(), "No kernel takes a tensor of this dtype");
  require(tensor.device.device_type == device.device_type &&
              tensor.device.device_id == device.device_id,
          "All tensors must be on one device");
  for (int i = 0; tensor.strides && shape.count() && i < shape.rank(); ++i) {
    require(shape[i] == 1 || tensor.strides[i] == shape.count(i + 1, shape.rank()),
            "Tensors must be dense and row-major");
  }
  return {true, dtype->second, shape, static_cast<char*>(tensor.data) + tensor.byte_offset};
}

void infer(Call& call, const Attributes& attributes) {
  for (size_t i = 0; i < call.attributes.size(); ++i) {
    call.attributes[i] = attributes.at(call.kernel.attributes[i]);
  }
  call.infer();
}

py::dict needs(const Call& call, size_t workspace_bytes) {
  py::dict needed;
  for (size_t i = 0; i < call.outputs.size(); ++i) {
    const Tensor& output = call.outputs[i];
    if (!output.present) continue;
    const std::vector<int64_t>& shape = output.shape;
    needed[call.kernel.outputs[i].name] = py::make_tuple(shape, name_of(output.dtype));
  }
  needed["workspace"] = py::make_tuple(std::vector{workspace_bytes}, "uint8");
  return needed;
}

Call described(const std::string& name, const Descriptions& inputs, const Attributes& attributes) {
  Call call(kernels().at(name));
  for (size_t i = 0; i < call.inputs.size(); ++i) {
    const auto found = inputs.find(call.kernel.inputs[i].name);
    if (found == inputs.end()) continue;
    const auto& [sizes, dtype] = found->second;
    int code = 0;
    while (DType(code) < DType::kUInt8 && dtype != name_of(DType(code))) ++code;
    require(dtype == name_of(DType(code)), "No kernel takes a tensor of dtype ", dtype);
    call.inputs[i] = {true, DType(code), Shape(sizes.begin(), sizes.end())};
  }
  infer(call, attributes);
  return call;
}

// The workspace serves either platform, since JAX picks one only after it has traced.
py::dict plan(const std::string& name, const Descriptions& inputs, const Attributes& attributes) {
  const Call call = described(name, inputs, attributes);
  const size_t on_gpu =
      call.kernel.runs_on(Platform::kCuda) ? call.workspace_bytes(Platform::kCuda) : 0;
  return needs(call, std::max(on_gpu, call.workspace_bytes(Platform::kCpu)));
}

// A call whose shapes and attributes are checked once, and that then runs on any memory.
class Launch {
 public:
  Launch(const std::string& name, const Descriptions& inputs, const Attributes& attributes,
         bool cuda)
      : call_(described(name, inputs, attributes)),
        platform_(cuda ? Platform::kCuda : Platform::kCpu),
        workspace_bytes_(call_.workspace_bytes(platform_)) {}

  py::dict outputs() const { return needs(call_, workspace_bytes_); }

  // The addresses are those of the present inputs, the present outputs and the workspace.
  void run(const std::vector<uintptr_t>& addresses, uintptr_t stream, int threads) const {
    Call call = call_;
    size_t taken = 0;
    auto next = [&] { return reinterpret_cast<void*>(addresses.at(taken++)); };
    for (auto* operands : {&call.inputs, &call.outputs}) {
      for (Tensor& tensor : *operands) {
        if (tensor.present) tensor.data = next();
      }
    }
    Context context{platform_, reinterpret_cast<void*>(stream), threads};
    context.workspace = next();
    context.workspace_bytes = workspace_bytes_;
    py::gil_scoped_release unlocked;
    platform_ == Platform::kCpu ? OpenMpTeam::run(call, context) : call.run(context);
  }

 private:
  const Call call_;
  const Platform platform_;
  const size_t workspace_bytes_;
};

// One call on given inputs. It keeps them alive, and tells what outputs and workspace it needs.
class DirectCall {
 public:
  DirectCall(const std::string& name, const Capsules& inputs, const Attributes& attributes)
      : call_(kernels().at(name)),
        inputs_(inputs),
        device_(unwrap(inputs.at(call_.kernel.inputs[0].name)).device),
        platform_(device_.device_type == kDLCUDA ? Platform::kCuda : Platform::kCpu) {
    for (size_t i = 0; i < call_.inputs.size(); ++i) {
      const auto found = inputs.find(call_.kernel.inputs[i].name);
      if (found != inputs.end()) call_.inputs[i] = tensor_of(found->second, device_);
    }
    infer(call_, attributes);
    workspace_bytes_ = call_.workspace_bytes(platform_);
  }

  py::dict outputs() const { return needs(call_, workspace_bytes_); }

  double run(const Capsules& outputs, [[maybe_unused]] int repeats) {
    for (size_t i = 0; i < call_.outputs.size(); ++i) {
      Tensor& output = call_.outputs[i];
      if (output.present) output.bind(tensor_of(outputs.at(call_.kernel.outputs[i].name), device_));
    }
    const Tensor workspace = tensor_of(outputs.at("workspace"), device_);
    Context context{platform_};
    context.workspace = workspace.data;
    context.workspace_bytes = workspace.shape.count();
    py::gil_scoped_release unlocked;
#ifdef KF_CUDA
    if (platform_ == Platform::kCuda) {
      return time_on_gpu(call_.inputs[0].data, repeats, [&](void* stream) {
        context.stream = stream;
        call_.run(context);
      });
    }
#endif
    call_.run(context);
    return 0;
  }

 private:
  Call call_;
  const Capsules inputs_;
  const DLDevice device_;
  const Platform platform_;
  size_t workspace_bytes_;
};

}  // namespace

PYBIND11_MODULE(_kernels, module) {
  py::class_<Operand>(module, "Operand", py::module_local())
      .def_readonly("name", &Operand::name)
      .def_readonly("optional", &Operand::optional)
      .def_readonly("updates", &Operand::updates);
  py::class_<Kernel>(module, "Kernel", py::module_local())
      .def_readonly("inputs", &Kernel::inputs)
      .def_readonly("outputs", &Kernel::outputs)
      .def_readonly("attributes", &Kernel::attributes);
  module.def("kernels", kernels);
  module.def("plan", plan, "The shape and dtype of each result, from those of the inputs.");
#ifdef KF_XLA
  module.def("ffi_handler", [](bool cuda) {
    return py::capsule(
        reinterpret_cast<void*>(ffi_handler(cuda ? Platform::kCuda : Platform::kCpu)));
  });
  module.attr("ffi_version") = py::make_tuple(XLA_FFI_API_MAJOR, XLA_FFI_API_MINOR);
#endif

  py::class_<Launch>(module, "Launch", py::module_local())
      .def(py::init<const std::string&, const Descriptions&, const Attributes&, bool>())
      .def("outputs", &Launch::outputs, "The shape and dtype of each result, and the workspace.")
      .def("run", &Launch::run, "Runs the kernel on a CPU, or queues it on a CUDA stream.");

  py::class_<DirectCall>(module, "Call", py::module_local())
      .def(py::init<const std::string&, const Capsules&, const Attributes&>())
      .def("outputs", &DirectCall::outputs, "The shape and dtype of each tensor that run() needs.")
      .def("run", &DirectCall::run, py::arg("outputs"), py::arg("repeats") = 0,
           "Runs the kernel. On a GPU, returns the mean milliseconds of `repeats` more runs.");

#ifdef KF_CUDA
  py::class_<Gpu>(module, "Gpu", py::module_local())
      .def_readonly("name", &Gpu::name)
      .def_readonly("capability", &Gpu::capability)
      .def_readonly("code_architecture", &Gpu::code_architecture)
      .def_property_readonly("shared_bytes",
                             [](const Gpu& gpu) { return gpu.limits.shared_bytes; });
  module.def("impose_limits", [](int shared_bytes, int multiprocessors) {
    impose_limits({shared_bytes, multiprocessors});
  });
  module.def("probe_gpu", probe_gpu);
#endif
}

}  // namespace kf
