#include "train/jobs/untrained_tokens.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <cmath>

#include "core/progress.h"

namespace lathe {
namespace {

// Tells the rows of a head that training never moved.
class HeadRows {
 public:
  HeadRows(const StoredTensor& head, const Tokenizer& tokenizer) : head_(head) {
    for (TokenId id = 0; id < head.row_count(); ++id) {
      if (id >= tokenizer.size() || tokenizer.is_special(id)) unusual_.push_back(id);
    }
    // A sample of 4,096 rows finds the mean to within 2% of their spread.
    std::vector<Row> sample;
    for (int64_t id = 0; id < head.row_count(); id += std::max<int64_t>(head.row_count() / 4096, 1))
      sample.push_back(row(id));
    const auto count = static_cast<float>(sample.size());
    mean_.resize(sample.front().size());
    for (const Row& one : sample) {
      for (size_t j = 0; j < one.size(); ++j) mean_[j] += one[j] / count;
    }
    for (const Row& one : sample) spread_ += distance(one, mean_) / count;
  }

  // As resize_token_embeddings() of transformers leaves a new row.
  bool is_mean(TokenId id) const { return distance(row(id), mean_) < 0.1 * spread_; }

  // Rows that were never trained start alike or are pushed the same way, and end within a few percent of each
  // other.
  bool has_twins(TokenId id) const {
    constexpr double kAlike = 0.03;
    constexpr int kCrowd = 8;
    const Row own = row(id);
    const double size = distance(own, Row(own.size()));
    int twins = 0;
    for (size_t i = 0; i < unusual_.size() && twins < kCrowd; ++i)
      twins += unusual_[i] != id && distance(own, row(unusual_[i])) <= kAlike * size;
    return twins == kCrowd;
  }

 private:
  using Row = std::vector<float>;

  // The first columns are enough.
  Row row(int64_t id) const {
    Row values(std::min<int64_t>(head_.shape[1], 128));
    head_.read(id * head_.shape[1], std::ssize(values), values.data(), DType::f32);
    return values;
  }

  static double distance(const Row& a, const Row& b) {
    double sum = 0;
    for (size_t j = 0; j < a.size(); ++j) sum += (a[j] - b[j]) * (a[j] - b[j]);
    return std::sqrt(sum);
  }

  const StoredTensor& head_;
  std::vector<TokenId> unusual_;  // special tokens, and spare rows
  Row mean_;
  double spread_ = 0;
};

// So that a shell passes it on as it is.
std::string shell_word(const std::string& text) {
  std::string word = "'";
  for (const char c : text) word += c == '\'' ? std::string(R"('\'')") : std::string(1, c);
  return word + "'";
}

}  // namespace

void warn_of_untrained_tokens(const Model& model, const ExampleStore& examples, const AdapterExtras& extras,
                              bool is_lora) {
  // Added tokens are special, or come last.
  constexpr int64_t kLastTokens = 1024;
  if (extras.head.whole) return;
  const Tokenizer& tokenizer = *model.text.tokenizer;
  std::vector<bool> is_seen(model.architecture.vocabulary()), is_target = is_seen;
  for (const Example& example : examples) {
    for (size_t i = 0; i < example.ids.size(); ++i) {
      is_seen[example.ids[i]] = true;
      if (example.trained[i]) is_target[example.ids[i]] = true;
    }
  }
  for (const TokenId id : extras.head.rows) is_seen[id] = false;
  const StoredTensor& table = model.tensors.at(model.graph().parameters[model.architecture.head].name());
  const HeadRows head(table, tokenizer);
  std::vector<std::string> tokens;
  for (TokenId id = 0; id < std::ssize(is_seen); ++id) {
    if (!is_seen[id] || (!tokenizer.is_special(id) && id < tokenizer.size() - kLastTokens)) continue;
    if (head.is_mean(id) || (is_target[id] && head.has_twins(id)))
      tokens.push_back(tokenizer.decode({&id, 1}));
  }
  table.release();
  if (tokens.empty()) return;
  const bool one = tokens.size() == 1;
  // --add-tokens splits its list at commas.
  const bool can_list = std::none_of(tokens.begin(), tokens.end(),
                                     [](const std::string& token) { return token.find(',') != token.npos; });
  const std::string flag =
      can_list ? "--add-tokens " + shell_word(fmt::to_string(fmt::join(tokens, ","))) : "--train-embeddings";
  warn(fmt::format(
      "the model never learnt the token{0} {1}, and {2} leaves {3} frozen, so the tuned model will not use "
      "{4} "
      "reliably. Pass {5}{6} to train {4}. --train-embeddings and --method full train every row.",
      one ? "" : "s", fmt::join(tokens, ", "), is_lora ? "LoRA" : "the adapter",
      one ? "its row" : "their rows", one ? "it" : "them", is_lora ? "" : "--method lora ", flag));
}

}  // namespace lathe
