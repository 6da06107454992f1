#include "generate/jobs/generate.h"
#include "checkpoints/load.h"
#include "checkpoints/model_fields.h"
#include "cli/command.h"
#include "core/error.h"
#include "data/examples/key_fields.h"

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
  add_model_fields(flags, o.model);
  flags.add("--prompt", o.prompt, "One prompt; a user's turn if the model has a chat template");
  flags.add("--input", o.inputs, "Or files whose rows hold prompt, messages or ids");
  add_prompt_key_fields(flags, o.reading.keys);
  add_encoding_field(flags, o.reading.encoding);
  flags.add("--raw", o.raw, "Continue prompts as plain text, without the chat template");
  flags.add("--json", o.json, "Print a JSON line for each sample");
  add_generation_fields(flags, o.samples, o.batch, o.sampling);
  add_draft_fields(flags, o.draft);
  if (!call.parse()) return kDone;
  if (o.prompt.has_value() == !o.inputs.empty()) fail_input("give either --prompt TEXT or --input FILE.");
  flags.only_if(!o.raw, {"--prompt-style", "--system", "--chat-template-kwargs"}, "with --raw");
  flags.only_if(!o.prompt, {"--prompt-key", "--input-key", "--system-key", "--history-key", "--encoding"},
                "with --prompt");
  flags.only_if(o.json, {"--logprobs"}, "without --json");
  sample_all(call.device(), o);
  return kDone;
}

}  // namespace lathe::cli
