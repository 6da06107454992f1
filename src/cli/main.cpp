#include <cstdio>

#include "cli/command.h"
#include "core/error.h"
#include "core/os/mappings.h"
#include "core/os/terminal.h"
#include "core/progress.h"
#include "lathe/version.h"
#include "ops/ops.h"

namespace lathe::cli {
namespace {

constexpr Command kCommands[] = {
    {"finetune", finetune, "Train a LoRA adapter, or a whole model, on a file of examples",
     "lathe finetune --model HuggingFaceTB/SmolLM2-135M-Instruct --data examples.jsonl --out adapter", true},
    {"grpo", grpo, "Train a model on its own samples, by their rewards",
     "lathe grpo --model HuggingFaceTB/SmolLM2-135M-Instruct --data problems.jsonl --reward number --out "
     "adapter",
     true},
    {"pretrain", pretrain, "Train a model on text",
     "lathe pretrain --data book.txt --arch llama --layers 4 --hidden 256 --steps 500 --out model", true},
    {"dpo", dpo, "Train on pairs of a chosen and a rejected answer",
     "lathe dpo --model HuggingFaceTB/SmolLM2-135M-Instruct --data pairs.jsonl --out adapter", true},
    {"kto", kto, "Train on answers that are labelled good or bad",
     "lathe kto --model HuggingFaceTB/SmolLM2-135M-Instruct --data labelled.jsonl --out adapter", true},
    {"distill", distill, "Train a model to predict as a teacher does",
     "lathe distill --model small --teacher large --data prompts.jsonl --out adapter", true},
    {"generate", generate, "Sample from a model",
     "lathe generate --model HuggingFaceTB/SmolLM2-135M-Instruct --prompt 'Why is the sky blue?'", true},
    {"chat", chat, "Talk to a model in the terminal",
     "lathe chat --model HuggingFaceTB/SmolLM2-135M-Instruct", false, "", true},
    {"serve", serve, "Answer the OpenAI HTTP API",
     "lathe serve --model HuggingFaceTB/SmolLM2-135M-Instruct --port 8000", false, "", true},
    {"eval", eval, "Measure loss or accuracy on held-out rows, and compare an adapter with its base",
     "lathe eval --adapter adapter --data held-out.jsonl --metric exact", true},
    {"score", score, "Print log-probabilities of rows, or the perplexity of a text",
     "lathe score --model openai-community/gpt2 --input book.txt"},
    {"tokenize", tokenize, "Print a text's token ids",
     "lathe tokenize --tokenizer openai-community/gpt2 --input book.txt"},
    {"corpus", corpus, "Build, check, show and merge tokenised corpora in Megatron's format",
     "lathe corpus build --input web.jsonl --tokenizer openai-community/gpt2 --out web", false,
     "build info show merge"},
    {"export", export_weights, "Merge an adapter into its model, or write a model as one file",
     "lathe export --adapter adapter --format hf --out merged"},
    {"explain", explain, "Show a compiled program and its memory plan",
     "lathe explain --shape llama-7b --for train"},
    {"bench", bench, "Time a workload on random weights",
     "lathe bench finetune --shape llama-135m --batch 16"},
    {"info", info, "Show the version, backends and devices, and check that they work", "lathe info --check"},
    {"completion", completion, "Print a script that completes commands and flags in a shell",
     "lathe completion bash > lathe.bash"},
};

std::string usage() {
  std::string text =
      "Lathe pretrains, fine-tunes and samples language models.\nUsage: lathe COMMAND [FLAGS]\n\nCommands:\n";
  for (const Command& command : kCommands) text += fmt::format("  {:<12}{}\n", command.name, command.summary);
  return text + "\n'lathe COMMAND --help' lists a command's flags.";
}

int dispatch(std::vector<std::string> arguments, std::shared_ptr<Ranks>& ranks) {
  if (arguments.empty()) {
    note(usage());
    return kBadInput;
  }
  if (arguments[0] == "help" && arguments.size() > 1) arguments = {arguments[1], "--help"};
  const std::string& name = arguments[0];
  if (name == "--help" || name == "-h" || name == "help" || name == "--version") {
    print(name == "--version" ? fmt::format("lathe {}\n", version()) : usage() + "\n");
    return kDone;
  }
  std::vector<std::string> names;
  for (const Command& command : kCommands) {
    names.emplace_back(command.name);
    if (name != command.name) continue;
    const auto join = [&ranks] {
      ranks = Ranks::join();
      set_quiet(ranks->rank() > 0);
      return ranks;
    };
    if (command.joins_ranks) join();
    Invocation call(command.name, command.summary, command.example, {arguments.begin() + 1, arguments.end()},
                    ranks);
    if (command.joins_to_split) call.join_to_split = join;
    const int status = command.run(call);
    call.write_trace();
    if (ranks) ranks->barrier();  // or a failure on another rank would leave this one waiting in MPI
    return status;
  }
  fail_input("unknown command {}.{} See 'lathe --help'.", name, suggestion(name, names));
}

int report(const char* message, int status, Ranks* ranks) {
  if (ranks && !ranks->announce_failure(message, status == kBadInput)) return status;
  const std::string who = ranks && ranks->rank() > 0 ? fmt::format(" (rank {})", ranks->rank()) : "";
  std::fprintf(stderr, "lathe%s: %s\n", who.c_str(), escape_controls(message).c_str());
  return status;
}

}  // namespace

std::span<const Command> commands() { return kCommands; }

}  // namespace lathe::cli

int main(int argc, char** argv) {
  using namespace lathe::cli;
  lathe::report_file_signals();
  std::shared_ptr<lathe::Ranks> ranks;
  try {
    return dispatch({argv + 1, argv + argc}, ranks);
  } catch (const lathe::InputError& error) {
    return report(error.what(), kBadInput, ranks.get());
  } catch (const std::bad_alloc&) {
    return report("out of memory", kFailed, ranks.get());
  } catch (const std::exception& error) {
    return report(error.what(), kFailed, ranks.get());
  }
}
