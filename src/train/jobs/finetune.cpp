#include "train/jobs/finetune.h"

#include <utility>

#include "train/jobs/tuning_job.h"

namespace lathe {

RunResult finetune(DeviceContext& device, FinetuneOptions options) {
  const auto load = [&](const Model& model, const FinetuneOptions& o) {
    FinetuningData loaded = load_finetuning_data(o.sources, model, o.run, device);
    return JobData{std::move(loaded.data), std::move(loaded.summary), {}, loaded.examples};
  };
  return run_tuning_job(device, std::move(options), {load});
}

}  // namespace lathe
