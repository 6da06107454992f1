#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "lathe/options.h"

// A typed field means what the flag of its name means. `options` takes any flag of the same subject by name.
// Errors are thrown as InputError or Error.
namespace lathe::api {

using Tokens = std::vector<int32_t>;

// Called often during long work, on the caller's thread. If it throws, the work stops and the exception
// passes on.
using Poll = std::function<void()>;

struct Hardware {
  std::string device = "auto";  // "cpu" or "cuda"
  std::string dtype = "auto";   // the compute dtype: "f32", "bf16", "fp16" or "fp8"
  int64_t threads = 0;          // default: the CPUs this process may use
  Options options = {};         // the flags under "Device" in the help
};

struct Loading {
  std::string adapter;       // a folder, a hub name or a file of lit-llama
  bool any_base = false;     // accept an adapter that was trained on other weights
  std::string quantize;      // a value of --quantize, such as "int8" or "q4_k_m"
  std::string prompt_style;  // "alpaca" or a template file; default: the adapter's, or else the model's own
  Options options = {};
};

struct Message {
  std::string role, content;
};

// Settings left empty follow the model's generation_config.json.
struct Sampling {
  int64_t n = 1;  // samples for each prompt
  int64_t max_new_tokens = 256;
  std::optional<double> temperature;  // 0 is greedy
  std::optional<int64_t> top_k;       // 0 is off
  std::optional<double> top_p, min_p, repetition_penalty;
  double presence_penalty = 0, frequency_penalty = 0;
  std::vector<std::string> stop;
  bool ignore_eos = false;
  uint64_t seed = 0;             // the same seed gives the same samples, so a loop needs a new one each time
  std::string logprobs = "raw";  // or "tempered", with the temperature alone, or "filtered", as sampled
  int64_t batch = 64;            // samples to run at a time
  Options options = {};          // the sampling flags of `lathe generate`
};

struct Sample {
  int64_t index = 0;            // of its prompt
  int64_t sample = 0;           // among that prompt's samples
  Tokens ids;                   // as sampled, a stop token included
  std::vector<float> logprobs;  // one for each id
  std::string text;             // without the stop token or stop string
  std::string finish_reason;    // "stop" or "length"
};

class SharedSession;

// Weights on a device, and their tokenizer. Copies are handles to the same model. Any thread may call it, and
// calls on one model run one at a time.
class Model {
 public:
  // `name` is a folder or a hub name. It may be empty if the adapter names its base.
  explicit Model(const std::string& name, const Loading& loading = {}, const Hardware& hardware = {},
                 const Poll& poll = {});
  // Moving copies, so no handle is ever empty.
  Model(const Model&) = default;
  Model& operator=(const Model&) = default;

  int64_t vocabulary() const;

  // `add_special` adds what the tokenizer puts around a text, such as BOS.
  Tokens encode(std::string_view text, bool add_special = true) const;
  // As `lathe generate --prompt` reads it: a user's turn if the model has a chat template, else plain text.
  Tokens encode_prompt(const std::string& prompt) const;
  // In the model's chat template, up to where the assistant's answer begins.
  Tokens encode_chat(const std::vector<Message>& messages) const;
  std::string decode(const Tokens& ids) const;

  // The n samples of the first prompt, then those of the second, and so on.
  std::vector<Sample> generate(const std::vector<Tokens>& prompts, const Sampling& sampling = {},
                               const Poll& poll = {}) const;
  // For each sequence, the log-probability of each token after the first.
  std::vector<std::vector<float>> score(const std::vector<Tokens>& sequences, const Poll& poll = {}) const;

 private:
  friend class Cache;
  friend class Trainer;
  explicit Model(std::shared_ptr<SharedSession> shared);

  std::shared_ptr<SharedSession> shared_;
};

}  // namespace lathe::api
