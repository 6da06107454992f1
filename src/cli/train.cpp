#include "cli/command.h"
#include "cli/run_flags.h"
#include "cli/shared_flags.h"
#include "train/pretrain.h"

namespace lathe::cli {

int finetune(Invocation& call) {
  FinetuneOptions o;
  Flags& flags = call.flags;
  flags.add("--model", o.model, "A folder or a hub name");
  flags.required();
  flags.group("Data");
  flags.add("--data", o.data, "JSONL or JSON of chats, ShareGPT, Alpaca, prompt/completion or text rows");
  flags.required();
  flags.add("--val-data", o.validation_data, "Examples to report a validation loss on");
  flags.add("--val-split", o.validation_share, kBelowOne, "Or hold out this share of --data");
  flags.add("--prompt-key", o.keys.prompt, "Where a row keeps its prompt, such as instances.0.input");
  flags.add("--completion-key", o.keys.completion, "Where it keeps its answer");
  flags.add("--text-key", o.keys.text, "Or where it keeps text to train on whole");
  flags.add("--max-length", o.max_length, {2, kSize.most},
            "Cut examples here (default: 2048, or the model's positions if fewer)");
  add_method_flags(flags, o.method, o.lora);
  add_run_flags(flags, o.run, "2e-4 for lora, 2e-5 for full");
  if (!call.parse()) return kDone;
  check_method_flags(flags, o.method);
  settle_run_flags(call, o.run.train);
  return report_run(call, o.run, lathe::finetune(call.machine(), o));
}

int pretrain(Invocation& call) {
  PretrainOptions o;
  Shape shape;
  Flags& flags = call.flags;
  flags.group("Data");
  flags.add("--data", o.data, "A text file, or JSONL with a document in each row");
  flags.required();
  flags.add("--val-data", o.validation_data, "Text to report a validation loss on");
  flags.add("--val-split", o.validation_share, kBelowOne, "Or hold out this share of --data, from its end");
  flags.add("--text-key", o.text_key, "Where a row keeps its text");
  flags.add("--tokenizer", o.tokenizer,
            "A file, a folder, a hub name or 'bytes' (default: the model's, or bytes)");
  flags.add("--seq", o.sequence_length, kSize, "Tokens in a sequence");
  flags.group("Model");
  flags.add("--model", o.model, "Continue from this folder or hub name");
  flags.add("--shape", o.preset, "Or start from a preset, such as llama-135m, or a config.json");
  flags.choice("--arch", shape.arch, {{"llama", "llama"}, {"gpt", "gpt"}},
               "Or describe it with this and the flags below (default: llama)");
  flags.add("--layers", shape.layers, {1, 4096}, "Blocks");
  flags.add("--hidden", shape.hidden, {1, 1 << 20}, "Width");
  flags.add("--heads", shape.heads, kSize, "Attention heads (default: heads of 64)");
  flags.add("--kv-heads", shape.kv_heads, kSize, "Key and value heads (default: as many)");
  flags.add("--ffn", shape.ffn, kSize,
            "Feed-forward width (default: 8/3 of the width for llama, 4 times for gpt)");
  add_run_flags(flags, o.run, "1e-3, or 1e-4 with --model");
  if (!call.parse()) return kDone;
  for (const char* flag : {"--arch", "--layers", "--hidden", "--heads", "--kv-heads", "--ffn"}) {
    if (flags.given(flag)) o.shape = shape;
  }
  settle_run_flags(call, o.run.train);
  return report_run(call, o.run, lathe::pretrain(call.machine(), o));
}

}  // namespace lathe::cli
