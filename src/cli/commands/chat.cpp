#include <unistd.h>

#include <algorithm>
#include <cctype>
#include <iostream>

#include "checkpoints/load.h"
#include "checkpoints/model_fields.h"
#include "cli/command.h"
#include "cli/flags/shared_flags.h"
#include "cli/line_editor.h"
#include "core/error.h"
#include "core/progress.h"
#include "generate/jobs/chat_history.h"

namespace lathe::cli {
namespace {

constexpr const char* kChatHelp = R"(/help    Show this
/reset   Start a new conversation
/exit    End the chat, as /quit and Ctrl-D do
Ctrl-C   Stop the answer, or discard the line
Up/Down  Recall a message; Ctrl-R searches them)";

// A path such as /etc/hosts is a message.
bool looks_like_command(const std::string& line) {
  return line.size() > 1 && line[0] == '/' &&
         std::all_of(line.begin() + 1, line.end(), [](unsigned char c) { return std::isalpha(c) != 0; });
}

std::optional<std::string> read_piped_line() {
  std::string line;
  return std::getline(std::cin, line) ? std::optional(line) : std::nullopt;
}

void converse(ChatHistory& history, std::optional<std::string> opening) {
  std::optional<LineEditor> editor;
  if (::isatty(STDIN_FILENO) != 0) {
    editor.emplace();
    note("Type a message. /help lists the commands; /exit or Ctrl-D ends.");
  }
  const auto next_line = [&] {
    return opening ? std::exchange(opening, {}) : editor ? editor->read_line() : read_piped_line();
  };
  const auto show = [](std::string_view chunk) { print(for_stdout(chunk)); };
  const auto should_stop = [&] { return editor && LineEditor::take_interrupt(); };
  while (std::optional<std::string> line = next_line()) {
    if (line->ends_with('\r')) line->pop_back();
    if (line == "/exit" || line == "/quit") break;
    if (line == "/reset") {
      history.reset();
      if (editor) note("(a new conversation)");
    } else if (line == "/help") {
      note(kChatHelp);
    } else if (editor && looks_like_command(*line)) {
      note(fmt::format("unknown command {}.{} See /help.", *line,
                       suggestion(*line, {"/help", "/reset", "/exit"})));
    } else if (!line->empty()) {
      try {
        const bool is_whole = history.respond(*line, show, should_stop);
        print("\n");
        if (!is_whole) note("(stopped)");
      } catch (const InputError& error) {
        if (!editor) throw;
        note(error.what());
      }
    }
  }
}

}  // namespace

int chat(Invocation& call) {
  ModelChoice choice;
  Sampling sampling{.max_new_tokens = 1024};
  std::optional<std::string> opening;
  int64_t context = 0;
  DraftOptions draft;
  add_model_fields(call.flags, choice);
  call.flags.add("--prompt", opening, "The first message; the rest are read from standard input, one a line");
  add_context_flag(call.flags, context, "Tokens to remember");
  add_sampling_fields(call.flags, sampling);
  add_draft_fields(call.flags, draft);
  if (!call.parse()) return kDone;

  DeviceContext& device = call.device();
  const Model model = load_with_adapter(choice);
  model.check_layout(RankLayout::of(device.mesh), Workload::serving);
  if (!model.required_text().chat)
    warn("this model has no chat template, so it may not be tuned for conversation");
  context = resolve_context(context, model);
  DecodePlan plan = plan_decoding(model, device, {.length = context, .draft = draft});
  require_fit(plan, device);
  Session session = model.make_session(device, plan.program);
  Generator generator(session, model, std::move(plan));
  ChatHistory history(generator, model.text, sampling, context);
  generator.lockstep().on_first_rank([&] { converse(history, std::move(opening)); });
  return kDone;
}

}  // namespace lathe::cli
