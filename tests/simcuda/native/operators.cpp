// Gives torch's CUDA operators their values and their time.
//
// Each operator is first rehearsed: torch's own CUDA code makes its checks, allocates its outputs
// and launches kernels, which compute nothing. The CPU's kernel then runs on the same memory, when
// the stream gets that far. This is C++ because nbgpu's line sampler would see Python frames.
#include <ATen/CPUGeneratorImpl.h>
#include <ATen/core/Tensor.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/cuda/CUDAGeneratorImpl.h>
#include <ATen/detail/CUDAHooksInterface.h>
#include <ATen/native/ConvUtils.h>
#include <ATen/ops/empty.h>
#include <c10/cuda/CUDAStream.h>
#include <fnmatch.h>
#include <torch/library.h>

#include "machine.h"

using at::Tensor;
using c10::DispatchKey;
using c10::IValue;
using torch::jit::Stack;

namespace sim {
namespace {

// Tensors in an operator's arguments and results.

std::vector<Tensor> tensors_in(c10::ArrayRef<IValue> values) {
  std::vector<Tensor> found;
  for (const IValue& value : values) {
    if (value.isTensor() && value.toTensor().defined()) found.push_back(value.toTensor());
    if (!value.isList()) continue;
    for (Tensor& element : tensors_in(value.toListRef())) found.push_back(std::move(element));
  }
  return found;
}

IValue map_tensors(const IValue& value, c10::function_ref<Tensor(const Tensor&)> change) {
  if (value.isTensor() && value.toTensor().defined()) return change(value.toTensor());
  if (!value.isList()) return value;
  auto list = value.toList().copy();
  for (size_t i = 0; i < list.size(); ++i) list.set(i, map_tensors(list.get(i), change));
  return list;
}

// What a kernel sees of a tensor: its memory, without keeping that alive, or a copy of a host's.
Tensor kernel_view(const Tensor& tensor) {
  if (!tensor.is_cuda()) {
    return tensor.unsafeGetTensorImpl()->is_wrapped_number() ? tensor : tensor.clone();
  }
  c10::DataPtr memory(const_cast<void*>(tensor.storage().data()), at::kCPU);
  c10::Storage storage({}, tensor.storage().nbytes(), std::move(memory));
  Tensor view = at::detail::make_tensor<c10::TensorImpl>(
      std::move(storage), c10::DispatchKeySet(DispatchKey::CPU), tensor.dtype());
  view.unsafeGetTensorImpl()->set_sizes_and_strides(tensor.sizes(), tensor.strides(),
                                                    tensor.storage_offset());
  view._set_conj(tensor.is_conj());
  view._set_neg(tensor.is_neg());
  return view;
}

// Copies a result into its output. Scratch outputs differ between the two devices, and are left.
void store(const IValue& output, const IValue& result) {
  if (output.isList()) {
    for (size_t i = 0; i < output.toListRef().size(); ++i) {
      store(output.toListRef()[i], result.toListRef()[i]);
    }
  } else if (output.isTensor()) {
    const Tensor &to = output.toTensor(), &from = result.toTensor();
    if (to.defined() && from.defined() && to.numel() == from.numel()) {
      to.copy_(from.reshape(to.sizes()));
    }
  }
}

bool is_half(const Tensor& tensor) { return at::isReducedFloatingType(tensor.scalar_type()); }

bool is_written(const c10::Argument& argument) {
  const c10::AliasInfo* alias = argument.alias_info();
  return alias && (alias->isWrite() ||
                   std::ranges::any_of(alias->containedTypes(), &c10::AliasInfo::isWrite));
}

bool matches(const std::string& name, std::initializer_list<const char*> patterns) {
  return std::ranges::any_of(patterns, [&](auto each) { return !fnmatch(each, name.c_str(), 0); });
}

// Work may be done inside any later call, whose autograd, autocast and modes must not reach it.
struct BareDispatch : c10::impl::ForceDispatchKeyGuard {
  BareDispatch()
      : ForceDispatchKeyGuard(
            c10::DispatchKeySet(DispatchKey::BackendSelect),
            c10::autograd_dispatch_keyset_with_ADInplaceOrView | c10::autocast_dispatch_keyset) {}
};

// Where an operator's random numbers start. In a graph, each replay writes that to the card.
using Draws = std::optional<at::PhiloxCudaState>;

at::Generator host_generator(const Draws& draws) {
  if (!draws) return {};
  uint64_t seed = draws->captured_ ? *draws->seed_.ptr : draws->seed_.val;
  uint64_t offset =
      draws->captured_ ? *draws->offset_.ptr + draws->offset_intragraph_ : draws->offset_.val;
  return at::detail::createCPUGenerator(std::hash<std::string>()(c10::str(seed, ' ', offset)));
}

struct Rehearsing : Rehearsal {
  Rehearsing() { rehearsal() = this; }
  ~Rehearsing() { rehearsal() = nullptr; }
};

// cuDNN's part in a convolution: the checks and the shapes.

Tensor empty_in_layout_of(const Tensor& input, at::IntArrayRef sizes) {
  bool is_alike = std::ssize(sizes) == input.dim();
  return at::empty(sizes, input.options(),
                   is_alike ? input.suggest_memory_format() : at::MemoryFormat::Contiguous);
}

Stack convolution_outputs(const Stack& arguments) {
  const Tensor &input = arguments[0].toTensor(), &weight = arguments[1].toTensor();
  bool is_transposed = arguments[6].toBool();
  int64_t groups = arguments[8].toInt();
  TORCH_CHECK(input.options().type_equal(weight.options()) && input.device() == weight.device(),
              "Input type (", input.toString(), " on ", input.device(), ") and weight type (",
              weight.toString(), " on ", weight.device(), ") should be the same");
  int64_t channels = is_transposed ? weight.size(0) : weight.size(1) * groups;
  TORCH_CHECK(input.dim() == weight.dim() && input.size(1) == channels, "Given weight of size ",
              weight.sizes(), ", expected input", input.sizes(), " to have ", channels,
              " channels");
  auto for_each_side = [&](int position) {
    std::vector<int64_t> values = arguments[position].toIntVector();
    values.resize(input.dim() - 2, values.front());
    return values;
  };
  auto stride = for_each_side(3), padding = for_each_side(4), dilation = for_each_side(5);
  auto sizes =
      is_transposed
          ? at::native::conv_input_size(input.sizes(), weight.sizes(), padding, for_each_side(7),
                                        stride, dilation, groups)
          : at::native::conv_output_size(input.sizes(), weight.sizes(), padding, stride, dilation);
  return {empty_in_layout_of(input, sizes)};
}

Stack convolution_gradients(const Stack& arguments) {
  const Tensor &input = arguments[1].toTensor(), &weight = arguments[2].toTensor();
  int64_t channels = arguments[0].toTensor().size(1);
  auto is_wanted = arguments[10].toBoolList();
  return {is_wanted[0] ? empty_in_layout_of(input, input.sizes()) : Tensor(),
          is_wanted[1] ? empty_in_layout_of(input, weight.sizes()) : Tensor(),
          is_wanted[2] ? empty_in_layout_of(input, {channels}) : Tensor()};
}

enum class Kind {
  kCopy,
  kConvolution,
  kConvolutionBackward,
  kDropout,
  kGather,
  kProduct,
  kSolver,  // cuSOLVER is not simulated, so these cannot be rehearsed
  kOther,
};

Kind kind_of(const std::string& name) {
  if (name == "copy_") return Kind::kCopy;
  if (name == "convolution") return Kind::kConvolution;
  if (name == "convolution_backward") return Kind::kConvolutionBackward;
  if (name == "native_dropout") return Kind::kDropout;
  if (matches(name, {"index", "index_select", "gather", "take"})) return Kind::kGather;
  if (matches(name, {"mm", "bmm", "addmm", "baddbmm", "_addmm_activation"})) return Kind::kProduct;
  if (matches(name, {"linalg_vector_norm", "linalg_cross"})) return Kind::kOther;
  if (matches(name, {"*linalg_*", "cholesky*", "triangular_solve"})) return Kind::kSolver;
  return Kind::kOther;
}

// Stands in for the CUDA kernel of one operator.
class Operator : public c10::OperatorKernel {
 public:
  explicit Operator(const c10::OperatorHandle& handle)
      : handle_(handle),
        schema_(handle.schema()),
        cuda_kernel_(handle.getComputedKernelForDispatchKey(DispatchKey::CUDA)),
        kind_(kind_of(schema_.name().substr(std::strlen("aten::")))),
        is_random_(handle.hasTag(at::Tag::nondeterministic_seeded)),
        // Batch norm's schema hides that it updates the running statistics.
        writes_arguments_(std::ranges::any_of(schema_.arguments(), is_written) ||
                          matches(schema_.name(), {"*batch_norm*"})) {}

