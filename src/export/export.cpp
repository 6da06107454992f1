#include "export/export.h"

#include <algorithm>

#include "backends/devices.h"
#include "checkpoints/gguf/gguf_export.h"
#include "checkpoints/load.h"
#include "checkpoints/program/program_file.h"
#include "checkpoints/result_files.h"
#include "core/error.h"
#include "core/progress.h"
#include "core/random.h"
#include "quant/fp8.h"
#include "text/utf8.h"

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
    fail_input("--calibration needs --quantize int8 or int4.");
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

void write_gguf(const Model& model, const ExportOptions& options, DType dtype, ParameterReader read,
                Backend& host) {
  GgufFile file;
  add_network(file, model, options.dtype, std::move(read), host);
  file.add_text("general.name", repair_utf8(options.out.stem().string()));
  if (options.source.quantize)
    dtype = options.source.quantize == Quantization::int8 ? DType::int8 : DType::int4;
  file.add_file_type(dtype);
  add_tokenizer(file, model);
  const std::string modelfile = modelfile_for(model, options.out);
  publish_result(exported_files(options), [&](const Path& folder) {
    file.write(folder / options.out.filename());
    write_file(modelfile_beside(folder / options.out.filename()), modelfile);
  });
}

}  // namespace

Path modelfile_beside(const Path& gguf) {
  return Path(gguf.extension() == ".gguf" ? Path(gguf).replace_extension() : gguf) += ".Modelfile";
}

void export_model(const ExportOptions& options, DeviceContext& device) {
  check_options(options);
  const Model base = load_with_adapter(options.source, AdapterUse::merge);
  const bool merges = !options.source.adapter.empty(), calibrates = !options.calibration.text.empty();
  const std::vector<Parameter>& parameters = base.graph().parameters;
  const DType dtype = options.dtype.value_or(parameters[base.architecture.embedding].stored);
  if (merges && dtype != DType::f32 && !options.dtype && !options.source.quantize)
    note(fmt::format("the merged weights are rounded to {}, like the base's. --dtype f32 keeps them exact.",
                     name_of(dtype)));

  const std::unique_ptr<Backend> host = open_backend("cpu", device.threads);
  ParameterReader source = read_weights(base, device.threads);
  if (calibrates) source = calibrated(std::move(source), base, dtype, options.calibration, device, *host);
  Progress progress("export", std::ssize(parameters));
  const ParameterReader read = [&](int32_t index) {
    progress.update(index + 1, parameters[index].name());
    return source(index);
  };
  if (options.format == ExportFormat::gguf) return write_gguf(base, options, dtype, read, *host);

  // Tensors of one type are written in the order of the parameters, which calibration needs.
  std::vector<TensorToWrite> tensors =
      tensors_to_write(parameters, false, calibrates ? dtype : options.dtype, read);
  publish_result(exported_files(options), [&](const Path& folder) {
    if (options.format == ExportFormat::program)
      return write_program_file(base, std::move(tensors), folder / options.out.filename());
    save_weights(base, std::move(tensors), folder);
    save_beside_weights(base, dtype, folder);
  });
}

}  // namespace lathe
