#include <algorithm>
#include <map>

#include "checkpoints/program/serialized_graph.h"
#include "core/error.h"
#include "core/json.h"
#include "graph/builder.h"
#include "models/config.h"

namespace lathe {
namespace {

// Far above any real model, and low enough that no product of sizes overflows.
constexpr int64_t kMaxInstructions = 100000, kMaxBlocks = 4096, kMaxSlices = 64, kWidest = 1 << 24;

// Builds the graph with the builder that models use, so that every result has the width that its operands
// imply.
class GraphReader {
 public:
  GraphReader(int64_t context_length, std::string file)
      : a_{.context_length = context_length}, file_(std::move(file)) {}

  Architecture run(const Json& instructions) {
    if (!instructions.is_array() || instructions.empty() || std::ssize(instructions) > kMaxInstructions)
      fail_input("{}: expected a list of 1 to {} instructions. Export the model again.", file_,
                 kMaxInstructions);
    for (const Json& line : instructions) {
      const std::string where = fmt::format("{}: instruction {}", file_, results_.size());
      if (!line.is_object()) fail_input("{}: is not an object. Export the model again.", where);
      const Config c(line, where);
      if ((c.text("op") == "logits") != (&line == &instructions.back()))
        c.refuse("op", "logits must come last, and only there.");
      const Value value = build(c, line);
      results_.push_back({value, c.text("op") == "rope_table"});
    }
    for (size_t i = 0; i + 1 < results_.size(); ++i) {
      if (!results_[i].is_read)
        fail_input("{}: nothing reads instruction {}. Export the model again.", file_, i);
    }
    if (!token_embedding_ || a_.graph.parameters[*token_embedding_].rows != a_.vocabulary() ||
        !has_history_) {
      fail_input(
          "{}: a program needs attention or an LSTM, and an embedding with a row for each logit. Export the "
          "model again.",
          file_);
    }
    a_.embedding = *token_embedding_;
    return std::move(a_);
  }

 private:
  struct Result {
    Value value;
    bool holds_angles = false, is_read = false;
  };

  static int64_t width_at(const Config& c, const std::string& key) {
    if (c.count(key) > kWidest) c.refuse(key, fmt::format("it may be up to {}.", kWidest));
    return c.count(key);
  }

  Value operand(const Config& c, const std::string& key, std::optional<int64_t> width = {}) {
    const int64_t number = c.index(key, INT64_MAX);
    if (number >= std::ssize(results_) || results_[number].holds_angles != (key == "angles"))
      c.refuse(key, "it must be the number of an earlier instruction of the right kind.");
    const int64_t given = a_.graph[results_[number].value].cols;
    if (given != width.value_or(given))
      c.refuse(key, fmt::format("that gives {} columns, and {} are needed.", given, *width));
    results_[number].is_read = true;
    return results_[number].value;
  }

  static Heads heads_at(const Config& line) {
    const Config c = line.section("heads");
    const Heads heads{width_at(c, "query"), width_at(c, "key_value"), width_at(c, "width")};
    if (heads.query % heads.key_value != 0) c.refuse("key_value", "it must divide the query heads.");
    return heads;
  }

  // A table that is named twice is tied.
  int32_t table_at(const Config& line) {
    const Config c = line.section("table");
    const int64_t rows = width_at(c, "rows"), width = width_at(c, "width");
    const auto [entry, is_new] = tables_.try_emplace(c.text("module"));
    if (is_new) entry->second = table({a_.graph, entry->first}, rows, width, 0);
    const Parameter& parameter = a_.graph.parameters[entry->second];
    if (parameter.rows != rows || parameter.cols != width)
      c.refuse("module", "that table had another shape before.");
    return entry->second;
  }

  Value build_embedding(const Config& c, const Scope& s) {
    const int32_t rows = table_at(c);
    if (c.text("of") == "positions") {
      a_.context_length = std::min(a_.context_length, a_.graph.parameters[rows].rows);
      a_.context_is_hard_limit = true;
      return embedding(s, rows, Input::positions);
    }
    if (c.text("of") != "ids" || token_embedding_) c.refuse("of", "expected positions, or ids once.");
    return embedding(s, *(token_embedding_ = rows), Input::ids);
  }

