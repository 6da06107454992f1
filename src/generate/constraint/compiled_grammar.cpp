#include "generate/constraint/compiled_grammar.h"

#include <algorithm>
#include <chrono>
#include <condition_variable>
#include <list>
#include <mutex>

#include "chat/output/tool_use.h"
#include "core/error.h"

namespace lathe::grammar {

// What the grammars for one tokenizer share. The first of them fills it in.
struct Vocabulary {
  void prepare() {
    const std::scoped_lock lock(mutex);
    if (compiler) return;
    std::vector<std::string> tokens(size);
    ordinary = losing_space = TokenSet((size + 31) / 32);
    for (TokenId id = 0; id < size; ++id) {
      tokens[id] = tokenizer->token_bytes(id, false);
      if (tokens[id].find(kTerminator) != std::string::npos) with_terminator.push_back(id);
      set_token(ordinary, id, !tokens[id].empty() && !tokenizer->is_special(id));
      set_token(losing_space, id,
                tokens[id].starts_with(' ') && tokenizer->token_bytes(id, true) != tokens[id]);
    }
    if (std::all_of(losing_space.begin(), losing_space.end(), std::logical_not{})) losing_space.clear();
    compiler = make_compiler(tokens);
  }

  std::shared_ptr<const Tokenizer> tokenizer;
  int64_t size = 0;
  std::mutex mutex;
  std::unique_ptr<Compiler> compiler;
  TokenSet ordinary, losing_space;
  std::vector<TokenId> with_terminator;
};

namespace {

constexpr size_t kRememberedGrammars = 64;

std::shared_ptr<const CompiledGrammar> build_grammar(const ConstraintOptions& options,
                                                     const OutputFormat& format,
                                                     const std::shared_ptr<Vocabulary>& vocabulary,
                                                     AnswerStart start) {
  vocabulary->prepare();
  CompiledGrammar grammar{vocabulary, nullptr, vocabulary->ordinary};
  if (start.is_turn) grammar.losing_space = vocabulary->losing_space;
  start.has_space = !grammar.losing_space.empty();
  const std::string ebnf = write_answer_grammar(options, format, start);
  const bool has_tools = options.tools && options.tools->choice != ToolChoice::none;
  if (has_tools || start.thought != Thought::none) {
    for (const TokenId marker : format.markers(*vocabulary->tokenizer, has_tools))
      set_token(grammar.usable, marker, marker < vocabulary->size);
  }
  grammar.has_terminator = options.regex.has_value();
  if (grammar.has_terminator) {
    for (const TokenId token : vocabulary->with_terminator) set_token(grammar.usable, token, false);
  }
  grammar.start = vocabulary->compiler->compile(ebnf);
  return std::make_shared<const CompiledGrammar>(std::move(grammar));
}

// Lets only a few threads compile at a time, so that many new schemas do not take the cores from decoding.
class CompilingTurn {
 public:
  CompilingTurn() {
    std::unique_lock lock(mutex_);
    has_room_.wait(lock, [] { return compiling_ < kMaxCompiling; });
    ++compiling_;
  }
  CompilingTurn(const CompilingTurn&) = delete;
  CompilingTurn& operator=(const CompilingTurn&) = delete;
  ~CompilingTurn() {
    const std::scoped_lock lock(mutex_);
    --compiling_;
    has_room_.notify_one();
  }

 private:
  static constexpr int kMaxCompiling = 2;  // so that one slow grammar holds up no other

  static inline std::mutex mutex_;
  static inline std::condition_variable has_room_;
  static inline int compiling_ = 0;
};

struct RememberedGrammar {
  ConstraintOptions options;
  std::shared_ptr<const OutputFormat> format;
  std::shared_ptr<Vocabulary> vocabulary;
  AnswerStart start;
  PendingGrammar grammar;
};

bool are_same(const ConstraintOptions& a, const ConstraintOptions& b) {
  const bool same_tools = a.tools && b.tools ? a.tools->identity == b.tools->identity : a.tools == b.tools;
  return a.json_schema == b.json_schema && a.json_object == b.json_object && a.regex == b.regex &&
         a.choices == b.choices && same_tools;
}

bool is_compiled(const RememberedGrammar& entry) {
  return entry.grammar.wait_for(std::chrono::seconds(0)) == std::future_status::ready;
}

}  // namespace

PendingGrammar compile_grammar(const ConstraintOptions& options, const TextFormat& text,
                               int64_t vocabulary_size, AnswerStart start) {
  const std::shared_ptr<const OutputFormat> format = OutputFormat::of(text);
  static std::mutex mutex;
  static std::list<RememberedGrammar> recent;  // the latest first
  const std::scoped_lock lock(mutex);
  const int64_t size = std::min(vocabulary_size, text.tokenizer->size());
  std::shared_ptr<Vocabulary> vocabulary;
  for (auto entry = recent.begin(); entry != recent.end(); ++entry) {
    if (entry->vocabulary->tokenizer != text.tokenizer || entry->vocabulary->size != size) continue;
    vocabulary = entry->vocabulary;
    if (entry->format == format && entry->start == start && are_same(entry->options, options)) {
      recent.splice(recent.begin(), recent, entry);
      return entry->grammar;
    }
  }
  if (!vocabulary) {
    vocabulary = std::make_shared<Vocabulary>();
    vocabulary->tokenizer = text.tokenizer;
    vocabulary->size = size;
  }
  // Dropping one that is still being compiled would wait for it.
  while (recent.size() >= kRememberedGrammars && is_compiled(recent.back())) recent.pop_back();
  PendingGrammar grammar = std::async(std::launch::async, [=] {
    const CompilingTurn turn;
    return build_grammar(options, *format, vocabulary, start);
  });
  recent.push_front({options, format, vocabulary, start, grammar});
  return grammar;
}

}  // namespace lathe::grammar
