#include "core/os/shared_library.h"

#include <dlfcn.h>

#include "core/error.h"

namespace lathe {

SharedLibrary::SharedLibrary(const std::vector<std::string>& files, Binding binding) {
  const int mode =
      (binding == Binding::now ? RTLD_NOW : RTLD_LAZY) | (binding == Binding::deep ? RTLD_DEEPBIND : 0);
  for (const std::string& file : files) {
    file_ = file;
    handle_ = ::dlopen(file.c_str(), RTLD_LOCAL | mode);
    if (handle_ != nullptr) return;
    if (failure_.empty()) failure_ = ::dlerror();
  }
}

void* SharedLibrary::address_of(const char* name) const { return handle_ ? ::dlsym(handle_, name) : nullptr; }

void SharedLibrary::fail_missing(const char* name) const {
  if (!is_loaded()) fail_input("{}. Install that library.", failure_);
  fail_input("{}: undefined symbol: {}. Install a newer version.", file_, name);
}

}  // namespace lathe
