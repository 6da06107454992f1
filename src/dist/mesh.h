#pragma once

#include <array>
#include <memory>

#include "dist/ranks.h"

namespace lathe {

// Over how many ranks one replica of the model is split. The remaining factor of the ranks is data
// parallelism.
struct Parallelism {
  int tensor = 1;
  int pipeline = 1;

  int64_t ranks_per_replica() const { return int64_t{tensor} * pipeline; }
  bool operator==(const Parallelism&) const = default;
};

// The ranks of a group along one axis differ only in that coordinate.
enum class MeshAxis : uint8_t {
  data,      // the same part of the model, and different examples
  tensor,    // different parts of the same layers, and the same examples
  pipeline,  // different layers, and the same examples
};

// A rank's coordinate on each axis.
struct MeshPosition {
  int data = 0, tensor = 0, pipeline = 0;
};

// The ranks of a launch as a grid, in Megatron's order: a tensor group is consecutive ranks, which share a
// machine's fast links, and the pipeline's stages are furthest apart.
class Mesh {
 public:
  // Every rank calls it. Throws InputError if the ranks differ in `parallelism`, or it does not divide them.
  // `all` must outlive the mesh.
  Mesh(Ranks& all, Parallelism parallelism);

  const Parallelism& parallelism() const { return parallelism_; }
  MeshPosition position_of(int rank) const;
  int rank_at(MeshPosition position) const;

  // The groups that this rank is in.
  Ranks& all() const { return all_; }
  Ranks& along(MeshAxis axis) const { return *groups_[static_cast<size_t>(axis)]; }
  Ranks& data() const { return along(MeshAxis::data); }
  Ranks& tensor() const { return along(MeshAxis::tensor); }
  Ranks& pipeline() const { return along(MeshAxis::pipeline); }
  // The ranks that hold one replica between them, by stage and then by tensor rank.
  Ranks& replica() const { return *replica_; }

 private:
  Ranks& all_;
  Parallelism parallelism_;
  int replicas_ = 1;
  std::array<std::unique_ptr<Ranks>, 3> groups_;
  std::unique_ptr<Ranks> replica_;
};

}  // namespace lathe
