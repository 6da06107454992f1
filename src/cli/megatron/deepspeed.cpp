#include "cli/megatron/deepspeed.h"

#include <algorithm>
#include <cctype>
#include <cmath>

#include "core/error.h"
#include "core/json.h"
#include "models/config.h"

namespace lathe::cli {
namespace {

constexpr std::string_view kHonoured[] = {"train_batch_size",
                                          "train_micro_batch_size_per_gpu",
                                          "gradient_accumulation_steps",
                                          "gradient_clipping",
                                          "zero_optimization",
                                          "fp16",
                                          "bf16",
                                          "bfloat16",
                                          "optimizer"};
constexpr std::string_view kSteering[] = {"steps_per_print",
                                          "wall_clock_breakdown",
                                          "memory_breakdown",
                                          "dump_state",
                                          "zero_allow_untested_optimizer",
                                          "zero_force_ds_cpu_optimizer",
                                          "activation_checkpointing",
                                          "communication_data_type",
                                          "data_types",
                                          "prescale_gradients",
                                          "gradient_predivide_factor",
                                          "sparse_gradients",
                                          "comms_logger",
                                          "flops_profiler",
                                          "tensorboard",
                                          "wandb",
                                          "csv_monitor",
                                          "checkpoint",
                                          "aio"};

// Other tools fill in "auto" from their flags, so it is the same as leaving the key out.
void drop_automatic(Json& object) {
  for (auto entry = object.begin(); entry != object.end();) {
    if (entry->is_object()) drop_automatic(*entry);
    entry = *entry == "auto" ? object.erase(entry) : std::next(entry);
  }
}

class Reader {
 public:
  Reader(const Path& file, Flags& flags)
      : file_(file.string()), json_(read_json_object(file)), flags_(flags) {
    drop_automatic(json_);
  }

  DeepSpeedRest read() {
    forward("/train_batch_size", "--batch");
    forward("/train_micro_batch_size_per_gpu", "--micro-batch-size");
    forward("/gradient_clipping", "--clip");
    read_precision();
    read_optimizer();
    DeepSpeedRest rest{config_.count("gradient_accumulation_steps", 1)};
    for (const auto& entry : json_.items()) {
      const std::string& key = entry.key();
      const bool off =
          !config_.is_set(key) || (entry.value().is_object() && !config_.section(key).flag("enabled", true));
      if (std::ranges::count(kHonoured, key) > 0 || off) continue;
      if (std::ranges::count(kSteering, key) == 0) {
        config_.refuse(key, key == "scheduler"
                                ? "Lathe takes the schedule from flags. Use --lr-decay-style."
                                : "Lathe does not know that this leaves the result alone. Remove it.");
      }
      rest.ignored.push_back(key);
    }
    config_.section("zero_optimization")
        .refuse_if_set({"zero_quantized_weights", "zero_quantized_gradients"});
    forward("/zero_optimization/stage", "--zero");
    const Json zero = config_.has("zero_optimization") ? json_["zero_optimization"] : Json::object();
    for (const auto& entry : zero.items()) {
      if (entry.key() != "stage") rest.ignored.push_back("zero_optimization." + entry.key());
    }
    return rest;
  }

 private:
  void set(const std::string& pointer, const std::string& flag, const std::string& word) {
    flags_.forward(fmt::format("{}: {}", file_, pointer.substr(1)), flag, {word});
  }

  void forward(const std::string& pointer, const std::string& flag) {
    const Json::json_pointer place(pointer);
    if (json_.contains(place) && !json_[place].is_null()) set(pointer, flag, to_line(json_[place]));
  }

  void read_precision() {
    const Config half = config_.section("fp16");
    for (const char* name : {"fp16", "bf16", "bfloat16"}) {
      if (config_.section(name).flag("enabled", false))
        set(fmt::format("/{}", name), "--dtype", name == std::string_view("fp16") ? "fp16" : "bf16");
    }
    if (!half.flag("enabled", false)) return;
    half.refuse_if_set({"consecutive_hysteresis"});
    if (half.number("loss_scale", 0) > 0) forward("/fp16/loss_scale", "--loss-scale");
    if (half.number("min_loss_scale", 0) > 0) forward("/fp16/min_loss_scale", "--min-loss-scale");
    forward("/fp16/loss_scale_window", "--loss-scale-window");
    forward("/fp16/hysteresis", "--hysteresis");
    if (half.has("initial_scale_power")) {
      set("/fp16/initial_scale_power", "--initial-loss-scale",
          fmt::format("{}", std::exp2(half.number("initial_scale_power"))));
    }
  }

  void read_optimizer() {
    const Config optimizer = config_.section("optimizer"), settings = optimizer.section("params");
    std::string type = optimizer.text("type", "adamw");
    std::ranges::transform(type, type.begin(), [](unsigned char letter) { return std::tolower(letter); });
    if (type != "adam" && type != "adamw") optimizer.refuse("type", "Lathe trains with AdamW.");
    for (const char* key : {"adam_w_mode", "bias_correction"}) {
      if (!settings.flag(key, true)) settings.refuse(key, "Lathe trains with AdamW. Remove it.");
    }
    settings.refuse_if_set({"amsgrad"});
    for (const auto& [key, flag] : {std::pair{"lr", "--lr"},
                                    {"eps", "--adam-eps"},
                                    {"weight_decay", "--weight-decay"},
                                    {"betas/0", "--beta1"},
                                    {"betas/1", "--beta2"},
                                    {"beta1", "--beta1"},
                                    {"beta2", "--beta2"}})
      forward(fmt::format("/optimizer/params/{}", key), flag);
  }

  std::string file_;
  Json json_;
  const Config config_{json_, file_};
  Flags& flags_;
};

}  // namespace

DeepSpeedRest apply_deepspeed_config(const Path& file, Flags& flags) { return Reader(file, flags).read(); }

}  // namespace lathe::cli
