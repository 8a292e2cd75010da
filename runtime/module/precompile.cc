#include <algorithm>
#include <cstring>
#include <elf.h>
#include <map>
#include <mutex>
#include <optional>
#include <sched.h>
#include <thread>

#include <absl/strings/escaping.h>
#include <absl/strings/numbers.h>

#include <tilepipe/runtime/device/detail/architecture.h>
#include <tilepipe/runtime/io/file.h>
#include <tilepipe/runtime/module/detail/recipe.h>
#include <tilepipe/runtime/module/precompile.h>
#include <tilepipe/runtime/sim/ptx/syntax.h>

namespace tilepipe {
namespace {

namespace fs = std::filesystem;
using detail::CacheEntry;
using detail::Recipe;
using isa::detail::KernelFacts;

constexpr int kMaxJobs = 256;

// Zeros where it would reach past the end.
template <class T> T read_at(const std::string& bytes, u64 offset) {
  T value{};
  if (offset <= bytes.size() && sizeof value <= bytes.size() - offset)
    std::memcpy(&value, bytes.data() + offset, sizeof value);
  return value;
}

// Shared memory is asked for at the launch, so ptxas does not know how much there is.
absl::StatusOr<KernelFacts> facts_in_cubin(const std::string& cubin) {
  const auto header = read_at<Elf64_Ehdr>(cubin, 0);
  const auto section = [&](u64 index) {
    return read_at<Elf64_Shdr>(cubin, header.e_shoff + index * header.e_shentsize);
  };
  for (u64 i = 0; i < header.e_shnum; ++i) {
    const Elf64_Shdr table = section(i);
    if (table.sh_type != SHT_SYMTAB) continue;
    for (u64 at = 0; at < std::min(table.sh_size, cubin.size()); at += sizeof(Elf64_Sym)) {
      const auto symbol = read_at<Elf64_Sym>(cubin, table.sh_offset + at);
      const u64 name = std::min(section(table.sh_link).sh_offset + symbol.st_name, cubin.size());
      if (std::string_view(cubin.c_str() + name) == "tilepipe_facts")
        return read_at<KernelFacts>(cubin, section(symbol.st_shndx).sh_offset + symbol.st_value);
    }
  }
  return absl::InternalError("the cubin has no tilepipe_facts");
}

absl::StatusOr<KernelFacts> facts_in_ptx(const std::string& text) {
  TILEPIPE_ASSIGN_OR_RETURN(const auto syntax, sim::ptx::parse(text));
  const auto found = syntax->variables.find("tilepipe_facts");
  if (found == syntax->variables.end()) return absl::InternalError("the PTX has no tilepipe_facts");
  TILEPIPE_ASSIGN_OR_RETURN(const std::vector<u8> bytes,
                            sim::ptx::initial_bytes(found->second, {}));
  return read_at<KernelFacts>({bytes.begin(), bytes.end()}, 0);
}

absl::StatusOr<KernelFacts> facts_of(const detail::KernelImage& image) {
  if (image.simulated != nullptr) return image.simulated->facts;
  return image.cubin.starts_with(ELFMAG) ? facts_in_cubin(image.cubin) : facts_in_ptx(image.cubin);
}

// The largest number that stands before `unit`, since ptxas reports on each function.
int most_in(const std::string& log, std::string_view unit) {
  int most = 0;
  for (size_t at = log.find(unit, 1); at != std::string::npos; at = log.find(unit, at + 1)) {
    const size_t start = log.find_last_not_of("0123456789", at - 1) + 1;
    if (int number = 0; absl::SimpleAtoi(log.substr(start, at - start), &number))
      most = std::max(most, number);
  }
  return most;
}

absl::StatusOr<detail::Target> target_for(const std::string& arch) {
  if (const detail::Architecture* found = detail::find_architecture(arch))
    return detail::Target{found->target, arch == found->simulator, false,
                          arch == found->interpreter};
  return bad_argument(
      "the arch is '%s'; it must be sm_90a, sm_100a, sm_120a or a simulator, such as sim:sm90 or "
      "ptx:sm90",
      absl::CEscape(arch));
}

absl::StatusOr<PrecompiledKernel> build(const Recipe& recipe, const fs::path& folder) {
  PrecompiledKernel kernel{.type = recipe.type(), .path = folder / recipe.precompiled_file()};
  TILEPIPE_ASSIGN_OR_RETURN(const std::string tools, recipe.tools());
  std::optional<CacheEntry> entry = detail::read_entry(kernel.path, recipe.key());
  kernel.reused = entry && entry->tools == tools && recipe.key_covers_all();
  if (!kernel.reused) {
    TILEPIPE_ASSIGN_OR_RETURN(entry, recipe.compile());
  }
  TILEPIPE_ASSIGN_OR_RETURN(const detail::KernelImage image, recipe.load(*entry));
  TILEPIPE_ASSIGN_OR_RETURN(const KernelFacts facts, facts_of(image));
  if (!kernel.reused) TILEPIPE_RETURN_IF_ERROR(detail::write_entry(kernel.path, *entry));
  kernel.smem_bytes = facts.smem_bytes;
  if (image.simulated != nullptr) return kernel;
  kernel.registers = most_in(entry->log, " registers");
  kernel.spill_bytes = most_in(entry->log, " bytes spill stores");
  kernel.stack_bytes = most_in(entry->log, " bytes stack frame");
  return kernel;
}

absl::StatusOr<std::vector<Recipe>> distinct_recipes(std::span<const KernelSpec> kernels,
                                                     const detail::Target& target) {
  std::vector<Recipe> recipes;
  std::map<std::string, std::string> keys;
  for (const KernelSpec& kernel : kernels) {
    TILEPIPE_ASSIGN_OR_RETURN(
        Recipe recipe,
        detail::ModuleAccess::recipe(kernel.module, kernel.type, target, kernel.overrides));
    TILEPIPE_ASSIGN_OR_RETURN(const detail::GpuCode code, recipe.code());
    if (code != detail::GpuCode::kCubin && !target.ptx) {
      return bad_argument("%s would be PTX, which needs the driver's compiler; change cuda_output",
                          kernel.type);
    }
    const auto [file, fresh] = keys.try_emplace(recipe.precompiled_file(), recipe.key());
    if (file->second != recipe.key()) {
      return bad_argument("two kernels would be %s; rename a module, or turn strip_hash off",
                          file->first);
    }
    if (fresh) recipes.push_back(std::move(recipe));
  }
  return recipes;
}

int usable_cores() {
  cpu_set_t cores;
  return sched_getaffinity(0, sizeof cores, &cores) == 0 ? CPU_COUNT(&cores) : 1;
}

}  // namespace

absl::StatusOr<std::vector<PrecompiledKernel>> precompile(std::span<const KernelSpec> kernels,
                                                          const std::string& arch,
                                                          const std::string& folder, int jobs,
                                                          const PrecompileProgress& progress) {
  if (jobs < 0 || jobs > kMaxJobs)
    return bad_argument("jobs is %d; it must be from 0 to %d", jobs, kMaxJobs);
  if (folder.empty()) return bad_argument("the folder's path is empty");
  TILEPIPE_ASSIGN_OR_RETURN(const detail::Target target, target_for(arch));
  TILEPIPE_ASSIGN_OR_RETURN(const std::vector<Recipe> recipes, distinct_recipes(kernels, target));
  std::error_code error;
  fs::create_directories(folder, error);
  if (error) return bad_argument("cannot make the folder '%s': %s", folder, error.message());
  TILEPIPE_RETURN_IF_ERROR(check_writable(fs::path(folder) / "tp_"));

  const auto total = static_cast<int>(recipes.size());
  std::vector<PrecompiledKernel> built(recipes.size());
  std::mutex mutex;
  absl::Status status;
  int next = 0;
  int done = 0;
  const auto work = [&] {
    for (std::unique_lock lock(mutex); status.ok() && next < total;) {
      const int mine = next++;
      lock.unlock();
      absl::StatusOr<PrecompiledKernel> kernel = build(recipes[mine], folder);
      lock.lock();
      status.Update(kernel.status());
      if (!kernel.ok()) return;
      built[mine] = *std::move(kernel);
      if (progress) progress(built[mine], ++done, total);
    }
  };
  std::vector<std::jthread> workers(std::min(jobs == 0 ? usable_cores() : jobs, total));
  for (std::jthread& worker : workers) worker = std::jthread(work);
  workers.clear();
  TILEPIPE_RETURN_IF_ERROR(status);
  return built;
}

}  // namespace tilepipe
