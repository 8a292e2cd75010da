// Kernels from PTX text, for a `ptx:` device.
#pragma once

#include <atomic>
#include <span>
#include <string>

#include <absl/strings/str_join.h>

#include <tilepipe/runtime/device/kernel.h>

#include "tests/support/testing.h"

namespace tilepipe::testing {

inline DeviceContext interpreter(const DeviceOptions& options = {.sms = 4},
                                 const std::string& arch = "sm90") {
  return must(DeviceContext::open("ptx:" + arch, options));
}

inline absl::StatusOr<Kernel> load_ptx(const DeviceContext& device, const std::string& text) {
  static std::atomic<int> loads = 0;
  return Kernel::load(device, absl::StrFormat("text %d", ++loads), [&] {
    return absl::StatusOr<detail::KernelImage>({.name = "Written", .cubin = text});
  });
}

// A module as tilepipe's compilers make one, whose kernel has `params`. `body` starts on line 6 and
// `functions` stand at the end.
inline std::string module_text(const isa::detail::KernelFacts& facts, const std::string& body = "",
                               const std::string& functions = "") {
  const std::span bytes(reinterpret_cast<const u8*>(&facts), sizeof facts);
  return absl::StrFormat(
      ".version 8.7 .target sm_90a .address_size 64\n"
      ".global .align 4 .b8 tilepipe_facts[] = {%s};\n"
      ".const .align 8 .b8 tilepipe_probe[24];\n"
      ".visible .entry tilepipe_kernel(.param .align 8 .b8 params[%d]) .minnctapersm %d\n"
      "{\n%s\n}\n%s",
      absl::StrJoin(bytes, ",", [](std::string* text, u8 byte) { *text += std::to_string(byte); }),
      facts.params_bytes, facts.shape.blocks_per_sm, body, functions);
}

}  // namespace tilepipe::testing
