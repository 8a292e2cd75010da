// What the tests of SM100's and SM120's machine code share.
#pragma once

#include <algorithm>
#include <string>
#include <vector>

#include <tilepipe/ops/blackwell/config.h>

#include "tests/support/machine_code.h"

namespace tilepipe::testing {

// A pair of operands, and the instruction that multiplies them.
struct Format {
  detail::BlackwellConfig types;
  const char* ptx;
  const char* sass;
};

// With TMA for all, for all but the scales, and for nothing. Each kernel must be among `listed`.
inline void check_each_way_of_loading(const std::string& arch, detail::BlackwellConfig config,
                                      KernelSpec (*kernel_for)(const detail::BlackwellConfig&),
                                      const std::vector<KernelSpec>& listed) {
  const auto check_listed_and_clean = [&] {
    const KernelSpec kernel = kernel_for(config);
    CHECK_EQ(std::ranges::count(listed, kernel.type, &KernelSpec::type), 1);
    check_clean(arch, kernel);
  };
  check_listed_and_clean();
  config.tile_n = 128;
  config.tma_scales = !config.block_scaled();
  config.output = DType::kF32;
  check_listed_and_clean();
  config.tma_operands = config.tma_scales = config.tma_output = false;
  config.output = DType::kF16;
  check_listed_and_clean();
}

}  // namespace tilepipe::testing
