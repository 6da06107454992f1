#include "core/ascii.h"
#include "core/error.h"
#include "generate/constraint/grammar/texts.h"

namespace lathe::grammar {

// Each admits the usual spellings, and nothing that a strict reader such as pydantic's would refuse.
std::optional<std::string> regex_of_format(std::string_view format) {
  std::string date =
      R"(([1-9]\d{3}-((0[1-9]|1[0-2])-(0[1-9]|1\d|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31)|)"
      R"(([1-9]\d(0[48]|[2468][048]|[13579][26])|([2468][048]|[13579][26])00)-02-29))";
  std::string clock = R"(([01]\d|2[0-3]):[0-5]\d)",
              time = clock + R"(:[0-5]\d(\.\d{1,6})?(Z|[+-])" + clock + ")";
  const std::string hours = R"(T(\d{1,4}H(\d{1,4}M(\d{1,4}S)?)?|\d{1,4}M(\d{1,4}S)?|\d{1,6}S))";
  const std::string octet = R"((25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d))", hex = "[0-9a-fA-F]",
                    group = hex + "{1,4}";
  std::string host = R"(([a-z0-9][a-z0-9-]{0,40}\.){1,4}[a-z]{2,12})",
              path = "/[A-Za-z0-9._~/?&=+,;:@!$()*-]*";
  if (format == "date") return date;
  if (format == "time") return time;
  if (format == "date-time") return date + "T" + time;
  if (format == "duration") return fmt::format(R"(P(\d{{1,3}}[WMY]|\d{{1,4}}D({0})?|{0}))", hours);
  if (format == "ipv4") return fmt::format(R"({0}\.{0}\.{0}\.{0})", octet);
  if (format == "ipv6") return fmt::format("({0}:){{7}}{0}|({0}(:{0}){{0,3}})?::({0}(:{0}){{0,2}})?", group);
  if (format == "hostname") return host;
  if (format == "email") return R"([A-Za-z0-9][A-Za-z0-9._+-]*@)" + host;
  if (format == "uri") return fmt::format("https?://{0}|https?://{0}{1}", host, path);
  if (!is_one_of(format, {"uuid", "uuid1", "uuid3", "uuid4", "uuid5"})) return std::nullopt;
  const bool has_version = format != "uuid";
  return fmt::format("{0}{{8}}-{0}{{4}}-{1}{0}{{3}}-{2}{0}{{3}}-{0}{{12}}", hex,
                     has_version ? std::string(format.substr(4)) : hex, has_version ? "[89abAB]" : hex);
}

}  // namespace lathe::grammar
