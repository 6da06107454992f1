#include "graph/passes/tensor/shares.h"

#include <algorithm>
#include <numeric>

#include "core/error.h"
#include "ops/fp8.h"
#include "quant/block_format.h"
#include "quant/blocks.h"

namespace lathe {
namespace {

// The columns of a quantized matrix that are stored together, or else 1.
int64_t block_width_of(const Parameter& weight) {
  int64_t width = weight.quantized || weight.in_blocks() ? kBlockWidth : 1;
  for (const Piece& piece : weight.pieces) {
    if (weight.in_blocks()) width = std::max(width, piece.format->width);
  }
  return width;
}

// Calls f(from_b, the columns that are read, where they go) for each run that lands in `result`.
template <class Function>
void each_own_run(const GatherColumnsOp& op, const Stripes& result, Function f) {
  for (const ColumnMove& move : op.moves) {
    for (int64_t i = 0; i < move.count; ++i) {
      const int64_t from = move.from + i * move.from_step, to = move.to + i * move.to_step;
      for (const Stripe& run : clipped(result, to, move.width))
        f(move.from_b, Stripe{run.first - to + from, run.count, run.sharers}, run.first);
    }
  }
}

// Makes `next` one more run of `move`, if it can be.
bool extend_move(ColumnMove& move, const ColumnMove& next) {
  if (move.from_b != next.from_b || move.width != next.width) return false;
  if (move.count == 1 && next.from - move.from >= move.width && next.to - move.to >= move.width) {
    move.from_step = next.from - move.from;
    move.to_step = next.to - move.to;
  }
  if (next.from != move.from + move.count * move.from_step || next.to != move.to + move.count * move.to_step)
    return false;
  ++move.count;
  return true;
}

}  // namespace

Stripe own_share(int64_t count, TensorRank rank, std::string_view what) {
  if (count < rank.size) fail_input("it has only {} {}", count, what);
  const int64_t each = count / rank.size, extra = count % rank.size;
  return {rank.rank * each + std::min(rank.rank, extra), each + (rank.rank < extra ? 1 : 0)};
}

Stripe own_columns(const Parameter& weight, TensorRank rank) {
  // FP8 and the tensor cores want multiples of 16.
  const int64_t block = block_width_of(weight), wanted = std::lcm(block, kFp8Multiple);
  const int64_t unit = weight.cols % wanted == 0 && weight.cols / wanted >= rank.size ? wanted : block;
  const Stripe units = own_share(
      weight.cols / unit, rank, (unit > 1 ? "quantized blocks in a row of " : "columns in ") + weight.name());
  return {units.first * unit, units.count * unit};
}

Stripe own_vocabulary(int64_t vocabulary, TensorRank rank) {
  constexpr int64_t kPanel = 64;  // keeps the rows of logits aligned
  for (const int64_t unit : {kPanel, int64_t{1}}) {
    const int64_t each = round_up(ceil_div(vocabulary, rank.size), unit);
    if (each * (rank.size - 1) < vocabulary)
      return {rank.rank * each, std::min(each, vocabulary - rank.rank * each)};
  }
  fail_input("its vocabulary has only {} tokens", vocabulary);
}

OwnHeads::OwnHeads(const Heads& heads, TensorRank rank) {
  if (heads.key_value >= rank.size) {
    key_value = own_share(heads.key_value, rank, "heads");
    query = {key_value.first * heads.group(), key_value.count * heads.group()};
    return;
  }
  query = own_share(heads.query, rank, "attention heads");
  if (rank.size % heads.key_value != 0 || heads.query % rank.size != 0) {
    fail_input(
        "with more ranks than its {} key and value heads, their number must be a multiple of that, "
        "and divide its {} attention heads",
        heads.key_value, heads.query);
  }
  const int64_t sharers = rank.size / heads.key_value;
  key_value = {rank.rank / sharers, 1, sharers};
}

Stripe own_key_heads(const DeltaHeads& heads, TensorRank rank) {
  return own_share(heads.key, rank, "key heads in its linear attention");
}

void split_parameter(Parameter& parameter, TensorPart::Axis axis, const Stripes& stripes) {
  if (parameter.part) fail_input("several layers share {}", parameter.name());
  const int64_t block = axis == TensorPart::Axis::cols ? block_width_of(parameter) : 1;
  const auto cuts_a_block = [&](const Stripe& s) { return s.first % block != 0 || s.count % block != 0; };
  if (std::ranges::any_of(stripes, cuts_a_block))
    fail_input("a rank's heads would cut through the quantized blocks of {}", parameter.name());
  if (block > 1 && parameter.in_blocks() && std::ranges::any_of(parameter.pieces, &Piece::reordered))
    fail_input("the columns of {} were reordered when it was quantized", parameter.name());
  parameter = make_part(parameter, axis, united(stripes, {}));
}

Stripes columns_read(const GatherColumnsOp& op, bool of_b, const Stripes& result) {
  Stripes read;
  each_own_run(op, result, [&](bool from_b, const Stripe& from, int64_t) {
    if (from_b == of_b) read.push_back(from);
  });
  return united(std::move(read), {});
}

GatherColumnsOp gather_among(const GatherColumnsOp& op, const Stripes& a, const Stripes& b,
                             const Stripes& result) {
  GatherColumnsOp own;
  each_own_run(op, result, [&](bool from_b, const Stripe& from, int64_t to) {
    const ColumnMove next{from_b, held_below(from_b ? b : a, from.first), held_below(result, to), from.count};
    if (own.moves.empty() || !extend_move(own.moves.back(), next)) own.moves.push_back(next);
  });
  if (own.moves.size() > GatherColumnsOp::kMaxMoves) fail_input("its columns are reordered too finely");
  return own;
}

}  // namespace lathe
