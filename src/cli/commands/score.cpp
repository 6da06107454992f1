#include <cmath>

#include "checkpoints/load.h"
#include "checkpoints/model_fields.h"
#include "cli/command.h"
#include "core/error.h"
#include "core/json.h"
#include "core/progress.h"
#include "data/examples/packing.h"
#include "data/examples/prompts.h"
#include "data/readers/data_files.h"
#include "generate/scorer.h"
#include "models/lengths.h"
#include "text/text_file.h"

namespace lathe::cli {
namespace {

using Sequences = std::vector<std::vector<TokenId>>;

// Calls on_scored(ids, log-probabilities) for each sequence, in order.
template <class OnScored>
void score_all(DeviceContext& device, const Model& model, const Sequences& sequences, bool show_progress,
               const OnScored& on_scored) {
  int64_t longest = 1, total = 0, done = 0;
  for (const std::vector<TokenId>& ids : sequences) {
    longest = std::max(longest, std::ssize(ids) - 1);
    total += std::ssize(ids);
  }
  Session session = model.make_session(device);
  Scorer scorer(session, model, longest);
  Progress progress("score", total);
  const int64_t chunk_tokens = 8 * device.backend->full_speed_tokens();
  scorer.score_in_chunks(
      sequences, chunk_tokens, [&](size_t first, const std::vector<std::vector<float>>& log_probs) {
        for (size_t i = 0; i < log_probs.size(); ++i) {
          on_scored(sequences[first + i], log_probs[i]);
          done += std::ssize(sequences[first + i]);
        }
        if (show_progress && total > chunk_tokens)
          progress.update(done, fmt::format("{}/{} tokens", format_count(done), format_count(total)));
      });
}

void score_rows(DeviceContext& device, const Model& model, const std::vector<Path>& files,
                const ReadOptions& reading) {
  Sequences sequences;
  LengthCheck lengths(model);
  for (const Path& file : files) {
    for (PromptRow& row :
         read_prompts(file, reading, model.text, PromptUse::score, model.architecture.vocabulary())) {
      lengths.add(std::ssize(row.ids) - 1, [&] { return place_in(file, row.line) + ": this row"; });
      sequences.push_back(std::move(row.ids));
    }
  }
  lengths.warn_if_past_context();
  score_all(device, model, sequences, !stdout_is_terminal(),
            [](const std::vector<TokenId>& ids, const std::vector<float>& log_probs) {
              print(to_line({{"ids", ids}, {"logprobs", log_probs}}) + "\n");
            });
}

void score_text(DeviceContext& device, const Model& model, const std::vector<Path>& files,
                const std::string& encoding, int64_t window) {
  model.check_length(window, "--seq");
  if (window == 0) window = std::min<int64_t>(model.architecture.context_length, 2048);
  Sequences windows;
  size_t tokens = 0;
  for (const Path& file : files) {
    const std::vector<TokenId> ids =
        model.required_text().tokenizer->encode(decode_text_file(file, encoding), true).ids;
    if (ids.size() < 2)
      fail_input("{}: has fewer than two tokens, so there is nothing to predict.", file.string());
    model.check_ids(ids, file.string());
    for (std::vector<TokenId>& piece : windows_of(ids, window)) windows.push_back(std::move(piece));
    tokens += ids.size() - 1;
  }
  LengthCheck lengths(model);
  for (const std::vector<TokenId>& ids : windows)
    lengths.add(std::ssize(ids) - 1, [] { return "a window of --seq"; });
  lengths.warn_if_past_context();
  double sum = 0;
  score_all(device, model, windows, true,
            [&](const std::vector<TokenId>&, const std::vector<float>& log_probs) {
              for (const float value : log_probs) sum -= value;
            });
  const double loss = sum / static_cast<double>(tokens);
  print(to_line({{"perplexity", std::exp(loss)}, {"loss", loss}, {"tokens", tokens}, {"seq", window}}) +
        "\n");
}

}  // namespace

int score(Invocation& call) {
  ModelChoice choice;
  std::vector<Path> inputs;
  ReadOptions reading;
  int64_t window = 0;
  add_model_fields(call.flags, choice);
  call.flags.add("--input", inputs, "Files whose rows hold prompt, messages or ids; or text");
  call.flags.required();
  call.flags.add("--prompt-key,--text-key", reading.keys.prompt, "The key of a row's text");
  add_encoding_field(call.flags, reading.encoding);
  call.flags.add("--seq", window, kSize, "Window for a text file (default: the model's context, up to 2048)");
  if (!call.parse()) return kDone;
  const std::vector<Path> files = data_files(inputs, DatasetSplit::test);
  if (files.empty()) fail_input("name a file to score with --input.");
  const bool rows = holds_rows(files[0], reading.encoding);
  for (const Path& file : std::span(files).subspan(1)) {
    if (holds_rows(file, reading.encoding) != rows)
      fail_input("of {} and {}, one holds rows and the other text. Score them apart.", files[0].string(),
                 file.string());
  }
  call.flags.only_if(rows, {"--prompt-style", "--prompt-key", "--system", "--chat-template-kwargs"},
                     "on a text file");
  call.flags.only_if(!rows, {"--seq"}, "on rows, which are scored whole");
  DeviceContext& device = call.device();
  const Model model = load_with_adapter(choice);
  rows ? score_rows(device, model, files, reading)
       : score_text(device, model, files, reading.encoding, window);
  return kDone;
}

}  // namespace lathe::cli
