#include "runtime/device_fields.h"

namespace lathe {

void add_device_fields(Fields& f, DeviceOptions& o) {
  f.group("Device");
  f.choice("--device", o.device,
           {{"auto", "auto"}, {"cpu", "cpu"}, {"cuda", "cuda"}, {"reference", "reference"}},
           "Where to run (default: auto)");
  f.choice("--dtype", o.compute_dtype,
           {{"f32", DType::f32}, {"bf16", DType::bf16}, {"fp16", DType::f16}, {"fp8", DType::e4m3}},
           "Compute dtype (default: the faster of f32 and bf16)")
      .unset_as("auto");
  f.choice("--kv-cache-dtype", o.int8_cache, {{"auto", false}, {"int8", true}},
           "How the KV cache is stored; int8 takes half of bf16's memory (default: auto, by --dtype)");
  f.add("--threads", o.threads, {1, 1024}, "CPU threads (default: the CPUs this process may use)");
  f.add("--deterministic", o.deterministic,
        "On a GPU, give the same bits every time, as the CPU always does");
}

void add_parallelism_fields(Fields& f, Parallelism& parallelism, bool trains) {
  f.add("--tensor-parallel", parallelism.tensor, {1, 1024}, "Split each layer over this many ranks");
  if (trains)
    f.add("--pipeline-parallel", parallelism.pipeline, {1, 1024},
          "Split the layers into this many stages, a rank for each");
}

}  // namespace lathe
