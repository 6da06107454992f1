#include "train/jobs/pretraining_data.h"

#include <algorithm>
#include <cmath>

#include "core/error.h"
#include "core/progress.h"
#include "core/random.h"
#include "data/corpus/blend.h"
#include "data/corpus/documents.h"
#include "data/corpus/token_run.h"
#include "data/examples/packing.h"
#include "formats/megatron/packed_chunks.h"

namespace lathe {
namespace {

// Tokens read from a list's corpora at the start: milliseconds, and few enough seeks for a network disk.
constexpr int64_t kSurveyedTokens = 1 << 24;
constexpr int64_t kCorpusValidationSequences = 256;

struct Member {
  TokenRun tokens;
  std::optional<double> weight;  // default: by its size
};
using Members = std::vector<Member>;

// Cuts windows of `length` predictions.
struct Cutter {
  int64_t length = 0;
  int64_t vocabulary = 0;
  std::optional<TokenId> masked;

  void check(TokenId id, const TokenRun& source) const {
    if (id < vocabulary) return;
    fail_input(
        "{} holds token {}, but the model has only {} tokens. Use the tokenizer that belongs to it, or a "
        "larger "
        "vocabulary.",
        source.name(), id, vocabulary);
  }

  Example cut(const TokenRun& source, int64_t first, int64_t predictions) const {
    Example example = fully_trained(source.read(first, predictions + 1));
    check(*std::max_element(example.ids.begin(), example.ids.end()), source);
    for (int64_t i = 0; masked && i < predictions; ++i) example.trained[i + 1] = example.ids[i] != *masked;
    return example;
  }
};

// Chunks that are listed one by one, as a shell's * does, are still one text.
std::optional<TokenRun> open_listed_chunks(const std::vector<ListedSource>& sources) {
  if (sources.size() < 2) return {};
  std::vector<Path> chunks;
  for (const ListedSource& source : sources) {
    if (source.weight || find_packed_chunks(source.files.front()) != source.files) return {};
    chunks.push_back(source.files.front());
  }
  return TokenRun(std::make_shared<const CorpusFile>(
      fmt::format("{} and {} more", chunks.front().string(), chunks.size() - 1), chunks));
}

Members open_members(const std::vector<std::string>& words, const ReadOptions& reading, DatasetSplit split,
                     const Model& model, ThreadPool& threads) {
  const std::vector<ListedSource> sources = list_sources(words);
  if (const std::optional<TokenRun> chunks = open_listed_chunks(sources)) return {{*chunks}};
  Members members;
  for (const ListedSource& source : sources) {
    const size_t first = members.size();
    double tokens = 0;
    for (const Path& file : source.files) {
      members.push_back({source.holds_corpora
                             ? TokenRun(std::make_shared<const CorpusFile>(file))
                             : TokenRun(file.string(), read_token_stream(file, reading, model.required_text(),
                                                                         threads, split))});
      if (source.holds_corpora) members.back().tokens.corpus()->warn_of_oddities();
      tokens += static_cast<double>(members.back().tokens.size());
    }
    // A folder's corpora share its weight by their sizes.
    for (size_t i = first; source.weight && i < members.size(); ++i)
      members[i].weight =
          *source.weight * (static_cast<double>(members[i].tokens.size()) / std::max(tokens, 1.0));
  }
  return members;
}

// Moves the ends of the `training` members to the other two.
void hold_out_sources(const PretrainingSources& sources, Members& training, Members& validation,
                      Members& test) {
  for (Member& member : training) {
    const TokenRun whole = member.tokens;
    const int64_t size = whole.size();
    const auto held = static_cast<int64_t>(std::ceil(sources.validation_share * static_cast<double>(size)));
    std::array<int64_t, 4> bounds{0, size - held, size, size};
    if (!sources.split.empty()) {
      bounds = split_bounds(sources.split, whole.corpus() ? whole.corpus()->sequences() : size);
      for (int64_t& bound : bounds) bound = whole.corpus() ? whole.start_of(bound) : bound;
    }
    member.tokens = whole.part(bounds[0], bounds[1]);
    if (bounds[1] != bounds[2]) validation.push_back({whole.part(bounds[1], bounds[2]), member.weight});
    if (bounds[2] != bounds[3]) test.push_back({whole.part(bounds[2], bounds[3]), member.weight});
  }
  if (sources.split.empty()) return;
  const std::array<int64_t, 4> asked = split_bounds(sources.split, int64_t{1} << 40);
  if ((validation.empty() && asked[1] != asked[2]) || (test.empty() && asked[2] != asked[3])) {
    warn(
        fmt::format("--split {} cuts between documents, and there are too few to give {} any. --val-split "
                    "cuts by tokens.",
                    sources.split, validation.empty() && asked[1] != asked[2] ? "validation" : "the test"));
  }
}

// Whole numbers for a Blend: the given weights, or else the members' `windows`.
std::vector<int64_t> weights_of(const Members& members, const std::vector<int64_t>& windows) {
  if (!members.front().weight) return windows;
  double sum = 0;
  for (const Member& member : members) sum += member.weight.value_or(0);
  std::vector<int64_t> weights;
  for (const Member& member : members)
    weights.push_back(std::max<int64_t>(std::llround(member.weight.value_or(0) / sum * 0x1p40), 1));
  return weights;
}

std::string count_tokens(const Members& members) {
  int64_t tokens = 0;
  for (const Member& member : members) tokens += member.tokens.size();
  return format_count(tokens) + " tokens";
}

// Every window, or `cap` of them that are spread evenly and keep the weights. Adds a line to `summary`.
std::vector<Example> held_out_windows(Members members, const Cutter& cutter, int64_t cap, const char* role,
                                      std::string& summary) {
  if (members.empty()) return {};
  std::erase_if(members, [](const Member& member) { return member.tokens.size() < 2; });
  if (members.empty()) fail_input("the {} text is a single token. Raise --val-split, or add text.", role);
  std::vector<int64_t> windows;
  int64_t total = 0;
  for (const Member& member : members) {
    total += windows.emplace_back(ceil_div(member.tokens.size() - 1, cutter.length));
    if (cap == 0 && member.tokens.corpus()) cap = kCorpusValidationSequences;
  }
  std::vector<int64_t> wanted = windows;
  if (cap > 0 && cap < total) {
    const Blend blend(weights_of(members, windows));
    wanted.assign(members.size(), 0);
    for (int64_t sample = 0; sample < cap; ++sample) ++wanted[blend.at(sample).member];
  }
  std::vector<Example> examples;
  for (size_t m = 0; m < members.size(); ++m) {
    const TokenRun& tokens = members[m].tokens;
    const int64_t count = std::min(wanted[m], windows[m]);
    for (int64_t i = 0; i < count; ++i) {
      const int64_t first = i * windows[m] / count * cutter.length;
      examples.push_back(cutter.cut(tokens, first, std::min(cutter.length, tokens.size() - 1 - first)));
    }
  }
  summary += fmt::format("{}: {}", role, count_tokens(members));
  if (std::ssize(examples) < total)
    summary += fmt::format(", of which {} sequences are scored", format_count(std::ssize(examples)));
  summary += '\n';
  return examples;
}

// What TrainingData::at holds.
struct Sampler {
  Members members;
  std::vector<int64_t> windows;  // by member
  Blend blend;
  Cutter cutter;
  uint64_t seed = 0;
  bool shuffle = true;

