#include "eval/report.h"

#include <cmath>

#include "core/error.h"
#include "core/json.h"
#include "core/progress.h"

namespace lathe {
namespace {

Score accuracy_of(const std::string& name, bool RowResult::*is_correct, std::span<const RowResult> own,
                  std::span<const RowResult> base) {
  int64_t hits = 0, gained = 0, lost = 0;
  for (size_t row = 0; row < own.size(); ++row) {
    hits += own[row].*is_correct;
    if (!base.empty() && own[row].*is_correct != base[row].*is_correct)
      ++(own[row].*is_correct ? gained : lost);
  }
  const int64_t rows = std::ssize(own);
  if (base.empty()) return {name, estimate_share(hits, rows)};
  return {name, estimate_share(hits, rows), estimate_share(hits - gained + lost, rows),
          estimate_share_difference(gained, lost, rows)};
}

// Of `results`, less that of `minus` if it is not empty.
Estimate loss_of(std::span<const RowResult> results, std::span<const RowResult> minus = {}) {
  std::vector<double> losses, tokens;
  for (size_t row = 0; row < results.size(); ++row) {
    losses.push_back(results[row].loss - (minus.empty() ? 0 : minus[row].loss));
    tokens.push_back(results[row].tokens);
  }
  Estimate loss = estimate_ratio(losses, tokens);
  if (minus.empty() && loss.low < 0) loss.low = 0;
  return loss;
}

Estimate perplexity_of(const Estimate& loss) {
  return {std::exp(loss.value), std::exp(loss.low), std::exp(loss.high)};
}

void put_estimate(Json& object, const std::string& name, const Estimate& estimate) {
  object[name] = estimate.value;
  object[name + "_interval"] = std::isnan(estimate.low) ? Json() : Json{estimate.low, estimate.high};
}

std::string estimate_text(const Estimate& estimate, bool is_share, bool is_difference) {
  const auto text = [&](double value) {
    const char* sign = is_difference && value > 0 ? "+" : "";
    return is_share ? fmt::format("{}{:.1f}%", sign, 100 * value) : fmt::format("{}{:.4f}", sign, value);
  };
  return fmt::format("{:>10}", text(estimate.value)) +
         (std::isnan(estimate.low) ? ""
                                   : fmt::format("  ({} to {})", text(estimate.low), text(estimate.high)));
}

}  // namespace

Report report_of(Metric metric, std::span<const RowResult> own, std::span<const RowResult> base) {
  Report report{metric, std::ssize(own)};
  if (metric != Metric::loss) {
    report.scores = {accuracy_of(std::string(name_of(metric)), &RowResult::is_correct, own, base)};
    if (metric == Metric::choice)
      report.scores.push_back(accuracy_of("choice_norm", &RowResult::is_correct_by_character, own, base));
    return report;
  }
  Score loss{"loss", loss_of(own)}, perplexity{"perplexity", perplexity_of(loss.own)};
  if (!base.empty()) {
    perplexity.base = perplexity_of(loss.base.emplace(loss_of(base)));
    loss.difference = loss_of(own, base);
  }
  report.scores = {loss, perplexity};
  return report;
}

std::string Report::json() const {
  Json line{{"rows", rows}}, base = Json::object(), difference = Json::object();
  for (const Score& score : scores) {
    put_estimate(line, score.name, score.own);
    if (score.base) put_estimate(base, score.name, *score.base);
    if (score.difference) put_estimate(difference, score.name, *score.difference);
  }
  if (!base.empty()) {
    line["base"] = base;
    line["difference"] = difference;
  }
  return to_line(line) + "\n";
}

std::string Report::table() const {
  const bool is_share = metric != Metric::loss;
  std::string text =
      rows == 1 ? "1 row\n" : fmt::format("{} rows, with 95% confidence intervals\n", format_count(rows));
  for (const Score& score : scores) {
    text += fmt::format("{:<13}{}{}\n", score.name, score.base ? "adapter   " : "",
                        estimate_text(score.own, is_share, false));
    if (score.base)
      text += fmt::format("{:13}base      {}\n", "", estimate_text(*score.base, is_share, false));
    if (score.difference)
      text += fmt::format("{:13}difference{}\n", "", estimate_text(*score.difference, is_share, true));
  }
  const std::optional<Estimate>& difference = scores.front().difference;
  if (!difference) return text;
  if (!(difference->low > 0 || difference->high < 0))
    return text + "These rows cannot tell the adapter from its base.\n";
  return text + fmt::format("The adapter is {} than its base.\n",
                            (difference->value > 0) == is_share ? "better" : "worse");
}

}  // namespace lathe
