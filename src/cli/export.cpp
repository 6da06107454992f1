#include "models/export.h"

#include "cli/command.h"
#include "core/error.h"

namespace lathe::cli {

int export_weights(Invocation& call) {
  ExportOptions o;
  Flags& flags = call.flags;
  flags.add("--model", o.source.model, "A folder, a hub name or a program (default: the adapter's base)");
  flags.add("--adapter", o.source.adapter, "A LoRA adapter to merge in");
  flags.add("--any-base", o.source.any_base, "Accept an adapter that was trained on other weights");
  flags.choice("--format", o.format, {{"hf", ExportFormat::hf}, {"program", ExportFormat::program}},
               "A folder for transformers, or one file that Lathe runs (default: hf)");
  flags.add("--out", o.out, "Where to write. The weights keep their type, unless --dtype is given");
  flags.required();
  flags.add("--overwrite", o.overwrite, "Replace a result that is already there");
  if (!call.parse()) return kDone;
  if (flags.given("--dtype")) o.dtype = call.machine().arithmetic;
  export_model(o, call.machine().threads);
  print(fmt::format("Saved to {}\n", o.out.string()));
  return kDone;
}

}  // namespace lathe::cli
