#include "chat/training_texts.h"

#include <algorithm>

#include "core/error.h"

namespace lathe {
namespace {

using jinja::List;

// Rendering the whole chat so far for each answer takes quadratic time. Past this many answers in one text,
// the next ones are rendered with their neighbours only.
constexpr size_t kMostWholeRenderings = 16;

class TextWriter {
 public:
  TextWriter(const List& messages, const RenderChat& render, const AnswerFrame& frame,
             const std::string& file)
      : messages_(messages), render_(render), frame_(frame), file_(file) {}

  void write(const std::vector<size_t>& trained, const RenderedChatSink& sink) {
    // Prompts can shrink, but only as a new question drops the thoughts before it.
    bool is_past_cut = false;
    for (size_t next = 0; next < trained.size();) {
      const size_t index = trained[next++];
      if (is_past_cut && !follows_question(index)) continue;
      Answer answer = answer_at(index);
      if (!answer.prompt.starts_with(chat_.text)) {
        const size_t first = chat_.messages.front();
        is_past_cut = !sink(std::exchange(chat_, {}));
        if (is_past_cut && follows_question(first)) return;
        if (is_past_cut && !follows_question(index)) continue;
      }
      is_past_cut = false;
      chat_.text = std::move(answer.prompt);
      add(index, answer);
      if (chat_.answers.size() == kMostWholeRenderings) next += extend(std::span(trained).subspan(next));
    }
    if (chat_.answers.empty()) return;
    if (trained.back() + 1 == messages_.size()) {
      chat_.text += trailer_;
    } else if (std::string whole = render_(messages_, false); whole.starts_with(chat_.text)) {
      chat_.text = std::move(whole);
    }
    sink(chat_);
  }

 private:
  bool follows_question(size_t index) const {
    return index > 0 && messages_[index - 1].get("role") == "user";
  }

  List range(size_t begin, size_t end) const {
    return {messages_.begin() + static_cast<ptrdiff_t>(begin),
            messages_.begin() + static_cast<ptrdiff_t>(end)};
  }

  Answer answer_at(size_t index) const {
    try {
      return write_answer(range(0, index), messages_[index], render_, frame_);
    } catch (const InputError& error) {
      // The template's own faults name it already.
      if (std::string_view(error.what()).starts_with(file_)) throw;
      fail_input("{}: message {}, the assistant's: {}", file_, index + 1, error.what());
    }
  }

  void add(size_t index, const Answer& answer) {
    chat_.answers.push_back({chat_.text.size(), chat_.text.size() + answer.text.size()});
    chat_.messages.push_back(index);
    chat_.text += answer.text;
    chat_.gaps |= answer.gaps;
    trailer_ = answer.trailer;
  }

  // Renders the chat's opening, and the messages from the previous answer to this one. False if the template
  // does not append there.
  bool add_from_neighbours(const List& opening, const std::string& opening_prompt, size_t index) {
    List before = range(chat_.messages.back(), index);
    before.insert(before.begin(), opening.begin(), opening.end());
    const Answer answer = write_answer(before, messages_[index], render_, frame_);
    const std::string so_far = opening_prompt + chat_.text.substr(chat_.answers.back().begin);
    if (!answer.prompt.starts_with(so_far)) return false;
    chat_.text += std::string_view(answer.prompt).substr(so_far.size());
    add(index, answer);
    return true;
  }

  // Returns how many of the answers it added. They stand only if a rendering of the whole chat up to the last
  // of them gives the same text, which it does not if the template numbers its turns, say.
  size_t extend(std::span<const size_t> trained) {
    const auto is_answer = [](const jinja::Value& message) { return message.get("role") == "assistant"; };
    const List opening(messages_.begin(), std::find_if(messages_.begin(), messages_.end(), is_answer));
    const RenderedChat checked = chat_;
    const std::string trailer = trailer_;
    try {
      const std::string opening_prompt = opening.empty() ? "" : render_(opening, true);
      size_t added = 0;
      while (added < trained.size() && add_from_neighbours(opening, opening_prompt, trained[added])) ++added;
      if (added == 0) return 0;
      const Answer last = answer_at(trained[added - 1]);
      trailer_ = last.trailer;
      if (last.prompt + last.text == chat_.text) return added;
    } catch (const InputError&) {
      // A template may refuse part of a chat. If it refuses the whole too, that error is reported.
    }
    chat_ = checked;
    trailer_ = trailer;
    return 0;
  }

  const List& messages_;
  const RenderChat& render_;
  const AnswerFrame& frame_;
  const std::string& file_;
  RenderedChat chat_;  // its text ends with its last answer
  std::string trailer_;
};

}  // namespace

void write_training_texts(const List& messages, const std::vector<size_t>& trained, const RenderChat& render,
                          const AnswerFrame& frame, const std::string& file, const RenderedChatSink& sink) {
  TextWriter(messages, render, frame, file).write(trained, sink);
}

}  // namespace lathe
