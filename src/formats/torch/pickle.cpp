#include "formats/torch/pickle.h"

#include <algorithm>
#include <map>

#include "core/error.h"
#include "core/little_endian.h"

namespace lathe {
namespace {

using Kind = Pickled::Kind;

constexpr const char* kSaveTensorsAlone =
    "Save the tensors alone, with torch.save(model.state_dict(), path).";

[[noreturn]] void fail_pickle(std::string_view cause) {
  fail_input("is damaged: its pickle {}. Download or copy it again.", cause);
}

// The format is a stack machine, so one loop reads any nesting.
class PickleMachine {
 public:
  PickleMachine(std::string_view bytes, const std::set<std::string>& globals)
      : bytes_(bytes), globals_(globals) {}

  Pickle run() {
    for (int64_t count = 0; count < kMaxPickleOperations; ++count) {
      const auto code = number<uint8_t>();
      if (code == '.') return {std::move(objects_), pop(), at_};
      if (!push_scalar(code) && !build_container(code) && !keep_books(code) && !refer(code)) {
        fail_input(
            "has the pickle opcode {:#04x} at byte {}, which tensors and plain containers do not need. {}",
            code, at_ - 1, kSaveTensorsAlone);
      }
    }
    fail_input("has a pickle of more than {} operations, the limit. {}", kMaxPickleOperations,
               kSaveTensorsAlone);
  }

 private:
  bool push_scalar(uint8_t code) {
    switch (code) {
      case 'N':                                                          // NONE
      case 0x88:                                                         // NEWTRUE
      case 0x89: push({}); break;                                        // NEWFALSE
      case 'G': push_other(sizeof(double)); break;                       // BINFLOAT
      case 'C': push_other(number<uint8_t>()); break;                    // SHORT_BINBYTES
      case 'B': push_other(number<uint32_t>()); break;                   // BINBYTES
      case 'J': push({Kind::integer, number<int32_t>()}); break;         // BININT
      case 'K': push({Kind::integer, number<uint8_t>()}); break;         // BININT1
      case 'M': push({Kind::integer, number<uint16_t>()}); break;        // BININT2
      case 0x8a: push_long(take(number<uint8_t>())); break;              // LONG1
      case 'U':                                                          // SHORT_BINSTRING
      case 0x8c: push({Kind::text, 0, take(number<uint8_t>())}); break;  // SHORT_BINUNICODE
      case 'T':                                                          // BINSTRING
      case 'X': push({Kind::text, 0, take(number<uint32_t>())}); break;  // BINUNICODE
      default: return false;
    }
    return true;
  }

  bool build_container(uint8_t code) {
    switch (code) {
      case ')':                                                                     // EMPTY_TUPLE
      case ']':                                                                     // EMPTY_LIST
      case 0x8f: push({Kind::sequence}); break;                                     // EMPTY_SET
      case '}': push({Kind::dictionary}); break;                                    // EMPTY_DICT
      case 0x85:                                                                    // TUPLE1
      case 0x86:                                                                    // TUPLE2
      case 0x87: push({.kind = Kind::sequence, .items = pop(code - 0x84)}); break;  // TUPLE3
      case 't':                                                                     // TUPLE
      case 0x91: push({.kind = Kind::sequence, .items = pop_to_mark()}); break;     // FROZENSET
      case 'a': extend(Kind::sequence, pop(1)); break;                              // APPEND
      case 'e':                                                                     // APPENDS
      case 0x90: extend(Kind::sequence, pop_to_mark()); break;                      // ADDITEMS
      case 's': extend(Kind::dictionary, pop(2)); break;                            // SETITEM
      case 'u': extend(Kind::dictionary, pop_to_mark()); break;                     // SETITEMS
      default: return false;
    }
    return true;
  }

  bool keep_books(uint8_t code) {
    switch (code) {
      case 0x80: take(1); break;                         // PROTO
      case 0x95: take(8); break;                         // FRAME
      case '(': marks_.push_back(stack_.size()); break;  // MARK
      case 'q': remember(number<uint8_t>()); break;      // BINPUT
      case 'r': remember(number<uint32_t>()); break;     // LONG_BINPUT
      case 0x94: remember(memo_.size()); break;          // MEMOIZE
      case 'h': recall(number<uint8_t>()); break;        // BINGET
      case 'j': recall(number<uint32_t>()); break;       // LONG_BINGET
      case 'b': pop(); break;  // BUILD: attributes, such as a state dict's _metadata
      default: return false;
    }
    return true;
  }