  void operator()(const c10::OperatorHandle&, c10::DispatchKeySet keys, Stack* stack) {
    size_t count = schema_.arguments().size();
    if (rehearsal() || is_transfer(torch::jit::last(*stack, count))) {
      return cuda_kernel_.callBoxed(handle_, keys, stack);
    }
    Stack arguments = torch::jit::pop(*stack, count), outputs;
    auto cuda_stream = c10::cuda::getCurrentCUDAStream(device_of(arguments));
    c10::DeviceGuard on_its_card(cuda_stream.device());
    Stream& stream = stream_of(cuda_stream.stream());
    Draws draws = is_random_ ? next_draws(arguments) : std::nullopt;

    Rehearsal rehearsed = rehearse(keys, stream, arguments, outputs);
    if (rehearsed.read_results) {
      outputs = compute_now(stream, arguments, host_generator(draws));
    } else if (rehearsed.launches) {
      Machine::get().launch(stream, 0, duration(arguments, outputs));
      if (sim_settings.compute_values) compute_later(stream, arguments, outputs, draws);
    }
    stack->insert(stack->end(), outputs.begin(), outputs.end());
  }

 private:
  // A copy from one device to another, which the runtime carries out itself.
  bool is_transfer(c10::ArrayRef<IValue> arguments) const {
    return kind_ == Kind::kCopy &&
           arguments[0].toTensor().device() != arguments[1].toTensor().device();
  }

