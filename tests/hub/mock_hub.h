#pragma once

#include "core/random.h"
#include "hub/hub.h"
#include "hub/mock_server.h"
#include "support/files.h"

namespace lathe {

namespace fs = std::filesystem;

constexpr const char* kName = "owner/model";
constexpr const char* kCommit = "1111111111111111111111111111111111111111";
constexpr const char* kNewCommit = "2222222222222222222222222222222222222222";
constexpr const char* kConfig = R"({"model_type":"llama"})";
constexpr const char* kConfigEtag = "0972e95c1405cc1507c19dcbe784f7a36c930907";  // from git hash-object
// From sha256sum, of weights().
constexpr const char* kWeightsEtag = "04ffd92aef8aafe6f4f8388bc9f7c5b0d39eae37128b1ca693647b8569f8e629";

inline std::string weights() { return std::string(1000, 'w'); }

inline MockReply body_from(const MockRequest& request, const std::string& bytes) {
  if (!request.headers.contains("range")) return {.body = bytes};
  return {.status = 206, .body = bytes.substr(std::stoul(request.headers.at("range").substr(6)))};
}

inline std::vector<std::string> names_in(const Path& folder) {
  std::vector<std::string> names;
  for (const auto& entry : fs::directory_iterator(folder)) names.push_back(entry.path().filename());
  return names;
}

// A hub that sends small files through a relative redirect and weights through a second host, as the real one
// does.
class Hub : public testing::Test {
 protected:
  void SetUp() override {
    for (const char* name :
         {"HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE", "HF_TOKEN", "HUGGING_FACE_HUB_TOKEN", "HF_TOKEN_PATH",
          "HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE", "HF_HUB_DISABLE_SYMLINKS",
          "HF_HUB_DISABLE_IMPLICIT_TOKEN", "HF_HUB_DOWNLOAD_TIMEOUT"})
      ::unsetenv(name);
    set("HF_HOME", home.path());
    set("HF_ENDPOINT", hub.url() + "/");
    set("HF_HUB_ETAG_TIMEOUT", "1500000000");
    set("no_proxy", "*");
  }

  static void set(const char* name, const std::string& value) { ::setenv(name, value.c_str(), 1); }
  static Path fetch() { return resolve_model(kName, ModelFiles::weights); }
  Path repository() const { return home / "hub/models--owner--model"; }

  MockReply answer(const MockRequest& request) {
    // What follows /moved/ or /resolve/REVISION/.
    const size_t revision = request.path.starts_with("/moved/") ? 1 : request.path.find("/resolve/") + 9;
    const std::string name = request.path.substr(request.path.find('/', revision) + 1);
    if (!files.contains(name)) return {404, {{"X-Error-Code", "EntryNotFound"}, {"X-Repo-Commit", commit}}};
    const std::string& bytes = files.at(name);
    const std::string etag = bytes == kConfig     ? kConfigEtag
                             : bytes == weights() ? kWeightsEtag
                                                  : std::to_string(hash_text(bytes));
    if (name.ends_with(".safetensors")) {
      return {302,
              {{"Location", storage.url() + "/" + name},
               {"X-Repo-Commit", commit},
               {"ETag", "of-the-redirect"},
               {"X-Linked-Etag", '"' + etag + '"'},
               {"X-Linked-Size", std::to_string(bytes.size())}}};
    }
    if (!request.path.starts_with("/moved/")) return {307, {{"Location", "/moved/" + name}}};
    MockReply reply = body_from(request, bytes);
    reply.headers = {{"X-Repo-Commit", commit}, {"ETag", "W/\"" + etag + '"'}};
    return reply;
  }

  TempFolder home;
  std::string commit = kCommit;
  std::map<std::string, std::string> files = {
      {"config.json", kConfig},     {"tokenizer.json", "tokens"},     {"tokenizer_config.json", "settings"},
      {"tokenizer.model", "spare"}, {"model.safetensors", weights()}, {"pytorch_model.bin", "pickle"}};
  std::function<std::optional<MockReply>(const MockRequest&)> intercept = [](const MockRequest&) {
    return std::nullopt;
  };
  std::function<void(MockReply&)> spoil_hub = [](MockReply&) {};
  std::function<void(MockReply&)> spoil_storage = [](MockReply&) {};
  MockServer storage{[this](const MockRequest& request) {
    MockReply reply = body_from(request, files.at(request.path.substr(1)));
    spoil_storage(reply);
    return reply;
  }};
  MockServer hub{[this](const MockRequest& request) {
    MockReply reply = intercept(request).value_or(answer(request));
    spoil_hub(reply);
    return reply;
  }};
};

}  // namespace lathe
