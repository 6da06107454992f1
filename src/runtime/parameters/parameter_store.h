#pragma once

#include <functional>
#include <vector>

#include "backends/backend.h"
#include "graph/program.h"
#include "ops/parameters/shard.h"
#include "runtime/parameters/parameter_source.h"
#include "runtime/parameters/shards.h"

namespace lathe {

struct ParameterForm {
  int32_t parameter = 0;
  Form form;

  bool operator==(const ParameterForm&) const = default;
};

// The copies that `program` reads besides the master weights, each listed once.
std::vector<ParameterForm> copies_read_by(const Program& program);

// Elements [first, first + count) of a parameter.
struct ElementRange {
  int64_t first = 0, count = 0;
};

// Holds the parameters on a device. A trained parameter has an f32 master copy and a gradient. Every other
// form, and every form of a frozen parameter, is a derived copy at a fixed address. Each write moves the
// parameter's version, and refresh() rebuilds the copies that are behind, so no caller has to know which went
// stale. On many ranks it holds this rank's share, and every rank makes the same calls.
class ParameterStore {
 public:
  // Master weights are loaded now. The source is kept, for copies of frozen parameters that are asked for
  // later. With `ranks`, they train together at ZeRO stage `stage`.
  ParameterStore(Backend& backend, std::vector<Parameter> parameters, ParameterSource source,
                 Ranks* ranks = nullptr, int64_t stage = 0);

  Backend& backend() const { return backend_; }
  const std::vector<Parameter>& parameters() const { return parameters_; }
  const Sharding& sharding() const { return sharding_; }

  // Makes room for what `program` reads. It is filled by the next refresh().
  void provide_for(const Program& program);
  // For instructions to read.
  Tensor tensor(const ParameterForm& wanted) const;
  bool is_stale() const { return stale_ || arrived_ < gathered_.size(); }
  void refresh();
  // The same in parts, so that ZeRO's gathers overlap a forward pass. The copies of a parameter that is
  // arriving may be read only after await(). A call of refresh() ends it.
  void start_refresh();
  bool is_arriving(int32_t parameter) const;
  void await(int32_t parameter);
  // Copies rebuilt so far.
  int64_t refreshes() const { return refreshes_; }
  // Moves with every write to any parameter.
  uint64_t version() const { return version_; }

  // Replaces every parameter.
  void load(ParameterSource source);
  // This rank's master weights as one vector.
  Tensor trained() const { return Tensor::dense(masters_.get(), 1, trained_elements_); }
  // The same, for the caller to change before the next refresh().
  Tensor update_trained();
  // The gradients, laid out like trained(). They are allocated on first use.
  Tensor gradients();
  // Where instructions add to one of them.
  Tensor gradient(int32_t parameter);
  // Matrices come first in those vectors, and take this many elements. Norm weights and biases follow.
  int64_t matrix_elements() const { return matrix_elements_; }
  // Where a trained parameter starts in those vectors, and which of its elements a rank has there.
  int64_t offset_of(int32_t parameter) const { return entries_[parameter].offset; }
  ElementRange held_by(int64_t rank, int32_t parameter) const;

  // These wait for the device.
  std::vector<float> read(int32_t parameter) const;
  std::vector<float> read_gradient(int32_t parameter);

  // Gradients that stay whole are summed over the ranks only in the micro-batch that `ends_step`.
  void run(const ShardOp& op, const Args<ShardOp>& operands, bool ends_step);
  // After a step's last micro-batch, leaves the sums over all ranks in gradients().
  void finish_gradients();
  // Sums f32 values on the device over the ranks.
  void sum_over_ranks(const Tensor& values);

 private:
  struct Copy {
    Tensor tensor;
    uint64_t version = 0;
  };
  struct Entry {
    int64_t offset = 0;  // in the flat vectors, if trained
    uint64_t version = 0;
    std::vector<Copy> copies;
    // On many ranks.
    Backend::Memory frozen_shard, whole_gradient;
  };
  class Staging;

  Tensor part_of(const Backend::Memory& flat, int32_t parameter) const;
  void refresh(int32_t parameter, Staging& staging);
  void derive_copies(int32_t parameter, const std::function<Tensor()>& origin);

  // In parameter_shards.cpp.
  Tensor own_shard(int32_t parameter) const;
  Tensor gathering(int32_t parameter, void* buffer) const;
  void provide_for_gathers();
  void start_gathers();
  Tensor gather_buffer(size_t turn) const;
  void start_gather(size_t turn);
  std::vector<float> read_split(int32_t parameter) const;

  Backend& backend_;
  std::vector<Parameter> parameters_;
  ParameterSource source_;
  std::vector<Entry> entries_;
  Sharding sharding_;
  std::unique_ptr<Shards> shards_;  // null on one rank
  Backend::Memory masters_, gradients_;
  std::vector<Backend::Memory> copy_blocks_;
  Backend::Memory gather_buffers_;  // two of gather_bytes_
  int64_t gather_bytes_ = 0;
  std::vector<int32_t> gathered_;  // by the refresh in progress, rising
  size_t arrived_ = 0;             // of those
  int64_t matrix_elements_ = 0, trained_elements_ = 0;
  uint64_t version_ = 0;
  bool stale_ = false;
  int64_t refreshes_ = 0;
};

}  // namespace lathe