  static c10::DeviceIndex device_of(const Stack& arguments) {
    for (const Tensor& tensor : tensors_in(arguments)) {
      if (tensor.is_cuda()) return tensor.get_device();
    }
    for (const IValue& argument : arguments) {
      if (argument.isDevice()) return argument.toDevice().index();
    }
    return -1;  // the current one
  }

  // The CUDA generator's seed and offset, which the rehearsal then advances.
  static Draws next_draws(const Stack& arguments) {
    at::Generator source = at::detail::getCUDAHooks().getDefaultGenerator(-1);
    for (const IValue& argument : arguments) {
      if (argument.isGenerator() && argument.toGenerator().device().is_cuda()) {
        source = argument.toGenerator();
      }
    }
    return source.get<at::CUDAGeneratorImpl>()->philox_cuda_state(0);
  }

  Rehearsal rehearse(c10::DispatchKeySet keys, Stream& stream, const Stack& arguments,
                     Stack& outputs) {
    Rehearsing rehearsing;
    if (kind_ == Kind::kConvolution) {
      outputs = convolution_outputs(arguments);
      Machine::get().launch(stream, 1);
    } else if (kind_ == Kind::kConvolutionBackward) {
      outputs = convolution_gradients(arguments);
      Machine::get().launch(stream, 2);
    } else if (kind_ == Kind::kSolver) {
      rehearsing.read_results = true;
      Machine::get().launch(stream, 1);
    } else {
      try {
        outputs = arguments;
        cuda_kernel_.callBoxed(handle_, keys, &outputs);
      } catch (const c10::Error&) {
        if (!rehearsing.read_results) throw;  // otherwise it tripped over what it read
      }
    }
    return rehearsing;
  }

