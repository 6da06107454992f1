#include <algorithm>
#include <charconv>
#include <optional>

#include "core/error.h"
#include "text/jinja/lexer.h"
#include "text/jinja/syntax.h"

namespace lathe::jinja {
namespace {

using Kind = Node::Kind;
using Words = std::initializer_list<std::string_view>;

// Parsing recurses for brackets and blocks; evaluating also does for a chain such as a + b + c.
constexpr int kMaxNesting = 100;
constexpr int kMaxHeight = 400;
// Real templates have up to 20 kB.
constexpr size_t kMaxSourceBytes = 1 << 20;

struct OperatorSymbol {
  std::string_view symbol;
  Operator op;
  int level;  // higher binds tighter
};

constexpr int kComparisonLevel = 0;
constexpr int kTightestLevel = 4;
constexpr OperatorSymbol kOperators[] = {
    {"==", Operator::equal, 0},        {"!=", Operator::not_equal, 0}, {"<", Operator::less, 0},
    {"<=", Operator::less_equal, 0},   {">", Operator::greater, 0},    {">=", Operator::greater_equal, 0},
    {"in", Operator::in, 0},           {"+", Operator::add, 1},        {"-", Operator::subtract, 1},
    {"~", Operator::concatenate, 2},   {"*", Operator::multiply, 3},   {"/", Operator::divide, 3},
    {"//", Operator::floor_divide, 3}, {"%", Operator::modulo, 3},     {"**", Operator::power, 4}};

class Parser {
 public:
  Parser(std::string_view source, const std::string& file) : tokens_(tokenize(source, file)), file_(file) {}

  Node run() { return body({}); }

 private:
  const Token& peek(size_t ahead = 0) const { return tokens_[std::min(at_ + ahead, tokens_.size() - 1)]; }
  const Token& next() { return tokens_[std::min(at_++, tokens_.size() - 1)]; }
  [[noreturn]] void fail_here(std::string_view cause) const {
    fail_input("{}:{}: {}", file_, peek().line, cause);
  }

  [[noreturn]] void fail_expected(std::string_view expected) const {
    const bool ended = peek().kind == Token::Kind::end;
    fail_here(fmt::format("expected {}, found {}", expected, ended ? "the end" : "'" + peek().text + "'"));
  }

  bool sees(std::string_view word, size_t ahead = 0) const {
    const Token& token = peek(ahead);
    return (token.kind == Token::Kind::name || token.kind == Token::Kind::symbol) && token.text == word;
  }
  bool sees_any(Words words, size_t ahead = 0) const {
    return std::any_of(words.begin(), words.end(), [&](std::string_view word) { return sees(word, ahead); });
  }
  bool accept(std::string_view word) { return sees(word) && (next(), true); }
  void expect(std::string_view word) {
    if (!accept(word)) fail_expected(fmt::format("'{}'", word));
  }
  const std::string& expect(Token::Kind kind, std::string_view description) {
    if (peek().kind != kind) fail_expected(description);
    return next().text;
  }
  const std::string& name() { return expect(Token::Kind::name, "a name"); }
  void end_tag() { expect(Token::Kind::tag_end, "the end of the tag"); }

  void adopt(Node& parent, Node child) const {
    parent.height = std::max(parent.height, child.height + 1);
    if (parent.height > kMaxHeight)
      fail_here(fmt::format("an expression chains more than {} steps", kMaxHeight));
    parent.children.push_back(std::move(child));
  }

  Node make(Kind kind, Value value = {}) const {
    return {.kind = kind,
            .line = tokens_[at_ > 0 ? std::min(at_, tokens_.size()) - 1 : 0].line,
            .value = std::move(value)};
  }
  Node wrap(Kind kind, Node child, Value value = {}) const {
    Node node = make(kind, std::move(value));
    adopt(node, std::move(child));
    return node;
  }

  template <class Parse>
  Node nested(const Parse& parse) {
    if (++nesting_ > kMaxNesting)
      fail_here(fmt::format("the template is nested more than {} deep", kMaxNesting));
    Node node = parse();
    --nesting_;
    return node;
  }

  // Calls `item` for each entry of a list that ends with `closing`, and allows a final comma.
  template <class Item>
  void comma_list(std::string_view closing, const Item& item) {
    while (!accept(closing)) {
      item();
      if (!sees(closing)) expect(",");
    }
  }

  // Statements, up to and including the opening of a tag that starts with one of `ends`.
  Node body(Words ends) {
    Node node = make(Kind::body);
    while (peek().kind != Token::Kind::end) {
      const Token& token = next();
      if (token.kind == Token::Kind::text) {
        adopt(node, wrap(Kind::print, make(Kind::constant, token.text)));
      } else if (token.kind == Token::Kind::print_begin) {
        adopt(node, wrap(Kind::print, tuple()));
        end_tag();
      } else if (sees_any(ends)) {
        return node;
      } else {
        adopt(node, nested([&] { return statement(); }));
        end_tag();
      }
    }
    if (ends.size() > 0)
      fail_input("{}:{}: the block is never closed with '{}'", file_, node.line, *ends.begin());
    return node;
  }

