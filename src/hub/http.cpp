#include "hub/http.h"

#include <curl/curl.h>

#include <cmath>
#include <exception>

#include "core/ascii.h"
#include "core/error.h"
#include "core/os/shared_library.h"

namespace lathe {
namespace {

// Linking libcurl and the thirty libraries behind it would add about 5 ms to every start of the program.
SharedLibrary load_curl() {
  SharedLibrary library(std::vector<std::string>{"libcurl.so.4", "libcurl-gnutls.so.4"});
  if (!library.is_loaded())
    fail("downloads need libcurl ({}). Install libcurl4, or set HF_HUB_OFFLINE=1.", library.failure());
  library.require<decltype(curl_global_init)>("curl_global_init")(CURL_GLOBAL_DEFAULT);
  return library;
}

const SharedLibrary& curl() {
  static const SharedLibrary library = load_curl();
  return library;
}

#define LATHE_CURL(name) LATHE_IMPORT(curl(), curl_##name)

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
  if (!handle_) handle_.reset(LATHE_CURL(easy_init)(), LATHE_CURL(easy_cleanup));
  if (!handle_) fail("libcurl could not start");
  CURL* handle = handle_.get();
  const auto set_option = LATHE_CURL(easy_setopt);
  const auto set = [&](CURLoption option, auto value) { set_option(handle, option, value); };

  std::unique_ptr<curl_slist, void (*)(curl_slist*)> headers(nullptr, LATHE_CURL(slist_free_all));
  for (const std::string& header : request.headers)
    headers.reset(LATHE_CURL(slist_append)(headers.release(), header.c_str()));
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

  const CURLcode code = LATHE_CURL(easy_perform)(handle);
  char* redirect = nullptr;
  LATHE_CURL(easy_getinfo)(handle, CURLINFO_REDIRECT_URL, &redirect);
  if (redirect) exchange.reply.redirect = redirect;
  if (code != CURLE_OK) exchange.reply.failure = LATHE_CURL(easy_strerror)(code);
  LATHE_CURL(easy_reset)(handle);
  if (exchange.thrown) std::rethrow_exception(exchange.thrown);
  return std::move(exchange.reply);
}

}  // namespace lathe
