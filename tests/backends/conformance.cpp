#include "backends/conformance.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <map>
#include <numeric>

#include "backends/cpu/backend.h"
#include "backends/cuda/backend.h"
#include "backends/reference/backend.h"
#include "core/random.h"
#include "ops/nn/attention.h"
#include "ops/parameters/derive.h"
#include "quant/blocks.h"
#include "quant/row_formats.h"
#include "runtime/parameters/parameter_source.h"
#include "support/random_blocks.h"

namespace lathe {

namespace cpu::sixteen_lanes {
extern const VectorKernels kKernels;
}

std::vector<Subject> subjects() {
  static ThreadPool threads(3);
  std::vector<const cpu::VectorKernels*> sets = cpu::instruction_sets();
  // It claims native bf16, so that attention takes that path too.
  static cpu::VectorKernels emulated = cpu::sixteen_lanes::kKernels;
  emulated.native_bf16 = true;
  if (!sets.front()->native_bf16) sets.push_back(&emulated);
  std::vector<Subject> all;
  for (const cpu::VectorKernels* set : sets) {
    for (const DType compute_dtype : {DType::f32, DType::bf16, DType::f16}) {
      all.push_back({std::string("cpu_") + set->name + "_" + std::string(name_of(compute_dtype)),
                     compute_dtype, [set] { return cpu::open(threads, *set, cpu::MatmulProvider::own); }});
    }
  }
  const cpu::VectorKernels* best = sets.front();
  all.push_back({"cpu_onednn", best->native_bf16 ? DType::bf16 : DType::f32,
                 [best] { return cpu::open(threads, *best, cpu::MatmulProvider::onednn); }});
  if (cuda::list_devices().empty()) return all;
  for (const DType compute_dtype : {DType::f32, DType::bf16, DType::f16})
    all.push_back({"cuda_" + std::string(name_of(compute_dtype)), compute_dtype,
                   [] { return cuda::open(false); }, false});
  all.push_back({"cuda_bf16_deterministic", DType::bf16, [] { return cuda::open(true); }});
  return all;
}

using Role = Operand::Role;

// An operand on one backend. All bits set is NaN in every floating-point type; it fills outputs, workspaces,
// the gaps between rows and a guard at the end.
struct Conformance::Placed {
  Backend::Memory memory;
  int64_t bytes = 0;
  Tensor tensor;
};

struct Conformance::Side {
  static constexpr int64_t kGuard = 256;

  std::unique_ptr<Backend> owned;
  Backend& backend;
  DType activation_type;
  std::map<const Operand*, Placed> placed;

  Placed poisoned(int64_t bytes) {
    const std::string ones(bytes + kGuard, '\xff');
    Placed result{backend.allocate(bytes + kGuard), bytes + kGuard};
    backend.upload(result.memory.get(), ones.data(), result.bytes);
    return result;
  }

  std::string read(const Placed& from) {
    std::string bytes(from.bytes, 0);
    backend.download(bytes.data(), from.memory.get(), from.bytes);
    return bytes;
  }

  Placed place_plain(const Operand& operand, DType dtype) {
    // Vendor libraries want rows aligned to 16 bytes whenever the width allows it.
    const int64_t stride = operand.cols + (operand.dense ? 0 : 8);
    Placed result = poisoned(operand.rows * stride * size_of(dtype));
    std::string bytes = read(result);
    const Tensor host{bytes.data(), operand.rows, operand.cols, stride, dtype};
    if (!operand.indices.empty()) std::memcpy(host.data, operand.indices.data(), operand.indices.size() * 4);
    for (int64_t row = 0; row < operand.rows && !operand.values.empty(); ++row) {
      convert(host.address(row, 0), dtype, &operand.values[row * operand.cols], DType::f32, operand.cols);
    }
    backend.upload(result.memory.get(), bytes.data(), result.bytes);
    result.tensor = host;
    result.tensor.data = result.memory.get();
    return result;
  }

  // In parts, as a checkpoint's blocks arrive.
  Placed place_blocks(const Operand& operand) {
    const Form form{DType::blocks, owned ? Layout::plain : operand.form.layout, operand.form.formats};
    Placed result = poisoned(backend.weight_bytes(operand.rows, operand.cols, form));
    result.tensor = {result.memory.get(), operand.rows, operand.cols, operand.cols,
                     form.dtype,          form.layout,  form.formats};
    for (size_t i = 0; i < operand.blocks.size(); ++i) {
      const Segment& segment = form.formats->segments[i];
      for (int64_t row = 0; row < segment.rows; row += 2 * kSegmentRowMultiple) {
        write_block_rows({segment.row + row, std::min(2 * kSegmentRowMultiple, segment.rows - row),
                          &operand.blocks[i][row * segment.format->row_bytes(operand.cols)],
                          segment.order < 0 ? nullptr : operand.orders[segment.order].data()},
                         result.tensor, backend);
      }
    }
    EXPECT_EQ(read(result).substr(result.bytes - kGuard), std::string(kGuard, '\xff')) << "weight overrun";
    return result;
  }

