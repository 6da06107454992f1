#include "cli/command.h"

#include <unistd.h>

#include <cctype>
#include <cerrno>
#include <cstdio>
#include <cstdlib>
#include <cstring>

#include "core/ascii.h"
#include "core/error.h"
#include "core/os/terminal.h"
#include "runtime/device_fields.h"

namespace lathe::cli {
namespace {

// Every command accepts the shared flags, so that a script can pass the same ones to each. Its help and
// completion leave out those that do nothing there.
void unlist_unused_flags(Flags& flags) {
  const auto unlist = [&](std::initializer_list<std::string_view> commands,
                          std::initializer_list<std::string_view> names) {
    if (!is_one_of(flags.command(), commands)) return;
    for (Field& field : flags) {
      if (is_one_of(field.name, names)) field.group.clear();
    }
  };
  unlist({"tokenize", "corpus info", "corpus show", "corpus merge"},
         {"--device", "--dtype", "--threads", "--deterministic", "--seed", "--trace"});
  unlist({"corpus build"}, {"--device", "--dtype", "--deterministic", "--seed", "--trace", "--tokenizer-type",
                            "--log-interval"});
  unlist({"info", "explain"}, {"--seed", "--trace"});
  unlist({"explain"}, {"--lora-alpha"});
  unlist({"tokenize", "corpus build", "corpus info", "corpus show", "corpus merge", "info", "score", "export",
          "finetune", "pretrain", "dpo", "kto"},
         {"--kv-cache-dtype"});
  unlist({"score", "eval", "export"}, {"--seed"});
}

}  // namespace

bool Invocation::parse(const std::function<void()>& translate) {
  add_device_fields(flags, options_);
  if (!flags.find("--seed")) flags.add("--seed", seed, "Seeds all random numbers (default: 0)");
  flags.add("--trace", trace_file_, "Write a Chrome trace of every instruction");
  double timeout = Ranks().timeout();
  if (options_.ranks || join_to_split) {
    flags.add("--rank-timeout", timeout, {0.1, 1e7},
              "Under mpirun or srun, seconds until a silent rank counts as lost");
    add_parallelism_fields(flags, options_.parallelism, /*trains=*/flags.find("--zero") != nullptr);
  }
  unlist_unused_flags(flags);
  if (!flags.parse(std::move(arguments_))) return false;
  if (join_to_split && options_.parallelism.tensor > 1) options_.ranks = join_to_split();
  if (options_.ranks) options_.ranks->set_timeout(timeout);
  if (options_.ranks && options_.ranks->rank() > 0 && !trace_file_.empty())
    trace_file_.replace_extension(
        fmt::format("rank{}{}", options_.ranks->rank(), trace_file_.extension().string()));
  options_.trace = !trace_file_.empty();
  // Better to learn that the trace cannot be written before the run than after it.
  if (options_.trace) {
    if (std::filesystem::is_directory(trace_file_))
      fail_input("--trace {}: is a folder. Name a file.", trace_file_.string());
    if (trace_file_.has_parent_path()) make_folder(trace_file_.parent_path());
    const AtomicFile probe(trace_file_);
  }
  if (translate) translate();
  flags.finish();
  seed = parse_unsigned("--seed", flags.find("--seed")->text());  // the command's table may have its own
  return true;
}

DeviceContext& Invocation::device() { return device_ ? *device_ : device_.emplace(options_); }

void Invocation::write_trace() {
  if (options_.trace) device().trace->write(trace_file_);
}

void print(std::string_view text) {
  static const bool kToTerminal = stdout_is_terminal();
  std::string escaped;
  if (kToTerminal) text = escaped = escape_controls(text);
  if (std::fwrite(text.data(), 1, text.size(), stdout) != text.size() || std::fflush(stdout) != 0) {
    fail("cannot write the output: {}", std::strerror(errno));
  }
}

// Open MPI gives its ranks a terminal even when their output goes to a file.
bool stdout_is_terminal() { return ::isatty(STDOUT_FILENO) != 0 && !std::getenv("OMPI_COMM_WORLD_SIZE"); }

std::string for_stdout(std::string_view text) {
  std::string shown(text);
  if (stdout_is_terminal())
    std::erase_if(shown, [](unsigned char c) { return std::iscntrl(c) && c != '\n' && c != '\t'; });
  return shown;
}

}  // namespace lathe::cli
