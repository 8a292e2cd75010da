// Calls the C interface's ops from Python through tvm-ffi, which takes a tensor by DLPack in a
// fraction of a microsecond. It links neither tilepipe nor PyTorch.
//
// A call's arguments are the C function's address and then its parameters, and it returns the code.
//
//   A tensor             A DLPack tensor, the address of a DLTensor, or None
//   An operand           Nine values, in the order of `take(const tilepipe_operand*&)`
//   Any other struct     The name and the value of each member that is set, and then None
//   Any other pointer    An integer or None
#include <array>
#include <bit>
#include <concepts>
#include <forward_list>
#include <memory_resource>
#include <string>
#include <string_view>
#include <tuple>
#include <tvm/ffi/container/tensor.h>
#include <tvm/ffi/function.h>
#include <utility>

#include "tilepipe.h"

namespace {

namespace ffi = tvm::ffi;

constexpr const char* kBadValue = "tilepipe.InvalidArgumentError";

// `visit(name, member)` is called for each member, until it returns true.
#define MEMBER(name) visit(#name, of.name)

bool members(tilepipe_gemm_options& of, auto visit) {
  return MEMBER(workspace) || MEMBER(workspace_bytes) || MEMBER(bias) || MEMBER(a_scale) ||
         MEMBER(b_scale) || MEMBER(alpha) || MEMBER(beta) || MEMBER(c) || MEMBER(residual) ||
         MEMBER(activation) || MEMBER(gate) || MEMBER(gate_limit) || MEMBER(limit_gate) ||
         MEMBER(counts) || MEMBER(group_layout) || MEMBER(group_alignment) ||
         MEMBER(expected_count) || MEMBER(clear_padding) || MEMBER(batch_invariant) ||
         MEMBER(constant_weights) || MEMBER(fast_accumulation) || MEMBER(max_sms) ||
         MEMBER(power_of_two_scales) || MEMBER(custom_source) || MEMBER(custom_type) ||
         MEMBER(custom_members) || MEMBER(custom_member_bytes);
}

bool members(tilepipe_linear_options& of, auto visit) {
  return MEMBER(workspace) || MEMBER(workspace_bytes) || MEMBER(bias) || MEMBER(token_format) ||
         MEMBER(input_scale) || MEMBER(batch_invariant) || MEMBER(constant_weights) ||
         MEMBER(power_of_two_scales);
}

bool members(tilepipe_precompile_options& of, auto visit) {
  return MEMBER(arch) || MEMBER(folder) || MEMBER(sms) || MEMBER(candidates);
}

bool members(tilepipe_experts& of, auto visit) {
  return MEMBER(up) || MEMBER(down) || MEMBER(up_bias) || MEMBER(down_bias) ||
         MEMBER(value_tensor_scale) || MEMBER(gate) || MEMBER(activation) || MEMBER(gate_limit) ||
         MEMBER(limit_gate) || MEMBER(first_expert) || MEMBER(total_experts);
}

bool members(tilepipe_expert_layer_options& of, auto visit) {
  return MEMBER(workspace) || MEMBER(workspace_bytes) || MEMBER(batch_invariant) ||
         MEMBER(power_of_two_scales) || MEMBER(max_sms);
}

bool members(tilepipe_quantize_options& of, auto visit) {
  return MEMBER(round_scales_up) || MEMBER(given_tensor_scale);
}

bool members(tilepipe_scatter_add_options& of, auto visit) {
  return MEMBER(alpha) || MEMBER(deterministic);
}

bool members(tilepipe_column_sum_options& of, auto visit) {
  return MEMBER(workspace) || MEMBER(workspace_bytes) || MEMBER(deterministic);
}

#undef MEMBER

// Reads a call's arguments in order, and keeps what their pointers point to.
class Reader {
 public:
  explicit Reader(ffi::PackedArgs arguments) : arguments_(arguments) {}

  template <std::integral T> void take(T& to) {
    const auto value = next<int64_t>("an integer");
    if (!std::in_range<T>(value))
      fail(kBadValue, std::to_string(value) + ", which is out of range");
    to = static_cast<T>(value);
  }

  template <std::floating_point T> void take(T& to) {
    to = static_cast<T>(next<double>("a number"));
  }

  template <std::floating_point T> void take(const T*& to) {
    T& kept = keep<T>();
    take(kept);
    to = &kept;
  }

  void take(const char*& to) {
    const std::string& given = text();
    if (given.find('\0') != std::string::npos)
      fail(kBadValue, "text with a null character; it must have none");
    to = given.c_str();
  }

  void take(const void*& to) { to = text().data(); }

