// Undoes each TensorRule. Rows and blocks are moved as they are, so nothing is rounded again.
#include <fmt/ranges.h>

#include <algorithm>
#include <cstring>

#include "checkpoints/gguf/gguf_import.h"
#include "checkpoints/gguf/network.h"
#include "core/error.h"
#include "formats/tensor_views.h"
#include "quant/block_format.h"

namespace lathe {
namespace {

StoredTensor f32_like(StoredTensor tensor) {
  tensor.dtype = DType::f32;
  tensor.dtype_name = "F32";
  tensor.format = nullptr;
  return tensor;
}

const BlockFormat& format_of(const StoredTensor& tensor) {
  return tensor.format ? *tensor.format : block_format(tensor.dtype.value());
}

// One tensor of `shape` from the file's `parts`, whose rows have `cols` values.
StoredTensor gathered(const std::vector<StoredTensor>& parts, TensorRule rule, std::vector<int64_t> shape,
                      int64_t cols) {
  const auto differs = [&](const StoredTensor& part) { return part.dtype_name != parts.front().dtype_name; };
  const bool unpacks = rule.change.changes() || std::ranges::any_of(parts, differs);
  StoredTensor result = unpacks ? f32_like(parts.front()) : parts.front();
  result.shape = std::move(shape);
  const BlockFormat& format = format_of(result);
  if (rule.columns.moves() && rule.columns.run % format.width != 0) {
    // A block spans several of the runs, so it has to stay as it is.
    std::vector<int32_t> order(cols);
    for (int32_t col = 0; col < cols; ++col) order[rule.columns.place_in_file(col)] = col;
    result.column_order = std::make_shared<const std::vector<int32_t>>(std::move(order));
    rule.columns = {};
  }
  if (parts.size() == 1 && !unpacks && !rule.rows.moves() && !rule.columns.moves()) return result;

  const int64_t line_bytes = format.row_bytes(cols), part_lines = parts.front().size() / cols,
                row_lines = result.size() / result.row_count() / cols,
                run = rule.columns.moves() ? rule.columns.run : cols;
  const auto make_rows = [=, &format](int64_t first, int64_t count, char* to) {
    std::vector<float> values(unpacks ? cols : 0);
    for (int64_t line = first * row_lines; line < (first + count) * row_lines; ++line, to += line_bytes) {
      const int64_t place = rule.rows.place_in_file(line);
      const StoredTensor& part = parts[place / part_lines];
      const char* from = &part.bytes[format_of(part).row_bytes(place % part_lines * cols)];
      if (unpacks) {
        format_of(part).unpack(from, cols, values.data());
        for (float& value : values) value = rule.change.from_file(value);
        from = reinterpret_cast<const char*>(values.data());
      }
      for (int64_t col = 0; col < cols; col += run) {
        std::memcpy(to + format.row_bytes(col), from + format.row_bytes(rule.columns.place_in_file(col)),
                    format.row_bytes(run));
      }
    }
  };
  const auto release = [parts] {
    for (const StoredTensor& part : parts) part.release();
  };
  return made_by(std::move(result), {row_lines * line_bytes, make_rows, release});
}

// Floating-point [out, in] as [in, out], or the same for each of a stack of experts.
StoredTensor with_inputs_first(const StoredTensor& tensor) {
  const int64_t out = tensor.shape.end()[-2], in = tensor.shape.back(), bytes = size_of(*tensor.dtype);
  StoredTensor result = tensor;
  std::swap(result.shape.end()[-2], result.shape.back());
  if (tensor.shape.size() == 2) return strided(result, {1, in}, bytes);
  const auto make_rows = [=](int64_t first, int64_t count, char* to) {
    std::string buffer;
    for (int64_t i = 0; i < count; ++i) {
      const StoredTensor expert{.shape = {in, out}, .bytes = tensor.rows(first + i, 1, buffer)};
      std::string transposed;
      strided(expert, {1, in}, bytes)
          .rows(0, in, transposed)
          .copy(to + i * in * out * bytes, in * out * bytes);
    }
  };
  return made_by(std::move(result), {in * out * bytes, make_rows, [tensor] { tensor.release(); }});
}

StoredTensor zero_vector(int64_t size, const Path& path) {
  const auto make_rows = [](int64_t, int64_t count, char* to) { std::memset(to, 0, count * sizeof(float)); };
  return made_by(f32_like({.shape = {size}, .path = path}), {sizeof(float), make_rows, [] {}});
}

std::vector<int64_t> without_ones(std::vector<int64_t> shape) {
  std::erase(shape, 1);
  return shape;
}

// llama.cpp's converter may put a layer's tensors one under another.
struct Fusion {
  std::string_view whole;
  std::vector<std::string_view> parts;
};

// Those that a model wants, by their names in GGUF.
using FileShapes = std::map<std::string, std::vector<int64_t>>;

class TensorImporter {
 public:
  TensorImporter(GgufContents& contents, std::set<std::string> used)
      : contents_(contents), used_(std::move(used)) {}

  StoredTensor view_of(const Parameter& parameter, const Piece& piece, TensorPlace place) {
    TensorRule& rule = place.rule;
    const bool is_vector = parameter.role == Parameter::Role::vector;
    std::vector<int64_t> in_file = rule.shape_in_file(parameter, piece),
                         shape = stored_shape(parameter, piece);
    if (place.suffix == ".bias" && rule.optional_bias && !contents_.tensors.contains(place.name(0)))
      return zero_vector(piece.cols, contents_.path);
    if (!rule.fused_name.empty() && contents_.tensors.contains(place.block + rule.fused_name)) {
      add_halves(take(place.block + rule.fused_name, shape, false), place, in_file);
      rule = {{rule.fused_name}};
      in_file = shape;
    }
    std::vector<StoredTensor> parts;
    parts.reserve(rule.names.size());
    for (size_t part = 0; part < rule.names.size(); ++part)
      parts.push_back(take(place.name(part), in_file, is_vector));
    if (piece.transposed) std::swap(shape.end()[-2], shape.back());
    const StoredTensor tensor = gathered(parts, rule, shape, is_vector ? 1 : piece.cols);
    return piece.transposed && !tensor.format ? with_inputs_first(tensor) : tensor;
  }

