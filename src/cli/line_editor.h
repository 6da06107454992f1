#pragma once

#include <memory>
#include <optional>
#include <string>

namespace lathe::cli {

// Reads lines from the terminal through libedit, with the prompt on stderr and a history that is never saved.
// While one exists, Ctrl-C does not end the process.
class LineEditor {
 public:
  LineEditor();
  LineEditor(const LineEditor&) = delete;
  LineEditor& operator=(const LineEditor&) = delete;
  ~LineEditor();

  // Without its line break. Ctrl-C gives an empty line, and Ctrl-D nothing.
  std::optional<std::string> read_line();
  // Whether Ctrl-C was pressed since the last line or the last call.
  static bool take_interrupt();

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace lathe::cli
