// The counts of a `ptx:` device, against ones that are worked out by hand.
#include <nlohmann/json.hpp>

#include "tests/support/matrices.h"
#include "tests/support/ptx.h"

namespace tilepipe::testing {
namespace {

// Of two blocks of two warps.
Profile::Counts counts_of(const std::string& body, u64 seed = 0) {
  const DeviceContext device = interpreter({.seed = seed, .profile = true});
  const DeviceTensor words = must(device.upload(filled(DType::kU32, {4096}, 0)));
  const std::string start =
      ".reg .b32 r, t; .reg .b64 d; .reg .pred p; .shared .align 16 .b8 x[16384]; mov.u32 t, "
      "%tid.x; ld.param.u64 d, [params];";
  REQUIRE_OK(must(load_ptx(device, module_text({{.threads = 64}, 0, 8}, start + body)))
                 .launch(device.stream(), 2, words.view().data));
  return device.take_profiles().at(0).total();
}

TEST_CASE("an instruction counts once for a warp, as often as its busiest lane comes to it") {
  CHECK_EQ(counts_of("").warp_instructions, 4 * 2);
  CHECK_EQ(counts_of("// tilepipe.allow_unwritten_loads;").warp_instructions, 4 * 2);
  CHECK_EQ(counts_of("and.b32 r, t, 3; L: setp.ne.u32 p, r, 0; sub.u32 r, r, 1; @p bra L;")
               .warp_instructions,
           4 * (3 + 4 * 3));
  // However long the first warp has to wait.
  const std::string waits = R"(setp.eq.u32 p, t, 63; @p mbarrier.init.shared.b64 [x], 1; bar.sync 0;
    @p mbarrier.arrive.shared.b64 _, [x]; L: mbarrier.try_wait.parity.shared.b64 p, [x], 0; @!p bra L;)";
  for (u64 seed = 0; seed < 4; ++seed) CHECK_EQ(counts_of(waits, seed).warp_instructions, 4 * 7);
}

TEST_CASE("sectors and bank conflicts follow the stride") {
  for (const int stride : {4, 8, 128}) {
    const Profile::Counts counts =
        counts_of(absl::StrFormat("mad.wide.u32 d, t, %d, d; ld.global.u32 r, [d]; mov.u32 r, x; "
                                  "mad.lo.u32 r, t, %d, r; st.shared.u32 [r], t;",
                                  stride, stride));
    CHECK_EQ(counts.global_bytes, 4 * 128);
    CHECK_EQ(counts.global_sectors, 4 * std::min(stride, 32));
    CHECK_EQ(counts.shared_accesses, 4);
    CHECK_EQ(counts.bank_conflicts, 4 * (stride / 4 - 1));
  }
}

TEST_CASE("a product's roles have its FLOP and its bytes, and the JSON has all launches") {
  const DeviceContext device = interpreter({.sms = 4, .profile = true});
  const HostTensor x = normal(DType::kBf16, 128, 256, 1);
  for (int i = 0; i < 2; ++i) run_gemm(device, x, x, {.options = tiled(128, 1)});
  const std::vector<Profile> launches = device.take_profiles();
  REQUIRE_EQ(launches.size(), 2);
  CHECK(launches[0].total() == launches[1].total());
  CHECK(device.take_profiles().empty());

  const nlohmann::json json = nlohmann::json::parse(to_json(launches));
  CHECK_EQ(json.at("version"), 1);
  CHECK_EQ(json.at("warp_instructions"), 2 * launches[0].total().warp_instructions);
  std::map<std::string, nlohmann::json> roles;
  for (const nlohmann::json& role : json.at("launches").at(0).at("roles"))
    roles[role.at("role")] = role;
  CHECK_EQ(roles.at("math").at("mma_flops"), 2 * 128 * 128 * 256);
  CHECK_EQ(roles.at("math").at("mma_instructions"), 2 * 256 / 16);
  CHECK_EQ(roles.at("math").at("tma_store_bytes"), 128 * 128 * 2);
  CHECK_EQ(roles.at("math").at("bank_conflicts"), 0);
  CHECK_EQ(roles.at("load").at("tma_load_bytes"), 2 * 128 * 256 * 2);
  const std::string worst =
      roles.at("math").at("worst_lines").at("warp_instructions").at(0).at("file");
  CHECK(worst.starts_with("tilepipe/ops/gemm/"));
  CHECK_REFUSED(DeviceContext::open("sim:sm90", {.profile = true}),
                "a profile needs a ptx: device");
}

}  // namespace
}  // namespace tilepipe::testing
