#include <algorithm>

#include "core/error.h"
#include "text/jinja/builtins/builtins.h"
#include "text/jinja/objects.h"
#include "text/jinja/print.h"
#include "text/jinja/steps.h"
#include "text/jinja/template.h"

namespace lathe::jinja {
namespace {

using Kind = Node::Kind;

// Nodes under evaluation at once, macros included; about a megabyte of stack.
constexpr int kMaxDepth = 1000;

struct Scope;
using ScopePointer = std::shared_ptr<Scope>;

struct Scope {
  ScopePointer parent;
  DictBuilder variables;
};

ScopePointer inner_scope(ScopePointer parent) { return std::make_shared<Scope>(Scope{std::move(parent)}); }

enum class Flow { normal, break_loop, continue_loop };

class Evaluator {
 public:
  explicit Evaluator(std::time_t now) : globals_(now) {}

  int line() const { return line_; }

  // The output of `body`.
  std::string capture(const Node& body, const ScopePointer& scope) {
    std::string outer = std::exchange(out_, {});
    run(body, scope);
    return std::exchange(out_, std::move(outer));
  }

 private:
  void enter(const Node& node) {
    line_ = node.line;
    spend(1);
    if (++depth_ > kMaxDepth) fail_input("macros call each other too deeply");
  }

  Flow run(const Node& node, const ScopePointer& scope) {
    enter(node);
    const Flow flow = run_statement(node, scope);
    --depth_;
    return flow;
  }

  Value evaluate(const Node& node, const ScopePointer& scope) {
    enter(node);
    Value value = evaluate_expression(node, scope);
    --depth_;
    return value;
  }

  // Evaluates a child, then points errors back at its parent.
  Value child(const Node& node, size_t index, const ScopePointer& scope) {
    Value value = evaluate(node.children[index], scope);
    line_ = node.line;
    return value;
  }

  Flow run_statement(const Node& node, const ScopePointer& scope) {
    switch (node.kind) {
      case Kind::body:
        for (const Node& statement : node.children) {
          if (const Flow flow = run(statement, scope); flow != Flow::normal) return flow;
        }
        break;
      case Kind::print: print(child(node, 0, scope)); break;
      case Kind::branch:
        for (size_t i = 0; i < node.children.size(); i += 2) {
          if (child(node, i, scope).is_true()) return run(node.children[i + 1], scope);
        }
        break;
      case Kind::loop: return run_loop(node, scope);
      case Kind::assignment: assign(node.children[0], child(node, 1, scope), scope); break;
      case Kind::macro: scope->variables.set(node.value, macro(node, scope)); break;
      default: return node.kind == Kind::break_loop ? Flow::break_loop : Flow::continue_loop;
    }
    return Flow::normal;
  }

  void print(const Value& value) {
    spend(value.deep_cost());
    value.is_string() ? append_text(out_, value.string()) : append_text(out_, to_text(value));
  }

  // What one pass of a loop sets is gone by the next.
  Flow run_loop(const Node& node, const ScopePointer& scope) {
    static const Value kLoopName = "loop";
    const ScopePointer pass = inner_scope(scope);
    const auto admits = [&](const Value& item) {
      const Node& condition = node.children[2];
      if (condition.kind == Kind::constant) return condition.value.is_true();
      const ScopePointer trial = inner_scope(scope);
      assign(node.children[0], item, trial);
      return evaluate(condition, trial).is_true();
    };
    const auto loop = std::make_shared<Loop>(charged(iterated(child(node, 1, scope))), admits);
    bool completed_a_pass = false;
    while (const auto item = loop->advance()) {
      pass->variables.clear();
      assign(node.children[0], *item, pass);
      pass->variables.set(kLoopName, Value(loop));
      const Flow flow = run(node.children[3], pass);
      if (flow == Flow::break_loop) break;
      completed_a_pass |= flow == Flow::normal;
    }
    loop->finish();
    return completed_a_pass ? Flow::normal : run(node.children[4], inner_scope(scope));
  }

  void assign(const Node& target, const Value& value, const ScopePointer& scope) {
    if (target.kind == Kind::variable) return scope->variables.set(target.value, value);
    if (target.kind == Kind::attribute) {
      const Value owner = child(target, 0, scope);
      auto* space = owner.kind() == Value::Kind::object ? dynamic_cast<Namespace*>(&owner.object()) : nullptr;
      if (space == nullptr) owner.fail_expected("a namespace to set an attribute of");
      return space->attributes.set(target.value, value);
    }
    const Value items = iterated(value);
    if (items.list().size() != target.children.size())
      fail_input("cannot unpack {} values into {} names", items.list().size(), target.children.size());
    for (size_t i = 0; i < target.children.size(); ++i) assign(target.children[i], items.list()[i], scope);
  }

