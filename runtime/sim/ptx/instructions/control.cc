// Branches, calls, register budgets, dependent launch, and tilepipe's annotations.
#include <algorithm>
#include <cstring>

#include <absl/strings/ascii.h>
#include <absl/strings/str_format.h>

#include <tilepipe/runtime/sim/ptx/decoder.h>
#include <tilepipe/runtime/sim/ptx/lexer.h>
#include <tilepipe/runtime/sim/ptx/printf.h>

namespace tilepipe::sim::ptx {
namespace {

void decode_bra(Decoder& in) {
  in.take("uni");
  const size_t target = in.symbols().label(in.statement(), in.next().name);
  in.execute([target, loops = target <= in.index()](Context& thread) {
    if (loops) thread.count_loop();
    return thread.instruction_at(target);
  });
}

void decode_brx(Decoder& in) {
  in.require("idx");
  in.take("uni");
  const Slot index = in.read();
  std::vector<size_t> targets;
  for (const Operand& label : in.symbols().branch_targets(in.statement(), in.next().name))
    targets.push_back(in.symbols().label(in.statement(), label.name));
  in.execute([=](Context& thread) {
    if (thread.get<u32>(index) >= targets.size())
      thread.fail(ReportKind::kOutOfBounds, "an indexed branch is outside its list of targets");
    thread.count_loop();
    return thread.instruction_at(targets[thread.get<u32>(index)]);
  });
}

// The caller's variables for the callee's `expected` ones.
std::vector<Extent> extents_of(Decoder& in, const Operand* list, std::span<const Extent> expected) {
  std::vector<Extent> extents;
  for (const Operand& item : list == nullptr ? std::span<const Operand>() : list->items)
    extents.push_back(in.symbols().argument(in.statement(), item.name));
  if (!std::ranges::equal(extents, expected, {}, &Extent::bytes, &Extent::bytes))
    throw Malformed{in.statement().line, "a call does not fit its function's params"};
  return extents;
}

void decode_vprintf(Decoder& in, const Operand* result_list, const Operand* argument_list) {
  constexpr std::array kArguments{Extent{0, sizeof(u64)}, Extent{0, sizeof(u64)}};
  constexpr std::array kResults{Extent{0, sizeof(int)}};
  in.execute([arguments = extents_of(in, argument_list, kArguments),
              results = extents_of(in, result_list, kResults)](Context& thread) {
    std::array<u64, 2> addresses{};
    for (size_t i = 0; i < addresses.size(); ++i)
      std::memcpy(&addresses[i], thread.frame_bytes(arguments[i]), sizeof(u64));
    const int taken = print_formatted(thread, addresses[0], addresses[1]);
    std::memcpy(thread.frame_bytes(results[0]), &taken, sizeof taken);
  });
}

// Its first argument is the assertion's text.
void decode_assertion(Decoder& in, const Operand* argument_list) {
  if (argument_list == nullptr || argument_list->items.empty()) throw Unmodelled();
  const Extent message = in.symbols().argument(in.statement(), argument_list->items[0].name);
  if (message.bytes != sizeof(u64)) throw Unmodelled();
  in.execute([message](Context& thread) {
    u64 address = 0;
    std::memcpy(&address, thread.frame_bytes(message), sizeof address);
    std::array<char, 256> headline{};  // The fiber is dropped, and would leak a string.
    const int length = absl::SNPrintF(headline.data(), headline.size(),
                                      "an assertion fails: %.200s", thread.text_at(address));
    std::replace_if(headline.begin(), headline.begin() + length, absl::ascii_iscntrl, '?');
    thread.fail(ReportKind::kMisuse, headline.data());
  });
}

void decode_call(Decoder& in) {
  in.take("uni");
  const Operand* result_list = in.peek().kind == Operand::Kind::kList ? &in.next() : nullptr;
  const std::string_view name = in.next().name;
  const Operand* argument_list = in.has_operand() ? &in.next() : nullptr;
  if (name == "vprintf") return decode_vprintf(in, result_list, argument_list);
  if (name == "__assertfail") return decode_assertion(in, argument_list);
  ProgramLayout& layout = in.symbols().layout();
  const auto& functions = layout.program().syntax->functions;
  const auto found = functions.find(name);
  if (found == functions.end() || found->second.scopes.empty() || found->second.is_entry)
    throw Unmodelled{std::string(name) + " is no function of this module"};
  const Routine& callee = layout.symbols_of(found->second).routine();
  in.execute([&callee, arguments = extents_of(in, argument_list, callee.params),
              results = extents_of(in, result_list, callee.results),
              next = in.index() + 1](Context& thread) {
    thread.call(callee, arguments, results);
    return thread.has_exited() ? nullptr : thread.instruction_at(next);
  });
}

template <bool Exits> void decode_return(Decoder& in) {
  in.take("uni");
  in.execute([](Context& thread) -> const Instruction* {
    if (Exits) thread.exit();
    return nullptr;
  });
}

void decode_trap(Decoder& in) {
  in.execute([](Context& thread) { thread.fail(ReportKind::kMisuse, "the kernel traps"); });
}

void decode_nanosleep(Decoder& in) {
  in.require("u32");
  in.read();
  in.execute([](Context& /*thread*/) {});
}

void decode_setmaxnreg(Decoder& in) {
  const bool grows = in.require_one_of({"dec", "inc"}) == 1;
  in.require_all({"sync", "aligned", "u32"});
  in.execute([grows, count = in.immediate()](Context& thread) {
    thread.machine().set_max_registers(count, grows, thread.site());
  });
}

void decode_griddepcontrol(Decoder& in) {
  if (in.take("launch_dependents"))
    return in.execute([](Context& thread) { thread.machine().launch_dependents(); });
  in.require("wait");
  in.execute([](Context& thread) { thread.machine().wait_for_previous_kernels(); });
}

// See runtime/isa/annotate.h.
void decode_annotation(Decoder& in) {
  in.details().is_annotation = true;
  if (in.take("allow_unwritten_loads"))
    return in.execute([](Context& thread) { thread.machine().allow_unwritten_loads(); });
  if (in.take("assume_loads_over"))
    return in.execute([](Context& thread) { thread.machine().assume_loads_over(); });
  if (in.take("defer_update")) {
    return in.execute([slots = std::array{in.read(), in.read()}](Context& thread) {
      thread.machine().defer_update(thread.get<u64>(slots[0]), thread.get<u32>(slots[1]),
                                    thread.site());
    });
  }
  if (in.take("name_role")) {
    return in.execute([name = in.read()](Context& thread) {
      thread.machine().name_role(thread.text_at(thread.get<u64>(name)));
    });
  }
  in.require("name_barrier");
  in.execute(
      [slots = std::array{in.read(), in.read(), in.read(), in.read(), in.read()}](Context& thread) {
        const auto& [barrier, owner, purpose, stage, supplier] = slots;
        const auto text = [&](Slot slot) { return thread.text_at(thread.get<u64>(slot)); };
        thread.machine().name_barrier(
            thread.get<u32>(barrier),
            {text(owner), text(purpose), thread.get<int>(stage), text(supplier)});
      });
}

constexpr auto kControlInstructions = std::to_array<Mnemonic>({
    {"bra", decode_bra},
    {"brx", decode_brx},
    {"call", decode_call},
    {"ret", decode_return<false>},
    {"exit", decode_return<true>},
    {"trap", decode_trap},
    {"nanosleep", decode_nanosleep},
    {"setmaxnreg", decode_setmaxnreg},
    {"griddepcontrol", decode_griddepcontrol},
    {"tilepipe", decode_annotation},
});

}  // namespace

std::span<const Mnemonic> control_instructions() { return kControlInstructions; }

}  // namespace tilepipe::sim::ptx
