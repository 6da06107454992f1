#include <fmt/format.h>

#include <mutex>

#include "core/progress.h"
#include "graph/passes/passes.h"
#include "ops/nn/rope.h"

namespace lathe {

void fix_rope_frequencies(Graph& graph, int64_t longest) {
  for (Node& node : graph.nodes) {
    const auto* op = node.op.get_if<RopeTableOp>();
    if (!op || op->long_frequencies.empty()) continue;
    const bool is_long = longest > op->short_length;
    // Planning compiles one model many times.
    static std::once_flag warned;
    if (is_long) {
      std::call_once(warned, [&] {
        warn(
            fmt::format("sequences may reach {} tokens, so all of them use longrope's long factors. "
                        "transformers uses the "
                        "short ones until a sequence passes {} tokens, so results differ up to there. For "
                        "its results, keep "
                        "the context, or the prompt with its new tokens, within that length.",
                        longest, op->short_length));
      });
    }
    node.op = RopeTableOp{is_long ? op->long_frequencies : op->frequencies, op->scale};
  }
}

}  // namespace lathe
