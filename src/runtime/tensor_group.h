#pragma once

#include <span>
#include <vector>

#include "backends/backend.h"
#include "graph/program.h"
#include "ops/parallel/collective.h"
#include "ops/parallel/split_loss.h"

namespace lathe {

// Runs the instructions that tensor ranks take together. All of them run the same batch.
class TensorGroup {
 public:
  TensorGroup(Backend& backend, Communicator& communicator, TensorRank rank)
      : backend_(backend), communicator_(communicator), rank_(rank) {}

  static bool runs(const Op& op) { return op.is<CollectiveOp>() || op.is<SplitLossOp>(); }
  void run(const Instruction& instruction);

 private:
  void run(CollectiveOp::Action action, const Args<CollectiveOp>& t);
  void run(const SplitLossOp& op, const Args<SplitLossOp>& t, const Launch& launch);
  void gather_columns(const Args<CollectiveOp>& t);
  void copy(const Tensor& from, const Tensor& to);
  Tensor own_rows(const Tensor& whole) const;
  // The elements of one rank's rows, as if the last ranks had as many as the first.
  int64_t share_size(const Tensor& whole) const { return ceil_div(whole.rows, rank_.size) * whole.cols; }

  Backend& backend_;
  Communicator& communicator_;
  TensorRank rank_;
};

// The inputs with which a rank looks up tokens in its part of an embedding. See Input.
struct OwnIds {
  std::vector<int32_t> rows;
  std::vector<float> mask;

  void assign(std::span<const int32_t> ids, const Stripe& own_vocabulary);
};

// The bytes that a rank sends to its tensor group in one run of `program` at its capacity.
int64_t tensor_traffic(const Program& program);

}  // namespace lathe
