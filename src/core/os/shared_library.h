#pragma once

#include <string>
#include <vector>

namespace lathe {

// A library that is loaded when first needed, so that the program starts quickly, and starts without it. It
// is never unloaded.
class SharedLibrary {
 public:
  // When the library's own imports are resolved. `deep` is lazy, and prefers its own dependencies' symbols to
  // the program's. The sanitizers forbid that.
  enum class Binding { lazy, now, deep };

  // Loads the first of `files` that it can. A bare name is searched for as the system's loader would.
  explicit SharedLibrary(const std::vector<std::string>& files, Binding binding = Binding::lazy);

  bool is_loaded() const { return handle_ != nullptr; }
  // Why the first file did not load.
  const std::string& failure() const { return failure_; }

  // Null if the function is absent, or if nothing was loaded.
  template <class Function>
  Function* find(const char* name) const {
    return reinterpret_cast<Function*>(address_of(name));
  }

  // Throws InputError where find() gives null.
  template <class Function>
  Function* require(const char* name) const {
    Function* function = find<Function>(name);
    if (function == nullptr) fail_missing(name);
    return function;
  }

 private:
  void* address_of(const char* name) const;
  [[noreturn]] void fail_missing(const char* name) const;

  void* handle_ = nullptr;
  std::string file_, failure_;
};

}  // namespace lathe

// The function `name` of `library`, with the type that its header declares. It is looked up once.
#define LATHE_IMPORT(library, name)                                        \
  [] {                                                                     \
    static const auto function = (library).require<decltype(name)>(#name); \
    return function;                                                       \
  }()
