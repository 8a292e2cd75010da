// Whole expert layers, beside a copy of the weights that their tokens touch.
//
// The host could neither draw nor check gigabytes, so the experts take turns at being one of two,
// and the tokens one of four. Every row of the output is then one of four in float64.
#include <cmath>
#include <random>
#include <set>

#include <tilepipe/ops/experts/reference.h>
#include <tilepipe/ops/formats/convert.h>

#include "data.h"
#include "session.h"

namespace tilepipe::timing {
namespace {

constexpr i64 kExpertKinds = 2;
constexpr i64 kTokenKinds = 4;

struct ExpertModel {
  const char* name;
  i64 experts;
  i64 top_k;
  i64 hidden;
  i64 inner;
  bool as_gpt_oss;  // Interleaved gates, its own activation, and biases.
};

absl::StatusOr<HostTensor> scaled_pattern(const Extents& shape, double scale, u64 seed) {
  TILEPIPE_ASSIGN_OR_RETURN(const i64 elements, byte_size(DType::kU8, shape));
  TILEPIPE_ASSIGN_OR_RETURN(
      HostTensor drawn,
      HostTensor::normal(DType::kBf16, {std::min<i64>(elements, 1'000'003)}, seed));
  for (i64 i = 0; i < drawn.size(); ++i) drawn.set(i, drawn.get(i) * scale);
  return repeat_on_host(drawn, shape);
}

absl::StatusOr<HostExperts> expert_kinds(const ExpertModel& model, Format format,
                                         const DeviceContext& device) {
  // A product keeps the size of its input.
  const auto weights = [&](i64 rows, i64 cols, u64 seed) -> absl::StatusOr<HostOperand> {
    TILEPIPE_ASSIGN_OR_RETURN(
        HostTensor plain, scaled_pattern({kExpertKinds, rows, cols}, 1 / std::sqrt(cols), seed));
    return convert(HostOperand(std::move(plain)), format, device);
  };
  TILEPIPE_ASSIGN_OR_RETURN(const HostOperand up, weights(2 * model.inner, model.hidden, 1));
  TILEPIPE_ASSIGN_OR_RETURN(const HostOperand down, weights(model.hidden, model.inner, 2));
  HostExperts kinds{up, down};
  if (!model.as_gpt_oss) return kinds;
  kinds.gate = Gate::kInterleaved;
  kinds.activation = Activation::kClampedSwiglu;
  TILEPIPE_ASSIGN_OR_RETURN(kinds.up_bias,
                            HostOperand::of(scaled_pattern({kExpertKinds, up.rows()}, 0.5, 3)));
  TILEPIPE_ASSIGN_OR_RETURN(kinds.down_bias,
                            HostOperand::of(scaled_pattern({kExpertKinds, down.rows()}, 0.5, 4)));
  return kinds;
}

// All of a model's experts on the device, and the races of batches through them.
class ExpertRaces {
 public:
  ExpertRaces(const ExpertModel& model, const HostExperts& kinds, Session& session)
      : model_(model), kinds_(kinds), session_(session), arena_(session.stream) {}

  absl::Status prepare() {
    TILEPIPE_ASSIGN_OR_RETURN(experts_.up, upload_all(kinds_.up));
    TILEPIPE_ASSIGN_OR_RETURN(experts_.down, upload_all(kinds_.down));
    for (const auto& [host, bias] : {std::pair{&kinds_.up_bias, &experts_.up_bias},
                                     {&kinds_.down_bias, &experts_.down_bias}}) {
      if (!*host) continue;
      TILEPIPE_ASSIGN_OR_RETURN(
          *bias, arena_.repeat(*(*host)->as<HostTensor>(), {model_.experts, (*host)->cols()}));
    }
    const Extents choices{kTokenKinds, model_.top_k};
    TILEPIPE_ASSIGN_OR_RETURN(tokens_, scaled_pattern({kTokenKinds, model_.hidden}, 1, 5));
    TILEPIPE_ASSIGN_OR_RETURN(weights_, HostTensor::normal(DType::kF32, choices, 6));
    TILEPIPE_ASSIGN_OR_RETURN(HostTensor ids, HostTensor::zeros(DType::kI32, choices));
    for (i64 i = 0; i < ids.size(); ++i) ids.set(i, static_cast<double>(i % kExpertKinds));
    if (session_.options.warming) return absl::OkStatus();
    TILEPIPE_ASSIGN_OR_RETURN(expected_, reference_expert_layer(tokens_, ids, weights_, kinds_));
    return absl::OkStatus();
  }