  Example operator()(const SampleIndex& index) const {
    if (members.size() == 1) return cut(members[0].tokens, index.example, index.epoch);
    // Members have epochs of their own, so a blend goes by the sample's number alone.
    const auto entry = blend.at(index.sample);
    const int64_t size = windows[entry.member], epoch = entry.count / size, window = entry.count % size;
    return cut(members[entry.member].tokens,
               shuffle ? shuffled(window, size, random_bits(seed, epoch, entry.member)) : window, epoch);
  }

  Example cut(const TokenRun& tokens, int64_t window, int64_t epoch) const {
    // Later epochs cut the text in other places, or a short text would be learnt by position.
    const uint64_t shift =
        shuffle && epoch > 0 ? random_bits(seed, hash_text("shift"), epoch) % tokens.size() : 0;
    return cutter.cut(tokens, static_cast<int64_t>(shift) + window * cutter.length, cutter.length);
  }
};

std::string describe_blend(const Members& members, const std::vector<int64_t>& weights) {
  constexpr size_t kMaxListed = 8;
  if (members.size() == 1) return "";
  double sum = 0;
  for (const int64_t weight : weights) sum += static_cast<double>(weight);
  std::string text;
  for (size_t m = 0; m < std::min(members.size(), kMaxListed); ++m) {
    text += fmt::format("  {:.3g}% from {}, {} tokens\n", 100 * static_cast<double>(weights[m]) / sum,
                        members[m].tokens.name(), format_count(members[m].tokens.size()));
  }
  if (members.size() > kMaxListed) text += fmt::format("  and {} more\n", members.size() - kMaxListed);
  return text;
}

PretrainingData training_windows(Members members, const Cutter& cutter, const TrainOptions& options) {
  TrainingData data{.longest = cutter.length};
  std::vector<int64_t> windows;
  for (const Member& member : members) {
    data.size += windows.emplace_back((member.tokens.size() - 1) / cutter.length);
    if (windows.back() < 1) {
      fail_input("{}: {} tokens are too few for one sequence of {}. Add text, or lower --seq.",
                 member.tokens.name(), member.tokens.size(), cutter.length);
    }
  }
  const std::vector<int64_t> weights = weights_of(members, windows);
  uint64_t hash = random_bits(cutter.length, cutter.masked.value_or(-1));
  for (size_t m = 0; m < members.size(); ++m) {
    const TokenRun::Survey survey = members[m].tokens.survey(kSurveyedTokens / std::ssize(members));
    cutter.check(survey.largest, members[m].tokens);
    hash = random_bits(hash, members[m].tokens.size(), members.size() > 1 ? weights[m] : 0, survey.hash);
  }
  data.identity = fmt::format("{:016x}", hash);
  std::string summary = fmt::format("data: {}, in {} sequences of {}\n{}", count_tokens(members),
                                    format_count(data.size), cutter.length, describe_blend(members, weights));
  data.at = Sampler{std::move(members), windows, Blend(weights), cutter, options.seed, options.shuffle};
  return {std::move(data), std::move(summary)};
}

}  // namespace

std::optional<int64_t> corpus_vocabulary(const PretrainingSources& sources) {
  std::vector<Path> corpora;
  for (const auto* words : {&sources.data, &sources.validation, &sources.test}) {
    for (const ListedSource& source : list_sources(*words)) {
      if (!source.holds_corpora) return {};
      corpora.insert(corpora.end(), source.files.begin(), source.files.end());
    }
  }
  if (corpora.empty()) return {};
  int64_t size = 0, multiple = 1;
  for (const Path& path : corpora) {
    const TokenRun::Survey survey =
        TokenRun(std::make_shared<const CorpusFile>(path)).survey(kSurveyedTokens / std::ssize(corpora));
    size = std::max(size, int64_t{survey.largest} + 1);
    if (!survey.is_complete) multiple = kVocabularyMultiple;
  }
  return ceil_div(size, multiple) * multiple;
}

PretrainingData load_pretraining_data(const PretrainingSources& sources, const Model& model,
                                      const TrainOptions& options, ThreadPool& threads) {
  if (sources.data.empty()) fail_input("name the text or corpus to train on with --data.");
  if (sources.validation_share > 0 && !sources.validation.empty())
    fail_input("give --val-data or --val-split, not both.");
  if (sources.validation_share > 0 && !sources.split.empty())
    fail_input("give --split or --val-split, not both.");
  if (!sources.split.empty()) split_bounds(sources.split, 0);  // refuses a bad one before any slow work
  Cutter cutter{sources.sequence_length, model.architecture.vocabulary()};
  if (sources.mask_after_end) {
    cutter.masked = model.text.end_of_text;
    if (!cutter.masked)
      fail_input("--eod-mask-loss has to know the end-of-document token. Give a --tokenizer that has one.");
  }

  const auto open = [&](const std::vector<std::string>& words, DatasetSplit split) {
    return open_members(words, {{.text = sources.text_key}, sources.encoding}, split, model, threads);
  };
  Members training = open(sources.data, DatasetSplit::train);
  Members validation = open(sources.validation, DatasetSplit::validation);
  Members test = open(sources.test, DatasetSplit::test);
  if (!sources.split.empty() && !(validation.empty() && test.empty())) {
    warn("--split is ignored, because validation or test data is named");
  } else {
    hold_out_sources(sources, training, validation, test);
  }
  PretrainingData result = training_windows(std::move(training), cutter, options);
  const int64_t cap = sources.validation_sequences;
  result.data.validation = held_out_windows(std::move(validation), cutter, cap, "validation", result.summary);
  result.data.test = held_out_windows(std::move(test), cutter, cap, "test", result.summary);
  return result;
}

}  // namespace lathe
