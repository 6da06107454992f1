#include "server/routes.h"

#include <utility>

#include "core/ascii.h"
#include "core/progress.h"
#include "core/random.h"
#include "server/reply.h"

namespace lathe::server {
namespace {

// For a catch block.
ApiError current_error() {
  try {
    throw;
  } catch (const ApiError& error) {
    return error;
  } catch (const InputError& error) {
    return {400, error.what()};
  } catch (const std::exception& error) {
    warn(error.what());
    return {500, error.what()};
  }
}

// Takes as long wherever they differ, so that timing tells nothing of the key.
bool is_same_secret(std::string_view given, std::string_view key) {
  size_t difference = given.size() ^ key.size();
  for (size_t i = 0; i < given.size(); ++i) difference |= given[i] != key[i % key.size()];
  return difference == 0;
}

// A completion under way.
struct Exchange {
  Exchange(SharedGenerator& generator, Reply started, std::function<bool()> gone)
      : reply(std::move(started)),
        handle(generator, reply.completion().requests, reply.completion().stream),
        is_gone(std::move(gone)) {}

  // The status has been sent by now, so a failure becomes an event.
  std::optional<std::string> next_piece() {
    if (closed) return {};
    try {
      const std::vector<Event> events = handle.take(is_gone);
      closed = events.empty();
      return closed ? reply.closing() : reply.chunks(events);
    } catch (const std::exception&) {
      closed = true;
      return as_event(error_body(current_error()));
    }
  }

  Reply reply;
  SharedGenerator::RequestHandle handle;
  std::function<bool()> is_gone;
  bool closed = false;
};

}  // namespace

HttpAnswer Routes::answer(const HttpCall& call) {
  HttpAnswer answer;
  try {
    answer = route(call);
  } catch (const std::exception&) {
    const ApiError error = current_error();
    answer = {error.status, error_body(error)};
    if (error.status == 401) answer.headers.emplace_back("WWW-Authenticate", "Bearer");
    if (error.status == 429) answer.headers.emplace_back("Retry-After", "1");
  }
  if (call.path.starts_with("/v1/")) generator_.count_answer(answer.status);
  return answer;
}

void Routes::check_key(const HttpCall& call) const {
  constexpr std::string_view kScheme = "bearer ";
  const std::string_view header = call.authorization;
  if (api_key_.empty() || (lower_case(header.substr(0, kScheme.size())) == kScheme &&
                           is_same_secret(header.substr(kScheme.size()), api_key_)))
    return;
  throw ApiError(401, "the API key is missing or wrong. Send it as \"Authorization: Bearer KEY\".",
                 "invalid_api_key");
}

HttpAnswer Routes::route(const HttpCall& call) {
  if (call.fault == 413)
    throw ApiError(413, fmt::format("the body is larger than {}.", format_bytes(kLargestBody)),
                   "body_too_large");
  if (call.fault != 0) throw ApiError(call.fault, "the HTTP request is malformed, too long or incomplete.");
  const std::string& path = call.path;
  const auto is_route = [&](std::string_view method, bool matches) {
    if (matches && method != (call.method == "HEAD" ? "GET" : call.method))
      throw ApiError(405, fmt::format("{} takes {}.", path, method), "method_not_allowed");
    return matches;
  };
  if (is_route("GET", path == "/health")) {
    if (generator_.is_stopping()) throw shutting_down();
    return {200, R"({"status":"ok"})"};
  }
  check_key(call);
  if (is_route("POST", path == "/v1/chat/completions")) return complete(call, true);
  if (is_route("POST", path == "/v1/completions")) return complete(call, false);
  if (is_route("GET", path == "/metrics"))
    return {200, generator_.metrics(), "text/plain; version=0.0.4; charset=utf-8"};
  if (is_route("GET", path == "/v1/models")) return {200, models_body(catalog_, started_)};
  if (constexpr std::string_view kOne = "/v1/models/"; is_route("GET", path.starts_with(kOne)))
    return {200, model_body(catalog_, catalog_.adapter_named(path.substr(kOne.size())), started_)};
  throw ApiError(404,
                 fmt::format("there is no {}. This server has /v1/chat/completions, /v1/completions, "
                             "/v1/models, /health and /metrics.",
                             path),
                 "unknown_url");
}

HttpAnswer Routes::complete(const HttpCall& call, bool chat) {
  const uint64_t number = completions_++;
  Completion completion = read_completion(call.body, chat, catalog_, random_bits(seed_, number));
  const Tokenizer& tokenizer = *completion.requests.front().model->text.tokenizer;
  Reply reply(std::move(completion), tokenizer, random_bits(seed_, number, started_));
  const auto exchange = std::make_shared<Exchange>(generator_, std::move(reply), call.is_gone);
  // A stream too waits here for its first token, so that a failure up to then has its own status.
  const std::vector<Event> events = exchange->handle.take(exchange->is_gone);
  if (!exchange->reply.completion().stream) return {200, exchange->reply.whole(events)};
  return {
      200, exchange->reply.chunks(events), "text/event-stream", {{"Cache-Control", "no-cache"}}, [exchange] {
        return exchange->next_piece();
      }};
}

}  // namespace lathe::server
