#include "export/export.h"

#include "checkpoints/model_fields.h"
#include "cli/command.h"
#include "core/error.h"

namespace lathe::cli {

int export_weights(Invocation& call) {
  ExportOptions o;
  Flags& flags = call.flags;
  flags.add("--model", o.source.model,
            "A folder, a hub name, a .gguf, a .pth or a program (default: the adapter's base)");
  flags.add("--adapter", o.source.adapter, "A LoRA adapter to merge in");
  flags.add("--any-base", o.source.any_base, "Accept an adapter that was trained on other weights");
  flags.choice("--format", o.format,
               {{"hf", ExportFormat::hf},
                {"gguf", ExportFormat::gguf},
                {"gguf-lora", ExportFormat::gguf_lora},
                {"program", ExportFormat::program}},
               "A folder for transformers, a file for llama.cpp and Ollama, the adapter alone for "
               "llama.cpp's --lora, or a file for Lathe (default: by --out)");
  flags.add("--out", o.out, "Where to write. The weights keep their type, unless --dtype is given");
  flags.required();
  flags.add("--overwrite", o.overwrite, "Replace a result that is already there");
  bool no_check = false;
  flags.add("--no-check", no_check, "Do not read the result back to compare it with its source");
  flags.group("Quantization");
  add_quantize_field(flags, o.source.quantize, "Round the matrices to blocks of integers");
  flags.add("--calibration", o.calibration.text,
            "A text file, by which to choose their scales, rounding and formats");
  flags.add("--calibration-tokens", o.calibration.tokens, {1, 1 << 24}, "The most tokens to take from it");
  if (!call.parse()) return kDone;
  flags.only_if(!o.calibration.text.empty(), {"--calibration-tokens"}, "without --calibration");
  if (!flags.given("--format") && o.out.extension() == ".gguf") o.format = ExportFormat::gguf;
  if (flags.given("--dtype")) o.dtype = call.device().compute_dtype;
  o.check = !no_check;
  if (const std::string outcome = export_model(o, call.device()); !outcome.empty()) print(outcome + "\n");
  print(fmt::format("Saved to {}\n", o.out.string()));
  if (o.format == ExportFormat::gguf) {
    print(fmt::format("For Ollama: ollama create NAME -f {}\n", modelfile_beside(o.out).string()));
  } else if (o.format == ExportFormat::gguf_lora) {
    print(fmt::format("For llama.cpp: llama-cli -m BASE.gguf --lora {}\n", o.out.string()));
  } else if (o.source.quantize) {
    print(fmt::format("Load it with --quantize {}\n", name_of(*o.source.quantize)));
  }
  return kDone;
}

}  // namespace lathe::cli
