#include "cli/command.h"
#include "cli/flags/run_flags.h"
#include "cli/flags/shape_flags.h"
#include "cli/flags/shared_flags.h"
#include "cli/megatron/megatron.h"
#include "core/error.h"
#include "train/jobs/pretrain.h"

namespace lathe::cli {
namespace {

void add_source_flags(Flags& flags, PretrainingSources& sources) {
  const auto add_paths = [&](const char* name, std::vector<std::string>& paths, const char* help) {
    flags.add_list(name, "[WEIGHT] PATH", help,
                   [&paths](const std::vector<std::string>& words) { paths = words; });
  };
  flags.group("Data");
  add_paths("--data", sources.data, "Text files, JSONL with a document in each row, or corpora (required)");
  add_paths("--val-data", sources.validation, "The same, to report a validation loss on");
  add_paths("--test-data", sources.test, "The same, scored once at the end");
  flags.add("--split", sources.split, "Or cut --data into training, validation and test, such as 98,1,1");
  flags.add("--val-split", sources.validation_share, kBelowOne,
            "Or hold out this share of --data, from its end");
  flags.add("--val-sequences", sources.validation_sequences, kPositive,
            "The most to score in validation and test (default: all of a text, 256 of a corpus)");
  flags.add("--text-key", sources.text_key, "Where a row keeps its text");
  flags.add("--seq", sources.sequence_length, kSize, "Tokens in a sequence");
}

}  // namespace

int finetune(Invocation& call) {
  FinetuneOptions o;
  Flags& flags = call.flags;
  flags.add("--model", o.model, "A folder, a hub name or a program");
  flags.required();
  flags.group("Data");
  add_paths_flag(flags, "--data", o.data,
                 "Files or folders of chats, Alpaca, prompt/completion or text: JSONL, JSON or CSV");
  flags.required();
  add_paths_flag(flags, "--val-data", o.validation_data, "Examples to report a validation loss on");
  flags.add("--val-split", o.validation_share, kBelowOne, "Or hold out this share of --data");
  flags.add("--prompt-key", o.keys.prompt, "Where a row keeps its prompt, such as instances.0.input");
  flags.add("--completion-key", o.keys.completion, "Where it keeps its answer");
  flags.add("--text-key", o.keys.text, "Or where it keeps text to train on whole");
  add_prompt_style_flag(flags, o.prompt_style);
  flags.add("--max-length", o.max_length, {2, kSize.most},
            "Cut examples here (default: 2048, or the model's positions if fewer)");
  add_method_flags(flags, o.method, o.lora);
  add_quantize_flag(flags, o.quantize, "Hold the frozen matrices as blocks of integers (QLoRA)");
  add_run_flags(flags, o.run, "2e-4 for lora, 2e-5 for full, 3e-3 for adapter, 1e-3 for adapter-v2");
  if (!call.parse()) return kDone;
  check_method_flags(flags, o.method);
  resolve_run_flags(call, o.run.train);
  return report_run(call, o.run, lathe::finetune(call.device(), o));
}

int pretrain(Invocation& call) {
  PretrainOptions o;
  Shape shape;
  Flags& flags = call.flags;
  add_source_flags(flags, o.sources);
  flags.add(
      "--tokenizer", o.tokenizer,
      "A file, a folder, a hub name or 'bytes' (default: the model's; bytes for text; none for a corpus)");
  flags.group("Model (Megatron's flags work too: see docs/megatron.md)");
  flags.add("--model", o.model, "Continue from this folder or hub name");
  flags.add("--shape", o.preset,
            "Or start from a preset, such as llama-135m, or a config.json; or describe it below");
  add_shape_flags(flags, shape);
  add_run_flags(flags, o.run, "1e-3, or 1e-4 with --model");
  MegatronLaunch megatron(call, o, shape);
  if (!call.parse()) return kDone;
  megatron.translate();
  if (o.sources.data.empty()) fail_input("--data is required. See 'lathe pretrain --help'.");
  resolve_shape_flags(flags, shape, o);
  resolve_run_flags(call, o.run.train);
  megatron.finish();
  return report_run(call, o.run, lathe::pretrain(call.device(), o));
}

}  // namespace lathe::cli
