// Finds a kernel's calls into libmathdx, and says what the library is to generate for each.
#include <algorithm>
#include <array>
#include <set>
#include <span>

#include <absl/strings/escaping.h>
#include <absl/strings/numbers.h>
#include <absl/strings/str_split.h>
#include <absl/strings/strip.h>

#include <tilepipe/runtime/device/status.h>
#include <tilepipe/runtime/device/tensor.h>
#include <tilepipe/runtime/isa/mathdx.h>
#include <tilepipe/runtime/module/detail/mathdx_api.h>
#include <tilepipe/runtime/module/mathdx.h>

namespace tilepipe::detail {
namespace {

using namespace isa::detail;

// The library's numbers for what is described below.
struct Blas {
  enum : u8 { kFunction, kSize, kType, kPrecision, kSm, kExecution, kBlock, kLeading };
  enum : u8 { kApi = 9, kArrangement };
};
struct Solver {
  enum : u8 { kSize, kType, kPrecision, kSm, kExecution, kBlock, kApi, kFunction, kArrangement };
  enum : u8 { kFill = 9, kSide, kDiagonal, kLeading = 13 };
  enum : u8 { kPotrf = 2, kPotrs, kTrsm };
  enum : u8 { kSharedBytesTrait = 1, kWorkspaceTrait = 12 };  // Version 0.5 has only the second.
};
struct Fft {
  enum : u8 { kSize, kDirection, kType, kPrecision, kSm, kExecution, kBatch, kPoints, kApi = 10 };
  enum : u8 { kStorageTrait = 5, kSharedBytesTrait = 8 };
};
constexpr int kByBlock = 1;

int precision_of(DType type) {
  constexpr std::array kFromTwo{DType::kBf16, DType::kF16, DType::kTf32, DType::kF32, DType::kF64};
  return 2 + static_cast<int>(std::ranges::find(kFromTwo, type) - kFromTwo.begin());
}

struct Matrix {
  DType type;
  int row_major;
  int leading;

