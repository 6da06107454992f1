#include "hub/hub.h"

#include <cstring>
#include <future>

#include "hub/cache.h"
#include "hub/mock_hub.h"

namespace lathe {
namespace {

using testing::AllOf;
using testing::Each;
using testing::ElementsAre;
using testing::HasSubstr;
using testing::IsEmpty;
using testing::Not;
using testing::SizeIs;
using testing::ThrowsMessage;
using testing::UnorderedElementsAre;

TEST_F(Hub, FillsTheStandardCacheWithOnlyWhatIsNeeded) {
  const Path folder = resolve_model(kName, ModelFiles::config);
  EXPECT_EQ(folder, repository() / "snapshots" / kCommit);
  EXPECT_THAT(names_in(folder), ElementsAre("config.json"));
  resolve_model(kName, ModelFiles::tokenizer);
  EXPECT_THAT(names_in(folder),
              UnorderedElementsAre("config.json", "tokenizer.json", "tokenizer_config.json"));
  fetch();
  EXPECT_THAT(names_in(folder), SizeIs(4));
  EXPECT_EQ(read_file(folder / "model.safetensors"), weights());
  EXPECT_EQ(fs::read_symlink(folder / "config.json"), Path("../../blobs") / kConfigEtag);
  EXPECT_EQ(read_file(repository() / "refs/main"), kCommit);
  EXPECT_TRUE(fs::exists(repository() / ".no_exist" / kCommit / "chat_template.jinja"));
}

TEST_F(Hub, CachedModelCostsOneRequestAndPinnedOrOfflineNone) {
  spoil_hub = [](MockReply& reply) {
    reply.headers.erase("X-Error-Code");  // as mirrors do
  };
  const Path folder = fetch();
  hub.take_requests();
  spoil_hub = [](MockReply& reply) {
    reply.headers.insert({{"X-Repo-Commit", kCommit}, {"X-Linked-Etag", kConfigEtag}});
  };
  EXPECT_EQ(fetch(), folder);
  EXPECT_THAT(hub.take_requests(), SizeIs(1));
  EXPECT_EQ(resolve_model(std::string(kName) + "@" + kCommit, ModelFiles::weights), folder);
  set("HF_HUB_OFFLINE", "True");
  EXPECT_EQ(fetch(), folder);
  EXPECT_THAT([] { resolve_model("owner/other", ModelFiles::config); },
              refuses_with("owner/other", "HF_HUB_OFFLINE"));
  fs::remove(folder / "model.safetensors");
  EXPECT_THAT(fetch, refuses_with("lacks model.safetensors"));
  EXPECT_THAT(hub.take_requests(), IsEmpty());
}

TEST_F(Hub, NewCommitReusesBlobsAndABrokenUpdateKeepsTheOld) {
  const Path old_folder = fetch();
  commit = kNewCommit;
  files["model.safetensors"] = "newer";
  spoil_storage = [](MockReply& reply) { reply.status = 403; };
  EXPECT_EQ(fetch(), old_folder);
  EXPECT_EQ(read_file(repository() / "refs/main"), kCommit);
  files["model.safetensors"] = weights();
  storage.take_requests();
  EXPECT_EQ(read_file(fetch() / "model.safetensors"), weights());
  EXPECT_EQ(read_file(repository() / "refs/main"), kNewCommit);
  EXPECT_THAT(storage.take_requests(), IsEmpty());
}

TEST_F(Hub, FallsBackToTheCacheWhenTheHubIsSilent) {
  const Path folder = fetch();
  spoil_hub = [](MockReply& reply) { reply.silent = true; };
  set("HF_HUB_ETAG_TIMEOUT", "0.05");
  hub.take_requests();
  EXPECT_EQ(fetch(), folder);
  EXPECT_THAT(hub.take_requests(), SizeIs(testing::Le(1)));
  EXPECT_THAT([] { resolve_model("owner/other", ModelFiles::config); },
              ThrowsMessage<Error>(HasSubstr("network")));
}

TEST_F(Hub, FetchesShardsAdaptersAndBareTokenizers) {
  files = {
      {"config.json", kConfig},
      {"a.safetensors", "A"},
      {"b.safetensors", "B"},
      {"c.safetensors", "C"},
      {"model.safetensors.index.json", R"({"weight_map": {"x": "a.safetensors", "y": "b.safetensors"}})"}};
  EXPECT_THAT(names_in(fetch()), UnorderedElementsAre("config.json", "model.safetensors.index.json",
                                                      "a.safetensors", "b.safetensors"));
  files = {{"config.json", kConfig},
           {"a.bin", "A"},
           {"pytorch_model.bin.index.json", R"({"weight_map": {"x": "a.bin"}})"}};
  EXPECT_THAT(names_in(resolve_model("owner/pickled", ModelFiles::weights)),
              UnorderedElementsAre("config.json", "pytorch_model.bin.index.json", "a.bin"));
  files = {{"adapter_config.json", "{}"}, {"adapter_model.safetensors", "lora"}};
  EXPECT_THAT(names_in(resolve_model("owner/adapter", ModelFiles::weights)),
              UnorderedElementsAre("adapter_config.json", "adapter_model.safetensors"));
  files = {{"tokenizer.model", "pieces"}};
  EXPECT_THAT(names_in(resolve_model("owner/tokens", ModelFiles::tokenizer)), ElementsAre("tokenizer.model"));
}

TEST_F(Hub, RevisionIsEncodedInTheAddressAndNestedInRefs) {
  resolve_model("owner/model@refs/pr/7", ModelFiles::config);
  EXPECT_EQ(hub.take_requests().front().path, "/owner/model/resolve/refs%2Fpr%2F7/config.json");
  EXPECT_EQ(read_file(repository() / "refs/refs/pr/7"), kCommit);
}

TEST_F(Hub, ResumesWhereAnEarlierRunOrConnectionStopped) {
  home.write(repository() / "blobs" / (std::string(kWeightsEtag) + ".incomplete"), weights().substr(0, 100));
  spoil_storage = [](MockReply& reply) { reply.cut_after = 400; };
  EXPECT_EQ(read_file(fetch() / "model.safetensors"), weights());
  std::vector<std::string> ranges;
  for (MockRequest& request : storage.take_requests()) ranges.push_back(request.headers["range"]);
  EXPECT_THAT(ranges, ElementsAre("bytes=100-", "bytes=500-", "bytes=900-"));
  EXPECT_THAT(names_in(repository() / "blobs"), Each(Not(HasSubstr("incomplete"))));
}

TEST_F(Hub, StartsAgainAfterADamagedPartOrAnIgnoredRange) {
  const Path partial = repository() / "blobs" / (std::string(kWeightsEtag) + ".incomplete");
  home.write(partial, "damage");
  EXPECT_EQ(read_file(fetch() / "model.safetensors"), weights());
  fs::remove(repository() / "blobs" / kWeightsEtag);
  home.write(partial, "www");
  spoil_storage = [](MockReply& reply) { reply = {.body = weights()}; };
  storage.take_requests();
  EXPECT_EQ(read_file(fetch() / "model.safetensors"), weights());
  EXPECT_THAT(storage.take_requests(), SizeIs(1));
}

TEST_F(Hub, RetriesServerErrors) {
  int failures = 2;
  spoil_hub = [&](MockReply& reply) {
    if (failures-- > 0) reply = {.status = 503};
  };
  bool limited = false;
  spoil_storage = [&](MockReply& reply) {
    if (!std::exchange(limited, true)) reply = {.status = 429, .body = "slow down"};
  };
  EXPECT_EQ(read_file(fetch() / "model.safetensors"), weights());
}

TEST_F(Hub, WrongBytesNeverEnterTheCache) {
  spoil_hub = [](MockReply& reply) { std::replace(reply.body.begin(), reply.body.end(), 'l', 'L'); };
  EXPECT_THAT(fetch, ThrowsMessage<Error>(AllOf(HasSubstr("config.json"), HasSubstr("checksum"))));
  EXPECT_THAT(names_in(repository() / "blobs"), IsEmpty());
  spoil_hub = [](MockReply&) {};
  spoil_storage = [](MockReply& reply) { reply.body.back() = 'x'; };
  EXPECT_THAT(fetch, ThrowsMessage<Error>(AllOf(HasSubstr("model.safetensors"), HasSubstr("checksum"))));
  spoil_storage = [](MockReply& reply) { reply.body += "more"; };
  EXPECT_THAT(fetch, ThrowsMessage<Error>(HasSubstr("longer than the 1000 bytes")));
  EXPECT_THAT(names_in(repository() / "blobs"), Each(Not(HasSubstr(kWeightsEtag))));
}

TEST_F(Hub, WaitsForWhoeverHoldsTheLockAndUsesTheirBlob) {
  const Path lock_path = home / "hub/.locks/models--owner--model" / (std::string(kWeightsEtag) + ".lock");
  auto lock = std::make_unique<BlobLock>(lock_path, "model.safetensors");
  auto fetched = std::async(std::launch::async, fetch);
  EXPECT_EQ(fetched.wait_for(std::chrono::milliseconds(200)), std::future_status::timeout);
  home.write(repository() / "blobs" / kWeightsEtag, weights());
  lock.reset();
  EXPECT_EQ(read_file(fetched.get() / "model.safetensors"), weights());
  EXPECT_THAT(storage.take_requests(), IsEmpty());
}

TEST_F(Hub, OnlyTheEndpointSeesTheToken) {
  home.write("token", "hf_secret\r\n");
  fetch();
  for (MockRequest& request : hub.take_requests())
    EXPECT_EQ(request.headers["authorization"], "Bearer hf_secret");
  const auto downloads = storage.take_requests();
  ASSERT_THAT(downloads, SizeIs(1));
  EXPECT_FALSE(downloads[0].headers.contains("authorization"));
}

TEST_F(Hub, NoSecretShowsInMessagesOrTheCache) {
  set("HF_TOKEN", "hf_secret");
  set("HF_ENDPOINT", "http://name:hf_secret@" + hub.url().substr(std::strlen("http://")));
  testing::internal::CaptureStderr();
  fetch();
  for (const auto& entry : std::filesystem::recursive_directory_iterator(home.path())) {
    EXPECT_TRUE(entry.is_directory() || read_file(entry).find("hf_secret") == std::string::npos);
  }
  // Each failure becomes a warning, since the cache can stand in.
  for (const MockReply& failure :
       {MockReply{401}, MockReply{500}, MockReply{307, {{"Location", "/again"}}}}) {
    spoil_hub = [=](MockReply& reply) { reply = failure; };
    fetch();
  }
  EXPECT_THAT(testing::internal::GetCapturedStderr(),
              testing::AllOf(HasSubstr("HTTP 401"), HasSubstr("HTTP 500"), HasSubstr("without end"),
                             Not(HasSubstr("hf_secret"))));
}

TEST_F(Hub, ExplainsRefusalsWithoutTheToken) {
  const auto refuse = [&](int status, const char* code) {
    spoil_hub = [=](MockReply& reply) { reply = {status, {{"X-Error-Code", code}}}; };
  };
  refuse(401, "RepoNotFound");
  EXPECT_THAT(fetch, refuses_with(kName, "private", "HF_TOKEN"));
  refuse(404, "RevisionNotFound");
  EXPECT_THAT(fetch, refuses_with("no branch, tag or commit \"main\""));
  refuse(404, "");
  EXPECT_THAT(fetch, refuses_with(kName, "no such model"));
  refuse(403, "GatedRepo");
  set("HF_TOKEN", "hf_secret");
  EXPECT_THAT(fetch, refuses_with("gated", "Accept its terms"));
  EXPECT_THAT(fetch, ThrowsMessage<InputError>(Not(HasSubstr("hf_secret"))));
  spoil_hub = [](MockReply&) {};
  files.erase("model.safetensors");
  files.erase("pytorch_model.bin");
  EXPECT_THAT(fetch, refuses_with("has no model.safetensors or pytorch_model.bin", "transformers layout"));
}

TEST_F(Hub, RefusesNamesFromTheServerThatLeaveTheFolder) {
  for (const char* header : {"ETag", "X-Repo-Commit"}) {
    spoil_hub = [=](MockReply& reply) { reply.headers[header] = "../../outside"; };
    EXPECT_THAT(fetch, ThrowsMessage<Error>(HasSubstr("no valid commit and ETag")));
  }
  EXPECT_THAT(names_in(home.path()), IsEmpty());
  spoil_hub = [](MockReply&) {};
  files = {{"config.json", kConfig},
           {"model.safetensors.index.json", R"({"weight_map": {"x": "../outside"}})"}};
  EXPECT_THAT(fetch, refuses_with("../outside", "inside the model's folder"));
}

TEST_F(Hub, LocalPathsMakeNoRequest) {
  EXPECT_EQ(resolve_model(home.path(), ModelFiles::weights), home.path());
  const Path before = fs::current_path();
  make_folder(home / "runs");
  fs::current_path(home.path());
  for (const char* name : {"", "./model", "/no/model", "~/model", "runs/b/c", "a/b/model.pth", "a/b/../c",
                           "runs/finl", "checkpoint", "out/", "../a", "my model/x", "a/tokenizer.json",
                           "a--b/c", "owner/model@../../x", "owner/model@"})
    EXPECT_THAT([&] { resolve_model(name, ModelFiles::config); }, refuses_with("no such folder")) << name;
  EXPECT_THAT(hub.take_requests(), IsEmpty());
  EXPECT_EQ(read_file(resolve_model("runs/final@main", ModelFiles::config) / "config.json"), kConfig);
  fs::current_path(before);
}

TEST_F(Hub, HonoursTheCacheVariables) {
  set("HF_HUB_CACHE", home / "elsewhere");
  set("HF_HUB_DISABLE_SYMLINKS", "1");
  const Path folder = fetch();
  EXPECT_EQ(folder, home / "elsewhere/models--owner--model/snapshots" / kCommit);
  EXPECT_FALSE(fs::is_symlink(folder / "config.json"));
  EXPECT_EQ(read_file(folder / "config.json"), kConfig);
}

}  // namespace
}  // namespace lathe