  absl::Status race(i64 tokens, Row row) {
    const std::vector<i64> chosen = choose(tokens);
    const i64 touched = std::ssize(std::set(chosen.begin(), chosen.end()));
    const i64 bytes = touched * expert_bytes_;
    Arena arena(session_.stream);
    // Each copy of the ids has other experts of the same kinds.
    std::vector<TensorRef> ids(session_.copies_of(bytes));
    TILEPIPE_ASSIGN_OR_RETURN(HostTensor moved,
                              HostTensor::zeros(DType::kI64, {tokens, model_.top_k}));
    for (i64 copy = 0; copy < std::ssize(ids); ++copy) {
      for (i64 i = 0; i < moved.size(); ++i)
        moved.set(i, static_cast<double>((chosen[i] + 7 * kExpertKinds * copy) % model_.experts));
      TILEPIPE_ASSIGN_OR_RETURN(ids[copy], arena.upload(moved));
    }
    TILEPIPE_ASSIGN_OR_RETURN(const TensorRef x, arena.repeat(tokens_, {tokens, model_.hidden}));
    TILEPIPE_ASSIGN_OR_RETURN(const TensorRef weights, arena.repeat(weights_, moved.shape()));
    TILEPIPE_ASSIGN_OR_RETURN(const TensorRef out, arena.allocate(DType::kBf16, x.shape));
    TILEPIPE_ASSIGN_OR_RETURN(const size_t room,
                              expert_layer_workspace_bytes(tokens, model_.top_k, experts_));
    TILEPIPE_ASSIGN_OR_RETURN(const DeviceBuffer workspace, session_.device().allocate(room));
    const ExpertLayerOptions options{{workspace.data(), room}, session_.options.batch_invariant};

    const Contender ours{[&](size_t copy) {
                           return expert_layer(x, ids[copy], weights, experts_, out,
                                               session_.stream, options);
                         },
                         {out},
                         [&] { return verify(out); }};
    const Time time = session_.time({our_entry(ours)}, ids.size(), {.sample_seconds = 0.01})[0];
    row.peer = "copy";
    row.mib = static_cast<double>(room) / (1 << 20);
    if (tokens <= 64 && bytes >= 500'000'000)
      row.min_ratio = experts_.up.format().packing() > 1 ? 0.7 : 0.85;
    row.add_note(absl::StrFormat("%d of %d experts, %.0f MB", touched, model_.experts,
                                 static_cast<double>(bytes) / 1e6));
    session_.report(row, time, session_.time_to_move(bytes));
    return absl::OkStatus();
  }

 private:
  // Each token's experts differ, and the choices take turns at the kinds.
  std::vector<i64> choose(i64 tokens) const {
    std::mt19937_64 random(7);
    std::vector<i64> chosen;
    while (std::ssize(chosen) < tokens * model_.top_k) {
      const i64 choice = std::ssize(chosen);
      const i64 id = static_cast<i64>(random() % (model_.experts / kExpertKinds)) * kExpertKinds +
                     choice % kExpertKinds;
      if (std::count(chosen.end() - choice % model_.top_k, chosen.end(), id) == 0)
        chosen.push_back(id);
    }
    return chosen;
  }

  // Repeats a part along its outermost dimension, from the kinds to all the experts.
  absl::Status repeat_part(TensorRef& part) {
    const i64 times = model_.experts / kExpertKinds;
    const i64 bytes = part.shape[0] * part.strides[0] * size_of(part.dtype);
    TILEPIPE_ASSIGN_OR_RETURN(const TensorRef all, arena_.allocate(DType::kU8, {times, bytes}));
    for (i64 i = 0; i < times; ++i)
      TILEPIPE_RETURN_IF_ERROR(session_.stream.copy(all.slice(0, i, i + 1).data, part.data, bytes));
    part.data = all.data;
    part.shape[0] *= times;
    expert_bytes_ += bytes / kExpertKinds;
    return absl::OkStatus();
  }