  // Adds a view for each part of a fused tensor.
  void unfuse(const TensorPlace& place, const FileShapes& wanted) {
    static const Fusion kFusions[] = {{"attn_qkv", {"attn_q", "attn_k", "attn_v"}},
                                      {"attn_qkv_gate", {"attn_qkv", "attn_gate"}},
                                      {"ssm_beta_alpha", {"ssm_beta", "ssm_alpha"}}};
    const auto named = [&](std::string_view name) {
      return fmt::format("{}{}{}", place.block, name, place.suffix);
    };
    for (const auto& [whole, parts] : kFusions) {
      const auto is_lacking = [&](std::string_view part) {
        return wanted.contains(named(part)) && !contents_.tensors.contains(named(part));
      };
      if (parts.front() != place.rule.names.front() || !contents_.tensors.contains(named(whole)) ||
          !std::ranges::all_of(parts, is_lacking))
        continue;
      std::vector<int64_t> shape = wanted.at(named(parts.front()));
      shape.front() = 0;
      for (const std::string_view part : parts) shape.front() += wanted.at(named(part)).front();
      StoredTensor fused = take(named(whole), shape, shape.size() == 1);
      fused.shape = shape;
      int64_t row = 0;
      for (const std::string_view part : parts) {
        const int64_t rows = wanted.at(named(part)).front();
        contents_.tensors[named(part)] = row_range(fused, row, rows);
        row += rows;
      }
    }
  }

  void ignore(const std::string& name) { used_.insert(name); }

  void refuse_unused() const {
    for (const auto& entry : contents_.tensors) {
      if (!used_.contains(entry.first))
        fail_input(
            "{}: holds the tensor {}, which Lathe would not use in this model. Use the original model.",
            entry.second.path.string(), entry.first);
    }
  }

 private:
  // Each expert of `fused` has its gates and then its up projection.
  void add_halves(const StoredTensor& fused, const TensorPlace& place, const std::vector<int64_t>& shape) {
    const int64_t bytes = std::ssize(fused.bytes) / shape.front() / 2;
    for (const int64_t half : {0, 1}) {
      const auto make_rows = [=](int64_t first, int64_t count, char* to) {
        for (int64_t i = 0; i < count; ++i)
          fused.bytes.copy(to + i * bytes, bytes, (2 * (first + i) + half) * bytes);
      };
      StoredTensor view = made_by(fused, {bytes, make_rows, [fused] { fused.release(); }});
      view.shape = shape;
      if (contents_.tensors.emplace(place.name(half), std::move(view)).second) used_.insert(place.name(half));
    }
  }

  const StoredTensor& take(const std::string& name, const std::vector<int64_t>& shape, bool is_vector) {
    constexpr const char* kRemedy = "Download or convert it again.";
    const auto found = contents_.tensors.find(name);
    if (found == contents_.tensors.end())
      fail_input("{}: lacks the tensor {}. {}", contents_.path.string(), name, kRemedy);
    const StoredTensor& tensor = found->second;
    const std::string file = tensor.path.string();
    if (!tensor.dtype) {
      std::vector<std::string_view> known;
      for (const BlockFormat& format : block_formats()) {
        if (format.gguf_type >= 0) known.push_back(format.name);
      }
      fail_input(
          "{}: {} is stored as {}, and Lathe reads {}. Use another file of this model, such as Q4_K_M.", file,
          name, tensor.dtype_name, fmt::join(known, ", "));
    }
    if (without_ones(tensor.shape) != without_ones(shape) ||
        (tensor.format && tensor.shape.back() != shape.back()))
      fail_input("{}: {} has shape {}, where the file's settings give {}. {}", file, name, tensor.shape,
                 shape, kRemedy);
    if (is_vector && tensor.format)
      fail_input("{}: {} is stored as {}, but only matrices may be. {}", file, name, tensor.dtype_name,
                 kRemedy);
    used_.insert(name);
    return tensor;
  }

  GgufContents& contents_;
  std::set<std::string> used_;
};

}  // namespace

NamedTensors import_tensors(GgufContents& contents, const GgufNetwork& network, const Model& model,
                            std::set<std::string> settings_tensors) {
  TensorImporter importer(contents, std::move(settings_tensors));
  const auto for_each_piece = [&](const auto& use) {
    for (const Parameter& parameter : model.graph().parameters) {
      for (const Piece& piece : parameter.pieces) use(parameter, piece, network.place_of(piece.name, model));
    }
  };
  FileShapes wanted;
  for_each_piece([&](const Parameter& parameter, const Piece& piece, const TensorPlace& place) {
    wanted[place.name(0)] = place.rule.shape_in_file(parameter, piece);
  });
  for_each_piece(
      [&](const Parameter&, const Piece&, const TensorPlace& place) { importer.unfuse(place, wanted); });
  NamedTensors tensors;
  for_each_piece([&](const Parameter& parameter, const Piece& piece, const TensorPlace& place) {
    tensors[piece.name] = importer.view_of(parameter, piece, place);
  });
  for (const std::string& ending : model.architecture.ignored_endings) {
    if (const std::optional<TensorPlace> place = network.find_place(ending)) importer.ignore(place->name(0));
  }
  importer.refuse_unused();
  return tensors;
}

}  // namespace lathe
