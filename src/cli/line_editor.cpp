#include "cli/line_editor.h"

#include <histedit.h>

#include <atomic>
#include <clocale>
#include <csignal>
#include <cstdio>

#include "core/error.h"
#include "core/progress.h"

namespace lathe::cli {
namespace {

std::atomic<bool> ctrl_c_pressed = false;

const char* editor_prompt(EditLine* /*editor*/) { return "> "; }

}  // namespace

struct LineEditor::State {
  std::unique_ptr<History, void (*)(History*)> lines{history_init(), history_end};
  std::unique_ptr<EditLine, void (*)(EditLine*)> editor{el_init("lathe", stdin, stderr, stderr), el_end};
  void (*outer_handler)(int) = nullptr;
};

LineEditor::LineEditor() {
  constexpr int kHistoryLines = 1000;
  // Messages are UTF-8 whatever the user's locale. In the C locale, libedit would drop all but ASCII.
  std::setlocale(LC_CTYPE, "C.UTF-8");
  state_ = std::make_unique<State>();
  EditLine* editor = state_->editor.get();
  if (!editor || !state_->lines) fail("libedit could not start");
  HistEvent event;
  history(state_->lines.get(), &event, H_SETSIZE, kHistoryLines);
  history(state_->lines.get(), &event, H_SETUNIQUE, 1);
  el_set(editor, EL_HIST, history, state_->lines.get());
  el_set(editor, EL_PROMPT, editor_prompt);
  el_set(editor, EL_EDITOR, "emacs");
  el_set(editor, EL_SIGNAL, 1);  // restores the terminal on a signal, and follows its size
  el_set(editor, EL_BIND, "^I", "ed-insert", nullptr);
  el_set(editor, EL_BIND, "^R", "em-inc-search-prev", nullptr);
  el_set(editor, EL_BIND, "^W", "ed-delete-prev-word", nullptr);
  el_set(editor, EL_BIND, "\\e[3~", "ed-delete-next-char", nullptr);
  el_source(editor, nullptr);  // ~/.editrc
  state_->outer_handler = std::signal(SIGINT, [](int) { ctrl_c_pressed = true; });
}

LineEditor::~LineEditor() { std::signal(SIGINT, state_->outer_handler); }

std::optional<std::string> LineEditor::read_line() {
  ctrl_c_pressed = false;
  el_resize(state_->editor.get());  // the window may have changed between two lines
  int count = 0;
  const char* typed = el_gets(state_->editor.get(), &count);
  const bool is_discarded = take_interrupt();
  if (is_discarded || !typed) {
    note(is_discarded ? "\n(/exit or Ctrl-D ends the chat)" : "");
    return is_discarded ? std::optional<std::string>("") : std::nullopt;
  }
  std::string line = typed;
  if (line.ends_with('\n')) line.pop_back();
  HistEvent event;
  if (!line.empty()) history(state_->lines.get(), &event, H_ENTER, line.c_str());
  return line;
}

bool LineEditor::take_interrupt() { return ctrl_c_pressed.exchange(false); }

}  // namespace lathe::cli
