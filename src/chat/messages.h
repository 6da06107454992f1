#pragma once

#include <functional>
#include <string>

#include "core/json_fwd.h"
#include "text/jinja/value.h"

// Messages as a template sees them.
namespace lathe {

using RenderChat = std::function<std::string(const jinja::List& messages, bool add_generation_prompt)>;

// Text that no template would write by itself. Where it shows in a rendering tells what a template does.
constexpr const char* kProbe = "Zq7probe";

jinja::Value to_value(const Json& json);
// As a template's tojson writes it.
std::string to_json_text(const Json& json);

// As transformers hands them to a template.
jinja::List prepare_messages(const Json& messages);

// Tries transformers' form of the messages first. If every form fails, it reports that first error.
std::string render_in_any_form(const RenderChat& render, const jinja::List& messages,
                               bool add_generation_prompt);

// The dict that holds a tool call's name and arguments: its "function", or the call itself.
jinja::Value function_of(const jinja::Value& call);
jinja::Value with_function(const jinja::Value& call, const jinja::Value& function);

// Empty for a message with none.
jinja::List tool_calls_of(const jinja::Value& message);

// Sets the reasoning under each name that templates read. An undefined `thought` removes it.
jinja::Value with_thought(const jinja::Value& message, const jinja::Value& thought);

}  // namespace lathe