  // The scope holds the macro, so the macro must not own the scope.
  Value macro(const Node& node, const ScopePointer& scope) {
    return Function::of([this, &node, home = std::weak_ptr(scope)](Arguments& arguments) -> Value {
      const ScopePointer local = inner_scope(home.lock());
      if (!local->parent) fail_input("macro '{}' is called outside its block", node.value.string());
      const size_t positional = arguments.positional.size();
      arguments.bind(node.value.string(), {node.names.begin(), node.names.end()});
      for (size_t i = 0; i < node.names.size(); ++i) {
        const bool given = i < positional || arguments[i].is_defined();
        local->variables.set(node.names[i], given ? arguments[i] : child(node, i, local));
      }
      return capture(node.children.back(), local);
    });
  }

  Value look_up(const Value& name, const Scope* scope) {
    for (; scope != nullptr; scope = scope->parent.get()) {
      if (const Value* found = scope->variables.find(name)) return *found;
    }
    return globals_.find(name);
  }

  // Charges steps for iterating over a value. Constructing a value is charged by its constructor.
  static Value charged(Value value) {
    spend(value.shallow_cost());
    return value;
  }

  List children(const Node& node, const ScopePointer& scope) {
    List values;
    values.reserve(node.children.size());
    for (size_t i = 0; i < node.children.size(); ++i) values.push_back(child(node, i, scope));
    return values;
  }

  Value evaluate_expression(const Node& node, const ScopePointer& scope) {
    switch (node.kind) {
      case Kind::constant: return node.value;
      case Kind::variable: return look_up(node.value, scope.get());
      case Kind::list: return Value(children(node, scope));
      case Kind::tuple: return Value(children(node, scope), Value::Flavor::tuple);
      case Kind::dict: return dict(children(node, scope));
      case Kind::attribute: return attribute(child(node, 0, scope), node.value);
      case Kind::subscript:
      case Kind::operation: return binary(node, scope);
      case Kind::slice: {
        const List parts = children(node, scope);
        return slice(charged(parts[0]), parts[1], parts[2], parts[3]);
      }
      case Kind::comparison: return compare(node, scope);
      case Kind::negation: return !child(node, 0, scope).is_true();
      case Kind::conjunction:
      case Kind::disjunction: {
        Value left = child(node, 0, scope);
        return left.is_true() == (node.kind == Kind::disjunction) ? left : child(node, 1, scope);
      }
      case Kind::choice: return child(node, child(node, 1, scope).is_true() ? 0 : 2, scope);
      case Kind::capture: return capture(node.children[0], inner_scope(scope));
      default: return call(node, scope);
    }
  }

  static Value dict(const List& keys_and_values) {
    DictBuilder dict;
    for (size_t i = 0; i < keys_and_values.size(); i += 2)
      dict.set(keys_and_values[i], keys_and_values[i + 1]);
    return dict.build();
  }

  Value binary(const Node& node, const ScopePointer& scope) {
    const Value left = child(node, 0, scope);
    const Value right = child(node, 1, scope);
    return node.kind == Kind::operation ? apply(node.operators[0], left, right) : subscript(left, right);
  }

  bool compare(const Node& node, const ScopePointer& scope) {
    Value left = child(node, 0, scope);
    for (size_t i = 0; i < node.operators.size(); ++i) {
      const Operator op = node.operators[i];
      Value right = child(node, i + 1, scope);
      if (!apply(op, left, right).is_true()) return false;
      left = std::move(right);
    }
    return true;
  }

  // A call, a filter or a test.
  Value call(const Node& node, const ScopePointer& scope) {
    const List values = children(node, scope);
    const Value& subject = values[0];
    auto value = values.end() - std::ssize(node.names);
    Arguments arguments{List(values.begin() + 1, value)};
    for (const std::string& name : node.names) {
      if (name == kSpread) {
        spend(value->shallow_cost());
        for (size_t i = 0; i < value->keys().size(); ++i)
          arguments.named.emplace_back(value->keys()[i].string(), value->values()[i]);
      } else {
        arguments.named.emplace_back(name, *value);
      }
      ++value;
    }
    if (node.kind == Kind::test) return test_named(node.value.string())(subject, std::move(arguments));
    if (node.kind == Kind::filter) return filter_named(node.value.string())(subject, std::move(arguments));
    return subject.object().call(arguments);
  }

  StepBudget budget_;
  Globals globals_;
  std::string out_;
  int line_ = 1;
  int depth_ = 0;
};

}  // namespace

std::string Template::render(DictBuilder variables, std::time_t now) const {
  Evaluator evaluator(now);
  try {
    return evaluator.capture(body_, std::make_shared<Scope>(Scope{nullptr, std::move(variables)}));
  } catch (const InputError& error) {
    fail_input("{}:{}: {}", file_, evaluator.line(), error.what());
  }
}

}  // namespace lathe::jinja
