#pragma once

#include <algorithm>
#include <string>

#include "core/error.h"
#include "core/progress.h"
#include "models/model.h"
#include "ops/nn/attention.h"

namespace lathe {

inline int64_t default_max_length(const Model& model) {
  return std::min<int64_t>(model.architecture.position_limit(), 2048);
}

// Finds the longest sequence of a job. RoPE runs past the model's context, but gives poor results there.
class LengthCheck {
 public:
  explicit LengthCheck(const Model& model) : model_(model) {}

  // Refuses what cannot run at all. `where()` names the sequence.
  template <class Where>
  void add(int64_t length, const Where& where) {
    if (length <= std::max(longest_, model_.architecture.context_length)) return;
    longest_ = length;
    where_ = where();
    model_.check_length(length, where_);
  }

  void warn_if_past_context() const {
    const std::vector<Node>& nodes = model_.graph().nodes;
    const auto attends = [](const Node& node) { return node.op.get_if<AttentionOp>() != nullptr; };
    if (longest_ == 0 || std::none_of(nodes.begin(), nodes.end(), attends)) return;
    warn(
        fmt::format("{} takes {} positions, but the model was made for {} (max_position_embeddings). Expect "
                    "poor results past that.",
                    where_, longest_, model_.architecture.context_length));
  }

 private:
  const Model& model_;
  int64_t longest_ = 0;
  std::string where_;
};

}  // namespace lathe