  absl::StatusOr<GemmOperand> upload_all(const HostOperand& kinds) {
    TILEPIPE_ASSIGN_OR_RETURN(const DeviceOperand few,
                              DeviceOperand::upload_weights(session_.device(), kinds));
    GemmOperand all = owners_.emplace_back(few);
    TILEPIPE_RETURN_IF_ERROR(repeat_part(all.packed ? *all.packed : all.values));
    all.values.shape[0] = model_.experts;
    if (all.scales) TILEPIPE_RETURN_IF_ERROR(repeat_part(*all.scales));
    if (all.affine) TILEPIPE_RETURN_IF_ERROR(repeat_part(all.affine->scales));
    if (all.tensor_scale && all.tensor_scale->cols() > 1)
      TILEPIPE_RETURN_IF_ERROR(repeat_part(*all.tensor_scale));
    return all;
  }

  // In FP8, the tensor cores' error moves a few of the inner values to the next code.
  absl::Status verify(const TensorRef& out) const {
    if (session_.options.warming) return absl::OkStatus();
    const double bound = experts_.down.format().is_block_fp8() ? 0x1p-5 : 0x1p-7;
    TILEPIPE_ASSIGN_OR_RETURN(const HostTensor got, download(session_.device(), out));
    const auto* values = static_cast<const bf16*>(got.view().data);
    const auto* expected = static_cast<const double*>(expected_.view().data);
    i64 wrong = 0;
    for (i64 token = 0; token < out.rows(); ++token) {
      double error = 0;
      double size = 0;
      for (i64 col = 0; col < model_.hidden; ++col) {
        const double right = expected[token % kTokenKinds * model_.hidden + col];
        error += std::pow(values[token * model_.hidden + col].to_float() - right, 2);
        size += right * right;
      }
      wrong += error <= bound * bound * size ? 0 : 1;
    }
    return wrong_unless_zero(wrong, "tokens");
  }

  const ExpertModel& model_;
  const HostExperts& kinds_;
  Session& session_;
  Arena arena_;
  std::vector<DeviceOperand> owners_;
  Experts experts_ = kinds_.view();
  i64 expert_bytes_ = 0;  // Of one's weights and scales.
  HostTensor tokens_;
  HostTensor weights_;
  HostTensor expected_;
};

std::string layer_shape(const ExpertModel& model, i64 tokens) {
  return absl::StrFormat("%dx%dx%d", tokens, model.hidden, model.inner);
}

}  // namespace

std::vector<Case> expert_cases(const std::string& suite, bool small) {
  std::vector<Case> cases;
  if (suite != "experts") return cases;
  const std::vector<i64> batches =
      small ? std::vector<i64>{6} : std::vector<i64>{1, 4, 16, 64, 4096};
  const auto add = [&](const ExpertModel& model, const std::vector<const char*>& formats) {
    for (const char* name : formats) {
      const Format format = format_named(name).value_or(Format{});
      const auto run = [=](Session& session, Row row) -> absl::Status {
        TILEPIPE_ASSIGN_OR_RETURN(const HostExperts kinds,
                                  expert_kinds(model, format, session.device()));
        ExpertRaces races(model, kinds, session);
        TILEPIPE_RETURN_IF_ERROR(races.prepare());
        for (const i64 tokens : batches) {
          row.shape = layer_shape(model, tokens);
          TILEPIPE_RETURN_IF_ERROR(races.race(tokens, row));
        }
        return absl::OkStatus();
      };
      cases.push_back({{.op = absl::StrFormat("%s %s", model.name, name_of(format)),
                        .shape = layer_shape(model, batches[0]),
                        .suite = suite},
                       run});
    }
  };
  if (small) {
    add({"gpt-oss", 10, 3, 192, 160, true}, {"mxfp4"});
    return cases;
  }
  add({"DeepSeek-V3", 256, 8, 7168, 2048, false}, {"fp8-block", "bf16", "nvfp4", "int4-group"});
  add({"gpt-oss", 128, 4, 2880, 2880, true}, {"mxfp4", "bf16", "fp8-block"});
  return cases;
}

}  // namespace tilepipe::timing
