#pragma once

#include <cstdint>
#include <filesystem>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "lathe/model.h"

namespace lathe::api {

// What is trained, and AdamW's settings.
struct Training {
  std::string method = "lora";  // or "full", "adapter" or "adapter-v2"
  int64_t lora_rank = 8;
  double lora_alpha = 16;
  double lora_dropout = 0;
  std::vector<std::string> lora_targets;  // default: every linear layer in the blocks
  std::optional<double> lr;               // default: the command's, by the method
  double weight_decay = 0;
  double clip = 1;         // the gradient's largest norm; 0 is off
  int64_t max_length = 0;  // of an example; default: 2,048, or the model's positions if they are fewer
  uint64_t seed = 0;
  std::string quantize;      // a value of --quantize, such as "int4", for the frozen matrices
  std::string prompt_style;  // "alpaca" or a template file, which is saved with the result
  // Flags of `lathe finetune`. A Trainer refuses those of the data, the schedule and the run's files.
  Options options = {};
};

struct Finetuning {
  std::filesystem::path data, out, val_data;
  std::string prompt_key, completion_key, text_key;
  std::optional<int64_t> steps;
  std::optional<double> epochs;  // default: one, unless `steps` is given
  int64_t batch = 8;
  std::optional<int64_t> warmup;    // default: 5% of the steps
  std::string schedule = "cosine";  // or "linear", "constant", "inverse-square-root" or "wsd"
  bool overwrite = false;
  Options options = {};  // any flag of `lathe finetune`
};

struct Pretraining {
  std::filesystem::path data, out;  // for several sources, give the option "data" a list
  Options options = {};             // any flag of `lathe pretrain`, but not Megatron's spellings
};

struct Finetuned {
  int64_t steps = 0;
  double loss = 0;  // of the last step
  std::optional<double> val_loss;
  std::optional<double> test_loss = {};
  bool stopped_early = false;             // by "stop-after" or "stop-minutes"; the same call again resumes
  std::string report = {};                // of a "dry-run"
  std::optional<double> val_metric = {};  // the one that "val-metric" names
  // Of the step that OUT/best holds, if the run had validation.
  std::optional<int64_t> best_step = {};
  std::optional<double> best_val_loss = {}, best_val_metric = {};
  bool out_of_patience = false;  // "patience" ended the run
  bool got_worse = false;        // its last validation was worse than its first
};

using Pretrained = Finetuned;

// Does what `lathe finetune` does. If `poll` throws, the run first saves as the command does on Ctrl-C.
Finetuned finetune(const std::string& model, const Finetuning& run, const Training& training = {},
                   const Hardware& hardware = {}, const Poll& poll = {});

// Does what `lathe pretrain` does, and treats `poll` as finetune() does.
Pretrained pretrain(const Pretraining& run, const Hardware& hardware = {}, const Poll& poll = {});

struct Example {
  Tokens prompt;      // not trained; at least one token
  Tokens completion;  // trained; at least one token
  double weight = 1;  // multiplies its gradient: an advantage, say
};

struct Step {
  double loss = 0;       // the mean over the completions' tokens, without the weights
  double grad_norm = 0;  // before clipping; if it is not finite, the step changed nothing
};

// Trains a model that can be sampled meanwhile. Copies are handles to the same trainer.
class Trainer {
 public:
  explicit Trainer(const std::string& model, const Training& training = {}, const Hardware& hardware = {},
                   const Poll& poll = {});
  Trainer(const Trainer&) = default;
  Trainer& operator=(const Trainer&) = default;

  // Runs on the trainer's own weights, so it sees each step at once.
  Model model() const;

  // One step down sum(weight * loss of each completion token) / completion tokens. `lr` replaces Training::lr
  // for this step. `poll` is called only until the step begins.
  Step step(const std::vector<Example>& examples, std::optional<double> lr = {}, const Poll& poll = {}) const;

  // An adapter or a transformers folder, by the method.
  void save(const std::filesystem::path& folder, bool overwrite = false) const;

 private:
  struct State;
  std::shared_ptr<State> state_;
};

}  // namespace lathe::api