  // A roofline: the longer of moving the operator's bytes and doing its arithmetic.
  Seconds duration(const Stack& arguments, const Stack& outputs) const {
    auto bytes_in = [](const std::vector<Tensor>& tensors) {
      double bytes = 0;
      for (const Tensor& each : tensors) bytes += std::min(each.nbytes(), each.storage().nbytes());
      return bytes;
    };
    auto read = tensors_in(arguments), written = tensors_in(outputs);
    double bytes = bytes_in(kind_ == Kind::kGather ? written : read) + bytes_in(written);
    double operations = 0;
    if (kind_ == Kind::kProduct) {
      const Tensor& left = read[is_biased() ? 1 : 0];
      operations = 2.0 * written[0].numel() * left.size(-1);
    } else if (kind_ == Kind::kConvolution) {
      operations = 2.0 * written[0].numel() * read[1].numel() / read[1].size(0);
    } else if (kind_ == Kind::kConvolutionBackward) {
      operations = 4.0 * read[0].numel() * read[2].numel() / read[2].size(0);
    }
    double rate = std::ranges::any_of(read, is_half) ? t4::kHalfRate : t4::kFloatRate;
    return std::max(bytes / t4::kMemoryRate, operations / rate);
  }

  bool is_biased() const { return matches(schema_.name(), {"*add*"}); }

  Stack host_arguments(const Stack& arguments) const {
    Stack converted;
    for (size_t i = 0; i < arguments.size(); ++i) {
      if (arguments[i].isDevice()) {
        converted.emplace_back(c10::Device(at::kCPU));
      } else {
        converted.push_back(map_tensors(arguments[i], kernel_view));
      }
    }
    return converted;
  }

  // Runs the CPU's kernel, and gives its results.
  Stack compute(Stack stack, const at::Generator& generator) const {
    auto place = schema_.argumentIndexWithName("generator");
    if (is_random_ && place) stack[*place] = generator;
    if (!writes_arguments_ && kind_ != Kind::kGather) widen_halves(stack);
    if (kind_ == Kind::kDropout && stack[2].toOptional<bool>().value_or(true)) {
      // The CPU's would draw from the global generator, which the CUDA one leaves alone.
      const Tensor& input = stack[0].toTensor();
      double kept = 1 - stack[1].toDouble();
      Tensor mask = at::empty(input.sizes(), at::kBool).bernoulli_(kept, generator);
      return {input.mul(mask).mul_(kept ? 1 / kept : 0), mask};
    }
    handle_.redispatchBoxed(c10::DispatchKeySet(DispatchKey::CPU), &stack);
    return stack;
  }

  // The CPU lacks many kernels for half precision.
  void widen_halves(Stack& stack) const {
    for (size_t i = 0; i < stack.size(); ++i) {
      const std::string& name = schema_.arguments()[i].name();
      if (name == "half_to_float") stack[i] = false;
      if (name == "input_dtype" && stack[i].toScalarType() != at::kDouble) stack[i] = at::kFloat;
      stack[i] = map_tensors(stack[i], [](auto& t) { return is_half(t) ? t.to(at::kFloat) : t; });
    }
  }

  void compute_later(Stream& stream, const Stack& arguments, const Stack& outputs,
                     const Draws& draws) const {
    BareDispatch bare;
    Stack inputs = host_arguments(arguments), targets;
    for (size_t i = 0; i < outputs.size(); ++i) {
      bool is_in_place = is_written(schema_.returns()[i]);
      targets.push_back(is_in_place ? IValue() : map_tensors(outputs[i], kernel_view));
    }
    Machine::get().enqueue(stream, [this, inputs, targets, draws] {
      BareDispatch bare;
      Stack results = compute(inputs, host_generator(draws));
      for (size_t i = 0; i < targets.size(); ++i) store(targets[i], results[i]);
    });
  }

