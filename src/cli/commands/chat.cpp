#include <unistd.h>

#include <iostream>

#include "checkpoints/load.h"
#include "checkpoints/model_fields.h"
#include "cli/command.h"
#include "cli/flags/shared_flags.h"
#include "core/error.h"
#include "core/progress.h"
#include "generate/jobs/chat_history.h"

namespace lathe::cli {

int chat(Invocation& call) {
  ModelChoice choice;
  Sampling sampling{.max_new_tokens = 1024};
  std::string system;
  std::optional<std::string> opening;
  int64_t context = 0;
  add_model_fields(call.flags, choice);
  call.flags.add("--system", system, "A system message");
  call.flags.add("--prompt", opening, "The first message; the rest are read from standard input, one a line");
  add_context_flag(call.flags, context, "Tokens to remember");
  add_sampling_fields(call.flags, sampling);
  if (!call.parse()) return kDone;

  DeviceContext& device = call.device();
  const Model model = load_with_adapter(choice);
  if (!model.required_text().chat)
    warn("this model has no chat template, so it may not be tuned for conversation");
  context = resolve_context(context, model);
  DecodePlan plan = plan_decoding(model, device, {1, context});
  require_fit(plan, device);
  Session session = model.make_session(device);
  Generator generator(session, model, std::move(plan));
  ChatHistory history(generator, model.text, system, sampling, context);

  const bool interactive = ::isatty(STDIN_FILENO) != 0;
  if (interactive) note("Type a message. /reset starts again; /exit or Ctrl-D ends.");
  for (std::string line; opening || (interactive && std::cerr << "> ", std::getline(std::cin, line));) {
    if (opening) line = *std::exchange(opening, {});
    if (line.ends_with('\r')) line.pop_back();
    if (line == "/exit" || line == "/quit") break;
    if (line == "/reset") history.reset();
    if (line.empty() || line == "/reset") continue;
    try {
      history.respond(line, [](std::string_view chunk) { print(for_stdout(chunk)); });
      print("\n");
    } catch (const InputError& error) {
      if (!interactive) throw;
      note(error.what());
    }
  }
  return kDone;
}

}  // namespace lathe::cli