  Placed place(const Operand& operand) {
    if (operand.form.formats) return place_blocks(operand);
    if (operand.role == Role::activation)
      return place_plain(operand, operand.dtype.value_or(activation_type));
    if (operand.role != Role::weight)
      return place_plain(operand, operand.role == Role::index ? DType::i32 : DType::f32);
    const Form form = owned ? Form{operand.form.dtype} : operand.form;
    Placed plain = place_plain(operand, is_quantized(form.dtype) ? DType::f32 : form.dtype);
    if (form == Form{plain.tensor.dtype}) return plain;
    Placed packed = poisoned(backend.weight_bytes(operand.rows, operand.cols, form));
    packed.tensor = {packed.memory.get(), operand.rows, operand.cols, operand.cols, form.dtype, form.layout};
    backend.run(DeriveOp{}, {plain.tensor, packed.tensor});
    backend.synchronize();
    return packed;
  }

  std::vector<Placed> place_all(const std::vector<const Operand*>& operands) {
    std::vector<Placed> all;
    for (const Operand* operand : operands) {
      if (operand && !placed.contains(operand)) placed[operand] = place(*operand);
      all.push_back(operand ? placed[operand] : Placed{});
    }
    return all;
  }

  Placed clone(const Placed& original) {
    if (!original.memory) return {};
    Placed result{backend.allocate(original.bytes), original.bytes, original.tensor};
    backend.copy(result.memory.get(), original.memory.get(), original.bytes);
    result.tensor.data = result.memory.get();
    return result;
  }

  void run(const Op& op, const std::vector<Placed>& operands) {
    constexpr Limits kLimits{.sequence_length = 1024};
    std::vector<Tensor> tensors;
    tensors.reserve(operands.size());
    for (const Placed& operand : operands) tensors.push_back(operand.tensor);
    // As in a program, attention is planned for more sequences than the batch has.
    constexpr int64_t kMaxSequences = 16;
    std::vector<Tensor> planned = tensors;
    if (op.is<AttentionOp>() || op.is<AttentionBackwardOp>())
      planned[1].rows = std::max(planned[1].rows, kMaxSequences + 1);
    const Placed workspace = poisoned(backend.workspace_bytes(op, planned, kLimits));
    backend.launch(op, tensors,
                   {.workspace = workspace.memory.get(), .limits = kLimits, .max_sequences = kMaxSequences});
    EXPECT_EQ(read(workspace).substr(workspace.bytes - kGuard), std::string(kGuard, '\xff'))
        << "workspace overrun";
  }

