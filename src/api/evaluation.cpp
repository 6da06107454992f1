#include "lathe/evaluation.h"

#include "api/options.h"
#include "core/interruption.h"

namespace lathe::api {

Evaluated evaluate(const std::string& model, const Evaluation& run, const Loading& loading,
                   const Hardware& hardware, const Poll& poll) {
  const EvalOptions options = eval_options(model, loading, run);
  DeviceContext device(device_options(hardware));
  const InterruptionScope work(poll);
  const Report report = lathe::evaluate(device, options);
  const auto published = [](const lathe::Estimate& e) { return Estimate{e.value, e.low, e.high}; };
  Evaluated result{report.rows};
  for (const Score& score : report.scores) {
    result.metrics[score.name] = published(score.own);
    if (score.base) result.base[score.name] = published(*score.base);
    if (score.difference) result.difference[score.name] = published(*score.difference);
  }
  return result;
}

}  // namespace lathe::api
