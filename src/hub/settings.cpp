#include "hub/settings.h"

#include <pwd.h>
#include <unistd.h>

#include <cstdlib>

#include "core/ascii.h"

namespace lathe {
namespace {

// The first of these variables that is not empty.
std::string variable(std::initializer_list<const char*> names) {
  for (const char* name : names) {
    if (const char* value = std::getenv(name); value && *value) return value;
  }
  return "";
}

bool flag(std::initializer_list<const char*> names) {
  return is_one_of(lower_case(trimmed(variable(names))), {"1", "on", "yes", "true"});
}

Path home_folder() {
  if (std::string home = variable({"HOME"}); !home.empty()) return home;
  const passwd* user = ::getpwuid(::getuid());
  return user ? user->pw_dir : ".";
}

Path path_variable(std::initializer_list<const char*> names, const Path& fallback) {
  const std::string value = variable(names);
  if (value == "~" || value.starts_with("~/")) return home_folder().string() + value.substr(1);
  return value.empty() ? fallback : Path(value);
}

double timeout(const char* name) {
  constexpr double kDefault = 10;
  constexpr double kLongest = 86400;  // libcurl refuses more than 2^31 milliseconds
  const double seconds = parse_number<double>(trimmed(variable({name}))).value_or(0);
  return seconds > 0 ? std::min(seconds, kLongest) : kDefault;
}

std::string read_token(const Path& hub_home) {
  if (flag({"HF_HUB_DISABLE_IMPLICIT_TOKEN"})) return "";
  std::string token = variable({"HF_TOKEN", "HUGGING_FACE_HUB_TOKEN"});
  const Path file = path_variable({"HF_TOKEN_PATH"}, hub_home / "token");
  if (token.empty() && ::access(file.c_str(), R_OK) == 0) token = without_bom(read_file(file));
  // A line break would end the header that carries it.
  std::erase_if(token, [](unsigned char c) { return c <= ' '; });
  return token;
}

}  // namespace

HubSettings HubSettings::from_environment() {
  const Path hub_home =
      path_variable({"HF_HOME"}, path_variable({"XDG_CACHE_HOME"}, home_folder() / ".cache") / "huggingface");
  HubSettings settings{
      .cache = path_variable({"HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE"}, hub_home / "hub"),
      .endpoint = variable({"HF_ENDPOINT"}),
      .token = read_token(hub_home),
      .ca_file = variable({"SSL_CERT_FILE", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE"}),
      .ca_folder = variable({"SSL_CERT_DIR"}),
      .metadata_timeout = timeout("HF_HUB_ETAG_TIMEOUT"),
      .download_timeout = timeout("HF_HUB_DOWNLOAD_TIMEOUT"),
      .offline = flag({"HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE"}),
      .symlinks = !flag({"HF_HUB_DISABLE_SYMLINKS"}),
      .progress = !flag({"HF_HUB_DISABLE_PROGRESS_BARS"}),
  };
  while (settings.endpoint.ends_with('/')) settings.endpoint.pop_back();
  if (settings.endpoint.empty()) settings.endpoint = "https://huggingface.co";
  if (settings.endpoint.find("://") == std::string::npos) settings.endpoint.insert(0, "https://");
  return settings;
}

}  // namespace lathe
