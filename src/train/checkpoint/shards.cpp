#include "train/checkpoint/shards.h"

#include <algorithm>
#include <array>
#include <map>

#include "core/error.h"
#include "formats/safetensors.h"

namespace lathe {
namespace {

ElementRange overlap(const ElementRange& a, const ElementRange& b) {
  const int64_t first = std::max(a.first, b.first);
  return {first, std::max<int64_t>(std::min(a.first + a.count, b.first + b.count) - first, 0)};
}

ElementRange range_in(int64_t shard, const SavedParameter& parameter) {
  return {shard * parameter.shard_size, parameter.count_in(shard)};
}

// The bytes of `part`, in memory that holds `held`.
template <class Byte>
std::span<Byte> bytes_within(std::span<Byte> memory, const ElementRange& held, const ElementRange& part) {
  return part.count == 0 ? std::span<Byte>() : memory.subspan(4 * (part.first - held.first), 4 * part.count);
}

std::vector<int32_t> trained_indices(const std::vector<Parameter>& parameters) {
  std::vector<int32_t> indices;
  for (int32_t i = 0; i < std::ssize(parameters); ++i) {
    if (parameters[i].trained) indices.push_back(i);
  }
  return indices;
}

// Hands each rank its part of one tensor, from the ranks that can read it.
class Distributor {
 public:
  Distributor(const Checkpoint& checkpoint, Ranks& ranks) : ranks_(ranks) {
    std::vector<size_t> taken(ranks.size());
    for (int64_t shard = 0; shard < std::ssize(checkpoint.readers); ++shard) {
      const int reader = checkpoint.readers[shard];
      if (taken[reader] == rounds_.size()) rounds_.emplace_back();
      rounds_[taken[reader]++][reader] = shard;
      if (reader == ranks.rank())
        files_[shard] =
            read_safetensors(shard_path(checkpoint.folder, shard, std::ssize(checkpoint.readers)));
    }
  }

  // `wanted` is by rank.
  std::vector<std::byte> fetch(const std::string& name, const SavedParameter& parameter,
                               const std::vector<ElementRange>& wanted) {
    const ElementRange& mine = wanted[ranks_.rank()];
    std::vector<std::byte> values(4 * mine.count);
    for (const std::map<int, int64_t>& round : rounds_) {
      std::vector<PeerMessage> messages(ranks_.size());
      const StoredTensor* own = nullptr;
      for (const auto& [reader, shard] : round) {
        const ElementRange stored = range_in(shard, parameter);
        messages[reader].in = bytes_within(std::span(values), mine, overlap(stored, mine));
        if (reader != ranks_.rank() || stored.count == 0) continue;
        own = &files_.at(shard).tensors.at(name);
        for (int rank = 0; rank < ranks_.size(); ++rank)
          messages[rank].out =
              bytes_within(std::as_bytes(std::span(own->bytes)), stored, overlap(stored, wanted[rank]));
      }
      ranks_.exchange(messages);
      if (own) own->file->release(own->bytes);
    }
    return values;
  }

 private:
  Ranks& ranks_;
  std::vector<std::map<int, int64_t>> rounds_;  // in each, a rank sends from at most one shard
  std::map<int64_t, TensorFiles> files_;
};

}  // namespace

std::vector<SavedParameter> saved_parameters(const ParameterStore& store) {
  std::vector<SavedParameter> saved;
  for (const Parameter& parameter : store.parameters()) {
    if (parameter.trained)
      saved.push_back(
          {parameter.name(), parameter.rows, parameter.cols, store.sharding().shard_size(parameter)});
  }
  return saved;
}

std::string write_shard(const Checkpoint& checkpoint, const ParameterStore& store, const Optimizer& optimizer,
                        const Ranks& ranks) {
  const std::array vectors{store.trained(), optimizer.mean(), optimizer.variance()};
  const std::vector<int32_t> indices = trained_indices(store.parameters());
  ShardChecksum checksum;
  std::vector<TensorToWrite> tensors;
  for (size_t i = 0; i < indices.size(); ++i) {
    const ElementRange part = range_in(ranks.rank(), checkpoint.parameters[i]);
    const int64_t offset =
        store.offset_of(indices[i]) + part.first - store.held_by(ranks.rank(), indices[i]).first;
    for (size_t field = 0; field < kShardFields.size() && part.count > 0; ++field) {
      tensors.push_back({checkpoint.parameters[i].tensor_name(field),
                         DType::f32,
                         {part.count},
                         [&, from = vectors[field].address(0, offset), bytes = 4 * part.count](void* to) {
                           store.backend().download(to, from, bytes);
                           checksum.add(to, bytes);
                         }});
    }
  }
  write_safetensors(shard_path(checkpoint.folder, ranks.rank(), ranks.size()), tensors);
  return checksum.text();
}

void require_same_parameters(const Checkpoint& checkpoint, const std::vector<Parameter>& parameters) {
  const auto describe = [](const std::string& name, int64_t rows, int64_t cols) {
    return fmt::format("{} [{}, {}]", name, rows, cols);
  };
  const std::vector<int32_t> indices = trained_indices(parameters);
  for (size_t i = 0; i < std::max(indices.size(), checkpoint.parameters.size()); ++i) {
    std::string saved = "nothing", wanted = saved;
    if (i < indices.size()) {
      const Parameter& parameter = parameters[indices[i]];
      wanted = describe(parameter.name(), parameter.rows, parameter.cols);
    }
    if (i < checkpoint.parameters.size()) {
      const SavedParameter& parameter = checkpoint.parameters[i];
      saved = describe(parameter.name, parameter.rows, parameter.cols);
    }
    if (saved != wanted) {
      fail_input("{}: holds {}, where this run trains {}. Describe the same model, or start a new run.",
                 checkpoint.folder.string(), saved, wanted);
    }
  }
}

void load_shards(const Checkpoint& checkpoint, ParameterStore& store, Optimizer* optimizer, Ranks& ranks) {
  std::vector vectors{store.update_trained()};
  if (optimizer) vectors.insert(vectors.end(), {optimizer->mean(), optimizer->variance()});
  Distributor distributor(checkpoint, ranks);
  const std::vector<int32_t> indices = trained_indices(store.parameters());
  std::vector<ElementRange> wanted(ranks.size());
  for (size_t i = 0; i < indices.size(); ++i) {
    for (int rank = 0; rank < ranks.size(); ++rank) wanted[rank] = store.held_by(rank, indices[i]);
    for (size_t field = 0; field < vectors.size(); ++field) {
      const SavedParameter& parameter = checkpoint.parameters[i];
      const std::vector<std::byte> values =
          distributor.fetch(parameter.tensor_name(field), parameter, wanted);
      if (values.empty()) continue;
      store.backend().upload(vectors[field].address(0, store.offset_of(indices[i])), values.data(),
                             std::ssize(values));
    }
  }
}

}  // namespace lathe
