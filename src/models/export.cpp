#include "models/export.h"

#include "core/error.h"
#include "core/fp8.h"
#include "core/progress.h"
#include "models/program_file.h"
#include "models/saving.h"

namespace lathe {
namespace {

namespace fs = std::filesystem;

// A model's weights in f32, with its adapter's updates added.
class MergedWeights {
 public:
  MergedWeights(const Model& model, ThreadPool& threads)
      : graph_(model.graph()), source_(make_source(model.tensors, 0, threads)), threads_(threads) {}

  std::vector<float> read(int32_t index) const {
    std::vector<float> values = read_stored(index);
    for (const Node& node : graph_.nodes) {
      if (!node.is<LinearOp>()) continue;
      const auto t = node.get<LinearOp>();
      if (t.lora_a && graph_[t.weight].index == index)
        add_update(std::get<LinearOp>(node.op).lora, t, values);
    }
    return values;
  }

 private:
  std::vector<float> read_stored(int32_t index) const {
    Parameter parameter = graph_.parameters[index];
    parameter.stored = DType::f32;
    std::vector<float> values(parameter.size());
    source_(parameter, values.data());
    return values;
  }

  // weight[slice] += scale * B^T A
  void add_update(const Lora& lora, const LinearOp::Operands<Value>& t, std::vector<float>& weight) const {
    const std::vector<float> a = read_stored(graph_[t.lora_a].index), b = read_stored(graph_[t.lora_b].index);
    const int64_t in = graph_[t.weight].cols, b_width = graph_[t.lora_b].cols;
    for (int64_t s = 0; s < std::ssize(lora.slices); ++s) {
      const LoraSlice& slice = lora.slices[s];
      threads_.for_each(slice.width, [&](int64_t row, int) {
        float* to = &weight[(slice.column + row) * in];
        for (int64_t r = 0; r < lora.rank; ++r) {
          const float factor = slice.scale * b[r * b_width + slice.b_column + row];
          const float* from = &a[(s * lora.rank + r) * in];
          for (int64_t col = 0; col < in; ++col) to[col] += factor * from[col];
        }
      });
    }
  }

  const Graph& graph_;
  const ParameterSource source_;
  ThreadPool& threads_;
};

void check_destination(const ExportOptions& options) {
  const std::string out = options.out.string();
  std::error_code ignored;
  const auto is_taken = [&](const Path& path) { return !options.overwrite && fs::exists(path, ignored); };
  if (options.format == ExportFormat::program) {
    if (fs::is_directory(options.out, ignored))
      fail_input("{}: is a folder. A program is one file, so name a file.", out);
    if (is_taken(options.out))
      fail_input("{}: exists already. Choose another --out, or pass --overwrite.", out);
  } else {
    check_result_folder(options.out, /*adapter=*/false, options.overwrite);
  }
}

}  // namespace

void export_model(const ExportOptions& options, ThreadPool& threads) {
  if (options.dtype && is_fp8(*options.dtype))
    fail_input("weights cannot be exported in fp8. Use --dtype f32, bf16 or fp16.");
  check_destination(options);
  const Model adapted = load_with_adapter(options.source);
  const bool merges = !options.source.adapter.empty();
  // An adapter's parameters follow those of its base.
  Model base = merges ? Model::load(adapted.pinned_name) : adapted;
  base.text = adapted.text;  // with the adapter's prompt style
  base.stop_tokens = adapted.stop_tokens;
  const std::vector<Parameter>& parameters = base.graph().parameters;
  const DType dtype = options.dtype.value_or(parameters[base.architecture.embedding].stored);
  if (merges && dtype != DType::f32 && !options.dtype)
    note(fmt::format("the merged weights are rounded to {}, like the base's. --dtype f32 keeps them exact.",
                     name_of(dtype)));

  const MergedWeights weights(adapted, threads);
  Progress progress("export", std::ssize(parameters));
  std::vector<TensorToWrite> tensors = tensors_to_write(parameters, false, options.dtype, [&](int32_t index) {
    progress.update(index + 1, parameters[index].name());
    return weights.read(index);
  });
  if (options.format == ExportFormat::program) {
    if (options.out.has_parent_path()) make_folder(options.out.parent_path());
    return write_program_file(base, std::move(tensors), options.out);
  }
  make_folder(options.out);
  write_safetensors(options.out / "model.safetensors", tensors);
  save_beside_weights(base, dtype, options.out);
}

}  // namespace lathe
