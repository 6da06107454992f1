#include "server/routes.h"

#include <utility>

#include "core/random.h"
#include "server/replies/bodies.h"
#include "server/replies/reply.h"
#include "server/tokenize.h"

namespace lathe::server {
namespace {

ApiError unread_body(int fault) {
  switch (fault) {
    case 413:
      return {fault, fmt::format("the body is larger than {}.", format_bytes(kLargestBody)),
              "body_too_large"};
    case 415: return {fault, "the body's Content-Encoding is not supported. Use gzip, deflate, br or none."};
    case 429: return {fault, "too many large bodies are arriving at once. Try again shortly.", "queue_full"};
    default: return {fault, "the body is not what its Content-Encoding says."};
  }
}

// A completion under way.
class RunningCall {
 public:
  RunningCall(SharedGenerator& generator, std::unique_ptr<Reply> reply, const HttpCall& call,
              std::shared_ptr<LogLine> log)
      : log_(std::move(log)),
        reply_(std::move(reply)),
        handle_(generator, reply_->completion().requests, reply_->completion().stream),
        is_gone_(call.is_gone) {}
  RunningCall(const RunningCall&) = delete;
  RunningCall& operator=(const RunningCall&) = delete;

  ~RunningCall() {
    const Usage& used = reply_->usage();
    log_->detail = fmt::format("id={} model={} prompt={} cached={} completion={}", reply_->name(),
                               reply_->completion().model, used.prompt, used.cached, used.sampled);
    if (is_streaming_) log_->status = kClientClosed;
  }

  // A stream too waits here for its first token, so that a refused grammar or a failure has its own status.
  std::string first_piece() {
    const std::vector<Event> events = handle_.take(is_gone_);
    is_streaming_ = reply_->completion().stream;
    return is_streaming_ ? reply_->chunks(events) : reply_->whole(events);
  }

  // The status has been sent by now, so a failure becomes an event.
  std::optional<std::string> next_piece() {
    if (!is_streaming_) return {};
    try {
      const std::vector<Event> events = handle_.take(is_gone_);
      is_streaming_ = !events.empty();
      return is_streaming_ ? reply_->chunks(events) : reply_->closing();
    } catch (const std::exception&) {
      const ApiError error = as_api_error(std::current_exception());
      is_streaming_ = false;
      log_->status = error.status;
      return reply_->failure(error);
    }
  }

 private:
  std::shared_ptr<LogLine> log_;
  std::unique_ptr<Reply> reply_;
  SharedGenerator::RequestHandle handle_;
  std::function<bool()> is_gone_;
  bool is_streaming_ = false;
};

}  // namespace

HttpAnswer Routes::answer(const HttpCall& call) {
  // Probes would drown the rest.
  const auto log =
      std::make_shared<LogLine>(call, logs_ && call.path != "/health" && call.path != "/metrics");
  HttpAnswer answer;
  try {
    answer = route(call, log);
  } catch (const std::exception&) {
    const ApiError error = as_api_error(std::current_exception());
    answer = {error.status, error_body(error)};
    if (error.status == 401) answer.headers.emplace_back("WWW-Authenticate", "Bearer");
    if (error.status == 429) answer.headers.emplace_back("Retry-After", "1");
    if (!error.code.empty()) log->detail += (log->detail.empty() ? "error=" : " error=") + error.code;
  }
  access_.add_cors_headers(call, answer);
  log->status = answer.status;
  if (call.path.starts_with("/v1/")) generator_.count_answer(answer.status);
  return answer;
}

HttpAnswer Routes::route(const HttpCall& call, const std::shared_ptr<LogLine>& log) {
  if (is_preflight(call)) return access_.preflight(call);
  access_.check_origin(call);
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
  access_.check_key(call);
  if (call.fault != 0) throw unread_body(call.fault);
  if (is_route("POST", path == "/v1/chat/completions")) return complete(call, Api::chat, log);
  if (is_route("POST", path == "/v1/completions")) return complete(call, Api::text, log);
  if (is_route("POST", path == "/v1/responses")) return complete(call, Api::responses, log);
  if (is_route("POST", path == "/tokenize" || path == "/detokenize")) {
    const auto turn = turn_to_read(call);
    return {200, (path == "/tokenize" ? answer_tokenize : answer_detokenize)(call.body, catalog_)};
  }
  if (is_route("GET", path == "/metrics"))
    return {200, generator_.metrics(), "text/plain; version=0.0.4; charset=utf-8"};
  if (is_route("GET", path == "/v1/models")) return {200, models_body(catalog_, started_)};
  if (constexpr std::string_view kOne = "/v1/models/"; is_route("GET", path.starts_with(kOne)))
    return {200, model_body(catalog_, catalog_.adapter_named(path.substr(kOne.size())), started_)};
  if (path.starts_with("/v1/responses/"))
    throw ApiError(404, "Lathe stores no responses. Keep the one that the call returned.", "unknown_url");
  throw ApiError(404,
                 fmt::format("there is no {}. This server has /v1/chat/completions, /v1/completions, "
                             "/v1/responses, /v1/models, /tokenize, /detokenize, /health and /metrics.",
                             path),
                 "unknown_url");
}

std::unique_lock<std::mutex> Routes::turn_to_read(const HttpCall& call) {
  constexpr size_t kLargeBody = 256 << 10;
  if (call.body.size() < kLargeBody) return {};
  std::unique_lock turn(large_body_);
  if (generator_.is_stopping()) throw shutting_down();
  return turn;
}

HttpAnswer Routes::complete(const HttpCall& call, Api api, const std::shared_ptr<LogLine>& log) {
  const uint64_t number = completions_++;
  Completion completion = [&] {
    const auto turn = turn_to_read(call);
    return read_completion(call.body, api, catalog_, random_bits(seed_, number));
  }();
  const bool stream = completion.stream;
  const auto make_reply = api == Api::responses ? make_response_reply : make_completion_reply;
  const auto running = std::make_shared<RunningCall>(
      generator_, make_reply(std::move(completion), random_bits(seed_, number, started_)), call, log);
  HttpAnswer answer{200, running->first_piece()};
  if (!stream) return answer;
  answer.type = "text/event-stream";
  answer.headers = {{"Cache-Control", "no-cache"}, {"X-Accel-Buffering", "no"}};  // nginx would buffer it
  answer.more = [running] { return running->next_piece(); };
  return answer;
}

}  // namespace lathe::server