  Node block(Words ends) {
    accept(":");
    end_tag();
    return body(ends);
  }

  // A block that break and continue cannot leave.
  Node closed_block(std::string_view end) {
    const bool was_in_loop = std::exchange(in_loop_, false);
    Node node = block({end});
    in_loop_ = was_in_loop;
    next();
    return node;
  }

  Node statement() {
    if (accept("if")) return branch();
    if (accept("for")) return loop();
    if (accept("set")) return assignment();
    if (accept("macro")) return macro();
    if (accept("generation")) return wrap(Kind::print, wrap(Kind::capture, closed_block("endgeneration")));
    if (accept("filter")) return wrap(Kind::print, captured(filters(builtin(Kind::filter, {})), "endfilter"));
    if (!sees_any({"break", "continue"}))
      fail_here(fmt::format("the tag '{}' is misplaced or not supported", peek().text));
    if (!in_loop_) fail_here(fmt::format("'{}' is outside a loop", peek().text));
    return make(next().text == "break" ? Kind::break_loop : Kind::continue_loop);
  }

  Node branch() {
    Node node = make(Kind::branch);
    do {
      adopt(node, tuple());
      adopt(node, block({"endif", "elif", "else"}));
    } while (accept("elif"));
    if (accept("else")) {
      adopt(node, make(Kind::constant, true));
      adopt(node, block({"endif"}));
    }
    next();
    return node;
  }

  Node target() {
    const auto one = [&] {
      if (accept("(")) {
        Node inner = nested([&] { return target(); });
        expect(")");
        return inner;
      }
      Node variable = make(Kind::variable, name());
      return accept(".") ? wrap(Kind::attribute, std::move(variable), name()) : variable;
    };
    Node first = one();
    if (!sees(",")) return first;
    Node node = wrap(Kind::tuple, std::move(first));
    while (accept(",")) adopt(node, one());
    return node;
  }

  Node loop() {
    Node node = make(Kind::loop);
    adopt(node, target());
    expect("in");
    adopt(node, tuple(false));
    adopt(node, accept("if") ? expression() : make(Kind::constant, true));
    const bool was_in_loop = std::exchange(in_loop_, true);
    adopt(node, block({"endfor", "else"}));
    in_loop_ = was_in_loop;
    adopt(node, accept("else") ? block({"endfor"}) : make(Kind::body));
    next();
    return node;
  }

  Node assignment() {
    Node node = make(Kind::assignment);
    adopt(node, target());
    adopt(node, accept("=") ? tuple() : captured(filters({}), "endset"));
    return node;
  }

  // Makes the block that follows the subject of a chain of filters, which may be empty.
  Node captured(Node chain, std::string_view end) {
    Node capture = wrap(Kind::capture, closed_block(end));
    Node* link = &chain;
    for (; link->kind == Kind::filter; link = &link->children[0]) link->height += capture.height;
    *link = std::move(capture);
    return chain;
  }

  Node macro() {
    Node node = make(Kind::macro, name());
    expect("(");
    comma_list(")", [&] {
      node.names.push_back(name());
      adopt(node, accept("=") ? expression() : make(Kind::constant, Value::undefined(node.names.back())));
    });
    adopt(node, closed_block("endmacro"));
    return node;
  }

  Node tuple(bool with_choice = true) {
    const auto one = [&] { return with_choice ? expression() : disjunction(); };
    Node first = one();
    if (!sees(",")) return first;
    Node node = wrap(Kind::tuple, std::move(first));
    while (accept(",") && !sees(")") && peek().kind != Token::Kind::tag_end) adopt(node, one());
    return node;
  }

  Node expression() {
    return nested([&] {
      Node node = disjunction();
      while (accept("if")) {
        node = wrap(Kind::choice, std::move(node));
        adopt(node, disjunction());
        adopt(node, accept("else") ? expression() : Node());
      }
      return node;
    });
  }

  Node logical(std::string_view word, Kind kind, Node (Parser::*operand)()) {
    Node node = (this->*operand)();
    while (accept(word)) {
      node = wrap(kind, std::move(node));
      adopt(node, (this->*operand)());
    }
    return node;
  }

  Node disjunction() { return logical("or", Kind::disjunction, &Parser::conjunction); }
  Node conjunction() { return logical("and", Kind::conjunction, &Parser::negation); }
  Node negation() {
    return accept("not") ? wrap(Kind::negation, nested([&] { return negation(); }))
                         : operation(kComparisonLevel);
  }

  std::optional<Operator> accept_operator(int level) {
    if (level == kComparisonLevel && sees("in", 1) && accept("not")) return next(), Operator::not_in;
    for (const OperatorSymbol& entry : kOperators) {
      if (entry.level == level && accept(entry.symbol)) return entry.op;
    }
    return std::nullopt;
  }

