#include <fmt/format.h>
#include <fmt/ranges.h>

#include <csignal>

#include "checkpoints/load.h"
#include "cli/command.h"
#include "core/error.h"
#include "core/json.h"
#include "core/progress.h"
#include "data/corpus/corpus_jobs.h"
#include "formats/megatron/corpus_file.h"
#include "models/model.h"
#include "text/tokenizer/merge_files.h"

namespace lathe::cli {
namespace {

volatile std::sig_atomic_t is_interrupted = 0;

// The first signal lets the job remove its partial files. The second ends the process at once.
void stop_on_signals(CorpusJob& job) {
  for (const int signal : {SIGINT, SIGTERM, SIGHUP}) {
    struct sigaction action {};
    if (sigaction(signal, nullptr, &action) == 0 && action.sa_handler == SIG_IGN) continue;
    action.sa_handler = [](int) { is_interrupted = 1; };
    action.sa_flags = static_cast<int>(SA_RESETHAND);
    sigaction(signal, &action, nullptr);
  }
  job.should_stop = [] { return is_interrupted != 0; };
}

void add_output_flags(Flags& flags, CorpusJob& job) {
  flags.add("--out", job.out, "Writes OUT.bin and OUT.idx");
  flags.add("--overwrite", job.overwrite, "Replace a corpus of that name");
}

void add_prefix(Flags& flags, Path& prefix) {
  flags.add("PREFIX,--input", prefix, "The corpus, with or without .bin or .idx");
  flags.required();
}

void report(const CorpusResult& made) {
  print(fmt::format("{}: documents {}, tokens {}\n", made.prefix, format_count(made.documents),
                    format_count(made.tokens)));
}

void build(Invocation& call) {
  CorpusJob job;
  std::string tokenizer, output_prefix, tokenizer_type, encoding;
  Path vocabulary_file, merges_file;
  std::vector<std::string> keys;
  bool no_end = false, append_end = false;
  int64_t workers = 0, log_interval = 0;
  call.flags.add_words(
      "FILES,--input", job.inputs,
      "Text, JSONL, CSV, Parquet or Arrow files, folders of them, or hf://datasets/OWNER/NAME");
  call.flags.required();
  call.flags.add("--tokenizer,--tokenizer-model", tokenizer, "A file, a folder, a hub name or 'bytes'");
  add_output_flags(call.flags, job);
  call.flags.add_words("--text-key,--json-keys", keys,
                       "Where a row keeps its text (default: text, or content)");
  add_encoding_field(call.flags, encoding);
  call.flags.add("--no-eod", no_end, "Leave out the end-of-document token");
  call.flags.group("Megatron's preprocess_data.py");
  call.flags.add("--output-prefix", output_prefix, "As --out PREFIX_KEY_document, for each of --json-keys");
  call.flags.add("--vocab-file", vocabulary_file, "GPT-2's vocab.json, in place of --tokenizer");
  call.flags.add("--merge-file", merges_file, "And its merges.txt");
  call.flags.add("--append-eod", append_end, "The default here");
  call.flags.add("--workers", workers, {1, 1024}, "As --threads");
  call.flags.add("--tokenizer-type", tokenizer_type, "Ignored: the tokenizer's files tell");
  call.flags.add("--log-interval", log_interval, kPositive, "Ignored");
  if (!call.parse()) return;
  if (tokenizer.empty() == vocabulary_file.empty() || vocabulary_file.empty() != merges_file.empty()) {
    fail_input(
        "name one tokenizer: --tokenizer (a file, a folder, a hub name or 'bytes'), or --vocab-file with "
        "--merge-file.");
  }
  if (job.out.empty() == output_prefix.empty()) fail_input("give either --out PREFIX or --output-prefix.");
  if (no_end && append_end) fail_input("give --no-eod or --append-eod, not both.");
  if (keys.size() > 1 && output_prefix.empty())
    fail_input("each key makes a corpus of its own. Name one key, or use --output-prefix.");
  if (keys.empty()) keys = {output_prefix.empty() ? "" : "text"};

  TextFormat format{tokenizer.empty() ? load_merge_files(vocabulary_file, merges_file)
                                      : load_text_format(tokenizer).tokenizer};
  if (!no_end) format.end_of_text = format.tokenizer->eos();
  if (!no_end && !format.end_of_text) {
    fail_input(
        "{}: has no end token to put after each document. Set eos_token in its config, or pass --no-eod.",
        tokenizer);
  }
  std::optional<ThreadPool> own_threads;
  ThreadPool& threads = workers > 0 ? own_threads.emplace(static_cast<int>(workers)) : call.device().threads;
  if (keys.size() > 1) job.text_keys = keys;
  stop_on_signals(job);
  for (const std::string& key : keys) {
    if (!output_prefix.empty()) job.out = fmt::format("{}_{}_document", output_prefix, key);
    report(build_corpus(job, {{.text = key}, encoding}, format, threads));
  }
}

void merge(Invocation& call) {
  CorpusJob job;
  call.flags.add_words("PREFIXES,--input", job.inputs, "Corpora of one tokenizer, or folders of them");
  call.flags.required();
  add_output_flags(call.flags, job);
  if (!call.parse()) return;
  if (job.out.empty()) fail_input("name the new corpus with --out PREFIX.");
  stop_on_signals(job);
  report(merge_corpora(job));
}

void describe(Invocation& call) {
  Path prefix;
  bool as_json = false;
  add_prefix(call.flags, prefix);
  call.flags.add("--json", as_json, "Print one line of JSON");
  if (!call.parse()) return;
  const CorpusFile corpus(prefix);
  corpus.warn_of_oddities();
  const CorpusFile::Totals totals = corpus.check_index();
  const Json facts{{"documents", corpus.documents()},
                   {"sequences", corpus.sequences()},
                   {"tokens", totals.tokens},
                   {"longest_sequence", totals.longest_sequence},
                   {"dtype", id_type_name(corpus.type())}};
  if (as_json) return print(to_line(facts) + "\n");
  for (const auto& fact : facts.items()) {
    const Json& value = fact.value();
    print(fmt::format("{:<18}{}\n", fact.key(),
                      value.is_string() ? value.get<std::string>() : format_count(value.get<int64_t>())));
  }
}

void show(Invocation& call) {
  Path prefix;
  std::string tokenizer_name;
  int64_t first = 0, count = 3, most_tokens = 1000;
  bool as_json = false;
  add_prefix(call.flags, prefix);
  call.flags.add("--tokenizer", tokenizer_name, "Show text rather than ids");
  call.flags.add("--document", first, {0, 1e18}, "The first one to show, counted from 0");
  call.flags.add("--count", count, {1, 1e18}, "How many documents");
  call.flags.add("--max-tokens", most_tokens, kPositive, "How much of each");
  call.flags.add("--json", as_json, "A row for each: document, tokens, ids, and text with a tokenizer");
  if (!call.parse()) return;
  const CorpusFile corpus(prefix);
  corpus.warn_of_oddities();
  if (first >= corpus.documents()) {
    fail_input("--document {}: {} has only {} documents, counted from 0.", first, corpus.prefix(),
               format_count(corpus.documents()));
  }
  const auto tokenizer = tokenizer_name.empty() ? nullptr : load_text_format(tokenizer_name).tokenizer;
  for (int64_t document = first; document < std::min(first + count, corpus.documents()); ++document) {
    std::vector<TokenId> ids;
    const int64_t tokens = corpus.read_document(document, most_tokens, ids);
    if (const auto largest = std::max_element(ids.begin(), ids.end());
        tokenizer && !ids.empty() && *largest >= tokenizer->size()) {
      fail_input("{} holds token {}, but {} has only {} tokens. Use the tokenizer that it was built with.",
                 corpus.prefix(), *largest, tokenizer_name, tokenizer->size());
    }
    const std::string text = tokenizer ? tokenizer->decode(ids) : fmt::format("{}", fmt::join(ids, " "));
    if (as_json) {
      Json row{{"document", document}, {"tokens", tokens}, {"ids", ids}};
      if (tokenizer) row["text"] = text;
      print(to_line(row) + "\n");
    } else {
      print(fmt::format("--- document {}: {} tokens{}\n{}\n", document, format_count(tokens),
                        tokens > most_tokens ? ", cut at --max-tokens" : "", for_stdout(text)));
    }
  }
}

struct Action {
  const char* name;
  void (*run)(Invocation&);
  const char* summary;
  const char* example;
};

constexpr Action kActions[] = {
    {"build", build, "Tokenise text and JSONL files into a corpus",
     "lathe corpus build --input web-*.jsonl.zst --tokenizer openai-community/gpt2 --out web"},
    {"info", describe, "Check a corpus's index, and count its documents and tokens", "lathe corpus info web"},
    {"show", show, "Print documents of a corpus", "lathe corpus show web --tokenizer openai-community/gpt2"},
    {"merge", merge, "Join corpora into one", "lathe corpus merge web books --out all"},
};

}  // namespace

int corpus(Invocation& call) {
  std::vector<std::string>& arguments = call.arguments();
  const std::string name = arguments.empty() ? "" : arguments[0];
  std::string usage = "Usage: lathe corpus ACTION [FLAGS]\n\nActions:\n";
  std::vector<std::string> names;
  for (const Action& action : kActions) {
    names.emplace_back(action.name);
    usage += fmt::format("  {:<8}{}\n", action.name, action.summary);
    if (name != action.name) continue;
    arguments[0] = "--device=cpu";  // the work is all on the host, so no GPU is woken for it
    Invocation own("corpus " + name, action.summary, action.example, std::move(arguments), nullptr);
    action.run(own);
    own.write_trace();
    return kDone;
  }
  if (name != "--help" && name != "-h") {
    fail_input("'lathe corpus' is followed by one of {}.{} See 'lathe corpus --help'.",
               fmt::join(names, ", "), suggestion(name, names));
  }
  print(fmt::format("{}\n'lathe corpus ACTION --help' lists an action's flags.\n\nExample:\n  {}\n", usage,
                    kActions[0].example));
  return kDone;
}

}  // namespace lathe::cli
