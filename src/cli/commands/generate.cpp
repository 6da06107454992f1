#include "cli/command.h"
#include "cli/flags/shared_flags.h"
#include "core/error.h"
#include "generate/job.h"

namespace lathe::cli {
namespace {

void sample_all(DeviceContext& device, const GenerateOptions& o) {
  const auto show = [&](std::string_view text) { print(o.json ? std::string(text) : for_stdout(text)); };
  generate_samples(device, o, show, !stdout_is_terminal());
}

}  // namespace

int generate(Invocation& call) {
  GenerateOptions o;
  Flags& flags = call.flags;
  add_model_flags(flags, o.model);
  flags.add("--prompt", o.prompt, "One prompt; a user's turn if the model has a chat template");
  flags.add("--system", o.system, "A system message to put before it");
  add_paths_flag(flags, "--input", o.inputs, "Or JSONL, JSON or CSV whose rows hold prompt, messages or ids");
  flags.add("--prompt-key", o.prompt_key, "Where a row keeps its prompt, such as turns.0");
  flags.add("--raw", o.raw, "Continue prompts as plain text, without the chat template");
  flags.add("-n", o.samples, kSize, "Samples for each prompt");
  flags.add("--batch", o.batch, {1, 65536}, "Samples to run at a time, over all ranks");
  flags.add("--json", o.json, "Print a JSON line for each sample");
  flags.choice(
      "--logprobs", o.sampling.log_probs,
      {{"raw", LogProbKind::raw}, {"tempered", LogProbKind::tempered}, {"filtered", LogProbKind::filtered}},
      "Which log-probabilities --json gives (default: raw)");
  add_sampling_flags(flags, o.sampling);
  if (!call.parse()) return kDone;
  if (o.prompt.has_value() == !o.inputs.empty()) fail_input("give either --prompt TEXT or --input FILE.");
  if (!o.system.empty() && (!o.prompt || o.raw))
    fail_input("--system goes with --prompt and the chat template. In a file, use rows of messages.");
  flags.only_if(!o.raw, {"--prompt-style"}, "with --raw");
  flags.only_if(!o.prompt, {"--prompt-key"}, "with --prompt");
  flags.only_if(o.json, {"--logprobs"}, "without --json");
  o.sampling.seed = call.seed;
  sample_all(call.device(), o);
  return kDone;
}

}  // namespace lathe::cli