  // For operators whose outputs' shapes depend on values, so that the rehearsal got them wrong.
  Stack compute_now(Stream& stream, const Stack& arguments, const at::Generator& generator) const {
    BareDispatch bare;
    Machine::get().catch_up(Machine::get().free_at(stream));
    Stack inputs = host_arguments(arguments);
    for (size_t i = 0; i < inputs.size(); ++i) {
      if (!schema_.arguments()[i].is_out()) continue;
      inputs[i] = at::empty({0}, arguments[i].toTensor().scalar_type());
    }
    Stack results = compute(inputs, generator);

    auto fill = [](const Tensor& output, const Tensor& result) {
      kernel_view(output.resize_(result.sizes())).copy_(result);
      return output;
    };
    for (size_t i = 0; i < inputs.size(); ++i) {
      if (schema_.arguments()[i].is_out()) fill(arguments[i].toTensor(), inputs[i].toTensor());
    }
    std::vector<Tensor> read = tensors_in(arguments);
    for (size_t i = 0; i < results.size(); ++i) {
      if (is_written(schema_.returns()[i])) {
        results[i] = arguments[argument_returned_as(schema_.returns()[i])];
        continue;
      }
      results[i] = map_tensors(results[i], [&](const Tensor& result) {
        bool was_widened = result.scalar_type() == at::kFloat && !read.empty() && is_half(read[0]);
        auto options = at::device(at::kCUDA).dtype((was_widened ? read[0] : result).dtype());
        return fill(at::empty(result.sizes(), options), result);
      });
    }
    return results;
  }

  size_t argument_returned_as(const c10::Argument& returned) const {
    auto is_it = [&](const c10::Argument& argument) {
      return is_written(argument) &&
             argument.alias_info()->beforeSets() == returned.alias_info()->beforeSets();
    };
    return std::ranges::find_if(schema_.arguments(), is_it) - schema_.arguments().begin();
  }

  c10::OperatorHandle handle_;
  const c10::FunctionSchema& schema_;
  c10::SafeKernelFunction cuda_kernel_;
  Kind kind_;
  bool is_random_, writes_arguments_;
};

// Whether an operator computes values on CUDA, and the CPU can compute them in its place.
bool needs_stand_in(const c10::OperatorHandle& handle) {
  const c10::FunctionSchema& schema = handle.schema();
  if (!schema.name().starts_with("aten::")) return false;
  std::string name = schema.name().substr(std::strlen("aten::"));
  if (matches(name, {"copy_", "convolution", "convolution_backward"})) {
    return schema.overload_name().empty();
  }
  bool is_view = std::ranges::any_of(
      schema.returns(), [](auto& result) { return result.alias_info() && !is_written(result); });
  bool is_bookkeeping = matches(
      name, {"empty*", "resize*", "_resize*", "set_", "is_set_to", "record_stream", "is_pinned",
             "_pin_memory", "_local_scalar_dense", "_efficientzerotensor", "_fused_sdp_choice"});
  bool is_dense = !matches(name, {"_nested*", "_sparse*", "_to_sparse*"});
  bool runs_on_cpu = handle.hasKernelForDispatchKey(DispatchKey::CPU) ||
                     handle.hasKernelForDispatchKey(DispatchKey::CompositeExplicitAutograd);
  return handle.hasKernelForDispatchKey(DispatchKey::CUDA) && runs_on_cpu && is_dense && !is_view &&
         !is_bookkeeping;
}

struct IgnoreWarnings : c10::WarningHandler {
  void process(const c10::Warning&) override {}
};

}  // namespace

extern "C" void sim_replace_operators() {
  IgnoreWarnings about_overriding;
  c10::WarningUtils::WarningHandlerGuard guard(&about_overriding);
  // Never destroyed, which would undo the replacements.
  auto* library =
      new torch::Library(torch::Library::IMPL, "aten", DispatchKey::CUDA, __FILE__, __LINE__);
  for (const c10::OperatorName& name : c10::Dispatcher::singleton().getAllOpNames()) {
    auto handle = c10::Dispatcher::singleton().findSchema(name);
    if (!handle || !needs_stand_in(*handle)) continue;
    library->impl(c10::toString(name).c_str(),
                  torch::CppFunction::makeFromBoxedFunctor(std::make_unique<Operator>(*handle)));
  }
}

}  // namespace sim
