#include <malloc.h>

#include <cstdlib>
#include <random>

#include "checkpoints/model_fields.h"
#include "cli/command.h"
#include "cli/flags/shared_flags.h"
#include "cli/training_run.h"
#include "core/error.h"
#include "core/random.h"
#include "server/server.h"

namespace lathe::cli {

int serve(Invocation& call) {
  server::ServerOptions o;
  std::optional<std::string> key;
  Flags& flags = call.flags;
  add_model_fields(flags, o.model);
  flags.remove("--adapter");  // a server takes several
  flags.add("--adapter", o.adapters,
            "[NAME=]DIR: a LoRA adapter that requests choose by name; may be repeated");
  flags.group("Server");
  flags.add("--host", o.host, "The address to listen on");
  flags.add("--port", o.port, {0, 65535}, "0 takes a free one");
  flags.add("--api-key", key, "Clients must send it as a bearer token (default: $LATHE_API_KEY, if set)");
  flags.add("--cors", o.cors, "An origin whose pages may call the server, or * for all; may be repeated");
  flags.add("--served-model-name", o.served_model_name, "The model's name in the API (default: --model)");
  flags.add_negated("--disable-log-requests", o.logs_requests, "Print no line for each request");
  // Each request holds a thread and a connection.
  flags.add("--queue", o.queue, {1, 4096}, "Requests to hold, running or waiting; more are refused");
  flags.add("--batch", o.batch, {1, 65536}, "Samples to run at a time");
  add_context_flag(flags, o.context, "The most tokens in a prompt and its answer");
  flags.add("--cache-tokens", o.cache_tokens, {1, 1e9},
            "Size of the KV cache (default: by the device's memory)");
  add_draft_fields(flags, o.draft);
  if (!call.parse()) return kDone;
  if (const char* from_environment = std::getenv("LATHE_API_KEY"); from_environment && !key)
    key = from_environment;
  if (key == "") fail_input("the API key is empty. Give one, or leave --api-key and LATHE_API_KEY unset.");
  o.api_key = key.value_or("");
  // Or two servers of one model would answer calls without a seed alike.
  std::random_device entropy;
  o.seed = flags.given("--seed") ? call.seed : random_bits(entropy(), entropy());

  // Left to itself, glibc spreads the threads over many heaps, and each keeps the largest body it has seen.
  ::mallopt(M_ARENA_MAX, 2);
  ::mallopt(M_MMAP_THRESHOLD, 1 << 20);

  const auto on_ready = [](const std::string& url) {
    should_stop();  // starts catching signals before anyone learns of the server
    print(fmt::format("listening on {}\n", url));
  };
  server::serve(call.device(), o, on_ready, should_stop);
  return kDone;
}

}  // namespace lathe::cli
