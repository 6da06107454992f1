#include <utility>

#include "server/replies/bodies.h"
#include "server/replies/reply.h"

namespace lathe::server {
namespace {

// The answer is a list of items: reasoning, messages and calls. A stream tells of each as it opens, grows and
// closes, and ends with the whole.
class ResponseReply final : public Reply {
 public:
  ResponseReply(Completion given, uint64_t id) : Reply(std::move(given), id) {
    for (const char* type : {"created", "in_progress"}) emit(type, {{"response", response("in_progress")}});
  }

  std::string whole(std::span<const Event> events) override {
    chunks(events);
    return to_line(response(status_));
  }

  std::string chunks(std::span<const Event> events) override {
    for (const Event& event : events) {
      const ParsedOutput output = read(event);
      if (!output.reasoning.empty()) add_text(Text::reasoning, output.reasoning);
      if (!output.content.empty()) add_text(Text::message, output.content);
      for (const ToolCall& call : output.calls) add_call(call);
      if (event.finish == Finish::running) continue;
      status_ = event.finish == Finish::stop ? "completed" : "incomplete";
      if (items_.empty()) open_text(Text::message);
      close_text(status_);
    }
    return std::exchange(unsent_, {});
  }

  std::string closing() override {
    emit(status_, {{"response", response(status_)}});
    return std::exchange(unsent_, {});
  }

  std::string failure(const ApiError& error) override {
    Json event = error_object(error);
    event["error"] = error_object(error);  // which is where the openai package looks
    send("error", std::move(event));
    Json failed = response("failed");
    failed["error"] = {{"code", "server_error"}, {"message", error.what()}};
    emit("failed", {{"response", std::move(failed)}});
    return std::exchange(unsent_, {});
  }

 private:
  enum class Text : uint8_t { none, reasoning, message };

  Json response(const std::string& status) const {
    const Usage& used = usage();
    const Json counts = {
        {"input_tokens", used.prompt},
        {"input_tokens_details",
         {{"cached_tokens", used.cached}, {"cache_write_tokens", used.prompt - used.cached}}},
        {"output_tokens", used.sampled},
        {"output_tokens_details", {{"reasoning_tokens", used.reasoning}}},
        {"total_tokens", used.prompt + used.sampled}};
    Json json = {
        {"id", name()},
        {"object", "response"},
        {"created_at", created_},
        {"status", status},
        {"error", nullptr},
        {"incomplete_details", status == "incomplete" ? Json{{"reason", "max_output_tokens"}} : Json()},
        {"model", completion().model},
        {"output", items_},
        {"usage", status == "in_progress" ? Json() : counts}};
    json.update(completion().settings);
    return json;
  }

  void send(const std::string& type, Json event) {
    if (!completion().stream) return;
    event["type"] = type;
    event["sequence_number"] = events_++;
    unsent_ += fmt::format("event: {}\n{}", type, as_event(to_line(event)));
  }

  void emit(const std::string& type, Json event) { send("response." + type, std::move(event)); }

  void emit_item(const char* type) {
    emit(type, {{"output_index", items_.size() - 1}, {"item", items_.back()}});
  }

  // About something inside the last item.
  void emit_inside(const std::string& type, Json event) {
    event["item_id"] = items_.back()["id"];
    event["output_index"] = items_.size() - 1;
    if (open_ != Text::none) event["content_index"] = 0;
    emit(type, std::move(event));
  }

  std::string part_type() const { return open_ == Text::reasoning ? "reasoning_text" : "output_text"; }
  Json& part() { return items_.back()["content"][0]; }

  void emit_text(const char* stage, const char* key, const std::string& text) {
    Json event = {{key, text}};
    if (open_ == Text::message) event["logprobs"] = Json::array();
    emit_inside(part_type() + stage, std::move(event));
  }

  void open_text(Text kind) {
    close_text("completed");
    open_ = kind;
    const bool is_message = kind == Text::message;
    items_.push_back({{"id", (is_message ? "msg_" : "rs_") + new_id()},
                      {"type", is_message ? "message" : "reasoning"},
                      {"status", "in_progress"},
                      {"content", Json::array()}});
    items_.back()[is_message ? "role" : "summary"] = is_message ? Json("assistant") : Json::array();
    emit_item("output_item.added");
    part() = {{"type", part_type()}, {"text", ""}};
    if (is_message) part()["annotations"] = Json::array();
    emit_inside("content_part.added", {{"part", part()}});
  }

  void add_text(Text kind, const std::string& text) {
    if (open_ != kind) open_text(kind);
    part()["text"].get_ref<std::string&>() += text;
    emit_text(".delta", "delta", text);
  }

  void close_text(const std::string& status) {
    if (open_ == Text::none) return;
    emit_text(".done", "text", part()["text"].get<std::string>());
    emit_inside("content_part.done", {{"part", part()}});
    open_ = Text::none;
    close_item(status);
  }

  void close_item(const std::string& status) {
    items_.back()["status"] = status;
    emit_item("output_item.done");
  }

  void add_call(const ToolCall& call) {
    close_text("completed");
    const std::string id = new_id();
    items_.push_back({{"id", "fc_" + id},
                      {"type", "function_call"},
                      {"status", "in_progress"},
                      {"call_id", id},
                      {"name", call.name},
                      {"arguments", ""}});
    emit_item("output_item.added");
    items_.back()["arguments"] = call.arguments;
    emit_inside("function_call_arguments.delta", {{"delta", call.arguments}});
    emit_inside("function_call_arguments.done", {{"name", call.name}, {"arguments", call.arguments}});
    close_item("completed");
  }

  Json items_ = Json::array();
  Text open_ = Text::none;  // what the last item is, if more text may come
  std::string status_, unsent_;
  int64_t events_ = 0;
};

}  // namespace

std::unique_ptr<Reply> make_response_reply(Completion completion, uint64_t id) {
  return std::make_unique<ResponseReply>(std::move(completion), id);
}

}  // namespace lathe::server