  // A workspace may be given as a tensor.
  template <class T> void take(T*& to) {
    const ffi::AnyView value = next();
    if (const auto tensor = value.try_cast<DLTensor*>()) {
      to = reinterpret_cast<T*>(static_cast<char*>((*tensor)->data) + (*tensor)->byte_offset);
    } else {
      to = std::bit_cast<T*>(value == nullptr ? 0 : value.cast<intptr_t>());
    }
  }

  void take(const DLTensor*& to) {
    const ffi::AnyView value = next();
    if (const auto tensor = value.try_cast<DLTensor*>()) {
      to = *tensor;
    } else if (const auto address = value.try_cast<void*>()) {
      to = static_cast<const DLTensor*>(*address);
    } else {
      fail("TypeError", "a " + value.GetTypeKey() + "; it must be a tensor");
    }
  }

  void take(const tilepipe_operand*& to) {
    auto& of = keep<tilepipe_operand>();
    of.size = sizeof of;
    take_as("format", of.format);
    take_as("group_size", of.group_size);
    take_as("packed", of.packed);
    take_as("k", of.k);
    take_as("interleaved_scales", of.interleaved_scales);
    take_as("values", of.values);
    take_as("scales", of.scales);
    take_as("tensor_scale", of.tensor_scale);
    take_as("zero_points", of.zero_points);
    to = &of;
  }

  template <class T>
    requires requires(T of) { of.size; }
  void take(const T*& to) {
    T& of = keep<T>();
    of.size = sizeof of;
    while (const auto given = next().template try_cast<ffi::String>()) {
      const std::string_view wanted(given->data(), given->size());
      const bool found = members(of, [&](std::string_view name, auto& member) {
        if (name == wanted) take_as(name, member);
        return name == wanted;
      });
      if (!found) throw ffi::Error("TypeError", "there is no member " + std::string(wanted), "");
    }
    to = &of;
  }

 private:
  template <class T> void take_as(std::string_view name, T& to) {
    name_ = name;
    take(to);
    name_ = "an argument";
  }

  [[noreturn]] void fail(const char* kind, const std::string& what) const {
    throw ffi::Error(kind, std::string(name_) + " is " + what, "");
  }

  ffi::AnyView next() {
    if (at_ == arguments_.size()) fail("TypeError", "missing");
    return arguments_[at_++];
  }

  template <class T> T next(const char* wanted) {
    const ffi::AnyView value = next();
    if (auto cast = value.try_cast<T>()) return *std::move(cast);
    fail("TypeError", "a " + value.GetTypeKey() + "; it must be " + wanted);
  }

  const std::string& text() {
    const auto bytes = next<ffi::Bytes>("bytes");
    return texts_.emplace_front(bytes.data(), bytes.size());
  }

  template <class T> T& keep() {
    return *std::pmr::polymorphic_allocator<>(&arena_).new_object<T>();
  }

  ffi::PackedArgs arguments_;
  int at_ = 0;
  std::string_view name_ = "an argument";
  std::forward_list<std::string> texts_;
  std::array<std::byte, 1024> buffer_;
  std::pmr::monotonic_buffer_resource arena_{buffer_.data(), buffer_.size()};
};

template <class... Parameters>
int64_t call(tilepipe_code (*function)(Parameters...), ffi::PackedArgs arguments) {
  Reader reader(arguments);
  reader.take(function);
  std::tuple<Parameters...> parameters;
  std::apply([&](auto&... each) { (reader.take(each), ...); }, parameters);
  return std::apply(function, parameters);
}

}  // namespace

#define EXPORT(name)                                                                              \
  extern "C" TVM_FFI_DLL_EXPORT int __tvm_ffi_##name(void* /*self*/, const TVMFFIAny* arguments,  \
                                                     int32_t count, TVMFFIAny* result) {          \
    TVM_FFI_SAFE_CALL_BEGIN();                                                                    \
    *reinterpret_cast<ffi::Any*>(result) = call(                                                  \
        decltype(&tilepipe_##name){}, {reinterpret_cast<const ffi::AnyView*>(arguments), count}); \
    TVM_FFI_SAFE_CALL_END();                                                                      \
  }

// NOLINTBEGIN(bugprone-reserved-identifier): tvm-ffi looks for these names.
EXPORT(gemm)
EXPORT(gemm_explain)
EXPORT(gemm_tune)
EXPORT(gemm_precompile)
EXPORT(linear)
EXPORT(prepare)
EXPORT(expert_layer)
EXPORT(expert_layer_workspace_bytes)
EXPORT(quantize)
EXPORT(dequantize)
EXPORT(prune)
EXPORT(scatter_add)
EXPORT(column_sum)
// NOLINTEND(bugprone-reserved-identifier)