  // The operand's values, after checking that the memory around them is untouched.
  std::vector<float> values(const Placed& operand) {
    std::string bytes = read(operand);
    Tensor host = operand.tensor;
    host.data = bytes.data();
    std::vector<float> result(host.size());
    for (int64_t row = 0; row < host.rows; ++row) {
      convert(result.data() + row * host.cols, DType::f32, host.address(row, 0), host.dtype, host.cols);
      std::memset(host.address(row, 0), 0xff, host.cols * size_of(host.dtype));
    }
    EXPECT_EQ(bytes.find_first_not_of('\xff'), std::string::npos) << "wrote outside the tensor";
    return result;
  }
};

Operand exact_in_blocks(int64_t rows, int64_t cols) {
  Operand x{Role::activation, rows, cols, std::vector<float>(rows * cols)};
  for (int64_t i = 0; i < rows * cols; ++i) {
    const int code = static_cast<int>(random_bits(4, i) % 255) - 127, extreme = code < 0 ? -127 : 127;
    x.values[i] = std::ldexp(static_cast<float>(i % 2 ? code : extreme), static_cast<int>(i / cols % 2) - 7);
  }
  return x;
}

void expect_close(const std::vector<float>& actual, const std::vector<float>& expected, double tolerance) {
  ASSERT_EQ(actual.size(), expected.size());
  double largest = 0;
  for (const float value : expected) {
    if (std::isfinite(value)) largest = std::max<double>(largest, std::abs(value));
  }
  for (size_t i = 0; i < expected.size(); ++i) {
    if (actual[i] != expected[i] && !(std::abs(actual[i] - expected[i]) <= tolerance * largest)) {
      FAIL() << "element " << i << " is " << actual[i] << ", not " << expected[i] << "; the largest is "
             << largest;
    }
  }
}

namespace {

// A kernel may round a few times between reading and writing a 16-bit activation, half a unit each time.
double storage_tolerance(DType type) {
  return type == DType::bf16 ? 4 * 0x1p-8 : type == DType::f16 ? 4 * 0x1p-11 : 0;
}

}  // namespace

void Conformance::compare(const Op& op, const std::vector<const Operand*>& operands, double tolerance) {
  if (!subject_) {
    subject_.reset(new Side{nullptr, *backend_, activation_type()});
    std::unique_ptr<Backend> reference = reference::open();
    Backend& unowned = *reference;
    reference_.reset(new Side{std::move(reference), unowned, activation_type()});
  }
  const std::span<const OperandInfo> declared = op.operands();
  const std::vector<Placed> expected = reference_->place_all(operands),
                            actual = subject_->place_all(operands);
  reference_->run(op, expected);

  const auto run_and_compare = [&](const std::vector<Placed>& placed) {
    std::vector<std::string> before(placed.size());
    for (size_t i = 0; i < placed.size(); ++i) {
      if (operands[i] && declared[i].access == Access::read) before[i] = subject_->read(placed[i]);
    }
    subject_->run(op, placed);
    for (size_t i = 0; i < placed.size(); ++i) {
      if (!operands[i] || operands[i]->opaque || declared[i].access == Access::reuse) continue;
      SCOPED_TRACE(testing::Message() << name_of(op) << " operand " << i << ", " << operands[i]->rows << " x "
                                      << operands[i]->cols);
      if (declared[i].access == Access::read) {
        EXPECT_TRUE(before[i] == subject_->read(placed[i])) << "an input changed";
      } else if (operands[i]->role == Role::index) {
        EXPECT_TRUE(subject_->read(placed[i]) == reference_->read(expected[i])) << "indices differ";
      } else {
        expect_close(subject_->values(placed[i]), reference_->values(expected[i]),
                     tolerance + storage_tolerance(activation_type()));
      }
    }
  };
  for (size_t i = 0; i < operands.size(); ++i) {
    if (declared[i].access != Access::reuse || !operands[i]) continue;
    SCOPED_TRACE("in place");
    std::vector<Placed> overlaid;
    overlaid.reserve(actual.size());
    for (const Placed& operand : actual) overlaid.push_back(subject_->clone(operand));
    size_t written = 0;
    while (declared[written].access != Access::write) ++written;
    overlaid[written] = overlaid[i];
    run_and_compare(overlaid);
  }
  run_and_compare(actual);
}

std::vector<float> Conformance::values(const Operand* operand) {
  return subject_->values(subject_->placed.at(operand));
}

void Conformance::TearDown() { EXPECT_TRUE(subject_) << "the test checked nothing"; }

int64_t Conformance::pick(std::initializer_list<int64_t> choices) {
  return choices.begin()[random_bits(1, rng_counter_++) % choices.size()];
}

Operand* Conformance::keep(Operand operand) {
  return operands_.emplace_back(std::make_unique<Operand>(std::move(operand))).get();
}

const Operand* Conformance::weight(int64_t rows, int64_t cols, Form form, float stddev) {
  Operand* operand = keep({Role::weight, rows, cols, std::vector<float>(rows * cols), {}, form, true});
  fill_normal(operand->values.data(), 0, rows * cols, rng_counter_++, stddev);
  return operand;
}

const Operand* Conformance::block_weight(int64_t cols, const RowFormats* formats, bool plain) {
  const Layout layout =
      plain ? Layout::plain : backend().weight_form(WeightUse::matmul, DType::blocks, compute_dtype()).layout;
  Operand* operand = keep({Role::weight, 0, cols, {}, {}, {DType::blocks, layout, formats}, true});
  for (const Segment& segment : formats->segments) {
    operand->rows += segment.rows;
    operand->blocks.push_back(
        random_blocks(*segment.format, segment.rows * cols, random_bits(5, rng_counter_++)));
    if (segment.order < 0) continue;
    std::vector<int32_t>& order = operand->orders.emplace_back(cols);
    std::iota(order.begin(), order.end(), 0);
    const uint64_t key = rng_counter_++;
    std::ranges::sort(order, {}, [&](int32_t col) { return random_bits(key, col); });
  }
  return operand;
}

const Operand* Conformance::same_weight(const Operand* weight, Form form) {
  if (weight->form.formats) return weight;  // one copy serves forward and backward
  return keep({Role::weight, weight->rows, weight->cols, weight->values, {}, form, true});
}

const Operand* Conformance::activation(int64_t rows, int64_t cols, float stddev) {
  return keep({Role::activation, rows, cols, weight(rows, cols, {}, stddev)->values});
}

const Operand* Conformance::floats(int64_t rows, int64_t cols, float stddev) {
  return keep({Role::f32, rows, cols, weight(rows, cols, {}, stddev)->values, {}, {}, true});
}

const Operand* Conformance::floats(std::vector<float> values) {
  const int64_t count = std::ssize(values);
  return keep({Role::f32, 1, count, std::move(values), {}, {}, true});
}

const Operand* Conformance::indices(std::vector<int32_t> values) {
  const int64_t count = std::ssize(values);
  return keep({Role::index, count, 1, {}, std::move(values), {}, true});
}

const Operand* Conformance::random_indices(int64_t rows, int64_t limit) {
  std::vector<int32_t> values(rows);
  for (int32_t& value : values) value = static_cast<int32_t>(random_bits(2, rng_counter_++) % limit);
  return indices(values);
}

const Operand* Conformance::output(int64_t rows, int64_t cols, Role role) {
  return keep({role, rows, cols, {}, {}, {}, role == Role::f32});
}

INSTANTIATE_TEST_SUITE_P(, Conformance, testing::ValuesIn(subjects()),
                         [](const auto& info) { return info.param.name; });

}  // namespace lathe
