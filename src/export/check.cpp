#include "export/check.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "core/error.h"
#include "core/json.h"
#include "core/progress.h"
#include "core/random.h"
#include "data/examples/packing.h"
#include "data/examples/prompts.h"
#include "export/layerwise.h"
#include "graph/passes/passes.h"

namespace lathe {
namespace {

// Each keeps a row of logits, for both models.
constexpr int64_t kMostCheckedTokens = 128;

// Digits, contractions, runs of spaces and other scripts are where tokenizers part ways.
constexpr const char* kCheckQuestion =
    "A train leaves at 9:15 and travels 240 km at 80 km/h. When does it arrive?";
constexpr const char* kCheckAnswer =
    "The journey takes 240 / 80 = 3 hours, so it arrives at 12:15. That's if it doesn't stop on the way.\n\n"
    "    arrival = departure + distance / speed";
constexpr const char* kCheckRequest = "Thanks! Say \"café\" and 你好 to the driver.";

// Empty for a model without a tokenizer.
std::vector<TokenId> check_tokens(const TextFormat& text, bool as_chat) {
  if (!text.tokenizer) return {};
  if (!as_chat)
    return text.tokenizer
        ->encode(fmt::format("{}\n{}\n{}", kCheckQuestion, kCheckAnswer, kCheckRequest), true)
        .ids;
  const auto turn = [](const char* role, const char* content) {
    return Json{{"role", role}, {"content", content}};
  };
  return encode_chat(Json::array({turn("user", kCheckQuestion), turn("assistant", kCheckAnswer),
                                  turn("user", kCheckRequest)}),
                     text);
}

// A template may refuse a chat of several turns.
bool takes_check_chat(const TextFormat& text) {
  try {
    return text.chat && !check_tokens(text, true).empty();
  } catch (const InputError&) {
    return false;
  }
}

// [ids - 1, vocabulary]
std::vector<float> layerwise_logits(const Model& model, const std::vector<TokenId>& ids,
                                    DeviceContext& device) {
  Graph graph = model.graph();
  specialise(graph, Purpose::decode);
  std::vector<Batch> batches(1);
  batches[0].add(fully_trained(ids), 0);
  const size_t end = graph.nodes.size();
  LayerwiseRun run(std::move(graph), std::move(batches), DType::f32, device);
  for (const LayerwiseRun::CutPoint& cut_point : run.cut_points(end - 1)) {
    Session session = model.make_session(device);
    run.run(run.part_before(cut_point.node + 1), cut_point, session);
  }
  std::vector<float> logits;
  Session session = model.make_session(device);
  run.run(run.part_before(end), {}, session, {}, [&](const Executor& done) { logits = done.read_output(); });
  return logits;
}

double log_sum_exp(std::span<const float> logits) {
  const double most = std::ranges::max(logits);
  double sum = 0;
  for (const float logit : logits) sum += std::exp(logit - most);
  return most + std::log(sum);
}

double kl_divergence(std::span<const float> source, std::span<const float> exported) {
  const double source_total = log_sum_exp(source), exported_total = log_sum_exp(exported);
  double sum = 0;
  for (size_t i = 0; i < source.size(); ++i)
    sum += std::exp(source[i] - source_total) * ((source[i] - source_total) - (exported[i] - exported_total));
  return sum;
}

}  // namespace

bool have_same_prompts(const TextFormat& a, const TextFormat& b) {
  return check_tokens(a, takes_check_chat(a)) == check_tokens(b, takes_check_chat(b));
}

std::string compare_with_source(const Model& exported, const Model& source, DeviceContext& device) {
  const bool as_chat = takes_check_chat(source.text);
  const int64_t vocabulary = source.architecture.vocabulary();
  if (exported.architecture.vocabulary() != vocabulary)
    fail("the export has {} tokens, and its source {}", exported.architecture.vocabulary(), vocabulary);
  std::vector<TokenId> ids = check_tokens(source.text, as_chat);
  const std::vector<TokenId> read_back =
      check_tokens(exported.text, as_chat && takes_check_chat(exported.text));
  const char* sample = as_chat ? "chat" : "text";
  std::string tokens = ids.empty() ? "" : fmt::format("a {} has the same tokens, ", sample);
  if (read_back != ids) {
    tokens = fmt::format("a {} has other tokens, ", sample);
    warn(fmt::format("the export's tokens for a {} differ from its source's, from token {} of {} on.", sample,
                     std::ranges::mismatch(ids, read_back).in1 - ids.begin() + 1, ids.size()));
  }
  std::erase_if(ids, [&](TokenId id) { return id >= vocabulary; });
  while (ids.size() < 32) ids.push_back(static_cast<TokenId>(random_bits(0, ids.size()) % vocabulary));
  const int64_t most = std::min({kMostCheckedTokens, source.architecture.context_length,
                                 exported.architecture.context_length, std::ssize(ids)});
  ids.resize(std::max<int64_t>(most, 2));

  const std::vector<float> before = layerwise_logits(source, ids, device);
  const std::vector<float> after = layerwise_logits(exported, ids, device);
  const int64_t rows = std::ssize(ids) - 1;
  double divergence = 0;
  int64_t agreed = 0;
  for (int64_t row = 0; row < rows; ++row) {
    const auto p = std::span(before).subspan(row * vocabulary, vocabulary);
    const auto q = std::span(after).subspan(row * vocabulary, vocabulary);
    divergence += kl_divergence(p, q) / static_cast<double>(rows);
    agreed += std::ranges::max_element(p) - p.begin() == std::ranges::max_element(q) - q.begin();
  }
  if (!std::isfinite(divergence))
    warn("the export's logits or its source's are not finite. Check the weights, or try --dtype f32.");
  return fmt::format(
      "Read back: {}the KL divergence from the source is {:.2g}, and the top token is the same at {} of {} "
      "positions",
      tokens, std::max(divergence, 0.0), agreed, rows);
}

}  // namespace lathe
