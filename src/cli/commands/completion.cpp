// Each shell's script only passes the typed words to `lathe completion --offer`, so none can go out of date.
// That prints a line of "WORD<tab>HELP" for each offer, or ends with kOfferFiles if a file's name is due.
#include <algorithm>
#include <iterator>
#include <sstream>

#include "cli/command.h"
#include "cli/flags/flag_list.h"
#include "core/error.h"

namespace lathe::cli {
namespace {

constexpr int kOfferFiles = 3;

constexpr const char* kBashScript = R"sh(_lathe() {
  local offers word
  if offers=$("${1/#\~/$HOME}" completion --offer "${COMP_WORDS[@]:1:COMP_CWORD}" 2>/dev/null); then
    COMPREPLY=()
    while read -r word _; do [[ -z $word ]] || COMPREPLY+=("$word"); done <<<"$offers"
  else
    compopt -o default
  fi
}
complete -F _lathe lathe
)sh";

constexpr const char* kZshScript = R"sh(#compdef lathe
_lathe() {
  local text
  local -a offers
  if text=$(${~words[1]} completion --offer "${(@)words[2,CURRENT]}" 2>/dev/null); then
    offers=(${(f)text})
    offers=(${offers/$'\t'/:})
    _describe lathe offers
  else
    compset -P 1 '--*='
    _files
  fi
}
if [[ $funcstack[1] == _lathe ]]; then _lathe "$@"; else compdef _lathe lathe; fi
)sh";

constexpr const char* kFishScript = R"sh(function __lathe_offer
    set -l words (commandline -opc)
    set -l current (commandline -ct)
    $words[1] completion --offer $words[2..-1] "$current" 2>/dev/null
end
complete -c lathe -n '__lathe_offer >/dev/null' -f -a '(__lathe_offer)'
)sh";

using Words = std::vector<std::string>;
// Words with their help, or nothing where a file's name is due.
using Offers = std::optional<std::vector<std::pair<std::string, std::string>>>;

Offers offers_of(const Words& words, const std::string& before = {}) {
  Offers offers(std::in_place);
  for (const std::string& word : words) offers->emplace_back(before + word, "");
  return offers;
}

Offers offer_values(const FlagList::Entry& flag, const std::string& before = {}) {
  if (flag.choices.empty() && flag.type != "N" && flag.type != "X") return {};
  return offers_of(flag.choices, before);
}

FlagList flags_of(const Command& command, Words arguments) {
  arguments.emplace_back(FlagList::kRequest);
  Invocation call(command.name, "", "", arguments,
                  command.joins_ranks || command.joins_to_split ? std::make_shared<Ranks>() : nullptr);
  try {
    command.run(call);
  } catch (const FlagList& list) {
    return list;
  }
  fail("{} did not list its flags.", command.name);
}

// `words` begin with the command's name, and end with the one at the cursor.
Offers offer_flags(const FlagList& flags, const Words& words) {
  const std::string &current = words.back(), &previous = words[words.size() - 2];
  if (const size_t equals = current.find('='); current.starts_with("--") && equals != std::string::npos) {
    const auto flag = flags.named.find(current.substr(0, equals));
    return flag == flags.named.end() ? Offers{} : offer_values(flag->second, flag->first + "=");
  }
  if (!current.starts_with('-')) {
    const auto flag = flags.named.find(previous);
    if (flag != flags.named.end() && !flag->second.type.empty()) return offer_values(flag->second);
    if (const auto& own = flags.positional;
        own && std::find_first_of(words.begin() + 1, words.end() - 1, own->choices.begin(),
                                  own->choices.end()) == words.end() - 1)
      return offer_values(*own);
    if (!current.empty()) return {};  // one more file of a list, perhaps
  }
  Offers offers(std::in_place);
  for (const auto& [name, flag] : flags.named) offers->emplace_back(name, flag.help);
  return offers;
}

Offers offers_after(const Words& words) {
  Offers names(std::in_place);
  for (const Command& command : commands()) {
    if (words.size() == 1 || (words.size() == 2 && words[0] == "help"))
      names->emplace_back(command.name, command.summary);
    if (words.size() == 1 || words[0] != command.name) continue;
    std::istringstream text(command.actions);
    const Words actions{std::istream_iterator<std::string>(text), {}};
    if (actions.empty()) return offer_flags(flags_of(command, {}), words);
    return words.size() == 2 ? offers_of(actions) : offer_flags(flags_of(command, {words[1]}), words);
  }
  if (words.size() == 1 && words[0].starts_with('-')) return offers_of({"--help", "--version"});
  return names;
}

int print_offers(Words words) {
  // Bash makes three words of --flag=value.
  if (words.empty() || words.back() == "=") words.emplace_back();
  std::erase(words, "=");
  const Offers offers = offers_after(words);
  if (!offers) return kOfferFiles;
  for (const auto& [word, help] : *offers) {
    if (word.starts_with(words.back())) print(fmt::format("{}{}{}\n", word, help.empty() ? "" : "\t", help));
  }
  return kDone;
}

}  // namespace

int completion(Invocation& call) {
  const Words& arguments = call.arguments();
  if (!arguments.empty() && arguments[0] == "--offer")
    return print_offers({arguments.begin() + 1, arguments.end()});
  const char* script = "";
  call.flags.choice("shell", script, {{"bash", kBashScript}, {"zsh", kZshScript}, {"fish", kFishScript}},
                    "Whose script to print");
  call.flags.required();
  if (call.flags.parse(arguments)) print(script);
  return kDone;
}

}  // namespace lathe::cli
