#pragma once

#include <functional>
#include <span>
#include <vector>

#include "dist/mesh.h"
#include "graph/part_map.h"
#include "runtime/parameters/parameter_store.h"

namespace lathe {

// Which elements of each trained parameter every rank of a mesh holds. It moves values between the ranks'
// stores and ranges of the whole parameters, which is what files go by. They pass through the host a chunk at
// a time, so a device that is full can still save. Every rank makes the same calls.
class Resharder {
 public:
  // Elements of a whole parameter, by rank of the launch.
  using Ranges = std::vector<ElementRange>;

  Resharder(const ParameterStore& store, const Mesh& mesh);

  // The parameters that any stage trains.
  std::vector<int32_t> trained() const;

  // Each rank gets its range in `to`. `flat` is laid out like the store's trained().
  void collect(int32_t parameter, const Tensor& flat, const Ranges& wanted, float* to) const;
  // The reverse: each rank has its range in `from`, and all that hold those elements get them.
  void deliver(int32_t parameter, const Tensor& flat, const Ranges& offered, const std::byte* from) const;

  // All of a parameter's master weights.
  using ReadWhole = std::function<std::vector<float>(int32_t parameter)>;
  // Runs `reader` on the first rank only, while the others serve its reads.
  void on_first_rank(const std::function<void(const ReadWhole&)>& reader) const;

 private:
  // What one rank of a replica has of a parameter.
  struct Holding {
    PartMap map;
    int64_t size = 0;        // of its part; 0 if the parameter is another stage's
    int64_t shard_size = 0;  // if ZeRO splits that part over the replicas
    bool is_part = false;
  };

  const Holding& holding(int rank, int32_t parameter) const;
  // The elements of its own part that `rank` holds within this range of the whole.
  ElementRange held_within(int rank, int32_t parameter, const ElementRange& whole) const;
  // Of the ranks that hold the same elements, one serves each receiver.
  bool serves(int rank, int receiver, int32_t parameter) const;
  void collect_unsplit(int32_t parameter, const Tensor& flat, const Ranges& wanted, float* to) const;
  void* address_of(int32_t parameter, const Tensor& flat, int64_t own) const;

  const ParameterStore& store_;
  const Mesh& mesh_;
  std::vector<std::vector<Holding>> holdings_;  // by rank of a replica, and by parameter
};

}  // namespace lathe
