#include "lstm_layer.h"

#include <algorithm>
#include <functional>
#include <numeric>

#include "core/error.h"

namespace lathe::python::torch {
namespace {

std::string device_name(int device) { return device == kCpu ? "cpu" : fmt::format("cuda:{}", device); }

// How many rows each step of a PackedSequence has.
std::span<const int64_t> checked_batch_sizes(const TensorHandle& tensor, int64_t sequences, int64_t tokens) {
  if (tensor.device() != kCpu || !tensor.holds_int64()) fail("lstm: batch_sizes must be int64, on the CPU");
  const std::span sizes(static_cast<const int64_t*>(tensor.data()), tensor.size());
  if (sizes.empty() || sizes.front() != sequences || sizes.back() < 1 ||
      !std::ranges::is_sorted(sizes, std::greater{}) ||
      std::accumulate(sizes.begin(), sizes.end(), int64_t{0}) != tokens)
    fail("lstm: batch_sizes must fall from {} to at least 1, and sum to {}", sequences, tokens);
  return sizes;
}

}  // namespace

LstmLayer::LstmLayer(Arguments& arguments)
    : x(arguments.tensor()),
      h0(arguments.optional_tensor()),
      c0(arguments.optional_tensor()),
      weight_ih(arguments.tensor()),
      weight_hh(arguments.tensor()),
      bias_ih(arguments.optional_tensor()),
      bias_hh(arguments.optional_tensor()),
      weight_hr(arguments.optional_tensor()),
      batch_sizes(arguments.optional_tensor()),
      batch_first(arguments.flag()),
      reverse(arguments.flag()) {}

void LstmLayer::measure(TensorHandle given_offsets, TensorHandle given_rows) {
  const std::vector<int64_t> sizes = x.sizes();
  if (sizes.size() != (batch_sizes ? 2 : 3) || weight_ih.sizes().size() != 2 ||
      (weight_hr && weight_hr.sizes().size() != 2))
    fail_input("lstm: the weights and a packed input must have 2 dimensions, and any other input 3.");
  if (bool(h0) != bool(c0) || (batch_sizes && !h0) || (h0 && h0.sizes().size() != 2))
    fail_input("lstm: h0 and c0 must both be matrices, or both None if the input is not packed.");
  device = x.device();
  type = x.holds(DType::bf16) ? DType::bf16 : x.holds(DType::f16) ? DType::f16 : DType::f32;
  if (device == kCpu && type != DType::f32)
    fail_input("lstm: the CPU's kernels take f32, not {}.", name_of(type));
  input = sizes.back();
  hidden = weight_ih.sizes()[0] / 4;
  width = weight_hr ? weight_hr.sizes()[0] : hidden;
  if (width < 1 || width > hidden || input < 1)
    fail_input("lstm: {} inputs and {} hidden units cannot give {} outputs.", input, hidden, width);
  tokens = x.size() / input;
  if (tokens > INT32_MAX) fail_input("lstm: {} tokens are too many at once. Split the batch.", tokens);
  sequences = batch_sizes ? h0.sizes()[0] : sizes[batch_first ? 0 : 1];
  longest = batch_sizes ? batch_sizes.size() : sizes[batch_first ? 1 : 0];
  const auto counts =
      batch_sizes ? checked_batch_sizes(batch_sizes, sequences, tokens) : std::span<const int64_t>();
  if (longest == 0) fail("Expected sequence length to be larger than 0 in RNN");

  if (given_offsets && device != kCpu) {
    offsets = std::move(given_offsets);
    rows = std::move(given_rows);
    return;
  }
  offsets = TensorHandle::empty({sequences + 1}, DType::i32, kCpu);
  // With batch_first, the rows are in order already.
  if (batch_sizes || !batch_first) rows = TensorHandle::empty({tokens}, DType::i32, kCpu);
  auto *offset = static_cast<int32_t*>(offsets.data()),
       *row = rows ? static_cast<int32_t*>(rows.data()) : nullptr;
  const auto rows_at = [&](int64_t step) { return batch_sizes ? counts[step] : sequences; };
  offset[0] = 0;
  for (int64_t s = 0, length = longest; s < sequences; ++s) {
    while (rows_at(length - 1) <= s) --length;
    offset[s + 1] = static_cast<int32_t>(offset[s] + length);
    for (int64_t step = 0, first = 0; row && step < length; first += rows_at(step++))
      *row++ = static_cast<int32_t>(first + s);
  }
  if (device == kCpu) return;
  offsets = offsets.copy_to(device);
  if (rows) rows = rows.copy_to(device);
}

Tensor LstmLayer::view(const char* name, const TensorHandle& tensor, int64_t height, int64_t cols,
                       DType dtype) const {
  if (!tensor) return {};
  if (tensor.device() != device)
    fail("lstm: the input is on {}, but {} is on {}", device_name(device), name,
         device_name(tensor.device()));
  if (tensor.size() != height * cols || !tensor.holds(dtype)) {
    fail_input("lstm: {} must be {} x {} in {}, but it has {} values{}.", name, height, cols, name_of(dtype),
               tensor.size(), tensor.holds(dtype) ? "" : " of another type");
  }
  return Tensor::dense(tensor.data(), height, cols, dtype);
}

std::vector<int64_t> LstmLayer::by_token(int64_t cols) const {
  std::vector<int64_t> sizes = x.sizes();
  sizes.back() = cols;
  return sizes;
}

}  // namespace lathe::python::torch
