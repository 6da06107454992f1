#include "models/expert_tensors.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <cmath>
#include <cstring>

#include "core/error.h"
#include "formats/tensor_views.h"

namespace lathe {
namespace {

// `first` is a tensor of the same stack.
StoredTensor take_part(NamedTensors& tensors, const std::string& name, const std::vector<int64_t>& shape,
                       const StoredTensor& first, const std::string& type) {
  auto entry = tensors.extract(name);
  constexpr const char* kRemedy = "Check that config.json belongs to these weights.";
  if (!entry)
    fail_input("{}: the tensors do not match the model (missing: {}). {}", first.path.string(), name,
               kRemedy);
  const StoredTensor& part = entry.mapped();
  if (part.shape != shape || part.dtype_name != type) {
    fail_input("{}: {} is {} of shape {}, where {} of shape {} is expected. {}", part.path.string(), name,
               part.dtype_name, part.shape, type, shape, kRemedy);
  }
  return part;
}

// A row of the result is one expert.
StoredTensor stack_of_parts(const Parameter& parameter, NamedTensors& tensors,
                            const std::vector<Piece>& pieces) {
  StoredTensor like = tensors.at(pieces.front().name);
  const auto parts = std::make_shared<std::vector<StoredTensor>>();
  for (const Piece& piece : pieces)
    parts->push_back(take_part(tensors, piece.name, {piece.rows, piece.cols}, like, like.dtype_name));
  like.shape = stored_shape(parameter, parameter.pieces.front());
  const int64_t per_expert = std::ssize(pieces) / like.row_count();
  const auto make_rows = [=](int64_t first, int64_t count, char* to) {
    std::string buffer;
    for (int64_t i = first * per_expert; i < (first + count) * per_expert; ++i) {
      const std::string_view bytes = (*parts)[i].rows(0, (*parts)[i].row_count(), buffer);
      to += bytes.copy(to, bytes.size());
    }
  };
  const auto release = [parts] {
    for (const StoredTensor& part : *parts) part.release();
  };
  const int64_t row_bytes = per_expert * parts->front().row_count() * parts->front().row_bytes();
  return made_by(std::move(like), {row_bytes, make_rows, release});
}

// An MXFP4 block is 32 values of four bits, the first in the low half of its byte, times one power of two.
// bf16 holds them exactly. The blocks run along each output's inputs, and the result is [experts, in, out].
StoredTensor stack_of_mxfp4(const Piece& stack, NamedTensors& tensors) {
  constexpr int64_t kValues = 32, kBytes = 16;
  const int64_t out = stack.rows / stack.experts, groups = ceil_div(stack.cols, kValues),
                in = groups * kValues;
  StoredTensor like = tensors.at(stack.name + "_blocks");
  const StoredTensor blocks =
      take_part(tensors, stack.name + "_blocks", {stack.experts, out, groups, kBytes}, like, "U8");
  const StoredTensor scales =
      take_part(tensors, stack.name + "_scales", {stack.experts, out, groups}, like, "U8");
  const auto table = std::make_shared<std::vector<uint16_t>>();  // by scale and code
  for (int exponent = -127; exponent <= 128; ++exponent) {
    for (const float sign : {1.0f, -1.0f}) {
      for (const float value : {0.0f, 0.5f, 1.0f, 1.5f, 2.0f, 3.0f, 4.0f, 6.0f})
        table->push_back(float_to_bf16(std::ldexp(sign * value, exponent)));
    }
  }
  const auto make_rows = [=](int64_t first, int64_t count, char* to) {
    std::string block_buffer, scale_buffer;
    for (int64_t expert = first; expert < first + count; ++expert, to += 2 * in * out) {
      const std::string_view codes = blocks.rows(expert, 1, block_buffer),
                             powers = scales.rows(expert, 1, scale_buffer);
      for (int64_t group = 0; group < groups; ++group) {
        for (int64_t row = 0; row < out; ++row) {
          const int64_t block = row * groups + group;
          const uint16_t* values = table->data() + 16 * int64_t{static_cast<uint8_t>(powers[block])};
          for (int64_t i = 0; i < kValues; ++i) {
            const int code = static_cast<uint8_t>(codes[block * kBytes + i / 2]) >> (i % 2 * 4) & 15;
            std::memcpy(to + 2 * ((group * kValues + i) * out + row), values + code, 2);
          }
        }
      }
    }
  };
  const auto release = [=] {
    blocks.release();
    scales.release();
  };
  like.dtype = DType::bf16;
  like.dtype_name = "BF16";
  like.shape = {stack.experts, in, out};
  return made_by(std::move(like), {2 * in * out, make_rows, release});
}

}  // namespace

std::vector<Piece> pieces_of_experts(const Piece& stack) {
  const size_t dot = stack.name.rfind('.');
  std::vector<std::string> modules{stack.name.substr(dot + 1)};
  if (modules.front() == "gate_up_proj") modules = {"gate_proj", "up_proj"};
  const int64_t rows = stack.rows / stack.experts / std::ssize(modules);
  std::vector<Piece> pieces;
  for (int64_t expert = 0; expert < stack.experts; ++expert) {
    for (const std::string& module : modules) {
      pieces.push_back({fmt::format("{}.{}.{}.weight", stack.name.substr(0, dot), expert, module),
                        rows * std::ssize(pieces), rows, 0, stack.cols});
    }
  }
  return pieces;
}

void stack_experts(std::span<Parameter> parameters, NamedTensors& tensors) {
  for (Parameter& parameter : parameters) {
    if (parameter.role != Parameter::Role::experts) continue;
    Piece& stack = parameter.pieces.front();
    if (tensors.contains(stack.name)) {
      stack.stored_apart = false;
    } else if (stack.transposed) {
      if (tensors.contains(stack.name + "_blocks"))
        tensors.emplace(stack.name, stack_of_mxfp4(stack, tensors));
    } else if (const std::vector<Piece> pieces = pieces_of_experts(stack);
               tensors.contains(pieces.front().name)) {
      tensors.emplace(stack.name, stack_of_parts(parameter, tensors, pieces));
    }
  }
}

}  // namespace lathe
