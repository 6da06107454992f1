#include "export/export.h"

#include <algorithm>

#include "backends/devices.h"
#include "checkpoints/gguf/gguf_export.h"
#include "checkpoints/gguf/gguf_import.h"
#include "checkpoints/program/program_file.h"
#include "checkpoints/read_adapter.h"
#include "checkpoints/result_files.h"
#include "core/error.h"
#include "core/progress.h"
#include "core/random.h"
#include "export/bit_allocation.h"
#include "export/check.h"
#include "export/gguf_adapter.h"
#include "export/gguf_general.h"
#include "export/gguf_tensors.h"
#include "graph/passes/format_mix.h"
#include "graph/passes/quantize.h"
#include "quant/fp8.h"

namespace lathe {
namespace {

namespace fs = std::filesystem;

void check_result_file(const Path& file, bool overwrite) {
  std::error_code ignored;
  if (fs::is_directory(file, ignored) || !file.has_filename())
    fail_input("{}: is a folder. This format is one file, so name a file.", file.string());
  if (!overwrite && fs::exists(file, ignored))
    fail_input("{}: exists already. Choose another --out, or pass --overwrite.", file.string());
}

FileGroup exported_files(const ExportOptions& options) {
  if (options.format == ExportFormat::hf) return result_files(options.out, /*adapter=*/false);
  // Other exports may be going to the same folder.
  const Path name = options.out.filename();
  FileGroup files{options.out.parent_path(), fmt::format("export-{:016x}", hash_text(name.string())), {name}};
  if (options.format == ExportFormat::gguf) files.names.push_back(modelfile_beside(name));
  return files;
}

void check_options(const ExportOptions& options) {
  if (options.dtype && is_fp8(*options.dtype))
    fail_input("weights cannot be exported in fp8. Use --dtype f32, bf16 or fp16.");
  if (!options.calibration.text.empty() && !options.source.quantize)
    fail_input("--calibration needs --quantize.");
  if (options.format == ExportFormat::gguf_lora) {
    if (options.source.adapter.empty()) fail_input("--format gguf-lora needs --adapter.");
    if (options.source.quantize || options.dtype.value_or(DType::f32) != DType::f32)
      fail_input("a GGUF adapter is written in f32. Leave out --quantize and --dtype.");
  }
  if (options.source.quantize && is_format_mix(*options.source.quantize) &&
      options.format != ExportFormat::gguf)
    fail_input("--quantize {} needs --format gguf, since only GGUF holds its blocks.",
               name_of(*options.source.quantize));
  if (options.source.quantize && options.calibration.text.empty() && options.format != ExportFormat::gguf) {
    fail_input(
        "--quantize needs --format gguf or --calibration. For plain rounding in Lathe, export without it, "
        "and pass it to the command that loads the model.");
  }
  const bool may_replace = options.overwrite || is_half_published(exported_files(options));
  if (options.format == ExportFormat::hf)
    return check_result_folder(options.out, /*adapter=*/false, may_replace);
  check_result_file(options.out, may_replace);
  if (options.format == ExportFormat::gguf) check_result_file(modelfile_beside(options.out), may_replace);
}

// The adapter would be useless without its base.
void refuse_to_replace_base(const ExportOptions& options, const Model& model) {
  if (options.source.adapter.empty() || options.format == ExportFormat::hf) return;
  std::error_code ignored;
  const auto is_out = [&](const auto& entry) {
    return fs::equivalent(entry.second.path, options.out, ignored);
  };
  if (std::ranges::any_of(model.tensors, is_out))
    fail_input("{}: is the adapter's base model. Choose another --out.", options.out.string());
}

void export_gguf_adapter(const ExportOptions& options, DeviceContext& device) {
  AdapterExtras extras;
  const Model model = load_with_adapter(options.source, AdapterUse::run, &extras);
  refuse_to_replace_base(options, model);
  GgufFile file;
  add_lora_adapter(file, model, read_adapter(options.source.adapter), device.threads);
  const Model base = load_model(options.source.model.empty() ? model.name : options.source.model);
  if (extras.has_tokenizer || !have_same_prompts(model.text, base.text)) {
    warn(
        "the adapter has a tokenizer or a chat template of its own, which a GGUF adapter cannot hold. Give "
        "llama.cpp its template with --chat-template-file, or merge it with --format gguf.");
  }
  publish_result(exported_files(options),
                 [&](const Path& folder) { file.write(folder / options.out.filename()); });
}

// Writes a model whose adapter is merged in.
class Exporter {
 public:
  Exporter(const ExportOptions& options, const Model& source, DeviceContext& device)
      : options_(options),
        source_(source),
        model_(source),
        device_(device),
        host_(open_backend("cpu", device.threads)),
        dtype_(options.dtype.value_or(source.graph().parameters[source.architecture.embedding].stored)) {
    dequantize(model_.graph());
    if (options.source.quantize) quantize(model_.graph(), *options.source.quantize);
    if (options.format == ExportFormat::gguf) base_file_ = gguf_of(source);
    const bool had_blocks = std::ranges::any_of(source.graph().parameters, &Parameter::in_blocks);
    keeps_types_ = base_file_ && !options.source.quantize && !options.dtype;
    // Unpacked blocks count as f32, which would double a file that has no way to hold them.
    if (had_blocks && options.format == ExportFormat::gguf && !base_file_) matrix_dtype_ = dtype_;
    if (had_blocks && options.source.quantize) {
      warn(
          "the model is quantized already, so its errors add to the new ones. Start from unquantized weights "
          "if you have them.");
    }
    if (!options.source.adapter.empty() && dtype_ != DType::f32 && !had_blocks && !options.dtype &&
        !options.source.quantize) {
      note(fmt::format("the merged weights are rounded to {}, like the base's. --dtype f32 keeps them exact.",
                       name_of(dtype_)));
    }
  }

