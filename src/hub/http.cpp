#include "hub/http.h"

#include <curl/curl.h>
#include <dlfcn.h>

#include <cmath>
#include <exception>

#include "core/ascii.h"
#include "core/error.h"

namespace lathe {
namespace {

// Linking libcurl and the thirty libraries behind it would add about 5 ms to every start of the program.
class Curl {
  static void* open() {
    for (const char* name : {"libcurl.so.4", "libcurl-gnutls.so.4"}) {
      if (void* library = ::dlopen(name, RTLD_LAZY | RTLD_LOCAL)) return library;
    }
    fail("downloads need libcurl ({}). Install libcurl4, or set HF_HUB_OFFLINE=1.", ::dlerror());
  }

  template <class Function>
  Function* find(const char* name) const {
    void* address = ::dlsym(library_, name);
    if (address == nullptr) fail("libcurl lacks {}. Install libcurl4.", name);
    return reinterpret_cast<Function*>(address);
  }

  void* library_ = open();

 public:
  Curl() { find<decltype(curl_global_init)>("curl_global_init")(CURL_GLOBAL_DEFAULT); }

  template <class Function>
  using Pointer = Function* const;
  Pointer<decltype(curl_easy_init)> init = find<decltype(curl_easy_init)>("curl_easy_init");
  Pointer<decltype(curl_easy_cleanup)> cleanup = find<decltype(curl_easy_cleanup)>("curl_easy_cleanup");
  Pointer<decltype(curl_easy_reset)> reset = find<decltype(curl_easy_reset)>("curl_easy_reset");
  Pointer<decltype(curl_easy_setopt)> set = find<decltype(curl_easy_setopt)>("curl_easy_setopt");
  Pointer<decltype(curl_easy_getinfo)> get = find<decltype(curl_easy_getinfo)>("curl_easy_getinfo");
  Pointer<decltype(curl_easy_perform)> perform = find<decltype(curl_easy_perform)>("curl_easy_perform");
  Pointer<decltype(curl_easy_strerror)> explain = find<decltype(curl_easy_strerror)>("curl_easy_strerror");
  Pointer<decltype(curl_slist_append)> append = find<decltype(curl_slist_append)>("curl_slist_append");
  Pointer<decltype(curl_slist_free_all)> free_list =
      find<decltype(curl_slist_free_all)>("curl_slist_free_all");
};

const Curl& curl() {
  static const Curl library;
  return library;
}

struct Exchange {
  const HttpRequest& request;
  HttpReply reply;
  std::exception_ptr thrown;  // exceptions must not pass through libcurl
};

size_t on_header(char* data, size_t /*one*/, size_t size, void* context) {
  HttpReply& reply = static_cast<Exchange*>(context)->reply;
  const std::string_view line(data, size);
  if (line.starts_with("HTTP/")) {
    // A proxy's own reply may have come first.
    reply = {.status = parse_number<int>(line.substr(line.find(' ') + 1, 3)).value_or(0)};
  } else if (const size_t colon = line.find(':'); colon != line.npos) {
    reply.headers[lower_case(line.substr(0, colon))] = trimmed(line.substr(colon + 1));
  }
  return size;
}

size_t on_body(char* data, size_t /*one*/, size_t size, void* context) {
  auto& exchange = *static_cast<Exchange*>(context);
  try {
    if (exchange.reply.status / 100 == 2) exchange.request.on_body(exchange.reply, {data, size});
    return size;
  } catch (...) {
    exchange.thrown = std::current_exception();
    return 0;
  }
}

}  // namespace

std::string HttpReply::header(const std::string& name) const {
  const auto found = headers.find(name);
  return found == headers.end() ? "" : found->second;
}

std::optional<int64_t> HttpReply::number(const std::string& name) const {
  const auto value = parse_number<int64_t>(header(name));
  return value >= 0 ? value : std::nullopt;
}

HttpReply HttpClient::send(const HttpRequest& request) {
  constexpr long kReceiveBuffer = 512 << 10;
  if (!handle_) handle_.reset(curl().init(), curl().cleanup);
  if (!handle_) fail("libcurl could not start");
  CURL* handle = handle_.get();
  const auto set = [&](CURLoption option, auto value) { curl().set(handle, option, value); };

  std::unique_ptr<curl_slist, void (*)(curl_slist*)> headers(nullptr, curl().free_list);
  for (const std::string& header : request.headers)
    headers.reset(curl().append(headers.release(), header.c_str()));
  Exchange exchange{request};
  const auto milliseconds = static_cast<long>(std::ceil(request.timeout * 1000));
  set(CURLOPT_URL, request.url.c_str());
  set(CURLOPT_HTTPHEADER, headers.get());
  set(CURLOPT_NOSIGNAL, 1L);
  set(CURLOPT_BUFFERSIZE, kReceiveBuffer);
  set(CURLOPT_HEADERFUNCTION, on_header);
  set(CURLOPT_HEADERDATA, &exchange);
  set(CURLOPT_CONNECTTIMEOUT_MS, milliseconds);
  if (!ca_file_.empty()) set(CURLOPT_CAINFO, ca_file_.c_str());
  if (!ca_folder_.empty()) set(CURLOPT_CAPATH, ca_folder_.c_str());
  if (request.on_body) {
    set(CURLOPT_WRITEFUNCTION, on_body);
    set(CURLOPT_WRITEDATA, &exchange);
    set(CURLOPT_LOW_SPEED_LIMIT, 1L);
    set(CURLOPT_LOW_SPEED_TIME, static_cast<long>(std::ceil(request.timeout)));
  } else {
    set(CURLOPT_NOBODY, 1L);
    set(CURLOPT_TIMEOUT_MS, milliseconds);
  }

  const CURLcode code = curl().perform(handle);
  char* redirect = nullptr;
  curl().get(handle, CURLINFO_REDIRECT_URL, &redirect);
  if (redirect) exchange.reply.redirect = redirect;
  if (code != CURLE_OK) exchange.reply.failure = curl().explain(code);
  curl().reset(handle);
  if (exchange.thrown) std::rethrow_exception(exchange.thrown);
  return std::move(exchange.reply);
}

}  // namespace lathe
