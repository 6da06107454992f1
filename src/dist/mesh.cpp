#include "dist/mesh.h"

#include <algorithm>

#include "core/error.h"

namespace lathe {
namespace {

std::string as_flags(Parallelism parallelism) {
  return fmt::format("--tensor-parallel {} --pipeline-parallel {}", parallelism.tensor, parallelism.pipeline);
}

void check_agreement(Ranks& all, Parallelism mine) {
  const std::vector<std::string> flags = all.all_gather(as_flags(mine));
  for (int rank = 1; rank < all.size(); ++rank) {
    if (flags[rank] != flags[0])
      fail_input("rank {} has {}, but rank 0 has {}. Give all ranks the same flags.", rank, flags[rank],
                 flags[0]);
  }
}

}  // namespace

Mesh::Mesh(Ranks& all, Parallelism parallelism) : all_(all), parallelism_(parallelism) {
  check_agreement(all, parallelism);
  const int64_t needed = parallelism.ranks_per_replica();
  if (all.size() % needed != 0) {
    fail_input("{} needs a multiple of {} ranks, but {} started. Start it with mpirun -np {}.",
               as_flags(parallelism), needed, all.size() == 1 ? "1 was" : fmt::format("{} were", all.size()),
               std::max(needed, all.size() / needed * needed));
  }
  replicas_ = static_cast<int>(all.size() / needed);

  const MeshPosition mine = position_of(all.rank());
  // The ranks that have this rank's value of each coordinate in `same`.
  const auto group = [&](std::initializer_list<int MeshPosition::*> same, Overlap overlap) {
    std::vector<int> members;
    for (int rank = 0; rank < all.size(); ++rank) {
      const MeshPosition theirs = position_of(rank);
      if (std::all_of(same.begin(), same.end(), [&](auto axis) { return theirs.*axis == mine.*axis; }))
        members.push_back(rank);
    }
    return std::make_unique<Ranks>(all, members, overlap);
  };
  groups_ = {group({&MeshPosition::tensor, &MeshPosition::pipeline}, Overlap::yes),
             group({&MeshPosition::data, &MeshPosition::pipeline}, Overlap::no),
             group({&MeshPosition::data, &MeshPosition::tensor}, Overlap::no)};
  replica_ = group({&MeshPosition::data}, Overlap::yes);
}

MeshPosition Mesh::position_of(int rank) const {
  const int tensor_group = rank / parallelism_.tensor;
  return {tensor_group % replicas_, rank % parallelism_.tensor, tensor_group / replicas_};
}

int Mesh::rank_at(MeshPosition position) const {
  return (position.pipeline * replicas_ + position.data) * parallelism_.tensor + position.tensor;
}

}  // namespace lathe