  Value build_linear(const Config& c, const Json& line, const Scope& s) {
    const Json list = line.value("slices", Json());
    const auto is_object = [](const Json& slice) { return slice.is_object(); };
    if (!list.is_array() || list.empty() || std::ssize(list) > kMaxSlices ||
        !std::all_of(list.begin(), list.end(), is_object))
      c.refuse("slices", fmt::format("expected a list of 1 to {} objects.", kMaxSlices));
    std::vector<Slice> slices;
    for (const Json& entry : list) {
      const Config slice(entry, fmt::format("{}: instruction {}: slices", file_, results_.size()));
      slices.push_back({slice.text("module"), width_at(slice, "width")});
    }
    const Value y = linear_group({a_.graph, "", s.block}, operand(c, "x"), slices,
                                 {0, c.flag("bias", false), c.flag("transposed", false)});
    a_.graph.nodes.back().name = s.name;
    return y;
  }

  static Value build_rope_table(const Config& c, const Json& line, const Scope& s) {
    const Json list = line.value("frequencies", Json());
    const auto is_number = [](const Json& entry) { return entry.is_number(); };
    if (!list.is_array() || list.empty() || list.size() > 2048 ||
        !std::all_of(list.begin(), list.end(), is_number))
      c.refuse("frequencies", "expected a list of 1 to 2048 numbers.");
    return rope_table(s, {list.get<std::vector<double>>(), static_cast<float>(c.number("scale"))});
  }

  // Those that read a row of queries, keys and values.
  Value build_over_heads(const Config& c, const Scope& s) {
    const Heads heads = heads_at(c);
    const Value x = operand(c, "x", heads.total_width());
    if (c.text("op") == "rope") return rope(s, x, operand(c, "angles", heads.width), heads);
    if (c.text("op") == "head_norm")
      return head_norm(s, {a_.graph, c.text("key_module"), s.block}, x, heads,
                       {static_cast<float>(c.number("epsilon"))});
    has_history_ = true;
    return attention(
        s, x,
        {heads, static_cast<float>(c.number("scale")), std::min<int64_t>(c.index("window", 0), INT32_MAX)},
        c.probability("dropout", 0));
  }

  Value build(const Config& c, const Json& line) {
    if (c.index("block", 0) >= kMaxBlocks) c.refuse("block", fmt::format("it must be below {}.", kMaxBlocks));
    const Scope s{a_.graph, c.text("scope"), c.has("block") ? static_cast<int32_t>(c.index("block", 0)) : -1};
    const std::string op = c.text("op");
    if (op == "embedding") return build_embedding(c, s);
    if (op == "linear") return build_linear(c, line, s);
    if (op == "rope_table") return build_rope_table(c, line, s);
    if (op == "rope" || op == "head_norm" || op == "attention") return build_over_heads(c, s);
    if (op == "dropout") return dropout(s, operand(c, "x"), c.probability("rate", 0));
    if (op == "add") {
      const Value first = operand(c, "a");
      return add(s, first, operand(c, "b", a_.graph[first].cols));
    }
    if (op == "norm") {
      if (c.text("kind") != "rms" && c.text("kind") != "layer") c.refuse("kind", "expected rms or layer.");
      return norm(s, operand(c, "x"),
                  {c.text("kind") == "rms" ? NormKind::rms : NormKind::layer,
                   static_cast<float>(c.number("epsilon"))});
    }
    if (op == "activation") {
      const Value x = operand(c, "x");
      if (c.flag("gated", false) && a_.graph[x].cols % 2 != 0)
        c.refuse("gated", "its operand has an odd width.");
      return activation(s, x, {c.activation("function", ""), c.flag("gated", false)});
    }
    if (op == "lstm") {
      const LstmStyle style{width_at(c, "hidden"), c.index("projection", 0), c.flag("bias", false)};
      if (style.projection >= style.hidden) c.refuse("projection", "it must be below hidden, or 0.");
      has_history_ = true;
      return lstm({a_.graph, c.text("module"), s.block}, operand(c, "x"), style);
    }
    if (op != "logits") c.refuse("op", "Lathe has no such op.");
    a_.head = table_at(c);
    logits({a_.graph, s.name}, operand(c, "x", a_.graph.parameters[a_.head].cols), a_.head);
    return {};
  }

  Architecture a_;
  const std::string file_;
  std::vector<Result> results_;
  std::map<std::string, int32_t> tables_;
  std::optional<int32_t> token_embedding_;
  bool has_history_ = false;
};

}  // namespace

Architecture read_serialized_graph(const Json& instructions, int64_t context_length,
                                   const std::string& file) {
  return GraphReader(context_length, file).run(instructions);
}

}  // namespace lathe
