#include <algorithm>

#include <absl/strings/str_format.h>

#include <tilepipe/runtime/device/tensor.h>
#include <tilepipe/runtime/sim/checks/tma_checks.h>
#include <tilepipe/runtime/sim/units/encoded_map.h>
#include <tilepipe/runtime/sim/units/tma_copy.h>

namespace tilepipe::sim {

TensorMapSpec TmaChecks::checked_map(const TensorCopy& copy, bool is_store, Site site) {
  const Culprit who = core_.current().at(site);
  if (!core_.launch.foreign &&
      reinterpret_cast<u64>(copy.map) - reinterpret_cast<u64>(core_.launch.params().data()) >=
          core_.launch.params().size()) {
    core_.fail(ReportKind::kMisuse, "TMA can use only a tensor map that is in the kernel's Params",
               who, "uses a copy of one", "Pass Params and its matrices by reference.");
  }
  const std::optional<TensorMapSpec> spec = decode_map(*copy.map);
  if (!spec)
    core_.misuse("the tensor map was never encoded, or was encoded for another device", site);
  if (const absl::Status valid = core_.launch.foreign ? validate(*spec) : absl::OkStatus();
      !valid.ok())
    core_.fail(ReportKind::kMisuse, "a tensor map is not valid: " + std::string(valid.message()),
               who, "uses it");
  if (may_reach_past_tensor(*copy.map)) {
    core_.warn_or_fail(
        ReportKind::kOutOfBounds,
        "a Blackwell driver's map of a tensor under 128 KiB that is not dense can fault", who,
        "uses one", "Clear bit 85 of the map after cuTensorMapEncodeTiled.");
  }
  if (spec->interleave_bytes != 0 || spec->element_strides[0] != 1) {
    core_.fail(ReportKind::kUnsupported,
               "an interleaved tensor map, or one that steps over its innermost elements", who,
               "uses one");
  }
  if (copy.rank != spec->rank) {
    core_.fail(ReportKind::kMisuse, absl::StrFormat("the tensor map has %d dimensions", spec->rank),
               who, absl::StrFormat("gives %d coordinates", copy.rank));
  }
  if (copy.four_rows) {
    core_.require_feature(&detail::Architecture::narrow_moves, "TMA of four separate rows", site);
    if (spec->box[1] != 1) core_.misuse("TMA of four separate rows needs a box of one row", site);
  }
  if (i64{copy.coords[0]} * size_of(spec->dtype) %
          (spec->packed_nibbles ? 2 * kPieceBytes : kPieceBytes) !=
      0) {
    core_.fail(ReportKind::kMisaligned, "a TMA box must start a multiple of 16 bytes along its row",
               who,
               absl::StrFormat("starts it at %s element %d", name_of(spec->dtype), copy.coords[0]));
  }
  if (spec->spread_nibbles) {
    core_.require_feature(&detail::Architecture::narrow_moves, "TMA that spreads nibbles", site);
    if (is_store || copy.coords[0] % 128 != 0)
      core_.misuse("TMA spreads nibbles only in a load, from a multiple of 128 of them", site);
  }
  if (is_store && std::ranges::any_of(copy.coords, [](int coord) { return coord < 0; })) {
    core_.fail(ReportKind::kOutOfBounds, "a TMA store may not start at a negative coordinate", who,
               "starts one there");
  }
  if (!can_reduce(copy.reduce, spec->dtype)) {
    core_.fail(ReportKind::kMisuse, "TMA has no such reduction of " + name_of(spec->dtype), who,
               "asks for it");
  }
  return *spec;
}

TensorMapSpec TmaChecks::checked_range(const isa::detail::BulkRange& range, Site site) {
  if (range.bytes % kPieceBytes != 0) {
    core_.fail(ReportKind::kMisaligned, "a bulk copy moves a multiple of 16 bytes",
               core_.current().at(site), absl::StrFormat("asks for %d", range.bytes));
  }
  const i64 elements = range.bytes / size_of(range.dtype);
  return {.address = host_pointer(range.address),
          .dtype = range.dtype,
          .rank = 1,
          .dims = {elements},
          .box = {elements},
          .flush_subnormals = range.dtype == DType::kF32};
}

void TmaChecks::record_shared(const TmaCopy& copy, Block& block, Moment done) {
  Access access = copy.access;
  access.done = done;
  access.writes = access.agent == Agent::kTmaLoad;
  History::Visit visit = core_.checker.visit(access, {&copy.issuer, 1});
  for (const BoxWalk::Row& row : copy.walk.rows()) {
    copy.for_each_piece(row, [&](u32 offset, u32 byte) {
      // What a store clips, it does not read.
      if (access.writes || byte < row.bytes)
        RaceChecker::touch_shared(visit, block, offset, kPieceBytes);
    });
  }
  core_.checker.conclude_shared(visit, block);
  accesses_.note_visitor(
      block, {done, copy.who,
              access.writes ? "has a TMA load under way into" : "has a TMA store under way from",
              !access.writes});
}

void TmaChecks::record_global(const TmaCopy& copy, const Cluster& cluster, Moment done,
                              bool reduces) {
  Access access = copy.access;
  access.done = done;
  access.writes = access.agent == Agent::kTmaStore;
  if (reduces) access.agent = Agent::kTmaReduce;
  const Touch how = reduces ? Touch::kAtomic : access.writes ? Touch::kWrite : Touch::kRead;
  History::Visit visit = core_.checker.visit(access, {&copy.issuer, 1});
  for (const BoxWalk::Row& row : copy.walk.rows()) {
    if (row.bytes == 0) continue;
    const GlobalMemory::Allocation& allocation = *core_.memory.find(row.global, row.bytes);
    if (how == Touch::kWrite) accesses_.check_not_deferred(row.global, row.bytes, copy.who);
    if (!allocation.checked) continue;
    accesses_.check_other_work(row.global, row.bytes, how, copy.issuer, cluster, copy.who);
    core_.checker.touch_global(visit, row.global, row.bytes);
    const bool reads = reduces || (!access.writes && !copy.may_load_unwritten);
    if (reads && !allocation.is_written(row.global, row.bytes))
      core_.checker.report_unwritten(copy.access, allocation, row.global);
    if (access.writes) allocation.mark_written(row.global, row.bytes);
  }
  core_.checker.conclude_global(visit);
}

}  // namespace tilepipe::sim
