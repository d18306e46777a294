// Replaces each of torch's CUDA kernels by its CPU kernel, on the same memory. Allocation, views, copies between
// devices, streams, generators and the choice of attention kernel stay torch's own CUDA code.
//
// The other parts are headers of this one file, since each file that includes ATen takes many seconds to compile.
#include <ATen/CPUGeneratorImpl.h>
#include <torch/library.h>

#include "attention.h"
#include "copies.h"
#include "costs.h"
#include "shapes.h"
#include "tensors.h"

namespace {
using torch::jit::Stack;

// ---- Before an operation ----

// The tensors that must be on the card. As in CUDA, scalars and indices may stay on the CPU.
std::vector<Tensor> operands_of(const Stack& arguments) {
  std::vector<Tensor> operands;
  for (const auto& argument : arguments) {
    bool is_indices = argument.isOptionalTensorList();
    map_tensors(argument, [&](const Tensor& tensor) {
      if (tensor.defined() && !(tensor.is_cpu() && (tensor.dim() == 0 || is_indices))) {
        operands.push_back(tensor);
      }
      return tensor;
    });
  }
  return operands;
}

// The card that a device= argument names, or else the first operand's.
c10::Device card_of(const Stack& arguments, const std::vector<Tensor>& operands) {
  c10::Device card(at::kCUDA);
  auto first = std::find_if(operands.begin(), operands.end(), [](const Tensor& tensor) { return tensor.is_cuda(); });
  if (first != operands.end()) {
    card = first->device();
  }
  for (const auto& argument : arguments) {
    if (argument.isDevice() && argument.toDevice().is_cuda()) {
      card = argument.toDevice();
    }
  }
  return card.has_index() ? card : c10::impl::VirtualGuardImpl(at::kCUDA).getDevice();
}

// Whether the operation is large enough to be skipped.
bool is_dry(const std::string& name, const Stack& arguments, const std::vector<Tensor>& operands, double bytes) {
  if (bytes > fakecuda_dry_above()) {
    return true;
  }
  // Small operands may give a large result.
  if (name == "aten::mm") {
    return double(operands[0].size(0)) * operands[1].size(-1) * operands[0].itemsize() > fakecuda_dry_above();
  }
  if (name == "aten::index_select" && operands[0].numel() != 0 && operands[0].dim() != 0) {
    double slice_bytes = bytes_of(operands[0]) / operands[0].size(arguments[1].toInt());
    return slice_bytes * arguments[2].toTensor().numel() > fakecuda_dry_above();
  }
  return false;
}

// The card's own generator gives the seed and moves on, so that seeding it and restoring its state work as usual.
at::Generator cpu_generator(const c10::IValue& given, c10::Device card) {
  at::Generator source = given.isNone() ? at::globalContext().defaultGenerator(card) : given.toGenerator();
  TORCH_CHECK(source.device().is_cuda(), "Expected a 'cuda' device type for generator but found 'cpu'");
  at::Generator generator = at::detail::createCPUGenerator(source.current_seed() * 1000003 + source.get_offset());
  source.set_offset(source.get_offset() + 4);  // torch accepts only multiples of 4
  return generator;
}

// The arguments as a CPU kernel takes them, or a meta kernel if the operation is dry.
Stack stand_ins_for(const c10::FunctionSchema& schema, const Stack& arguments, c10::Device card, bool dry) {
  Stack stand_ins;
  for (size_t i = 0; i < arguments.size(); ++i) {
    if (arguments[i].isDevice()) {
      stand_ins.push_back(c10::Device(at::kCPU));
    } else if (schema.arguments()[i].name() == "generator") {
      stand_ins.push_back(cpu_generator(arguments[i], card));
    } else {
      stand_ins.push_back(map_tensors(arguments[i], dry ? meta_like : cpu_alias));
    }
  }
  return stand_ins;
}

// ---- After it ----

bool is_written(const c10::Argument& argument) {
  return argument.alias_info() && argument.alias_info()->isWrite();
}

// A kernel resizes an empty out= argument. That happened to the stand-in, so the card's tensor has to follow.
void resize_outs(const c10::FunctionSchema& schema, const Stack& arguments, const Stack& stand_ins, bool dry) {
  for (size_t i = 0; i < arguments.size(); ++i) {
    if (!is_written(schema.arguments()[i]) || !arguments[i].isTensor()) {
      continue;
    }
    const Tensor& out = arguments[i].toTensor();
    const Tensor& result = stand_ins[i].toTensor();
    if (out.sizes() == result.sizes()) {
      continue;
    }
    out.resize_(result.sizes());
    if (!dry) {
      cpu_alias(out).copy_(result);
    }
  }
}

// The position of the argument that an in-place or out= operation returns under this alias.
size_t returned_argument(const c10::FunctionSchema& schema, const c10::AliasInfo& alias) {
  const auto& arguments = schema.arguments();
  auto found = std::find_if(arguments.begin(), arguments.end(), [&](const c10::Argument& argument) {
    return is_written(argument) && *argument.alias_info() == alias;
  });
  return found - arguments.begin();
}

// ---- The one kernel that stands for all of them ----

void kernel(const c10::OperatorHandle& op, Stack* stack) {
  const c10::FunctionSchema& schema = op.schema();
  const std::string& name = schema.name();
  const Stack arguments = torch::jit::pop(*stack, schema.arguments().size());
  const std::vector<Tensor> operands = operands_of(arguments);
  const c10::Device card = card_of(arguments, operands);
  double bytes = 0;
  for (const Tensor& operand : operands) {
    TORCH_CHECK(operand.device() == card,
                "Expected all tensors to be on the same device, but found at least two devices, ", card, " and ",
                operand.device(), "! (", name, ")");
    bytes += bytes_of(operand);
  }
  c10::DeviceGuard on_card(card);
  // Autocast, dispatch modes and autograd have seen this operation, and must not see its stand-in too.
  c10::impl::ExcludeDispatchKeyGuard plain(c10::autocast_dispatch_keyset | c10::python_ks |
                                           c10::autograd_dispatch_keyset_with_ADInplaceOrView);

  // As on a card, these can fail only before anything is written, so the operation can be run again.
  if (kMatrixProducts.contains(name)) {
    keep_workspace(card);
  }
  load_kernel(name, card);

  const bool dry = is_dry(name, arguments, operands, bytes);
  const Stack stand_ins = stand_ins_for(schema, arguments, card, dry);
  Stack results = stand_ins;  // a boxed call replaces its arguments by its results
  if (is_fused_attention(name)) {
    attend(schema, results, dry);
  } else if (dry) {
    infer_shapes(op, results);
  } else {
    op.redispatchBoxed(c10::DispatchKeySet(c10::DispatchKey::CPU), &results);
  }

  resize_outs(schema, arguments, stand_ins, dry);
  for (size_t i = 0; i < results.size(); ++i) {
    if (const c10::AliasInfo* alias = schema.returns()[i].alias_info()) {
      stack->push_back(arguments[returned_argument(schema, *alias)]);
      continue;
    }
    stack->push_back(map_tensors(results[i], [&](const Tensor& result) {
      bytes += bytes_of(result);
      return upload(result, card);
    }));
  }
  book(card, flops_of(name, arguments, results), bytes);
}

// ---- Putting it in place ----

bool is_view(const c10::FunctionSchema& schema) {
  const auto& returns = schema.returns();
  return !returns.empty() && returns[0].alias_info() && !is_written(returns[0]);
}

bool needs_replacing(const c10::OperatorHandle& op) {
  // These launch no kernel, apart from copy_, which has a replacement of its own.
  static const std::set<std::string> kept{
      "aten::empty",     "aten::empty_strided",     "aten::resize_",
      "aten::set_",      "aten::record_stream",     "aten::_local_scalar_dense",
      "aten::is_set_to", "aten::_fused_sdp_choice", "aten::_efficientzerotensor",
      "aten::copy_",
  };
  const std::string& name = op.schema().name();
  if (!name.starts_with("aten::") || kept.contains(name) || is_view(op.schema())) {
    return false;
  }
  // A convolution is taken whole, before it picks a backend that has no CPU kernel.
  bool is_convolution = name == "aten::convolution" || name == "aten::_convolution";
  return is_convolution || op.hasKernelForDispatchKey(c10::DispatchKey::CUDA);
}

// Never destroyed, since that would take its kernels out again.
torch::Library& new_library(c10::DispatchKey key) {
  return *new torch::Library(torch::Library::IMPL, "aten", key, __FILE__, __LINE__);
}

void replace_kernels() {
  torch::Library& cuda = new_library(c10::DispatchKey::CUDA);
  for (const auto& name : c10::Dispatcher::singleton().getAllOpNames()) {
    auto op = c10::Dispatcher::singleton().findSchema(name);
    if (op && needs_replacing(*op)) {
      cuda.impl(c10::toString(name).c_str(), torch::CppFunction::makeFromBoxedFunction<&kernel>());
    }
  }
  cuda.impl("copy_", copy_with_card);
  if (getenv("FAKECUDA_DRY_ABOVE")) {
    new_library(c10::DispatchKey::CPU).impl("copy_", copy_in_ram);
  }
}

// An operator, so that Python can call it with torch's warning about overridden kernels silenced.
TORCH_LIBRARY(fakecuda, library) {
  library.def("replace_kernels", replace_kernels);
}
}  // namespace
