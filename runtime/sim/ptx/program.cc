#include <algorithm>
#include <array>

#include <tilepipe/runtime/device/status.h>
#include <tilepipe/runtime/sim/ptx/decoder.h>
#include <tilepipe/runtime/sim/ptx/lexer.h>

namespace tilepipe::sim::ptx {
namespace {

using Table = std::map<std::string_view, void (*)(Decoder&)>;

Table table_of(std::initializer_list<std::span<const Mnemonic>> groups) {
  Table table;
  for (const std::span<const Mnemonic> group : groups) {
    for (const auto& [name, decode] : group) table.emplace(name, decode);
  }
  return table;
}

void decode_statement(Decoder& in) {
  static const Table kFloats = table_of({float_instructions()});
  static const Table kOthers =
      table_of({integer_instructions(), conversion_instructions(), control_instructions(),
                warp_instructions(), memory_instructions(), atomic_instructions(),
                tensor_map_instructions(), launch_control_instructions(), barrier_instructions(),
                copy_instructions(), mma_instructions(), tensor_memory_instructions()});
  if (in.mnemonic() == "mov" && in.take("b128")) {
    decode_wide_move(in);
    return in.finish();
  }
  const Type* type = in.last_type();
  const bool is_float = type != nullptr && type->is_float() && kFloats.contains(in.mnemonic());
  const Table& table = is_float ? kFloats : kOthers;
  const auto found = table.find(in.mnemonic());
  if (found == table.end()) throw Unmodelled();
  found->second(in);
  in.finish();
}

void refuse_when_executed(Decoder& in, const Unmodelled& what) {
  in.details().is_move = in.details().is_wgmma = false;
  in.execute([headline = absl::StrFormat(
                  "the instruction %s is not modelled%s%s", std::string(in.statement().opcode),
                  what.detail.empty() ? "" : ": ", what.detail)](Context& thread) {
    thread.fail(ReportKind::kUnsupported, headline.c_str(), "executes it");
  });
}

// tilepipe's own layers, the Toolkit's headers, Triton's language, and the text that wraps a kernel
// in an entry.
bool is_library(std::string_view file) {
  constexpr std::array kMarks{"tilepipe/runtime/", "tilepipe/pipeline/", "tilepipe/layout/",
                              "/targets/",         "/usr/include/",      "__nv_",
                              "the kernel's type", ".kernels/",          "/triton/language/",
                              "/gluon/language/"};
  return std::ranges::any_of(kMarks,
                             [&](const char* mark) { return file.find(mark) != file.npos; });
}

// The site is the innermost line of the kernel's own. Where all is inlined from the library, it is
// the outermost line there, as the host's build would give it.
void locate(Program& program, Details& details) {
  constexpr int kMostCallers = 12;
  constexpr size_t kMostChainBytes = size_t{256} << 20;  // Then later lines lack their callers.
  const Syntax& syntax = *program.syntax;
  details.site = details.written_at = {"the PTX", details.statement->line};
  bool innermost = true;
  std::string callers;
  for (int at = details.statement->location, own_frames = 0; at >= 0 && own_frames <= kMostCallers;
       at = syntax.locations[at].caller) {
    const Location& location = syntax.locations[at];
    const auto file = syntax.files.find(location.file);
    if (file == syntax.files.end()) continue;
    const Site site{file->second.c_str(), location.line};
    if (std::exchange(innermost, false)) details.site = details.written_at = site;
    const bool own = !is_library(file->second);
    if (own_frames == 0 && (own || file->second.find("tilepipe/pipeline/") != std::string::npos))
      details.site = site;
    if (own && own_frames++ > 0) append_caller(callers, site.file, site.line);
  }
  details.chained = details.site;
  if (callers.empty() || program.chain_bytes > kMostChainBytes) return;
  const auto [chain, added] = program.chains.insert(details.site.file + callers);
  program.chain_bytes += added ? chain->size() : 0;
  details.chained.file = chain->c_str();
}

void decode_function(Symbols& symbols) {
  Program& program = symbols.layout().program();
  const std::vector<Statement>& statements = symbols.function().statements;
  Routine& routine = symbols.routine();
  routine.code.resize(statements.size() + 1);
  std::vector<Details*> all;
  for (size_t i = 0; i < routine.code.size(); ++i) {
    Details& details = program.details.emplace_back();
    details.index = program.details.size() - 1;
    routine.code[i].details = all.emplace_back(&details);
    if (i == statements.size()) break;
    details.statement = &statements[i];
    locate(program, details);
    Decoder in(symbols, i, routine.code[i], details);
    try {
      decode_statement(in);
    } catch (const Unmodelled& what) {
      refuse_when_executed(in, what);
    }
    if (routine.slots.size() > kMaxSlots)
      throw Malformed{statements[i].line, "a function uses more than 2^18 registers and constants"};
  }
  // A function may end without `ret`.
  routine.code.back().run = [](Context&, const Instruction*) -> const Instruction* {
    return nullptr;
  };
  Accumulators::watch(routine, all);
}

}  // namespace

absl::StatusOr<std::shared_ptr<const Program>> decode(std::shared_ptr<const Syntax> syntax,
                                                      std::shared_ptr<const Globals> globals,
                                                      const Function& entry) {
  auto program = std::make_shared<Program>();
  program->syntax = std::move(syntax);
  program->globals = std::move(globals);
  program->entry = &entry;
  ProgramLayout layout(*program);
  layout.symbols_of(entry);
  try {
    // NOLINTNEXTLINE(modernize-loop-convert): each call adds its function to the list.
    for (size_t i = 0; i < layout.functions().size(); ++i) decode_function(layout.functions()[i]);
  } catch (const Malformed& fault) {
    return bad_argument("line %d of the PTX: %s", fault.line, fault.reason);
  }
  layout.finish();
  return std::shared_ptr<const Program>(std::move(program));
}

}  // namespace tilepipe::sim::ptx