  bool refer(uint8_t code) {
    switch (code) {
      case 'c': {  // GLOBAL
        const std::string_view module = line();
        push_global(module, line());
        break;
      }
      case 0x93: {  // STACK_GLOBAL
        const std::vector<int32_t> names = pop(2);
        push_global(checked(names[0], Kind::text).text, checked(names[1], Kind::text).text);
        break;
      }
      case 'R': push_call(pop(2)); break;                                  // REDUCE
      case 'Q': push({.kind = Kind::persistent, .items = pop(1)}); break;  // BINPERSID
      default: return false;
    }
    return true;
  }

  std::string_view take(size_t count) {
    if (count > bytes_.size() - at_) fail_pickle("ends early");
    at_ += count;
    return bytes_.substr(at_ - count, count);
  }

  template <class Number>
  Number number() {
    return number_at<Number>(take(sizeof(Number)).data());
  }

  std::string_view line() {
    const std::string_view text = take(bytes_.substr(at_).find('\n'));
    take(1);
    return text;
  }

  void push(Pickled object) {
    stack_.push_back(static_cast<int32_t>(objects_.size()));
    objects_.push_back(std::move(object));
  }

  void push_other(size_t size) {
    take(size);
    push({});
  }

  void push_long(std::string_view digits) {
    if (digits.size() > sizeof(int64_t)) return push({});
    std::string extended(digits);
    extended.resize(sizeof(int64_t), !digits.empty() && (digits.back() & 0x80) != 0 ? '\xff' : '\0');
    push({Kind::integer, number_at<int64_t>(extended.data())});
  }

  void push_global(std::string_view module, std::string_view name) {
    constexpr size_t kLongest = 80;
    std::string whole = fmt::format("{}.{}", module.substr(0, kLongest), name.substr(0, kLongest));
    if (const auto known = globals_.find(whole); known != globals_.end())
      return push({Kind::global, 0, *known});
    std::replace_if(
        whole.begin(), whole.end(), [](unsigned char c) { return c < ' ' || c > '~'; }, '?');
    fail_input("holds the Python object {}, and only tensors and plain containers are read. {}", whole,
               kSaveTensorsAlone);
  }

  void push_call(const std::vector<int32_t>& operands) {
    const std::string_view function = checked(operands[0], Kind::global).text;
    const bool has_arguments = !checked(operands[1], Kind::sequence).items.empty();
    // Its items follow, as a dictionary's do.
    if (function == "collections.OrderedDict" && !has_arguments) return push({Kind::dictionary});
    push({Kind::call, 0, function, {operands[1]}});
  }

  int32_t top() const {
    if (stack_.empty()) fail_pickle("takes more objects than it has made");
    return stack_.back();
  }

  int32_t pop() { return pop(1).front(); }

  std::vector<int32_t> pop(size_t count) {
    if (count + (marks_.empty() ? 0 : marks_.back()) > stack_.size())
      fail_pickle("takes more objects than it has made");
    std::vector<int32_t> popped(stack_.end() - static_cast<ptrdiff_t>(count), stack_.end());
    stack_.resize(stack_.size() - count);
    return popped;
  }

  std::vector<int32_t> pop_to_mark() {
    if (marks_.empty()) fail_pickle("closes a container that is not open");
    const size_t count = stack_.size() - marks_.back();
    marks_.pop_back();
    return pop(count);
  }

  Pickled& checked(int32_t place, Kind kind) {
    if (objects_[place].kind != kind) fail_pickle("applies an operation to the wrong kind of object");
    return objects_[place];
  }

  void extend(Kind kind, const std::vector<int32_t>& added) {
    if (kind == Kind::dictionary && added.size() % 2 != 0) fail_pickle("has a key without a value");
    std::vector<int32_t>& items = checked(top(), kind).items;
    items.insert(items.end(), added.begin(), added.end());
  }

  void remember(size_t slot) { memo_[slot] = top(); }

  void recall(size_t slot) {
    const auto found = memo_.find(slot);
    if (found == memo_.end()) fail_pickle("refers to an object that it has not made");
    stack_.push_back(found->second);
  }

  std::string_view bytes_;
  const std::set<std::string>& globals_;
  size_t at_ = 0;
  std::vector<Pickled> objects_;
  std::vector<int32_t> stack_;
  std::vector<size_t> marks_;  // heights of the stack, none above the present one
  std::map<size_t, int32_t> memo_;
};

}  // namespace

const Pickled& Pickle::item(const Pickled& object, size_t index, Kind kind) const {
  if (index >= object.items.size() || objects[object.items[index]].kind != kind)
    fail_pickle("describes a tensor wrongly");
  return objects[object.items[index]];
}

Pickle read_pickle(std::string_view bytes, const std::set<std::string>& globals) {
  return PickleMachine(bytes, globals).run();
}

}  // namespace lathe
