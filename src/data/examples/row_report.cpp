#include "data/examples/row_report.h"

#include <fmt/ranges.h>

#include "core/error.h"
#include "core/progress.h"
#include "data/readers/data_files.h"

namespace lathe {
namespace {

constexpr size_t kShownLines = 10, kMostLosses = 100;

}  // namespace

void RowReport::Lines::add(int64_t line) {
  ++count;
  if (first.size() < kShownLines) first.push_back(line);
}

std::string RowReport::list(const Lines& lines) const {
  return fmt::format("{}{} {}{}", unit_of_places(file_), lines.count == 1 ? "" : "s",
                     fmt::join(lines.first, ", "), lines.count > std::ssize(lines.first) ? "..." : "");
}

void RowReport::add(const EncodedRow& row, int64_t line) {
  const LaidOutRow& laid_out = row.laid_out;
  ++rows_;
  if (!row.mark.empty()) return marks_[row.mark].add(line);
  if (laid_out.has_answer && laid_out.length > longest_) {
    longest_ = laid_out.length;
    longest_is_estimate_ = laid_out.is_estimate;
  }
  for (const std::string& loss : laid_out.losses) {
    if (losses_.size() < kMostLosses || losses_.contains(loss)) losses_[loss].add(line);
  }
  if (laid_out.examples.empty()) return (laid_out.has_answer ? cut_away_ : unanswered_).add(line);
  ++kept_;
  if (laid_out.length > max_length_) cut_short_.add(line);
  if (laid_out.examples.size() > 1 && !row.is_pair) split_.add(line);
  if (row.prompt_is_blank) unprompted_.add(line);
  if (row.answer_is_blank) blank_.add(line);
}

void RowReport::finish() const {
  const std::string name = file_.string();
  const auto share = [&](const Lines& lines) {
    return fmt::format("{} of {} rows", format_count(lines.count), format_count(rows_));
  };
  const auto report = [&](const Lines& lines, const char* verb, const std::string& reason,
                          const std::string& remedy) {
    if (lines.count > 0)
      warn(fmt::format("{}: {} {} {} ({}).{}", name, verb, share(lines), reason, list(lines), remedy));
  };
  for (const auto& [loss, lines] : losses_)
    warn(fmt::format("{}: {} This affects {} ({}).", name, loss, share(lines), list(lines)));
  for (const auto& [mark, lines] : marks_)
    report(lines, "dropped", "whose " + mark,
           " That marks them as not to be trained. To train them, rename that key.");

  const std::string raise = fmt::format(" Raise --max-length: the longest row has {}{} tokens.",
                                        longest_is_estimate_ ? "about " : "", longest_);
  if (kept_ == 0 && cut_away_.count > 0) {
    fail_input("{}: nothing is left to train on: no answer starts within {} tokens ({}).{}", name,
               max_length_, list(cut_away_), raise);
  }
  if (kept_ == 0 && unanswered_.count == 0)
    fail_input("{}: nothing to train on: every row is marked as not to be trained. Add other rows.", name);
  if (kept_ == 0) {
    fail_input(
        "{}: nothing to train on: no row has text or an assistant turn of weight above 0 ({}). Add answers.",
        name, list(unanswered_));
  }
  report(cut_short_, "truncated", fmt::format("to {} tokens", max_length_), raise);
  report(cut_away_, "dropped", fmt::format("whose answer starts after {} tokens", max_length_), raise);
  report(unanswered_, "dropped", "with nothing to train on", "");
  report(unprompted_, "kept", "whose prompt is blank", "");
  report(blank_, "kept", "whose answer is blank", " They teach the model to stop at once.");
  if (split_.count > 0) {
    note(fmt::format(
        "{}: {} became several examples, because later prompts show their earlier turns differently.", name,
        share(split_)));
  }
}

}  // namespace lathe
