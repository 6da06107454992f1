#pragma once

#include <string>
#include <vector>

#include "train/checkpoint/checkpoint.h"

// Between the ranks' parameters and a checkpoint's shards.
namespace lathe {

struct WrittenShard {
  std::string checksum;
  std::string fault;  // empty if it was written
};

// Every rank calls it, and writes its own shard of each whole parameter, however the ranks hold that. It
// lists the parameters in `checkpoint`.
WrittenShard write_shard(Checkpoint& checkpoint, const ParameterStore& store, const Optimizer& optimizer,
                         const Mesh& mesh);

// What is wrong with a shard, or nothing.
inline std::string fault_in_shard(const Checkpoint& checkpoint, int64_t shard) {
  return fault_in_shard(checkpoint.folder, checkpoint, shard);
}

// Throws InputError unless the checkpoint holds exactly the trained ones of `parameters`.
void require_same_parameters(const Checkpoint& checkpoint, const std::vector<Parameter>& parameters);

// Every rank calls it. It reads the weights, and with an optimizer its moments.
void load_shards(const Checkpoint& checkpoint, ParameterStore& store, Optimizer* optimizer, const Mesh& mesh);

}  // namespace lathe
