#include "hub/gguf.h"

#include "core/json.h"
#include "hub/mock_hub.h"

namespace lathe {
namespace {

class GgufOnHub : public Hub {
 protected:
  GgufOnHub() {
    files = {{"README.md", "A card"}};
    for (const char* name : {"m-Q4_K_M.gguf", "m-Q4_K.gguf", "m.bf16.gguf", "m.f16.gguf", "mmproj-F16.gguf",
                             "Q8_0/m-Q8_0-00001-of-00002.gguf", "Q8_0/m-Q8_0-00002-of-00002.gguf",
                             "m-Q6_K.gguf", "m-UD-Q6_K.gguf", "m-Q5_0-00001-of-00002.gguf"})
      files[name] = std::string("bytes of ") + name;
    intercept = [this](const MockRequest& request) -> std::optional<MockReply> {
      if (request.path.starts_with("/api/models/owner/model/revision/"))
        return MockReply{.body = to_line({{"sha", commit}})};
      if (!request.path.starts_with("/api/models/owner/model/tree/" + commit)) return std::nullopt;
      Json entries = Json::array();
      for (const auto& [name, bytes] : files) {
        entries.push_back({{"type", "file"},
                           {"path", name},
                           {"size", bytes.size()},
                           {"oid", std::to_string(hash_text(bytes))}});
      }
      return MockReply{.body = to_line(entries)};
    };
  }

  static std::string bytes(const std::string& type) {
    return read_file(fetch_gguf("owner/model:" + type).file);
  }
};

TEST_F(GgufOnHub, ATypeNamesOneFileAndOnlyThatIsFetched) {
  EXPECT_EQ(bytes("q4_k_m"), "bytes of m-Q4_K_M.gguf");
  EXPECT_THAT(names_in(repository() / "snapshots" / kCommit), testing::ElementsAre("m-Q4_K_M.gguf"));
  EXPECT_EQ(bytes("Q4_K"), "bytes of m-Q4_K.gguf");
  EXPECT_EQ(bytes("F16"), "bytes of m.f16.gguf");
  EXPECT_THAT([] { bytes("Q6_K"); }, refuses_with("m-Q6_K.gguf, m-UD-Q6_K.gguf"));
  EXPECT_EQ(bytes("m-Q6_K.gguf"), "bytes of m-Q6_K.gguf");
  EXPECT_THAT([] { bytes("Q2_K"); }, refuses_with("no Q2_K file", "m-Q4_K_M.gguf"));
}

TEST_F(GgufOnHub, AllPartsAreFetched) {
  EXPECT_EQ(bytes("Q8_0"), "bytes of Q8_0/m-Q8_0-00001-of-00002.gguf");
  EXPECT_THAT(names_in(repository() / "snapshots" / kCommit / "Q8_0"), testing::SizeIs(2));
  EXPECT_THAT([] { bytes("Q5_0"); }, refuses_with("lacks m-Q5_0-00002-of-00002.gguf"));
}

TEST_F(GgufOnHub, ACachedFileCostsALookUpAndPinnedOrOfflineNothing) {
  const HubGguf first = fetch_gguf("owner/model:Q4_K_M");
  hub.take_requests();
  EXPECT_EQ(fetch_gguf("owner/model:Q4_K_M").file, first.file);
  EXPECT_THAT(hub.take_requests(), testing::Each(testing::Field(&MockRequest::method, "HEAD")));
  EXPECT_EQ(fetch_gguf(first.pinned_name).file, first.file);
  set("HF_HUB_OFFLINE", "1");
  fs::remove_all(repository() / "trees");  // as when another tool has filled the cache
  EXPECT_EQ(fetch_gguf("owner/model:Q4_K_M").file, first.file);
  EXPECT_THAT([] { bytes("Q8_0"); }, refuses_with("HF_HUB_OFFLINE"));
  EXPECT_THAT(hub.take_requests(), testing::IsEmpty());
}

TEST_F(GgufOnHub, ANewCommitKeepsUnchangedTypesAndABrokenOneKeepsTheOld) {
  bytes("Q4_K_M");
  bytes("F16");
  commit = kNewCommit;
  files.erase("m-Q4_K_M.gguf");
  EXPECT_EQ(bytes("Q4_K_M"), "bytes of m-Q4_K_M.gguf");
  files["m-Q4_K_M.gguf"] = "newer";
  EXPECT_EQ(bytes("Q4_K_M"), "newer");
  set("HF_HUB_OFFLINE", "1");
  EXPECT_EQ(bytes("F16"), "bytes of m.f16.gguf");
}

TEST(GgufName, NeedsAnOwnerAndAType) {
  EXPECT_TRUE(is_hub_gguf("owner/model:Q4_K_M@refs/pr/1"));
  for (const char* name :
       {"owner/model", "owner/model:", "model:Q4_0", "owner/model@a:b", "owner/model:../a"})
    EXPECT_FALSE(is_hub_gguf(name)) << name;
}

}  // namespace
}  // namespace lathe