  Node operation(int level) {
    if (level > kTightestLevel) return filters(signed_term());
    Node node = operation(level + 1);
    for (bool first = true; const auto op = accept_operator(level); first = false) {
      if (level != kComparisonLevel || first)
        node = wrap(level == kComparisonLevel ? Kind::comparison : Kind::operation, std::move(node));
      node.operators.push_back(*op);
      adopt(node, operation(level + 1));
    }
    return node;
  }

  Node signed_term() {
    if (!sees_any({"-", "+"})) return postfix(primary());
    const bool minus = next().text == "-";
    Node node = wrap(Kind::operation, make(Kind::constant, int64_t{0}));
    node.operators.push_back(minus ? Operator::subtract : Operator::add);
    adopt(node, nested([&] { return signed_term(); }));
    return node;
  }

  void arguments(Node& node) {
    comma_list(")", [&] {
      if (peek().kind == Token::Kind::name && sees("=", 1)) {
        node.names.push_back(name());
        next();
      } else if (accept(kSpread)) {
        node.names.emplace_back(kSpread);
      } else if (!node.names.empty()) {
        fail_expected("a named argument");
      }
      adopt(node, expression());
    });
  }

  Node builtin(Kind kind, Node subject) {
    Node node = wrap(kind, std::move(subject), name());
    // A test may take one argument without parentheses.
    const Token::Kind following = peek().kind;
    if (accept("(")) {
      arguments(node);
    } else if (kind == Kind::test && following != Token::Kind::tag_end &&
               !sees_any({"and", "or", "if", "else"}) &&
               (following != Token::Kind::symbol || sees_any({"[", "{"}))) {
      adopt(node, postfix(primary()));
    }
    return node;
  }

  Node filters(Node node) {
    while (sees_any({"|", "is"})) {
      const Kind kind = next().text == "|" ? Kind::filter : Kind::test;
      const bool negated = kind == Kind::test && accept("not");
      node = builtin(kind, std::move(node));
      if (negated) node = wrap(Kind::negation, std::move(node));
    }
    return node;
  }

  Node postfix(Node node) {
    while (true) {
      if (accept("(")) {
        node = wrap(Kind::call, std::move(node));
        arguments(node);
      } else if (accept("[")) {
        node = subscript(std::move(node));
      } else if (!accept(".")) {
        return node;
      } else if (peek().kind == Token::Kind::integer) {
        node = wrap(Kind::subscript, std::move(node));
        adopt(node, primary());
      } else {
        node = wrap(Kind::attribute, std::move(node), name());
      }
    }
  }

  Node subscript(Node subject) {
    Node node = wrap(Kind::subscript, std::move(subject));
    adopt(node, sees(":") ? Node() : expression());
    if (sees(":")) {
      node.kind = Kind::slice;
      for (int part = 0; part < 2; ++part)
        adopt(node, accept(":") && !sees_any({":", "]"}) ? expression() : Node());
    }
    expect("]");
    return node;
  }

  template <class Number>
  Node number() {
    const std::string& text = peek().text;
    Number value{};
    if (std::from_chars(text.data(), text.data() + text.size(), value).ec != std::errc())
      fail_here(fmt::format("the number {} is out of range", text));
    next();
    return make(Kind::constant, value);
  }

  Node primary() {
    if (peek().kind == Token::Kind::integer) return number<int64_t>();
    if (peek().kind == Token::Kind::real) return number<double>();
    if (peek().kind == Token::Kind::string) {
      std::string text;
      while (peek().kind == Token::Kind::string) text += next().text;
      return make(Kind::constant, std::move(text));
    }
    if (accept("true") || accept("True")) return make(Kind::constant, true);
    if (accept("false") || accept("False")) return make(Kind::constant, false);
    if (accept("none") || accept("None")) return make(Kind::constant, nullptr);
    if (peek().kind == Token::Kind::name) return make(Kind::variable, name());
    if (accept("(")) {
      Node node = sees(")") ? make(Kind::tuple) : tuple();
      expect(")");
      return node;
    }
    if (!sees_any({"[", "{"})) fail_expected("a value");
    const bool dict = next().text == "{";
    Node node = make(dict ? Kind::dict : Kind::list);
    comma_list(dict ? "}" : "]", [&] {
      adopt(node, expression());
      if (!dict) return;
      expect(":");
      adopt(node, expression());
    });
    return node;
  }

  std::vector<Token> tokens_;
  const std::string& file_;
  size_t at_ = 0;
  int nesting_ = 0;
  bool in_loop_ = false;
};

}  // namespace

Node parse(std::string_view source, const std::string& file) {
  if (source.size() > kMaxSourceBytes)
    fail_input("{}: the template is longer than {} MiB. Check the file.", file, kMaxSourceBytes >> 20);
  return Parser(source, file).run();
}

}  // namespace lathe::jinja
