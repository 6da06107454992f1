#pragma once

#include <functional>
#include <map>
#include <optional>
#include <span>
#include <vector>

#include "runtime/session.h"

namespace lathe {

// Runs a model a part at a time, so that only that part's weights are ever on the device. Between two parts
// the batches wait on the host, as the one activation that is alive there: the residual stream.
class LayerwiseRun {
 public:
  // After `node`, its result `stream` is all that later nodes need.
  struct CutPoint {
    size_t node;
    Value stream;
  };

  // `graph` is specialised already.
  LayerwiseRun(Graph graph, std::vector<Batch> batches, DType compute_dtype, DeviceContext& device);

  const Graph& graph() const { return graph_; }
  int64_t tokens() const;
  // The first node that the batches have not passed.
  size_t start() const { return start_; }
  // Those in [start(), end), in order.
  std::vector<CutPoint> cut_points(size_t end) const;

  // The nodes [start(), end). The stream is bound as layer 0 of a KV cache.
  Graph part_before(size_t end) const;
  // Runs a part, with `more_caches` as its further layers, and calls `after_batch` for each batch. With
  // `cut_point`, the batches move on to there. Without it, the part must name its output.
  void run(Graph part, const std::optional<CutPoint>& cut_point, Session& session,
           std::span<const Tensor> more_caches = {},
           const std::function<void(const Executor&)>& after_batch = {});

 private:
  const Graph graph_;
  const std::vector<Batch> batches_;
  const DType compute_dtype_;
  Backend& backend_;
  std::map<int32_t, size_t> last_use_;           // a node, by value
  std::vector<std::vector<std::byte>> streams_;  // by batch: the value `stream_`, which node `start_` finds
  size_t start_ = 0;
  Value stream_;
};

}  // namespace lathe
