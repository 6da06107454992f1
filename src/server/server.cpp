#include "server/server.h"

#include <algorithm>
#include <cerrno>
#include <cstring>

#include "checkpoints/load.h"
#include "core/progress.h"
#include "generate/tensor_ranks.h"
#include "ops/nn/attention.h"
#include "server/routes.h"

namespace lathe::server {
namespace {

// Within the ten seconds that container runtimes give a process before they kill it.
constexpr double kGraceSeconds = 5;
// Beyond the queue's own: they refuse calls while it is full, and answer /health and /metrics.
constexpr int kSpareThreads = 32;
// A host's memory has other uses, and its CPUs are slow to fill more than this.
constexpr int64_t kHostCacheTokens = 32768;

ServedModel adapter_of(const std::string& flag) {
  const size_t at = flag.find('=');
  std::error_code ignored;
  if (at == std::string::npos || std::filesystem::exists(flag, ignored)) {
    const Path path = std::filesystem::absolute(Path(flag) / "").lexically_normal();
    return {path.parent_path().filename().string(), flag};
  }
  return {flag.substr(0, at), flag.substr(at + 1)};
}

std::vector<ServedModel> adapters_of(const ServerOptions& options) {
  std::vector<ServedModel> adapters;
  for (const std::string& flag : options.adapters) {
    const ServedModel adapter = flag.empty() ? ServedModel{} : adapter_of(flag);
    if (adapter.name.empty() || adapter.source.empty())
      fail_input("--adapter {}: expected DIR or NAME=DIR.", flag);
    if (adapter.name == options.model.model || adapter.name == options.served_model_name ||
        std::any_of(adapters.begin(), adapters.end(),
                    [&](const ServedModel& other) { return other.name == adapter.name; }))
      fail_input("--adapter {}: the name {} is taken. Give it another, as NAME=DIR.", flag, adapter.name);
    adapters.push_back(adapter);
  }
  return adapters;
}

std::string bind_to_url(Listener& listener, const ServerOptions& options) {
  const std::string& host = options.host;
  if (host.empty()) fail_input("--host is empty. Give an address, such as 127.0.0.1.");
  const int port = listener.bind(host, static_cast<int>(options.port));
  if (port < 0) {
    fail_input("cannot listen on {} port {}: {}. Try another --host or --port.", host, options.port,
               errno != 0 ? std::strerror(errno) : "no such address");
  }
  if (options.api_key.empty() && !host.starts_with("127.") && host != "::1" && host != "localhost")
    warn(fmt::format("anyone who can reach {} can use this server. Set --api-key.", host));
  return fmt::format("http://{}:{}", host.find(':') == std::string::npos ? host : "[" + host + "]", port);
}

DecodePlan plan_serving(const AdaptedModel& model, const DeviceContext& device, const ServerOptions& options,
                        int64_t context) {
  if (options.cache_tokens > 0 && options.cache_tokens < context)
    fail_input("--cache-tokens {} is less than the context, {}. Raise it, or lower --context.",
               options.cache_tokens, context);
  DecodeOptions decoding{options.batch, context, 0, ceil_div(options.cache_tokens, kPageTokens)};
  decoding.interactive = true;
  decoding.draft = options.draft;
  DecodePlan plan = plan_decoding(model.base, device, decoding, model.adapted);
  const int64_t usable = usable_memory_of_group(device);
  if (options.cache_tokens == 0 && device.backend->is_host()) {
    const int64_t share = (usable - plan.memory.total() + plan.memory.kv_cache) / 4;
    plan.size_cache({std::min(plan.cache.pages, kHostCacheTokens / kPageTokens), plan.cache.sequences},
                    share);
  }
  require_fit(plan.memory, *device.backend,
              "Try a lower --context, --cache-tokens or --batch, or --quantize or --tensor-parallel.",
              usable);
  return plan;
}

}  // namespace

void serve(DeviceContext& device, const ServerOptions& options,
           const std::function<void(const std::string&)>& on_ready,
           const std::function<bool()>& should_stop) {
  std::vector<ServedModel> served = adapters_of(options);
  Access access(options.api_key, options.cors);
  // Better to learn that the port is taken before loading than after.
  std::unique_ptr<Listener> bound = device.ranks->rank() == 0 ? make_listener() : nullptr;
  const std::string url = bound ? bind_to_url(*bound, options) : "";

  std::vector<std::string> sources(served.size());
  std::transform(served.begin(), served.end(), sources.begin(), std::mem_fn(&ServedModel::source));
  const AdaptedModel loaded = load_with_adapters(options.model, sources);
  const Model& model = loaded.base;
  for (size_t i = 0; i < served.size(); ++i) served[i].model = &loaded.adapted[i];
  model.check_layout(RankLayout::of(device.mesh), Workload::serving);
  for (const Model& adapted : loaded.adapted)
    adapted.check_layout(RankLayout::of(device.mesh), Workload::serving);
  const std::string given = options.model.model.empty() ? model.name : options.model.model;
  served.insert(served.begin(), options.served_model_name.empty()
                                    ? ServedModel{given, model.name, &model}
                                    : ServedModel{options.served_model_name, given, &model});
  if (!model.required_text().chat && !served.back().model->text.chat)
    warn("this model has no chat template, so it may not be tuned for conversation");
  const int64_t context = resolve_context(options.context, model);
  DecodePlan plan = plan_serving(loaded, device, options, context);
  note(fmt::format("{} on {}: context {}, KV cache of {} tokens{}\n{}", model.name, device.description(),
                   format_count(context), format_count(plan.cache.pages * kPageTokens),
                   device.ranks->size() > 1
                       ? fmt::format(". The first of {} tensor ranks holds:", device.ranks->size())
                       : "",
                   plan.memory.table()));
  Session session = model.make_session(device, plan.program);
  Generator generator(session, model, std::move(plan));
  generator.claim_memory();  // or it would seem to leak for as long as prefixes fill the cache

  Lockstep& lockstep = generator.lockstep();
  if (!bound) should_stop();  // the other ranks catch signals from now on, and pass them to the first
  device.ranks->barrier();
  const auto answer = [&] {
    SharedGenerator shared(generator, options.queue);
    Routes routes(shared, {std::move(served), context}, std::move(access), options.seed,
                  options.logs_requests);
    const std::unique_ptr<Listener> listener = std::move(bound);  // its threads end before what they use
    if (!listener->start(
            static_cast<int>(options.queue) + kSpareThreads,
            [&](const HttpCall& call) { return routes.wants_body(call); },
            [&](const HttpCall& call) { return routes.answer(call); }))
      fail("cannot start the HTTP server: {}.", std::strerror(errno));
    on_ready(url);
    shared.run([&] { return should_stop() || lockstep.must_stop(); }, kGraceSeconds);
  };
  lockstep.on_first_rank(answer, should_stop);
}

}  // namespace lathe::server
