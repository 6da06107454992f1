#include "train/checkpoint/shards.h"

#include <algorithm>
#include <array>
#include <map>

#include "core/error.h"
#include "core/fault.h"
#include "formats/safetensors.h"
#include "runtime/parameters/resharder.h"

namespace lathe {
namespace {

ElementRange range_in(int64_t shard, const SavedParameter& parameter) {
  return {shard * parameter.shard_size, parameter.count_in(shard)};
}

std::vector<int32_t> trained_indices(const std::vector<Parameter>& parameters) {
  std::vector<int32_t> indices;
  for (int32_t i = 0; i < std::ssize(parameters); ++i) {
    if (parameters[i].trained) indices.push_back(i);
  }
  return indices;
}

// The shards that each rank reads for the others.
class ShardReaders {
 public:
  ShardReaders(const Checkpoint& checkpoint, Ranks& ranks) : ranks_(ranks) {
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

  // Calls deliver(offered, mine) for each round: what every rank has of the whole, and this rank's values.
  template <class Deliver>
  void offer(const std::string& name, const SavedParameter& parameter, const Deliver& deliver) const {
    for (const std::map<int, int64_t>& round : rounds_) {
      Resharder::Ranges offered(ranks_.size());
      for (const auto& [reader, shard] : round) offered[reader] = range_in(shard, parameter);
      const StoredTensor* own =
          offered[ranks_.rank()].count > 0 ? &files_.at(round.at(ranks_.rank())).tensors.at(name) : nullptr;
      deliver(offered, own ? reinterpret_cast<const std::byte*>(own->bytes.data()) : nullptr);
      if (own) own->release();
    }
  }

 private:
  Ranks& ranks_;
  std::vector<std::map<int, int64_t>> rounds_;  // in each, a rank sends from at most one shard
  std::map<int64_t, TensorFiles> files_;
};

}  // namespace

WrittenShard write_shard(Checkpoint& checkpoint, const ParameterStore& store, const Optimizer& optimizer,
                         const Mesh& mesh) {
  const Ranks& ranks = mesh.all();
  const Resharder resharder(store, mesh);
  const std::array vectors{store.trained(), optimizer.mean(), optimizer.variance()};
  const std::vector<int32_t> indices = resharder.trained();
  checkpoint.parameters.clear();
  for (const int32_t index : indices) {
    const Parameter& whole = store.parameters()[index].whole();
    checkpoint.parameters.push_back(
        {whole.name(), whole.rows, whole.cols, Sharding{.ranks = ranks.size()}.shard_size(whole)});
  }
  // Other ranks need this one's values even where it has nothing to write, or has failed to. So it takes part
  // in collecting every field of every parameter, in order.
  size_t collected = 0;
  const auto collect_next = [&](float* to) {
    const size_t i = collected / vectors.size(), field = collected++ % vectors.size();
    Resharder::Ranges wanted(ranks.size());
    for (int rank = 0; rank < ranks.size(); ++rank) wanted[rank] = range_in(rank, checkpoint.parameters[i]);
    std::vector<float> unused(to ? 0 : wanted[ranks.rank()].count);
    resharder.collect(indices[i], vectors[field], wanted, to ? to : unused.data());
  };
  ShardChecksum checksum;
  std::vector<TensorToWrite> tensors;
  for (size_t i = 0; i < indices.size(); ++i) {
    const int64_t count = checkpoint.parameters[i].count_in(ranks.rank());
    for (size_t field = 0; field < vectors.size() && count > 0; ++field) {
      const auto fill = [&, count, number = i * vectors.size() + field](void* to) {
        while (collected < number) collect_next(nullptr);
        collect_next(static_cast<float*>(to));
        checksum.add(to, 4 * count);
      };
      tensors.push_back({checkpoint.parameters[i].tensor_name(field), DType::f32, {count}, fill});
    }
  }
  std::string fault = fault_of([&] {
    make_folder(checkpoint.folder);
    write_safetensors(shard_path(checkpoint.folder, ranks.rank(), ranks.size()), tensors);
  });
  while (collected < indices.size() * vectors.size()) collect_next(nullptr);
  return {checksum.text(), std::move(fault)};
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

void load_shards(const Checkpoint& checkpoint, ParameterStore& store, Optimizer* optimizer,
                 const Mesh& mesh) {
  std::vector vectors{store.update_trained()};
  if (optimizer) vectors.insert(vectors.end(), {optimizer->mean(), optimizer->variance()});
  const ShardReaders readers(checkpoint, mesh.all());
  const Resharder resharder(store, mesh);
  const std::vector<int32_t> indices = resharder.trained();
  for (size_t i = 0; i < indices.size(); ++i) {
    const SavedParameter& saved = checkpoint.parameters[i];
    for (size_t field = 0; field < vectors.size(); ++field) {
      readers.offer(saved.tensor_name(field), saved,
                    [&](const Resharder::Ranges& offered, const std::byte* mine) {
                      resharder.deliver(indices[i], vectors[field], offered, mine);
                    });
    }
  }
}

}  // namespace lathe
