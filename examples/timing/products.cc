// The suites of matrix products: their shapes, peers and targets.
#include <algorithm>
#include <array>
#include <chrono>

#include <tilepipe/ops/gemm/pairing.h>

#include "awkward.h"
#include "peers.h"
#include "session.h"

namespace tilepipe::timing {
namespace {

using Shapes = std::vector<Shape>;

constexpr i64 kMostDecodeRows = 128;
constexpr Timing kShortTiming{.sample_seconds = 0.005, .rounds = 11};

void add(Shapes& shapes, bool fp8, std::optional<Format> weights,
         std::initializer_list<std::array<i64, 4>> sizes) {
  for (const auto& [m, n, k, experts] : sizes) shapes.push_back({fp8, m, n, k, experts, weights});
}

constexpr Format kMxFp8 = Format::microscaled(MicroFormat::kMxFp8);
constexpr Format kMxFp4 = Format::microscaled(MicroFormat::kMxFp4);
constexpr Format kNvFp4 = Format::microscaled(MicroFormat::kNvFp4);

Shape resized(Shape shape, const std::array<i64, 4>& sizes) {
  std::tie(shape.m, shape.n, shape.k, shape.experts) = std::tuple_cat(sizes);
  return shape;
}

Shapes blackwell_shapes() {
  const Shapes kinds{{.weights = kMxFp8, .tokens = kMxFp8},
                     {.weights = kNvFp4, .tokens = kNvFp4},
                     {.plain = DType::kE4m3, .scales = Scales::kPerTensor},
                     {.fp8 = true, .scales = Scales::kPowersOfTwo},
                     {.weights = kMxFp4, .tokens = kMxFp4},
                     {.weights = kMxFp4, .tokens = kMxFp8}};
  const std::vector<std::array<i64, 4>> all_sizes{
      {4096, 4096, 4096}, {8192, 8192, 8192}, {4096, 7168, 16384},   {1, 7168, 16384},
      {16, 7168, 16384},  {128, 7168, 16384}, {4096, 7168, 2048, 8}, {16, 7168, 2048, 32}};
  Shapes shapes;
  for (const Shape& kind : kinds) {
    for (const auto& sizes : all_sizes) shapes.push_back(resized(kind, sizes));
  }
  return shapes;
}

Shapes shapes_of(const std::string& suite) {
  if (suite == "blackwell") return blackwell_shapes();
  constexpr std::nullopt_t kDense = std::nullopt;
  const auto has = [&](const char* part) { return suite == part || suite == "invariant"; };
  Shapes s;
  if (has("dense")) {
    add(s, false, kDense, {{2048, 2048, 2048}, {4096, 4096, 4096}, {8192, 8192, 8192}});
    add(s, false, kDense, {{4096, 14336, 4096}, {4096, 4096, 14336}});
  }
  if (has("fp8")) {
    add(s, true, kDense, {{4096, 7168, 16384}, {4096, 4096, 7168}, {4096, 24576, 1536}});
    add(s, true, kDense, {{4096, 2112, 7168}, {4096, 32768, 512}});
  }
  for (const bool fp8 : {false, true}) {
    if (has("middle")) add(s, fp8, kDense, {{512, 4096, 4096}, {1024, 7168, 2048}});
    for (const auto& [n, k] : {std::pair<i64, i64>{7168, 16384}, {4096, 7168}, {4096, 4096}}) {
      if (has("decode")) add(s, fp8, kDense, {{1, n, k}, {16, n, k}, {64, n, k}, {128, n, k}});
    }
    if (has("grouped")) {
      add(s, fp8, kDense, {{4096, 4096, 7168, 8}, {4096, 7168, 2048, 8}});
      add(s, fp8, kDense, {{128, 4096, 7168, 32}, {16, 7168, 2048, 32}});
    }
    if (has("sparse")) {
      const Format sparse = Format::sparse(fp8 ? DType::kE4m3 : DType::kBf16);
      add(s, fp8, sparse, {{4096, 4096, 4096}, {8192, 8192, 8192}, {4096, 14336, 4096}});
      add(s, fp8, sparse, {{16, 14336, 4096}, {128, 14336, 4096}});
    }
    if (suite == "host") add(s, fp8, kDense, {{16, 4096, 4096}, {2048, 2048, 2048}});
  }
  for (const Format& format : kUnpackedFormats) {
    if (suite == "fp4")
      add(s, false, format, {{1, 7168, 16384}, {16, 7168, 16384}, {4096, 7168, 16384}});
  }
  return s;
}

// One of each op, all of one size, so that they share kernels.
Shapes shrunk(const Shapes& shapes) {
  Shapes small;
  for (const Shape& s : shapes) {
    if (std::ranges::count(small, s.op(), &Shape::op) == 0)
      small.push_back(resized(s, {16, 128, 512, std::min<i64>(s.experts, 2)}));
  }
  return small;
}

struct Variant {
  std::string name;
  GemmOptions options;
};

std::vector<Variant> variants_of(const Shape& s) {
  if (s.sparse()) {
    return {
        {"", {}},
        {"constant weights, fast sums", {.constant_weights = true, .fast_accumulation = s.fp8}}};
  }
  if (s.m > kMostDecodeRows || s.experts > 0) return {{"", {}}};
  return {{"", {}}, {"constant weights", {.constant_weights = true}}};
}

struct Rival {
  std::string name;
  std::optional<double> min_ratio;
  const char* goal = "";
  Candidates (*candidates)(const Problem&) = nullptr;  // Null if it is not run here.
  std::optional<Shape> shape = {};                     // If it gets another product than ours.
};

constexpr const char* kCopy = "copy";

bool decodes(const Shape& s) { return s.experts == 0 && s.m <= kMostDecodeRows; }
bool streams_weights(const Shape& s) {
  return decodes(s) && s.m <= 64 && s.weight_bytes() > 100'000'000;
}

std::string cublaslt_name(const Shape& s, const std::string& product = "") {
  const char* experts = s.experts == 0 ? "" : s.called_by_expert() ? ", per expert" : ", batched";
  return "cuBLASLt" + product + experts;
}

// cuBLASLt's blocks of 128 are Hopper's alone, and its FP4 is NVFP4. It is still asked for the
// other products, should a later version have them, and also runs its nearest one.
std::vector<Rival> rivals_on_blackwell(const Shape& s) {
  const char* goal = (decodes(s) ? kBlackwellDecodeGoal : kBlackwellGoal).name;
  const auto nearest = [&](Format format, std::optional<double> min_ratio, const char* its_goal) {
    const Shape other = resized({.weights = format, .tokens = format}, {s.m, s.n, s.k, s.experts});
    return Rival{cublaslt_name(other, " " + name_of(format)), min_ratio, its_goal, cublaslt_product,
                 other};
  };
  std::vector<Rival> rivals;
  if (s.scales == Scales::kPowersOfTwo) {
    // That is the same product, with each scale repeated.
    rivals = {nearest(kMxFp8, kBlackwellRatio, goal)};
  } else if (s.fp8 || s.weights == kMxFp4) {
    rivals = {{cublaslt_name(s), kBlackwellRatio, "", cublaslt_product},
              nearest(s.tokens == kMxFp4 ? kNvFp4 : kMxFp8, std::nullopt, "")};
  } else {
    rivals = {{cublaslt_name(s), kBlackwellRatio, goal, cublaslt_product}};
  }
  if (streams_weights(s)) rivals.push_back({kCopy, 0.9});
  return rivals;
}

std::vector<Rival> rivals_of(const Shape& s, const std::string& arch) {
  const std::optional<double> none;
  if (s.sparse()) {
    return {{"cuSPARSELt", none, kSparseGoal.name, cusparselt_product},
            {"dense cuBLASLt", s.fp8 ? none : 1.5, "", cublaslt_product}};
  }
  if (s.unpacked()) {
    // Both are 85% of what the bytes allow: 16 bits over MXFP4's 4.25, and over 8.
    const double for_few_tokens = s.format().packing() == 2 ? 3.2 : 1.7;
    return {{"cuBLASLt bf16", s.m <= 16 ? for_few_tokens : 0.85, "", cublaslt_product}};
  }
  if (is_blackwell(arch)) return rivals_on_blackwell(s);
  if (s.experts > 0 && !s.fp8) return {{cublaslt_name(s), none, "", cublaslt_product}};

  const char* goal = (decodes(s) ? kDecodeGoal : s.fp8 ? kBlockScaledGoal : kDenseGoal).name;
  std::vector<Rival> rivals{{cublaslt_name(s), kLeastRatio, goal, cublaslt_product}};
  if (s.fp8) rivals.push_back({"DeepGEMM", kLeastRatio, goal});
  if (streams_weights(s)) rivals.push_back({kCopy, 0.9});
  return rivals;
}

absl::StatusOr<std::unique_ptr<Problem>> problem_in(const Session& session, const Shape& shape) {
  return Problem::create(session.stream, shape, session.real() ? kRotationBytes : 0);
}

Timing timing_for(const Shape& shape) {
  // These wait for memory, so they do not need the time that power takes to settle.
  return shape.m <= kMostDecodeRows ? kShortTiming : Timing{};
}

// The tiling and the workspace.
void describe_choice(const Problem& problem, const GemmOptions& options, Row& row) {
  const absl::StatusOr<GemmCandidate> choice = problem.our_choice(options);
  if (!choice.ok()) return;
  row.add_note(to_string(choice->tiling));
  row.mib = static_cast<double>(choice->workspace_bytes) / (1 << 20);
  if (row.min_ratio) row.max_mib = 32;
}

absl::Status beside_peers(const Shape& shape, Session& session, const Row& base) {
  TILEPIPE_ASSIGN_OR_RETURN(const auto problem, problem_in(session, shape));
  std::vector<Variant> variants = variants_of(shape);
  const std::vector<Rival> rivals = rivals_of(shape, session.device().info().arch);
  std::unique_ptr<Problem> theirs;  // One rival at most has its own.
  std::vector<Entry> entries;
  for (Variant& variant : variants) {
    variant.options.batch_invariant = session.options.batch_invariant;
    entries.push_back(our_entry(problem->ours(variant.options)));
  }
  for (const Rival& rival : rivals) {
    const auto candidates = [&]() -> Candidates {
      if (!rival.shape) return rival.candidates(*problem);
      TILEPIPE_ASSIGN_OR_RETURN(theirs, problem_in(session, *rival.shape));
      return rival.candidates(*theirs);
    };
    if (rival.candidates != nullptr) entries.push_back({rival.name, candidates});
  }
  const std::vector<Time> times =
      session.time(entries, problem->copies().size(), timing_for(shape));
  for (size_t i = 0; i < variants.size(); ++i) {
    size_t next = variants.size();
    for (const Rival& rival : rivals) {
      Row row = base;
      row.variant = variants[i].name;
      row.peer = rival.name;
      row.min_ratio = rival.min_ratio;
      row.goal = rival.goal;
      if (&rival == rivals.data()) describe_choice(*problem, variants[i].options, row);
      session.report(row, times[i],
                     rival.candidates != nullptr ? times[next++]
                     : rival.name == kCopy       ? session.time_to_move(shape.bytes())
                                                 : time_from_file());
    }
  }
  return absl::OkStatus();
}

absl::Status beside_nearest(const Shape& shape, Session& session, const Row& base) {
  TILEPIPE_ASSIGN_OR_RETURN(const auto problem, problem_in(session, shape));
  const Nearest nearest = nearest_for_cublaslt(shape);
  std::unique_ptr<Problem> theirs;
  const auto candidates = [&]() -> Candidates {
    if (nearest.shape == shape) return cublaslt_product(*problem);
    TILEPIPE_ASSIGN_OR_RETURN(theirs, problem_in(session, nearest.shape));
    return cublaslt_product(*theirs);
  };
  const GemmOptions options{.batch_invariant = session.options.batch_invariant};
  Row row = base;
  row.peer = "cuBLASLt";
  row.min_ratio = is_blackwell(session.device().info().arch) ? kBlackwellRatio : 0.95;
  const std::vector<Time> times =
      session.time({our_entry(problem->ours(options)), {row.peer, candidates}},
                   problem->copies().size(), timing_for(shape));
  describe_choice(*problem, options, row);
  if (!nearest.change.empty()) row.add_note("cuBLASLt gets " + nearest.change);
  session.report(row, times[0], times[1]);
  return absl::OkStatus();
}

using Run = absl::Status (*)(const Shape&, Session&, const Row&);

// One that only says why, if `arch` has no such product.
Case case_of(Row row, const Shape& shape, Run run, const std::string& arch) {
  std::string reason;
  if (row.suite == "blackwell" && !is_blackwell(arch)) {
    reason = "this suite is for sm_100a and sm_120a";
  } else if (!can_multiply(shape.a_format(), shape.format(), arch)) {
    reason = absl::StrFormat("%s has no product of %s and %s", arch, name_of(shape.a_format()),
                             name_of(shape.format()));
  } else {
    return {std::move(row), std::bind_front(run, shape)};
  }
  if (run == beside_peers) row.goal.clear();  // That goal is another architecture's.
  return {std::move(row), [reason](Session& session, const Row& base) {
            session.skip(base, reason);
            return absl::OkStatus();
          }};
}

std::vector<Case> awkward_cases(bool small, const std::string& arch) {
  std::vector<Case> cases;
  for (const Awkward& input : awkward_inputs()) {
    if (small && !input.small) continue;
    const Shape shape = small ? input.resized(*input.small) : input.shape;
    cases.push_back(case_of({.op = input.name, .shape = shape.text(), .suite = "awkward"}, shape,
                            beside_nearest, arch));
  }
  return cases;
}

absl::Status beside_our_fastest(const Shape& shape, Session& session, const Row& base) {
  TILEPIPE_ASSIGN_OR_RETURN(const auto problem, problem_in(session, shape));
  const GemmOptions invariant{.batch_invariant = true};
  const std::vector<Time> times =
      session.time({our_entry(problem->ours(invariant)), our_entry(problem->ours())},
                   problem->copies().size(), kShortTiming);
  Row row = base;
  row.peer = "tilepipe";
  describe_choice(*problem, invariant, row);
  session.report(row, times[0], times[1]);
  return absl::OkStatus();
}

// A burst is far shorter than the driver's queue, so that no call waits for the card.
absl::StatusOr<double> us_per_call(const Session& session, const Entry& entry) {
  TILEPIPE_RETURN_IF_ERROR(session.admit(entry));
  session.options.announce(entry);
  TILEPIPE_ASSIGN_OR_RETURN(const Contender best, best_of(entry, 1, session.stream));
  const int calls = session.real() ? 100 : 1;
  std::vector<double> bursts(session.real() ? 51 : 1);
  for (double& us : bursts) {
    const auto start = std::chrono::steady_clock::now();
    for (int i = 0; i < calls; ++i) TILEPIPE_RETURN_IF_ERROR(best.launch(0));
    const std::chrono::duration<double, std::micro> burst =
        std::chrono::steady_clock::now() - start;
    us = burst.count() / calls;
    TILEPIPE_RETURN_IF_ERROR(session.stream.synchronize());
  }
  return median(bursts);
}

absl::Status host_time(const Shape& shape, Session& session, const Row& base) {
  TILEPIPE_ASSIGN_OR_RETURN(const auto problem, Problem::create(session.stream, shape, 0));
  const auto time = [&](const Entry& entry) {
    const absl::StatusOr<double> us = us_per_call(session, entry);
    return Time{us.status(), us.value_or(0)};
  };
  Row row = base;
  row.peer = "cuBLASLt";
  row.min_ratio = 1;
  row.max_us = 5;
  row.measured = "the host's time in a call";
  const Time ours =
      time(our_entry(problem->ours({.batch_invariant = session.options.batch_invariant})));
  session.report(row, ours, time({row.peer, [&] { return cublaslt_product(*problem); }}));
  return absl::OkStatus();
}

}  // namespace

std::vector<Shape> product_shapes(const std::string& arch) {
  Shapes shapes = shapes_of("invariant");
  if (is_blackwell(arch)) std::ranges::copy(blackwell_shapes(), std::back_inserter(shapes));
  return shapes;
}

std::vector<Case> product_cases(const std::string& suite, bool small, const std::string& arch) {
  if (suite == "awkward") return awkward_cases(small, arch);
  const auto run = suite == "invariant" ? beside_our_fastest
                   : suite == "host"    ? host_time
                                        : beside_peers;
  // A file of peers must not match the rows that measure something else.
  const std::string prefix = run == beside_peers ? "" : suite + " ";
  std::vector<Case> cases;
  for (const Shape& shape : small ? shrunk(shapes_of(suite)) : shapes_of(suite)) {
    const char* goal = run == beside_peers ? rivals_of(shape, arch)[0].goal
                       : run == host_time  ? ""
                                           : kInvariantGoal.name;
    cases.push_back(
        case_of({.op = prefix + shape.op(), .shape = shape.text(), .suite = suite, .goal = goal},
                shape, run, arch));
  }
  return cases;
}

}  // namespace tilepipe::timing
