#include "core/interruption.h"
#include "hub/cache.h"
#include "hub/mock_hub.h"
#include "hub/retry.h"

namespace lathe {
namespace {

using testing::HasSubstr;
using testing::IsEmpty;
using testing::ThrowsMessage;
using testing::UnorderedElementsAre;

// Asks for the config first, and for the rest at the same commit, as loading a model does.
Path fetch_in_stages(const std::string& name = kName) {
  const Path folder = resolve_model(name, ModelFiles::config, ModelFiles::weights);
  return resolve_model(pin_revision(name, folder), ModelFiles::weights);
}

// A failure that is not retried.
MockReply unusable() { return {.status = 400}; }

TEST_F(Hub, ADownloadThatBrokeOffAnywhereIsNoCachedCopy) {
  files["chat_template.jinja"] = "template";
  files["generation_config.json"] = "{}";
  files["special_tokens_map.json"] = "specials";
  const auto text_files = [] {
    return resolve_model(std::string(kName) + "@" + kCommit, ModelFiles::tokenizer);
  };
  for (const char* file : {"generation_config.json", "tokenizer.json", "tokenizer_config.json",
                           "special_tokens_map.json", "chat_template.jinja"}) {
    fs::remove_all(repository());
    intercept = [&](const MockRequest& request) {
      return request.path.ends_with(file) ? std::optional(unusable()) : std::nullopt;
    };
    EXPECT_THROW(text_files(), Error) << file;
    intercept = [](const MockRequest&) { return unusable(); };
    EXPECT_THROW(text_files(), Error) << file;
    set("HF_HUB_OFFLINE", "1");
    EXPECT_THAT(text_files, refuses_with("lacks")) << file;
    set("HF_HUB_OFFLINE", "0");
    intercept = [](const MockRequest&) { return std::nullopt; };
    EXPECT_EQ(read_file(text_files() / "chat_template.jinja"), "template") << file;
  }
}

TEST_F(Hub, AnotherToolsCopyServesOfflineAndSaysWhatItMayLack) {
  const Path folder = fetch();
  fs::remove_all(repository() / ".no_exist");
  intercept = [](const MockRequest&) { return unusable(); };
  EXPECT_THAT(fetch, ThrowsMessage<Error>(HasSubstr("may be incomplete")));
  set("HF_HUB_OFFLINE", "1");
  testing::internal::CaptureStderr();
  EXPECT_EQ(fetch(), folder);
  EXPECT_THAT(testing::internal::GetCapturedStderr(),
              HasSubstr("chat_template.jinja, which the hub may have"));

  // snapshot_download() keeps a list of the files, which settles it.
  home.write(repository() / "trees" / (std::string(kCommit) + ".json"),
             R"({"format_version": 1, "files": {"config.json": {"size": 1, "blob_id": "a"}}})");
  set("HF_HUB_OFFLINE", "0");
  EXPECT_EQ(fetch(), folder);
}

TEST_F(Hub, TheRefMovesOnlyOnceTheNewCommitIsAsWholeAsTheOld) {
  const Path old_folder = fetch_in_stages();
  commit = kNewCommit;
  files["model.safetensors"] = "newer";
  spoil_storage = [](MockReply& reply) { reply.status = 403; };
  EXPECT_EQ(fetch_in_stages(), old_folder);
  storage.take_requests();
  for (const ModelFiles part : {ModelFiles::config, ModelFiles::tokenizer})
    EXPECT_EQ(resolve_model(kName, part).filename(), kNewCommit);
  EXPECT_THAT(storage.take_requests(), IsEmpty());
  set("HF_HUB_OFFLINE", "1");
  EXPECT_EQ(fetch_in_stages(), old_folder);

  set("HF_HUB_OFFLINE", "0");
  spoil_storage = [](MockReply&) {};
  EXPECT_EQ(read_file(fetch_in_stages() / "model.safetensors"), "newer");
  EXPECT_EQ(read_file(repository() / "refs/main"), kNewCommit);
}

TEST(Retry, WaitsAsHuggingfaceHubDoes) {
  std::vector<double> delays;
  for (int failures = 1; const auto delay = retry_delay({503}, failures); ++failures)
    delays.push_back(*delay);
  EXPECT_THAT(delays, testing::ElementsAre(1, 2, 4, 8, 8));
  EXPECT_EQ(retry_delay({429, {{"ratelimit", R"("resolvers";r=0;t=3)"}}}, 1), 4);
  EXPECT_EQ(retry_delay({429, {{"ratelimit", R"("api" ; r = 0 ; t = 255)"}, {"retry-after", "9"}}}, 1), 256);
  EXPECT_EQ(retry_delay({429, {{"ratelimit", R"("api";r=7;t=255)"}}}, 2), 2);
  EXPECT_EQ(retry_delay({503, {{"retry-after", "120"}}}, 1), 121);
  EXPECT_EQ(retry_delay({503, {{"retry-after", "Wed, 21 Oct 2015 07:28:00 GMT"}}}, 1), 1);
  EXPECT_EQ(retry_delay({429, {{"retry-after", "9223372036854775807"}}}, 1), std::nullopt);
  EXPECT_EQ(retry_delay({404}, 1), std::nullopt);
}

TEST_F(Hub, AWaitForTheRateLimitOrALockCanBeInterrupted) {
  struct Interrupted {};
  int polls = 0;
  const std::function<void()> poll = [&] {
    if (++polls == 4) throw Interrupted();
  };
  const InterruptionScope scope(poll);
  intercept = [](const MockRequest&) { return MockReply{429, {{"RateLimit", R"("resolvers";r=0;t=300)"}}}; };
  testing::internal::CaptureStderr();
  EXPECT_THROW(fetch(), Interrupted);
  EXPECT_THAT(testing::internal::GetCapturedStderr(), HasSubstr("waiting 301 s"));
  EXPECT_EQ(hub.take_requests().size(), 1);

  polls = 0;
  const BlobLock held(home / "lock", "file");
  EXPECT_THROW(BlobLock(home / "lock", "file"), Interrupted);
}

TEST_F(Hub, AnExpiredTokenIsNamedAndAPublicRepositoryStillLoads) {
  set("HF_TOKEN", "hf_expired");
  intercept = [](const MockRequest& request) {
    const bool refused =
        request.headers.contains("authorization") || request.path.starts_with("/owner/private");
    return refused ? std::optional(MockReply{401}) : std::nullopt;
  };
  testing::internal::CaptureStderr();
  EXPECT_EQ(read_file(fetch_in_stages() / "model.safetensors"), weights());
  const std::string said = testing::internal::GetCapturedStderr();
  EXPECT_THAT(said, HasSubstr("has expired"));
  EXPECT_EQ(std::ranges::count(said, '\n'), 1);
  EXPECT_THAT([] { resolve_model("owner/private", ModelFiles::config); },
              refuses_with("has expired", "hf auth login"));
}

TEST_F(Hub, AnAdapterComesWithItsTextFilesAndNoFullWeights) {
  EXPECT_THAT([] { resolve_adapter(kName); }, refuses_with("adapter_config.json", "--model"));
  for (const char* name :
       {"adapter_config.json", "adapter_model.safetensors", "generation_config.json", "chat_template.jinja"})
    files[name] = name;
  EXPECT_THAT(
      names_in(resolve_adapter(kName)),
      UnorderedElementsAre("adapter_config.json", "adapter_model.safetensors", "generation_config.json",
                           "chat_template.jinja", "tokenizer.json", "tokenizer_config.json"));
  EXPECT_FALSE(fs::exists(resolve_model("owner/both", ModelFiles::weights) / "adapter_model.safetensors"));
  set("HF_HUB_OFFLINE", "1");
  EXPECT_EQ(resolve_adapter(kName).filename(), kCommit);
}

TEST_F(Hub, ASubfolderIsAModelOrAnAdapterOfItsOwn) {
  files["checkpoint-10/adapter_config.json"] = "{}";
  files["checkpoint-10/adapter_model.safetensors"] = "lora";
  files["runs/b/config.json"] = kConfig;
  files["runs/b/model.safetensors"] = "of run b";
  const Path snapshot = repository() / "snapshots" / kCommit;
  for (const char* offline : {"0", "1"}) {
    set("HF_HUB_OFFLINE", offline);
    EXPECT_EQ(resolve_adapter("owner/model/checkpoint-10"), snapshot / "checkpoint-10");
    EXPECT_EQ(read_file(fetch_in_stages("owner/model/runs/b@v2") / "model.safetensors"), "of run b");
    EXPECT_THAT([] { resolve_adapter("owner/model/checkpoint-20"); }, refuses_with("adapter_config.json"));
  }
  EXPECT_THAT(names_in(snapshot), UnorderedElementsAre("checkpoint-10", "runs"));
}

}  // namespace
}  // namespace lathe