  explicit Matrix(std::span<const int> numbers)
      : type(static_cast<DType>(numbers[0])), row_major(numbers[1]), leading(numbers[2]) {}
  long long bytes(int rows, int cols) const {
    return static_cast<long long>(row_major != 0 ? rows : cols) * leading * size_of(type);
  }
};

struct Call {
  MathdxFamily family;
  std::string name;  // For people.
  MathdxDescriptor descriptor;
};

Call gemm_call(int sm, int threads, std::span<const int> rest) {
  const Matrix a(rest.subspan(3));
  const Matrix b(rest.subspan(6));
  const Matrix out(rest.subspan(9));
  return {
      kMathdxGemms,
      absl::StrFormat("gemm %dx%dx%d %s", rest[0], rest[1], rest[2], name_of(a.type)),
      {"cublasdx",
       "",
       {{Blas::kFunction, {0}},
        {Blas::kSize, {rest[0], rest[1], rest[2]}},
        {Blas::kType, {0}},
        {Blas::kPrecision, {precision_of(a.type), precision_of(b.type), precision_of(out.type)}},
        {Blas::kSm, {sm}},
        {Blas::kExecution, {kByBlock}},
        {Blas::kBlock, {threads, 1, 1}},
        {Blas::kLeading, {a.leading, b.leading, out.leading}},
        {Blas::kApi, {0}},
        {Blas::kArrangement, {a.row_major, b.row_major, out.row_major}}}}};
}

Call solver_call(int function, int sm, int threads, std::span<const int> rest) {
  const bool factors = function == kMathdxCholesky;
  const int n = rest[0];
  const int sides = factors ? 1 : rest[1];
  const Matrix a(rest.subspan(factors ? 1 : 2));
  const Matrix x = factors ? a : Matrix(rest.subspan(5));
  const bool substitutes = function == kMathdxLowerSolve || function == kMathdxUpperSolve;
  const int kind = factors ? Solver::kPotrf : substitutes ? Solver::kTrsm : Solver::kPotrs;
  MathdxDescriptor descriptor{
      "cusolverdx",
      "",
      {{Solver::kSize, {n, substitutes ? sides : n, sides}},
       {Solver::kType, {0}},
       {Solver::kPrecision, {precision_of(a.type)}},
       {Solver::kSm, {sm}},
       {Solver::kExecution, {kByBlock}},
       {Solver::kBlock, {threads, 1, 1}},
       {Solver::kApi, {0}},
       {Solver::kFunction, {kind}},
       {Solver::kArrangement, {a.row_major, x.row_major}},
       {Solver::kFill, {function == kMathdxUpperSolve ? 0 : 1}},
       {Solver::kLeading, {a.leading, x.leading}}},
      {{{Solver::kSharedBytesTrait, a.bytes(n, n) + (factors ? 0 : x.bytes(n, sides))},
        {Solver::kWorkspaceTrait, 0}}}};
  // The triangle stands on the left, and its diagonal is not all ones.
  if (substitutes) descriptor.operators.insert({{Solver::kSide, {0}}, {Solver::kDiagonal, {1}}});
  constexpr std::array kNames{"cholesky", "cholesky_solve", "lower_solve", "upper_solve"};
  return {kMathdxSolvers,
          absl::StrFormat("%s %dx%d %s", kNames.at(function - kMathdxCholesky), n,
                          factors ? n : sides, name_of(a.type)),
          std::move(descriptor)};
}

Call fft_call(int sm, int threads, std::span<const int> rest) {
  const auto type = static_cast<DType>(rest[1]);
  const int points = rest[0] / threads;
  return {kMathdxFfts,
          absl::StrFormat("fft %d %s", rest[0], name_of(type)),
          {"cufftdx",
           "",
           {{Fft::kSize, {rest[0]}},
            {Fft::kDirection, {0}},
            {Fft::kType, {0}},
            {Fft::kPrecision, {precision_of(type)}},
            {Fft::kSm, {sm}},
            {Fft::kExecution, {kByBlock}},
            {Fft::kBatch, {1}},
            {Fft::kPoints, {points}},
            {Fft::kApi, {0}}},
           {{{Fft::kStorageTrait, points}}, {{Fft::kSharedBytesTrait, rest[2]}}}}};
}

// How the name of every `tilepipe_mathdx` starts. Each template argument follows as Li<number>E.
constexpr const char* kMangledStart = "_Z15tilepipe_mathdxIJ";

absl::StatusOr<Call> call_of(const std::string& symbol, int sm) {
  std::vector<int> numbers;
  absl::string_view text = absl::StripPrefix(symbol, kMangledStart);
  for (int number = 0; absl::ConsumePrefix(&text, "Li") &&
                       absl::SimpleAtoi(text.substr(0, text.find('E')), &number);
       text.remove_prefix(text.find('E') + 1)) {
    numbers.push_back(number);
  }
  constexpr std::array<size_t, kMathdxFft + 1> kLengths{14, 6, 10, 10, 10, 5};
  if (numbers.empty() || numbers[0] > kMathdxFft || numbers.size() != kLengths.at(numbers[0]) ||
      numbers[1] < 1) {
    return bad_argument("the kernel calls %s, which describes no function of libmathdx", symbol);
  }
  const auto rest = std::span(numbers).subspan(2);
  Call call = numbers[0] == kMathdxGemm  ? gemm_call(sm, numbers[1], rest)
              : numbers[0] == kMathdxFft ? fft_call(sm, numbers[1], rest)
                                         : solver_call(numbers[0], sm, numbers[1], rest);
  call.descriptor.symbol = symbol;
  return call;
}

std::set<std::string> symbols_in(const std::string& ptx) {
  std::set<std::string> symbols;
  for (const absl::string_view line : absl::StrSplit(ptx, '\n')) {
    const size_t start = line.find(kMangledStart);
    if (absl::StartsWith(line, ".extern") && start != absl::string_view::npos)
      symbols.emplace(line.substr(start, line.find_first_of("( \t", start) - start));
  }
  return symbols;
}

int families_of(const ModuleOptions& options) {
  return (*options.enable_mathdx_gemm ? kMathdxGemms : 0) |
         (*options.enable_mathdx_solver ? kMathdxSolvers : 0) |
         (*options.enable_mathdx_fft ? kMathdxFfts : 0);
}

std::string prelude_for(int families) {
  return absl::StrFormat("#define TILEPIPE_MATHDX_FAMILIES %d\n", families);
}

absl::StatusOr<Linkage> prepare(const LinkRequest& request) {
  int families = families_of(request.options);
  if (families == 0 || !mathdx_version().ok()) return Linkage{};
  TILEPIPE_ASSIGN_OR_RETURN(const std::string ptx, request.compile_to_ptx(prelude_for(families)));
  const int sm = 10 * std::stoi(request.arch.substr(3));

  Linkage linkage;
  std::vector<std::pair<Call, std::string>> generated;
  for (const std::string& symbol : symbols_in(ptx)) {
    TILEPIPE_ASSIGN_OR_RETURN(Call call, call_of(symbol, sm));
    if ((families & call.family) == 0) continue;
    if (absl::StatusOr<std::string> code = mathdx_lto_ir(call.descriptor); code.ok()) {
      generated.emplace_back(std::move(call), *std::move(code));
    } else {
      // The built-in code takes over the whole family, and the compiler's log says why.
      families &= ~call.family;
      absl::StrAppendFormat(&linkage.prelude, "#pragma message(\"libmathdx has no %s: %s\")\n",
                            call.name, absl::CEscape(code.status().message()));
    }
  }
  linkage.prelude += prelude_for(families);
  bool has_fatbin = false;
  for (auto& [call, code] : generated) {
    if ((families & call.family) == 0) continue;
    linkage.inputs.push_back({LinkInput::Kind::kLtoIr, std::move(code)});
    linkage.names.push_back("libmathdx " + call.name);
    if (call.family == kMathdxSolvers && !std::exchange(has_fatbin, true)) {
      TILEPIPE_ASSIGN_OR_RETURN(std::string fatbin, mathdx_solver_fatbin(call.descriptor));
      linkage.inputs.push_back({LinkInput::Kind::kFatbin, std::move(fatbin)});
    }
  }
  return linkage;
}

}  // namespace

DeviceLibrary mathdx_library(const ModuleOptions& options) {
  return {"libmathdx", families_of(options) == 0 ? "" : mathdx_identity(), prepare};
}

}  // namespace tilepipe::detail
