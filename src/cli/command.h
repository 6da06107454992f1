#pragma once

#include <functional>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "cli/flags/flags.h"
#include "runtime/device_context.h"

namespace lathe::cli {

constexpr int kDone = 0, kFailed = 1, kBadInput = 2, kStoppedEarly = 75;

// One run of a command: it adds its own flags, calls parse(), and then has the device.
class Invocation {
 public:
  Invocation(const std::string& command, const std::string& summary, const std::string& example,
             std::vector<std::string> arguments, std::shared_ptr<Ranks> ranks)
      : flags(command, summary, example),
        arguments_(std::move(arguments)),
        options_{.ranks = std::move(ranks)} {}

  // Those after the command's name. A command may rewrite them before parse().
  std::vector<std::string>& arguments() { return arguments_; }

  // Adds the flags of every command, and parses and checks them all. False if help was printed instead.
  // `translate` may set flags before they are checked.
  bool parse(const std::function<void()>& translate = {});
  const DeviceOptions& device_options() const { return options_; }
  // Opened on first use.
  DeviceContext& device();
  void write_trace();

  Flags flags;
  uint64_t seed = 0;
  // For a command that runs alone unless --tensor-parallel is given. parse() then calls it.
  std::function<std::shared_ptr<Ranks>()> join_to_split;

 private:
  std::vector<std::string> arguments_;
  DeviceOptions options_;
  Path trace_file_;
  std::optional<DeviceContext> device_;
};

struct Command {
  const char* name;
  int (*run)(Invocation&);
  const char* summary;
  const char* example;
  bool joins_ranks = false;     // under a launcher, the processes share one job
  const char* actions = "";     // one of these words comes before its flags
  bool joins_to_split = false;  // they share one only with --tensor-parallel
};

std::span<const Command> commands();

// Writes to stdout and flushes, so that results stream. Throws if that fails.
void print(std::string_view text);

bool stdout_is_terminal();
// A model's text. On a terminal, without the control characters that could drive it.
std::string for_stdout(std::string_view text);

// Each returns the exit status.
int bench(Invocation& call);
int chat(Invocation& call);
int completion(Invocation& call);
int corpus(Invocation& call);
int distill(Invocation& call);
int dpo(Invocation& call);
int eval(Invocation& call);
int explain(Invocation& call);
int export_weights(Invocation& call);
int finetune(Invocation& call);
int generate(Invocation& call);
int grpo(Invocation& call);
int info(Invocation& call);
int kto(Invocation& call);
int pretrain(Invocation& call);
int score(Invocation& call);
int serve(Invocation& call);
int tokenize(Invocation& call);

}  // namespace lathe::cli
