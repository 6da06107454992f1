#include <algorithm>

#include "fuzz/target.h"
#include "hub/dataset/choice.h"

namespace lathe::fuzz {
namespace {

// A dataset's card, the names of its files on a line each, and the path that the user gave.
void run_dataset_card(const Parts& parts) {
  FileNames files;
  for (size_t at = 0; at < parts[1].size(); at += files.back().size() + 1)
    files.push_back(parts[1].substr(at, parts[1].find('\n', at) - at));
  const auto split = static_cast<DatasetSplit>(parts[0].size() % 3);
  const DatasetChoice choice =
      choose_dataset_files({"uri", files, read_dataset_card(parts[0], "card")}, parts[2], split);
  require(!choice.files.empty(), "a choice holds a file");
  for (const std::string& file : choice.files)
    require(std::find(files.begin(), files.end(), file) != files.end(), "only listed files are chosen");
}

std::vector<Parts> dataset_card_seeds() {
  const std::string card =
      "---\nconfigs:\n- config_name: a\n  default: true\n  data_files: &files\n  - split: train\n"
      "    path: [a/train*, '**/b.csv']\n- {config_name: b, data_dir: b, sep: ';'}\n"
      "- {config_name: c, data_files: {test: ./b/*}}\n- {config_name: d, data_files: *files}\n---\n";
  const std::string files = "a/train.jsonl.gz\nb/dev/b.csv\nb/test.csv\ndata/x-00000-of-00001.parquet";
  return {{card, files, ""}, {card, files, "b/validation"}, {card, files, "**/*.csv"}, {"", files, "data"}};
}

}  // namespace

extern const Target kDatasetCards{"dataset_cards", run_dataset_card, dataset_card_seeds};

}  // namespace lathe::fuzz
