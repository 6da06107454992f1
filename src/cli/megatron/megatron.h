#pragma once

#include "cli/command.h"
#include "cli/megatron/megatron_flags.h"
#include "train/jobs/pretrain.h"

namespace lathe::cli {

// Makes a launch in Megatron's spelling mean what it means there.
class MegatronLaunch {
 public:
  // Before parsing, and after the command has added its own flags.
  MegatronLaunch(Invocation& call, PretrainOptions& options, Shape& shape);

  // After parsing: sets Lathe's flags, and Megatron's defaults where they apply.
  void translate();
  // Once the run's flags are settled: what is counted in batches or tokens.
  void finish();

 private:
  void choose_precision();
  void choose_tokenizer();
  void choose_checkpoint();
  void apply_defaults();
  void apply_model_rules();
  void size_batches();
  bool has_any(std::initializer_list<const char*> names) const;
  int64_t whole(const std::string& name, Range range) const;

  Invocation& call_;
  Flags& flags_;
  MegatronFlags theirs_;
  PretrainOptions& options_;
  Shape& shape_;
  bool describes_model_ = false;
  int64_t accumulation_ = 1;
  std::vector<std::string> ignored_;
};

}  // namespace lathe::cli
