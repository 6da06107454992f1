#include "server/http.h"

#include <dlfcn.h>

#include "core/error.h"

namespace lathe::server {

std::unique_ptr<Listener> make_listener() {
  void* module = ::dlopen("liblathe_http.so", RTLD_NOW | RTLD_LOCAL);
  void* entry = module ? ::dlsym(module, "lathe_new_listener") : nullptr;
  if (entry == nullptr) {
    fail("serving needs cpp-httplib, and the build's lib/liblathe_http.so beside the program ({}).",
         ::dlerror());
  }
  return std::unique_ptr<Listener>(reinterpret_cast<decltype(&lathe_new_listener)>(entry)());
}

}  // namespace lathe::server
