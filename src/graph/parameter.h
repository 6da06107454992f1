#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "core/dtype.h"

namespace lathe {

struct BlockFormat;
struct Parameter;

// A rectangle of a parameter that is one tensor in checkpoints. Fused matrices have several.
struct Piece {
  std::string name;
  int64_t row = 0, rows = 0;
  int64_t col = 0, cols = 0;
  bool transposed = false;  // the checkpoint holds it as [cols, rows]
  std::vector<int64_t>
      shape;  // in the checkpoint, if that has other dimensions for the same order of elements
  // If set, it is this many matrices or biases, one after another, and the checkpoint's first axis counts
  // them. `transposed` is then about each matrix.
  int64_t experts = 0;
  bool stored_apart = false;  // files have tensors for each expert instead; see models/expert_tensors.h
  // The block format in which it is held while it is frozen. Either all pieces of a matrix have one, or none.
  const BlockFormat* format = nullptr;
  bool reordered = false;  // its blocks hold the columns in the order of StoredTensor::column_order
};

struct Initial {
  enum class Kind : uint8_t { constant, normal, uniform };

  Kind kind = Kind::constant;
  float scale = 0;  // the constant, the standard deviation or the bound
};

// Consecutive rows or columns.
struct Stripe {
  int64_t first = 0, count = 0;
  int64_t sharers =
      1;  // so many consecutive tensor ranks hold it alike, as they do a KV head if there are few

  int64_t end() const { return first + count; }
  bool operator==(const Stripe&) const = default;
};

// What one tensor rank holds of a parameter: some of its rows or columns, end to end.
struct TensorPart {
  enum class Axis : uint8_t { rows, cols };

  std::shared_ptr<const Parameter> whole;  // what files and initial values go by
  Axis axis = Axis::rows;
  std::vector<Stripe> stripes;  // of the whole, rising
};

// Which stages of a pipeline hold a parameter, as seen from one of them.
enum class Placement : uint8_t {
  here,
  elsewhere,  // this stage has no memory for it, and does not count it as trained
  both_ends,  // the first and the last stage keep equal copies, as of an embedding that is tied to the head
};

struct Parameter {
  enum class Role : uint8_t {
    linear,           // the weight of a linear layer
    token_embedding,  // and the head too, if the two are tied
    position_embedding,
    head,
    recurrent,  // a matrix of a recurrent layer
    vector,     // a norm's weight, a bias, a gate or a scale
    low_rank,   // an adapter's small matrix
    experts,    // a stack of experts' weights, [experts * out, in]
    router,     // the weight of the linear layer that chooses among them
  };

  Role role = Role::linear;
  int64_t rows = 0, cols = 0;  // a vector has one row
  std::vector<Piece> pieces;
  Initial initial;
  bool trained = false;
  DType stored = DType::f32;       // a trained parameter's master copy is f32, whatever it was loaded from
  std::optional<DType> quantized;  // int8 or int4, for a frozen matrix
  // If set, the shape and the pieces are those of this part. Otherwise every tensor rank holds all of it.
  std::optional<TensorPart> part = {};
  Placement placement = Placement::here;

  const std::string& name() const { return pieces.front().name; }
  const Parameter& whole() const { return part ? *part->whole : *this; }
  bool is_base_matrix() const { return role != Role::vector && role != Role::low_rank; }
  int64_t size() const { return rows * cols; }
  DType source_type() const { return trained ? DType::f32 : stored; }
  // What a device keeps of it, before any rounding to the compute dtype.
  DType held_type() const { return in_blocks() ? DType::blocks : quantized.value_or(source_type()); }
  bool in_blocks() const { return !trained && !pieces.empty() && pieces.front().format; }
};

}  // namespace lathe
