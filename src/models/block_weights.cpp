#include "models/block_weights.h"

#include <algorithm>

#include "core/error.h"
#include "formats/tensor_views.h"
#include "graph/part_map.h"
#include "quant/row_formats.h"

namespace lathe {
namespace {

// How many rows to hand over at a time. Each thread gets a huge page of its own to fill.
int64_t rows_at_a_time(int64_t row_bytes, int64_t multiple, const ThreadPool& threads) {
  return round_up(ceil_div(int64_t{std::max(threads.size(), 4)} << 21, row_bytes), multiple);
}

bool can_hold_blocks(const Parameter& parameter, const Piece& piece, const StoredTensor& tensor) {
  using enum Parameter::Role;
  const auto role = parameter.role;
  return piece.cols == parameter.cols && (role == linear || role == token_embedding || role == head ||
                                          (role == experts && !tensor.column_order));
}

// The pages of a mapped file are dropped as soon as they have been taken.
void give_stored_blocks(const Piece& piece, const StoredTensor& tensor, ThreadPool& threads,
                        const ParameterSource::TakeBlocks& take) {
  const int64_t per_row = piece.rows / tensor.row_count(),
                row_bytes = tensor.row_bytes();  // a stack's row is an expert
  const int64_t step = rows_at_a_time(row_bytes, per_row > 1 ? 1 : kSegmentRowMultiple, threads);
  if (row_bytes != per_row * piece.format->row_bytes(piece.cols))
    fail("{}: its rows do not have the size of {} blocks", piece.name, piece.format->name);
  std::unique_ptr<char[]> buffer;
  if (tensor.recipe)
    buffer = std::make_unique_for_overwrite<char[]>(std::min(step, tensor.row_count()) * row_bytes);
  for (int64_t first = 0; first < tensor.row_count(); first += step) {
    const StoredTensor part = row_range(tensor, first, std::min(step, tensor.row_count() - first));
    if (part.recipe) {
      threads.for_ranges(part.row_count(), per_row > 1 ? 1 : 256, [&](int64_t begin, int64_t end, int) {
        part.recipe->make_rows(begin, end - begin, &buffer[begin * row_bytes]);
      });
    }
    take({piece.row + first * per_row, part.row_count() * per_row,
          part.recipe ? buffer.get() : part.bytes.data(),
          tensor.column_order ? tensor.column_order->data() : nullptr});
    part.release();
  }
}

// The blocks that a tensor rank holds of the `whole` piece.
StoredTensor own_blocks(const TensorPart& part, const Piece& whole, const StoredTensor& tensor) {
  const std::vector<Stripe> stripes = stripes_within(part, whole);
  const BlockFormat& format = *tensor.format;
  const int64_t lines = whole.rows / tensor.row_count(), line_bytes = format.row_bytes(whole.cols);
  const bool by_rows = part.axis == TensorPart::Axis::rows;
  std::vector<Stripe> bytes;  // of each line, or else of the whole tensor
  int64_t extent = 0;
  for (const Stripe& stripe : stripes) {
    if (!by_rows &&
        (tensor.column_order || stripe.first % format.width != 0 || stripe.count % format.width != 0))
      fail_input("{}: its {} blocks cannot be split by columns. Leave out --tensor-parallel.", whole.name,
                 format.name);
    bytes.push_back(by_rows ? Stripe{stripe.first * line_bytes, stripe.count * line_bytes}
                            : Stripe{format.row_bytes(stripe.first), format.row_bytes(stripe.count)});
    extent += stripe.count;
  }
  if (by_rows && stripes.size() == 1) return row_range(tensor, stripes[0].first / lines, extent / lines);
  StoredTensor like = tensor;
  (by_rows ? like.shape.front() : like.shape.back()) = by_rows ? extent / lines : extent;
  const int64_t row_bytes = lines * (by_rows ? line_bytes : format.row_bytes(extent));
  const PartMap map(by_rows ? whole.rows * line_bytes : line_bytes, std::move(bytes));
  const auto make_rows = [=](int64_t first, int64_t count, char* to) {
    const int64_t stored_bytes = tensor.row_bytes();
    std::string buffer;
    std::string_view held;
    int64_t held_from = 0;
    map.each_run(first * row_bytes, (first + count) * row_bytes, [&](int64_t, int64_t at, int64_t size) {
      if (at + size > held_from + std::ssize(held)) {
        const int64_t row = at / stored_bytes;
        held = tensor.rows(row, by_rows ? size / stored_bytes : first + count - row, buffer);
        held_from = row * stored_bytes;
      }
      to += held.copy(to, size, at - held_from);
    });
  };
  return made_by(std::move(like), {row_bytes, make_rows, [tensor] { tensor.release(); }});
}

void give_encoded_blocks(const Piece& piece, const Tensor& whole, ThreadPool& threads,
                         const ParameterSource::TakeBlocks& take) {
  const BlockFormat& format = *piece.format;
  if (!format.encode)
    fail_input("{}: Lathe reads {}, but cannot round weights to it.", piece.name, format.name);
  const int64_t row_bytes = format.row_bytes(piece.cols),
                step = rows_at_a_time(row_bytes, kSegmentRowMultiple, threads);
  std::vector<char> blocks(std::min(step, piece.rows) * row_bytes);
  for (int64_t first = piece.row, end = first + piece.rows; first < end; first += step) {
    const int64_t rows = std::min(step, end - first);
    threads.for_ranges(rows, 16, [&](int64_t begin, int64_t stop, int) {
      std::vector<float> values(piece.cols);
      for (int64_t row = begin; row < stop; ++row) {
        convert(values.data(), DType::f32, whole.address(first + row, 0), whole.dtype, piece.cols);
        format.encode(values.data(), nullptr, piece.cols, &blocks[row * row_bytes]);
      }
    });
    take({first, rows, blocks.data()});
  }
}

}  // namespace

void take_block_formats(Parameter& parameter, const NamedTensors& tensors) {
  bool any = false, possible = true;
  for (const Piece& piece : parameter.pieces) {
    const StoredTensor& tensor = tensors.at(piece.name);
    any = any || tensor.format;
    possible = possible && can_hold_blocks(parameter, piece, tensor);
  }
  for (Piece& piece : parameter.pieces) {
    const StoredTensor& tensor = tensors.at(piece.name);
    piece.format = !any || !possible ? nullptr
                   : tensor.format   ? tensor.format
                                     : &block_format(tensor.value_type());
    piece.reordered = piece.format && tensor.column_order;
  }
}

void replace_tensor(Parameter& parameter, NamedTensors& tensors, const std::string& name,
                    StoredTensor tensor) {
  const bool had_blocks = std::ranges::any_of(parameter.pieces, [&](const Piece& piece) {
    const auto found = tensors.find(piece.name);
    return found != tensors.end() && found->second.format;
  });
  tensors[name] = std::move(tensor);
  if (had_blocks) take_block_formats(parameter, tensors);
}

void give_blocks(const Parameter& parameter, const NamedTensors& tensors,
                 const ParameterSource::Values& values, ThreadPool& threads,
                 const ParameterSource::TakeBlocks& take) {
  std::unique_ptr<std::byte[]> whole;
  for (size_t i = 0; i < parameter.pieces.size(); ++i) {
    const Piece& piece = parameter.pieces[i];
    if (piece.rows == 0) continue;
    const auto found = tensors.find(piece.name);
    if (found != tensors.end() && found->second.format == piece.format) {
      const StoredTensor& stored = found->second;
      give_stored_blocks(
          piece, parameter.part ? own_blocks(*parameter.part, parameter.whole().pieces[i], stored) : stored,
          threads, take);
      continue;
    }
    if (!whole) {
      whole = std::make_unique_for_overwrite<std::byte[]>(parameter.size() * size_of(parameter.stored));
      values(parameter, whole.get());
    }
    give_encoded_blocks(piece, Tensor::dense(whole.get(), parameter.rows, parameter.cols, parameter.stored),
                        threads, take);
  }
}

}  // namespace lathe
