#include <algorithm>
#include <utility>

#include <absl/strings/str_format.h>

#include <tilepipe/ops/arguments.h>
#include <tilepipe/ops/blackwell/launch.h>
#include <tilepipe/ops/blackwell/parts.h>
#include <tilepipe/ops/spelling.h>
#include <tilepipe/pipeline/bind.h>

namespace tilepipe::detail {
namespace {

using Operand = BlackwellProduct::Operand;
using Way = MatrixAccess::Way;

Operand operand_of(const MicroRef& tensor) {
  return {element_type_of(tensor.format), tensor.values, tensor.scales, tensor.scale_layout,
          tensor.format == MicroFormat::kNvFp4 ? tensor.tensor_scale.data : nullptr};
}

bool scales_fit_tma(const Operand& operand) {
  return operand.scale_layout == ScaleLayout::kInterleaved &&
         fits_tma(operand.scales, Way::kTmaLoad);
}

// Interleaved scales as `TmaScales` wants them.
TensorRef as_atoms(const TensorRef& scales) {
  return {scales.data,
          DType::kU32,
          {scales.rows(), scales.cols() / kScaleAtomBytes, kScaleAtomWords},
          {scales.strides[0] / 4, kScaleAtomWords, 1}};
}

// The boxes come from the same layouts as the kernel's tiles.
absl::Status bind_tiled(const DeviceContext& device, const char* name, const TensorRef& tensor,
                        Way way, const Layout& tile, MatrixHandle& matrix) {
  return bind(device, name, tensor, {tensor.dtype, way, TmaBox::of(tile, size_of(tensor.dtype))},
              matrix);
}

// Packed fp4 as `TmaSpreadSource` wants it.
TensorMapSpec spreading(const TensorRef& values, int box_rows) {
  const i64 row_bytes = values.rows() > 1 ? values.strides[0] : values.cols();
  return {.address = values.data,
          .rank = 3,
          .dims = {2 * values.cols(), values.rows(), 1},
          .stride_bytes = {row_bytes, row_bytes * values.rows()},
          .box = {kSpreadElements, box_rows, 1},
          .swizzle_bytes = 128,
          .spread_nibbles = true};
}

absl::Status bind_values(const DeviceContext& device, const char* name, const Operand& operand,
                         const BlackwellConfig& config, const Layout& tile, MatrixHandle& matrix) {
  if (config.tma_operands && config.spreads(operand.element)) {
    TILEPIPE_ASSIGN_OR_RETURN(matrix.map,
                              device.encode(spreading(operand.values, tile.mode(0).size())));
    return absl::OkStatus();
  }
  return bind_tiled(device, name, operand.values,
                    config.tma_operands ? Way::kTmaLoad : Way::kThreads, tile, matrix);
}

absl::Status bind_scales(const DeviceContext& device, const char* name, const Operand& operand,
                         const BlackwellConfig& config, ScaleHandle<>& scales) {
  scales.layout = operand.scale_layout;
  if (!config.tma_scales) return bind(device, name, operand.scales, {DType::kU8}, scales.matrix);
  return bind_tiled(device, name, as_atoms(operand.scales), Way::kTmaLoad,
                    scale_atoms_layout(config.scales_per_row()), scales.matrix);
}

ScaleAndBias scale_and_bias_of(const BlackwellProduct& product) {
  ScaleAndBias finish{};
  finish.a_scale.address = reinterpret_cast<u64>(product.a.tensor_scale);
  finish.b_scale.address = reinterpret_cast<u64>(product.b.tensor_scale);
  if (product.bias) {
    finish.bias_address = reinterpret_cast<u64>(product.bias->data);
    finish.bias_stride = product.bias->strides.back();
    finish.bias_size = static_cast<int>(product.bias->cols());
    finish.bias_type = product.bias->dtype;
  }
  return finish;
}

}  // namespace

BlackwellProduct BlackwellProduct::dense(const TensorRef& a, const TensorRef& b, const TensorRef& d,
                                         const TensorRef* bias, int max_sms) {
  return {.a = {a.dtype, a},
          .b = {b.dtype, b},
          .k = a.cols(),
          .d = d,
          .bias = bias != nullptr ? std::optional(*bias) : std::nullopt,
          .max_sms = max_sms};
}

BlackwellProduct BlackwellProduct::microscaled(const MicroProduct& product) {
  return {.a = operand_of(product.a),
          .b = operand_of(product.b),
          .scale_block = block_of(product.a.format),
          .k = product.a.k,
          .d = product.d,
          .bias = product.bias,
          .max_sms = product.max_sms};
}

BlackwellConfig BlackwellProduct::access(bool spread_fp4) const {
  const auto fits = [&](const Operand& operand) {
    return fits_tma(operand.values, Way::kTmaLoad) &&
           (!spread_fp4 || operand.element != DType::kE2m1 ||
            validate(spreading(operand.values, kScaleAtomRows)).ok());
  };
  const bool tma_operands = fits(a) && fits(b);
  return {
      .a = a.element,
      .b = b.element,
      .scale_block = scale_block,
      .output = d.dtype,
      .tma_operands = tma_operands,
      .tma_scales = tma_operands && (scale_block == 0 || (scales_fit_tma(a) && scales_fit_tma(b))),
      .tma_output = fits_tma(d, Way::kTmaStore),
      .spread_fp4 = spread_fp4};
}

absl::Status BlackwellProduct::launch(const Module& module, const char* kernel,
                                      const BlackwellConfig& config, const Stream& stream) const {
  const DeviceContext& device = stream.device();
  const Way store = config.tma_output ? Way::kTmaStore : Way::kThreads;
  BlackwellParams<> params{};
  TILEPIPE_RETURN_IF_ERROR(bind_values(device, "a", a, config, config.a_layout(), params.a));
  TILEPIPE_RETURN_IF_ERROR(bind_values(device, "b", b, config, config.b_layout(), params.b));
  TILEPIPE_RETURN_IF_ERROR(bind_tiled(device, "d", d, store, config.output_layout(), params.d));
  if (config.block_scaled()) {
    TILEPIPE_RETURN_IF_ERROR(bind_scales(device, "a.scales", a, config, params.sfa));
    TILEPIPE_RETURN_IF_ERROR(bind_scales(device, "b.scales", b, config, params.sfb));
  }
  params.scale_and_bias = scale_and_bias_of(*this);
  params.schedule =
      TileSchedule::over(params.d.rows, params.d.cols, {config.tile_m, config.tile_n}, {});
  // With K = 0 one tile of zeros is multiplied.
  params.k_tiles = std::max(ceil_div(static_cast<int>(k), config.tile_k), 1);

  TILEPIPE_ASSIGN_OR_RETURN(const Kernel loaded,
                            module.kernel(device, blackwell_kernel_type(kernel, config)));
  const int blocks = loaded.persistent_blocks(params.schedule.count());
  return loaded.launch(stream, max_sms > 0 ? std::min(blocks, max_sms) : blocks, params);
}

std::vector<BlackwellConfig> blackwell_accesses() {
  using enum DType;
  constexpr BlackwellConfig kInputs[] = {{kBf16, kBf16},     {kF16, kF16},       {kE2m1, kE2m1, 16},
                                         {kE2m1, kE2m1, 32}, {kE4m3, kE4m3, 32}, {kE4m3, kE2m1, 32},
                                         {kE2m1, kE4m3, 32}};
  std::vector<BlackwellConfig> all;
  for (BlackwellConfig config : kInputs) {
    for (const auto& [operands, scales] : {std::pair{true, true}, {true, false}, {false, false}}) {
      if (operands != scales && !config.block_scaled()) continue;
      config.tma_operands = operands;
      config.tma_scales = scales;
      for (const DType output : {kBf16, kF16, kF32}) {
        config.output = output;
        for (const bool tma_output : {true, false}) {
          config.tma_output = tma_output;
          all.push_back(config);
        }
      }
    }
  }
  return all;
}

std::string blackwell_kernel_type(const char* kernel, const BlackwellConfig& c) {
  constexpr BlackwellConfig kUsual;
  const auto type = [](DType of) { return absl::StrCat("tilepipe::", spelling_of(of)); };
  Members members;
  members.add("a", type(c.a));
  members.add("b", type(c.b));
  members.add_number("scale_block", c.scale_block, kUsual.scale_block);
  members.add("output", type(c.output));
  members.add_number("tile_m", c.tile_m, kUsual.tile_m);
  members.add_number("tile_n", c.tile_n, kUsual.tile_n);
  members.add_number("tile_k", c.tile_k, kUsual.tile_k);
  members.add_number("stages", c.stages, kUsual.stages);
  members.add_number("output_rows", c.output_rows, kUsual.output_rows);
  members.add_flag("tma_operands", c.tma_operands, kUsual.tma_operands);
  members.add_flag("tma_scales", c.tma_scales, kUsual.tma_scales);
  members.add_flag("tma_output", c.tma_output, kUsual.tma_output);
  members.add_flag("spread_fp4", c.spread_fp4, kUsual.spread_fp4);
  return absl::StrFormat("tilepipe::detail::%s<tilepipe::detail::BlackwellConfig%s>", kernel,
                         members.text());
}

}  // namespace tilepipe::detail