  // Returns the outcome of the check.
  std::string run() {
    options_.format == ExportFormat::gguf ? write_gguf() : write_safetensors_format();
    return outcome_;
  }

 private:
  void start_calibration(Calibrator::ColumnPlaces column_places) {
    if (options_.calibration.text.empty()) return;
    std::vector<Batch> batches = read_calibration_batches(model_, options_.calibration, device_);
    allocate_bits(model_, *options_.source.quantize, batches, device_);
    calibrator_.emplace(read_weights(model_, device_.threads), model_, dtype_, std::move(batches), device_,
                        *host_, std::move(column_places));
  }

  ParameterReader reader() {
    const std::vector<Parameter>& parameters = model_.graph().parameters;
    progress_.emplace("export", std::ssize(parameters));
    return [this, &parameters, plain = read_weights(model_, device_.threads)](int32_t index) {
      progress_->update(index + 1, parameters[index].name());
      return calibrator_ ? calibrator_->read(index) : plain(index);
    };
  }

  void write_gguf() {
    GgufFile file;
    const GgufNetwork network = describe_network(file, model_);
    add_tokenizer(file, model_);
    if (!keeps_types_)
      options_.source.quantize ? file.add_file_type(*options_.source.quantize) : file.add_file_type(dtype_);
    add_general_keys(file, model_, options_.out, base_file_ ? &*base_file_ : nullptr);
    const std::string modelfile = modelfile_for(model_, options_.out);
    start_calibration([&](const Piece& piece) {
      const Reordering order = network.place_of(piece.name, model_).rule.columns;
      std::vector<int64_t> places(piece.cols);
      for (int64_t col = 0; col < piece.cols; ++col) places[col] = order.place_in_file(col);
      return places;
    });
    publish_result(exported_files(options_), [&](const Path& folder) {
      const Path path = folder / options_.out.filename();
      {
        MatrixEncoder encoder(matrix_dtype_, calibrator_ ? &*calibrator_ : nullptr,
                              keeps_types_ ? &base_file_->tensors : nullptr, *host_, device_.threads);
        add_tensors(network, model_, reader(),
                    [&](const GgufMatrix& matrix) { return encoder.tensor_for(matrix); });
        file.write(path);
        file = {};  // its tensors hold the last matrix
      }
      write_file(modelfile_beside(path), modelfile);
      check(path);
    });
  }

  void write_safetensors_format() {
    start_calibration({});
    publish_result(exported_files(options_), [&](const Path& folder) {
      // Tensors of one type are written in the order of the parameters, which calibration needs.
      std::vector<TensorToWrite> tensors =
          tensors_to_write(model_.graph().parameters, false, calibrator_ ? dtype_ : options_.dtype, reader());
      if (options_.format == ExportFormat::program) {
        write_program_file(model_, std::move(tensors), folder / options_.out.filename());
        return check(folder / options_.out.filename());
      }
      save_weights(model_, std::move(tensors), folder);
      tensors.clear();
      save_beside_weights(model_, dtype_, folder);
      check(folder);
    });
  }

  void check(const Path& written) {
    progress_.reset();
    calibrator_.reset();
    if (!options_.check) return;
    try {
      Model exported = load_model(written.string());
      if (options_.format != ExportFormat::gguf && options_.source.quantize)
        quantize(exported.graph(), *options_.source.quantize);
      // A merged weight would be rounded to its base's format again as it is loaded.
      Model exact = source_;
      if (!options_.source.adapter.empty()) dequantize(exact.graph());
      outcome_ = compare_with_source(exported, exact, device_);
    } catch (const std::exception& error) {  // what has been written may have taken hours
      warn(fmt::format("the export could not be checked: {}", error.what()));
    }
  }

  const ExportOptions& options_;
  const Model& source_;
  Model model_;  // marked with the formats to write
  DeviceContext& device_;
  const std::unique_ptr<Backend> host_;
  const DType dtype_;
  std::optional<DType> matrix_dtype_ = options_.dtype;  // in GGUF; default: each matrix's own
  std::optional<GgufContents> base_file_;
  bool keeps_types_ = false;  // of that file
  std::optional<Calibrator> calibrator_;
  std::optional<Progress> progress_;
  std::string outcome_;
};

}  // namespace

Path modelfile_beside(const Path& gguf) {
  return Path(gguf.extension() == ".gguf" ? Path(gguf).replace_extension() : gguf) += ".Modelfile";
}

std::string export_model(const ExportOptions& options, DeviceContext& device) {
  check_options(options);
  if (options.format == ExportFormat::gguf_lora) {
    export_gguf_adapter(options, device);
    return {};
  }
  ModelChoice choice = options.source;
  choice.quantize.reset();
  const Model model = load_with_adapter(choice, AdapterUse::merge);
  refuse_to_replace_base(options, model);
  return Exporter(options, model, device).run();
}

}  // namespace lathe
