#include "models/weights.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <cstring>
#include <set>

#include "core/error.h"
#include "core/random.h"
#include "graph/part_map.h"
#include "models/block_weights.h"
#include "models/piece_reader.h"
#include "models/wrappers.h"

namespace lathe {
namespace {

std::string some_of(const std::vector<std::string>& names) {
  return names.size() == 1 ? names[0] : fmt::format("{} and {} more", names[0], names.size() - 1);
}

// Each value depends on its place in the whole parameter, so not on how that is split.
void initialize(const Parameter& parameter, uint64_t seed, ThreadPool& threads, const Tensor& to) {
  constexpr int64_t kChunk = 4096;
  const uint64_t key = random_bits(seed, hash_text(parameter.name()));
  const Initial& initial = parameter.initial;
  const PartMap map(parameter);
  threads.for_ranges(to.size(), kChunk, [&](int64_t begin, int64_t end, int) {
    float values[kChunk + 1];
    map.each_run(begin, end, [&](int64_t own, int64_t whole, int64_t count) {
      const int64_t odd = whole % 2;  // normal values are made in pairs
      switch (initial.kind) {
        case Initial::Kind::constant: std::fill_n(values + odd, count, initial.scale); break;
        case Initial::Kind::normal: fill_normal(values, whole - odd, count + odd, key, initial.scale); break;
        case Initial::Kind::uniform: fill_uniform(values + odd, whole, count, key, initial.scale); break;
      }
      convert(to.address(0, own), to.dtype, values + odd, DType::f32, count);
    });
  });
}

void read_stored(const Parameter& parameter, const NamedTensors& tensors, ThreadPool& threads,
                 const Tensor& to) {
  // Pieces of a lower rank than their neighbours leave gaps.
  if (parameter.role == Parameter::Role::low_rank) std::memset(to.data, 0, to.size() * size_of(to.dtype));
  const Parameter& whole = parameter.whole();
  for (size_t i = 0; i < whole.pieces.size(); ++i) {
    const Piece &piece = whole.pieces[i], &own = parameter.pieces[i];
    const StoredTensor& tensor = tensors.at(piece.name);
    const Tensor place = to.row_range(own.row, own.rows).col_range(own.col, own.cols);
    if (!parameter.part) {
      read_piece(whole, piece, tensor, 0, 0, place, threads);
      continue;
    }
    int64_t done = 0;
    for (const Stripe& stripe : stripes_within(*parameter.part, piece)) {
      parameter.part->axis == TensorPart::Axis::rows
          ? read_piece(whole, piece, tensor, stripe.first, 0, place.row_range(done, stripe.count), threads)
          : read_piece(whole, piece, tensor, 0, stripe.first, place.col_range(done, stripe.count), threads);
      done += stripe.count;
    }
  }
}

}  // namespace

std::vector<int64_t> stored_shape(const Parameter& parameter, const Piece& piece) {
  if (!piece.shape.empty()) return piece.shape;
  if (piece.experts > 0) {
    if (parameter.role == Parameter::Role::vector) return {piece.experts, piece.cols / piece.experts};
    const int64_t rows = piece.rows / piece.experts;
    return {piece.experts, piece.transposed ? piece.cols : rows, piece.transposed ? rows : piece.cols};
  }
  if (parameter.role == Parameter::Role::vector) return {piece.cols};
  return piece.transposed ? std::vector{piece.cols, piece.rows} : std::vector{piece.rows, piece.cols};
}

NamedTensors rename_for(const Architecture& architecture, NamedTensors tensors, CheckpointLayout& layout) {
  const std::string head = "lm_head.weight", &prefix = architecture.optional_prefix;
  const bool has_prefix = std::any_of(tensors.begin(), tensors.end(), [&](const auto& entry) {
    return name_in_graph(architecture, entry.first).value_or("").starts_with(prefix);
  });
  NamedTensors renamed;
  for (auto& [stored_name, tensor] : tensors) {
    const std::optional<std::string> name = name_in_graph(architecture, stored_name);
    if (!name) {
      layout.other_tensors[stored_name] = std::move(tensor);
      continue;
    }
    bool ignored = false;
    for (const std::string& ending : architecture.ignored_endings)
      ignored = ignored || name->ends_with(ending);
    if (ignored) continue;
    if (*name != stored_name) layout.stored_names[*name] = stored_name;
    if (!renamed.emplace(has_prefix || name == head ? *name : prefix + *name, tensor).second)
      fail_input("{}: holds {} under two names. Remove one.", tensor.path.string(), *name);
  }
  if (architecture.head == architecture.embedding && renamed.contains(head)) {
    const StoredTensor copy = std::move(renamed.extract(head).mapped());
    const StoredTensor& table =
        renamed.try_emplace(architecture.graph.parameters[architecture.embedding].name(), copy).first->second;
    if (!hold_the_same(table, copy)) {
      fail_input(
          "{}: {} differs from the embedding, but config.json ties them. Set \"tie_word_embeddings\" to "
          "false.",
          copy.path.string(), head);
    }
  }
  return renamed;
}

void match_tensors(std::span<Parameter> parameters, const NamedTensors& tensors, const std::string& origin,
                   const std::string& remedy) {
  std::vector<std::string> missing, unused;
  std::set<std::string_view> used;
  for (Parameter& parameter : parameters) {
    bool has_blocks = false;
    for (const Piece& piece : parameter.pieces) {
      const auto found = tensors.find(piece.name);
      if (found == tensors.end()) {
        missing.push_back(piece.name);
        continue;
      }
      const StoredTensor& tensor = found->second;
      used.insert(piece.name);
      Piece as_stored = piece;
      as_stored.transposed = piece.transposed && !tensor.format;
      if (tensor.shape != stored_shape(parameter, as_stored)) {
        fail_input("{}: {} has shape {}, where {} is expected. {}", tensor.path.string(), piece.name,
                   tensor.shape, stored_shape(parameter, as_stored), remedy);
      }
      if (!tensor.dtype || *tensor.dtype == DType::i32) {
        fail_input(
            "{}: {} is stored as {}. Lathe reads F32, BF16 and F16: use weights that are not quantized.",
            tensor.path.string(), piece.name, tensor.dtype_name);
      }
      const DType type = tensor.value_type();
      parameter.stored = &piece == &parameter.pieces.front() || parameter.stored == type ? type : DType::f32;
      has_blocks = has_blocks || tensor.format;
    }
    if (has_blocks && missing.empty()) take_block_formats(parameter, tensors);
  }
  for (const auto& entry : tensors) {
    if (!used.contains(entry.first)) unused.push_back(entry.first);
  }
  std::vector<std::string> faults;
  if (!missing.empty()) faults.push_back("missing: " + some_of(missing));
  if (!unused.empty()) faults.push_back("unused: " + some_of(unused));
  if (!faults.empty())
    fail_input("{}: the tensors do not match the model ({}). {}", origin, fmt::join(faults, "; "), remedy);
}

ParameterSource make_source(NamedTensors named, uint64_t seed, ThreadPool& threads) {
  const auto tensors = std::make_shared<const NamedTensors>(std::move(named));
  const auto values = [tensors, seed, &threads](const Parameter& parameter, void* to) {
    const Tensor dense = Tensor::dense(to, parameter.rows, parameter.cols, parameter.source_type());
    tensors->contains(parameter.name()) ? read_stored(parameter, *tensors, threads, dense)
                                        : initialize(parameter, seed, threads, dense);
  };
  return {values,
          [tensors, values, &threads](const Parameter& parameter, const ParameterSource::TakeBlocks& take) {
            give_blocks(parameter, *tensors, values, threads, take);
          }};
}

std::string fingerprint(const NamedTensors& tensors) {
  constexpr int64_t kSample = 256;
  uint64_t hash = 0;
  for (const auto& [name, tensor] : tensors) {
    uint16_t sample[kSample];
    const int64_t count = std::min(kSample, tensor.size());
    tensor.read(0, count, sample, DType::bf16);
    tensor.release();
    for (int64_t i = 0; i < count; ++i) hash = random_bits(hash, sample[i]);
  }
  return fmt::format("{:016x}", hash);
}

}  // namespace lathe
