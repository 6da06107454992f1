#include "models/weights.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <cstring>
#include <set>

#include "core/error.h"
#include "core/random.h"
#include "models/block_weights.h"
#include "models/wrappers.h"

namespace lathe {
namespace {

std::string some_of(const std::vector<std::string>& names) {
  return names.size() == 1 ? names[0] : fmt::format("{} and {} more", names[0], names.size() - 1);
}

// Copies rows [begin, end) of `to` from a tensor of its shape.
void read_rows(const StoredTensor& tensor, const Tensor& to, int64_t begin, int64_t end) {
  const int64_t per_row = tensor.row_count() / to.rows;  // a vector is one row here, and many there
  const int64_t row_bytes = to.cols * size_of(*tensor.dtype);
  std::string buffer;
  const std::string_view stored = tensor.rows(begin * per_row, (end - begin) * per_row, buffer);
  for (int64_t row = begin; row < end; ++row)
    convert(to.address(row, 0), to.dtype, &stored[(row - begin) * row_bytes], *tensor.dtype, to.cols);
}

// The same from `stored`, which is [to.cols, to.rows].
void read_transposed(std::string_view stored, DType type, const Tensor& to, int64_t begin, int64_t end) {
  constexpr int64_t kSide = 32;  // a square at a time, so that both sides move whole cache lines
  float square[kSide][kSide], transposed[kSide];
  for (int64_t row = begin; row < end; row += kSide) {
    for (int64_t col = 0; col < to.cols; col += kSide) {
      const int64_t rows = std::min(kSide, end - row), cols = std::min(kSide, to.cols - col);
      for (int64_t j = 0; j < cols; ++j)
        convert(square[j], DType::f32, &stored[((col + j) * to.rows + row) * size_of(type)], type, rows);
      for (int64_t i = 0; i < rows; ++i) {
        for (int64_t j = 0; j < cols; ++j) transposed[j] = square[j][i];
        convert(to.address(row + i, col), to.dtype, transposed, DType::f32, cols);
      }
    }
  }
}

// Copies one expert of a stack, which is a row of `tensor`.
void read_expert(const StoredTensor& tensor, bool transposed, int64_t expert, const Tensor& stack) {
  const int64_t rows = stack.rows / tensor.row_count();
  const Tensor to = stack.row_range(expert * rows, rows);
  std::string buffer;
  const std::string_view stored = tensor.rows(expert, 1, buffer);
  transposed ? read_transposed(stored, *tensor.dtype, to, 0, rows)
             : convert(to.data, to.dtype, stored.data(), *tensor.dtype, to.size());
}

// Blocks always run along a row of the parameter.
void unpack_piece(const StoredTensor& tensor, const Tensor& to, ThreadPool& threads) {
  const int64_t rows = std::max<int64_t>(to.rows / tensor.row_count(), 1);  // of an expert, or else 1
  threads.for_ranges(to.rows, rows > 1 ? rows : 128, [&](int64_t begin, int64_t end, int) {
    const int64_t step = to.stride == to.cols ? end - begin : 1;
    for (int64_t row = begin; row < end; row += step)
      tensor.read(row * to.cols, step * to.cols, to.address(row, 0), to.dtype);
  });
  tensor.release();
}

void initialize(const Parameter& parameter, uint64_t seed, ThreadPool& threads, const Tensor& to) {
  constexpr int64_t kChunk = 4096;
  const uint64_t key = random_bits(seed, hash_text(parameter.name()));
  const Initial& initial = parameter.initial;
  threads.for_ranges(to.size(), kChunk, [&](int64_t begin, int64_t end, int) {
    float values[kChunk];
    switch (initial.kind) {
      case Initial::Kind::constant: std::fill_n(values, end - begin, initial.scale); break;
      case Initial::Kind::normal: fill_normal(values, begin, end - begin, key, initial.scale); break;
      case Initial::Kind::uniform: fill_uniform(values, begin, end - begin, key, initial.scale); break;
    }
    convert(to.address(0, begin), to.dtype, values, DType::f32, end - begin);
  });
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
    const Tensor whole = Tensor::dense(to, parameter.rows, parameter.cols, parameter.source_type());
    if (!tensors->contains(parameter.name())) return initialize(parameter, seed, threads, whole);
    // Pieces of a lower rank than their neighbours leave gaps.
    if (parameter.role == Parameter::Role::low_rank) std::memset(to, 0, whole.size() * size_of(whole.dtype));
    for (const Piece& piece : parameter.pieces) {
      const StoredTensor& tensor = tensors->at(piece.name);
      const Tensor part = whole.row_range(piece.row, piece.rows).col_range(piece.col, piece.cols);
      if (tensor.format) {
        unpack_piece(tensor, part, threads);
        continue;
      }
      if (parameter.role == Parameter::Role::experts) {
        threads.for_each(piece.experts,
                         [&](int64_t e, int) { read_expert(tensor, piece.transposed, e, part); });
        tensor.release();
        continue;
      }
      std::string buffer;
      const std::string_view transposed = tensor.rows(0, piece.transposed ? tensor.row_count() : 0, buffer);
      // A computed vector, such as DoRA's gains, may take a row of a matrix for each element.
      if (tensor.recipe && parameter.role == Parameter::Role::vector) {
        threads.for_ranges(piece.cols, 128, [&](int64_t begin, int64_t end, int) {
          tensor.read(begin, end - begin, part.address(0, begin), part.dtype);
        });
      } else {
        threads.for_ranges(piece.rows, 128, [&](int64_t begin, int64_t end, int) {
          piece.transposed ? read_transposed(transposed, *tensor.dtype, part, begin, end)
                           : read_rows(tensor, part, begin, end);
        });
      }
      tensor.release();
    }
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
