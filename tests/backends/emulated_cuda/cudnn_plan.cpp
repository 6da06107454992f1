// Checks what the backend hands to cuDNN, and leaves the arithmetic to the reference backend.
#include "backends/cuda/vendor/cudnn_plan.h"

#include <cstring>
#include <mutex>

#include "backends/emulated_cuda/threads.h"
#include "backends/reference/kernels.h"
#include "core/error.h"

namespace lathe::cuda {
namespace {

class EmulatedPlan final : public CudnnPlan {
 public:
  explicit EmulatedPlan(const AttentionShape& shape) : shape_(shape) {}

  // By cudnn-frontend's rule, which goes by the strides of the gradients.
  int64_t workspace_bytes() const override {
    if (!shape_.backward) return 64;
    const int64_t group = shape_.query_heads / shape_.key_heads;
    const int64_t stride = shape_.has_dense_gradients() ? shape_.key_heads * shape_.width : shape_.qkv_stride;
    return 4 * shape_.tokens *
           (shape_.qkv_stride + (group > 1 ? 2 * group * stride : 0) + shape_.query_heads);
  }

  void run(const Args<AttentionBackwardOp>& t, const RaggedLayout& layout, void* workspace,
           cudaStream_t) override {
    emulation::enqueue([=, shape = shape_, bytes = workspace_bytes()] {
      std::memset(workspace, 0xff, bytes);
      for (int64_t s = 0; s < shape.sequences; ++s) attend(shape, t, layout, s);
    });
  }

 private:
  static void attend(const AttentionShape& shape, const Args<AttentionBackwardOp>& t,
                     const RaggedLayout& layout, int64_t s) {
    int32_t bounds[2] = {0, layout.lengths[s]};
    const auto part = [&](const Tensor& whole, const int64_t* starts, int64_t stride) {
      if (bounds[1] > shape.length || starts[s + 1] != starts[s] + bounds[1] * stride ||
          starts[s + 1] > shape.tokens * stride) {
        emulation::stop("a sequence does not fit cuDNN's plan");
      }
      return Tensor{whole.address(0, starts[s]), bounds[1], whole.cols, stride, whole.dtype};
    };
    const AttentionOp op{{shape.query_heads, shape.key_heads, shape.width}, shape.scale, shape.window};
    const Tensor offsets = Tensor::dense(bounds, 2, 1, DType::i32),
                 qkv = part(t.qkv, layout.qkv_starts, shape.qkv_stride);
    const Tensor y = part(t.y, layout.y_starts, shape.y_stride);
    const Tensor logsumexp = part(t.logsumexp, layout.logsumexp_starts, shape.query_heads);
    if (!shape.backward) return reference::run(op, {qkv, offsets, {}, y, logsumexp});
    const Tensor d_qkv = part(t.d_qkv, layout.qkv_starts, shape.qkv_stride);
    reference::run(AttentionBackwardOp{op},
                   {qkv, offsets, {}, y, logsumexp, part(t.dy, layout.y_starts, shape.y_stride), d_qkv});
    if (!shape.has_dense_gradients()) return;
    // cuDNN would not have written these columns, so they are left as NaN.
    const int64_t cols = op.heads.key_value_width(), bytes = cols * size_of(shape.dtype);
    for (const auto& [dense, column] :
         {std::pair{layout.d_keys, op.heads.key_column(0)}, {layout.d_values, op.heads.value_column(0)}}) {
      const Tensor to =
          part(Tensor::dense(dense, shape.tokens, cols, shape.dtype), layout.dense_starts, cols);
      for (int64_t row = 0; row < to.rows; ++row) {
        std::memcpy(to.address(row, 0), d_qkv.address(row, column), bytes);
        std::memset(d_qkv.address(row, column), 0xff, bytes);
      }
    }
  }

  AttentionShape shape_;
};

}  // namespace

size_t cudnn_version() { return emulation::gpus.cudnn_version; }

std::unique_ptr<CudnnPlan> plan_with_cudnn(const AttentionShape& shape) {
  static std::mutex counting;
  const std::lock_guard lock(counting);
  ++emulation::counters.plans;
  if (emulation::cudnn_declines) fail("the emulated cuDNN declined.");
  return std::make_unique<EmulatedPlan>(shape);
}

}  // namespace lathe::cuda
