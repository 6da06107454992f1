#include "server/http.h"

#include "core/error.h"
#include "core/os/shared_library.h"

namespace lathe::server {

std::unique_ptr<Listener> make_listener() {
  const SharedLibrary module({"liblathe_http.so"}, SharedLibrary::Binding::now);
  if (!module.is_loaded()) {
    fail("serving needs libmicrohttpd, and the build's lib/liblathe_http.so beside the program ({}).",
         module.failure());
  }
  return std::unique_ptr<Listener>(module.require<decltype(lathe_new_listener)>("lathe_new_listener")());
}

}  // namespace lathe::server
