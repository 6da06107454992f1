#include "hub/datasets.h"

#include "core/json.h"
#include "hub/dataset/choice.h"
#include "hub/mock_hub.h"

namespace lathe {
namespace {

using testing::Contains;
using testing::ElementsAre;
using testing::HasSubstr;
using testing::IsEmpty;

constexpr const char* kTwoConfigs = R"(---
license: mit
configs:
- config_name: main
  data_files:
  - split: train
    path: main/train-*
  - split: test
    path: [main/test-*]
- config_name: socratic
  data_dir: other
---
# A card
)";

FileNames files_of_two_configs() {
  return {"main/test-0.parquet", "main/train-0.parquet", "main/train-1.parquet", "other/dev.csv",
          "other/train.csv"};
}

DatasetChoice choose(const FileNames& files, const std::string& path = "", const std::string& card = "",
                     DatasetSplit split = DatasetSplit::train) {
  return choose_dataset_files({"URI", files, read_dataset_card(card, "card")}, path, split);
}

TEST(DatasetChoice, NamesGiveTheSplitsWhereThereIsNoCard) {
  EXPECT_EQ(
      infer_splits({"data/extra-00000-of-00001.parquet", "data/train-00000-of-00002-ab.parquet", "test.csv"},
                   ""),
      (Splits{{"extra", {"data/extra-00000-of-00001.parquet"}},
              {"train", {"data/train-00000-of-00002-ab.parquet"}}}));
  EXPECT_EQ(infer_splits({"my_training/test.csv", "qa.dev/a.csv", "test.csv"}, ""),
            (Splits{{"train", {"my_training/test.csv"}}, {"validation", {"qa.dev/a.csv"}}}));
  EXPECT_EQ(infer_splits({"contest.csv", "eval2.csv", "qa_train.csv"}, ""),
            (Splits{{"test", {"eval2.csv"}}, {"train", {"qa_train.csv"}}}));
  EXPECT_THAT(
      choose({".cache/a.json", "__MACOSX/a.json", "a.jsonl.gz", "dataset_infos.json", "load.py"}).files,
      ElementsAre("a.jsonl.gz"));
}

TEST(DatasetChoice, APathNamesAConfigASplitOrAFolder) {
  const auto files = [](const std::string& path, DatasetSplit split = DatasetSplit::train) {
    return choose(files_of_two_configs(), path, kTwoConfigs, split).files;
  };
  EXPECT_THAT(files("main"), ElementsAre("main/train-0.parquet", "main/train-1.parquet"));
  EXPECT_THAT(files("main/test"), ElementsAre("main/test-0.parquet"));
  EXPECT_THAT(files("main", DatasetSplit::validation), ElementsAre("main/test-0.parquet"));
  EXPECT_THAT(files("socratic", DatasetSplit::test), ElementsAre("other/dev.csv"));
  EXPECT_THAT(files("other"), ElementsAre("other/train.csv"));
  EXPECT_THAT(files("other/validation"), ElementsAre("other/dev.csv"));
  EXPECT_THAT(choose({"a_test.csv", "a_train.csv"}, "test").files, ElementsAre("a_test.csv"));
  const DatasetChoice folder = choose({"en/test/0.parquet", "en/train/0.parquet"}, "en/test");
  EXPECT_THAT(folder.files, ElementsAre("en/test/0.parquet"));
  EXPECT_THAT(folder.warnings, IsEmpty());
}

TEST(DatasetChoice, TheCardsDefaultConfigAndEachSpellingOfItsFilesAreFollowed) {
  for (const std::string files :
       {"b.csv", "[./b.csv]", "{train: b.csv}", "[{split: train, path: '**/b.*'}]"}) {
    const std::string card =
        "---\nconfigs:\n- {config_name: x, data_files: a.csv}\n- {config_name: y, default: true, "
        "data_files: " +
        files + "}\n---\n";
    EXPECT_THAT(choose({"a.csv", "b.csv"}, "", card).files, ElementsAre("b.csv")) << files;
  }
  EXPECT_THAT([] { choose({"a.csv"}, "", "---\nconfigs:\n- data_files:\n  - split: train\n---\n"); },
              refuses_with("card:4", "a split and a path"));
}

TEST(DatasetChoice, AnUnclearNameIsRefusedWithTheChoices) {
  EXPECT_THAT([] { choose(files_of_two_configs(), "", kTwoConfigs); },
              refuses_with("main, socratic", "URI/main"));
  EXPECT_THAT([] { choose(files_of_two_configs(), "test", kTwoConfigs); }, refuses_with("CONFIG/SPLIT"));
  EXPECT_THAT([] { choose(files_of_two_configs(), "main/dev", kTwoConfigs); }, refuses_with("test, train"));
  const FileNames shards = {"data/test_sft-00000-of-00001.parquet", "data/train_gen-00000-of-00001.parquet",
                            "data/train_sft-00000-of-00001.parquet"};
  for (const char* path : {"", "data"}) {
    EXPECT_THAT([&] { choose(shards, path); }, refuses_with("test_sft, train_gen, train_sft"));
    EXPECT_THAT(choose(shards, path, "", DatasetSplit::test).files, ElementsAre(shards[0]));
  }
  EXPECT_THAT(choose(shards, "train_sft").files, ElementsAre(shards[2]));
  EXPECT_THAT([] { choose({"dev.csv", "test.csv"}); }, refuses_with("test, validation"));
  EXPECT_THAT([] { choose({"load.py"}); }, refuses_with("load.py", "@refs/convert/parquet"));
}

TEST(DatasetChoice, NothingIsMixedOrLeftOutInSilence) {
  const auto says = [](const char* text) {
    return testing::Field(&DatasetChoice::warnings, Contains(HasSubstr(text)));
  };
  EXPECT_THAT(choose(files_of_two_configs(), "main/*", kTwoConfigs), says("splits test, train"));
  EXPECT_THAT(choose(files_of_two_configs(), "*/train*", kTwoConfigs), says("configs main, socratic"));
  EXPECT_THAT(choose(files_of_two_configs(), "main/train*", kTwoConfigs).warnings, IsEmpty());
  EXPECT_THAT(choose({"en/train/0.parquet", "fr/train/0.parquet"}), says("folders en, fr"));
  EXPECT_THAT(choose({"train.csv"}, "", "", DatasetSplit::validation), says("only split, \"train\""));
  EXPECT_THAT(choose({"test.csv"}), says("only split, \"test\""));
  EXPECT_THAT(choose({"train.csv", "train_eval.csv"}), says("also in the split \"test\""));
  EXPECT_THAT(choose({"a.csv"}, "", "---\nconfigs:\n- {config_name: x, sep: ';'}\n---\n"), says("sets sep"));
  const DatasetChoice twice = choose({"rows.json", "rows.parquet"});
  EXPECT_THAT(twice.files, ElementsAre("rows.parquet"));
  EXPECT_THAT(twice, says("not rows.json"));
}

// Lists two entries a page, and names the real hub in its links, as a mirror does.
class HubDataset : public Hub {
 protected:
  HubDataset() {
    files = {{"README.md", kTwoConfigs}};
    for (const std::string& name : files_of_two_configs()) files[name] = "rows of " + name;
    intercept = [this](const MockRequest& request) -> std::optional<MockReply> {
      if (request.path.starts_with("/api/datasets/owner/rows/revision/"))
        return MockReply{.body = to_line({{"sha", commit}})};
      if (!request.path.starts_with("/api/datasets/owner/rows/tree/" + commit)) return std::nullopt;
      const size_t cursor = request.path.find("cursor=");
      return page(cursor == std::string::npos ? 0 : std::stoul(request.path.substr(cursor + 7)));
    };
  }

  MockReply page(size_t first) const {
    Json entries = Json::array({{{"type", "directory"}, {"path", "main"}}});
    for (size_t i = first; i < std::min(first + 2, files.size()); ++i) {
      const auto& [name, bytes] = *std::next(files.begin(), static_cast<ptrdiff_t>(i));
      entries.push_back({{"type", "file"}, {"path", name}, {"size", bytes.size()}, {"oid", kConfigEtag}});
    }
    MockReply reply{.body = to_line(entries)};
    if (first + 2 < files.size())
      reply.headers["Link"] = fmt::format("<{}/tree?cursor={}>; rel=\"next\"", storage.url(), first + 2);
    return reply;
  }

  static std::string rows(const std::string& rest, DatasetSplit split = DatasetSplit::train) {
    std::string text;
    for (const Path& path : fetch_dataset("hf://datasets/owner/rows" + rest, split))
      text += read_file(path) + ";";
    return text;
  }
  Path cached() const { return home / "hub/datasets--owner--rows"; }
};

TEST_F(HubDataset, FetchesOneSplitFromAPagedListingAndSaysWhich) {
  testing::internal::CaptureStderr();
  EXPECT_EQ(rows("/socratic/"), "rows of other/train.csv;");
  EXPECT_THAT(testing::internal::GetCapturedStderr(), HasSubstr(R"(config "socratic", split "train")"));
  EXPECT_THAT(names_in(cached() / "snapshots" / kCommit / "other"), ElementsAre("train.csv"));
  EXPECT_THAT(storage.take_requests(), IsEmpty());

  hub.take_requests();
  EXPECT_EQ(rows(std::string("@") + kCommit + "/socratic"), "rows of other/train.csv;");
  set("HF_HUB_OFFLINE", "1");
  EXPECT_EQ(rows("/other/tr*"), "rows of other/train.csv;");
  EXPECT_THAT([] { rows("/main"); }, refuses_with("lacks main/train-0.parquet", "HF_HUB_OFFLINE"));
  EXPECT_THAT([] { rows(""); }, refuses_with("main, socratic"));
  EXPECT_THAT(hub.take_requests(), IsEmpty());
}

TEST_F(HubDataset, AFileNeedsNoListingAndARevisionMayHoldSlashes) {
  EXPECT_EQ(rows("@refs/convert/parquet/other/dev.csv"), "rows of other/dev.csv;");
  EXPECT_EQ(rows("@a%2Fb/other/dev.csv"), "rows of other/dev.csv;");
  for (const MockRequest& request : hub.take_requests()) EXPECT_FALSE(request.path.starts_with("/api"));
  EXPECT_EQ(read_file(cached() / "refs/refs/convert/parquet"), kCommit);
  EXPECT_EQ(read_file(cached() / "refs/a/b"), kCommit);
  files.erase("README.md");
  EXPECT_EQ(rows("/main", DatasetSplit::test), "rows of main/test-0.parquet;");
}

TEST_F(HubDataset, ABrokenDownloadNeverServesPartOfASplit) {
  const std::string old_rows = "rows of main/train-0.parquet;rows of main/train-1.parquet;";
  const auto break_on = [&](const std::string& bytes) {
    spoil_hub = [=](MockReply& reply) { reply.status = reply.body == bytes ? 400 : reply.status; };
  };
  break_on("rows of main/train-1.parquet");
  EXPECT_THROW(rows("/main"), Error);
  set("HF_HUB_OFFLINE", "1");
  EXPECT_THAT([] { rows(std::string("@") + kCommit + "/main"); }, refuses_with("lacks"));
  set("HF_HUB_OFFLINE", "0");
  break_on("new 1");
  EXPECT_EQ(rows("/main"), old_rows);

  commit = kNewCommit;
  files["main/train-0.parquet"] = "new 0";
  files["main/train-1.parquet"] = "new 1";
  EXPECT_EQ(rows("/main"), old_rows);
  EXPECT_EQ(read_file(cached() / "refs/main"), kCommit);
  break_on("nothing");
  EXPECT_EQ(rows("/main"), "new 0;new 1;");
  EXPECT_EQ(read_file(cached() / "refs/main"), kNewCommit);
}

TEST_F(HubDataset, TheRefMovesOnlyOnceEveryCachedSplitHasArrived) {
  files.erase("README.md");
  rows("/main");
  rows("/main", DatasetSplit::test);
  commit = kNewCommit;
  files["main/test-0.parquet"] = "new";
  rows("/main");
  EXPECT_EQ(read_file(cached() / "refs/main"), kCommit);
  EXPECT_EQ(rows("/main", DatasetSplit::test), "new;");
  EXPECT_EQ(read_file(cached() / "refs/main"), kNewCommit);
}

TEST_F(HubDataset, RefusesBadNamesAndListings) {
  for (const char* uri : {"hf://", "hf://datasets/", "hf://owner/rows", "hf://datasets/a--b/c",
                          "hf://datasets/a/b/../c", "hf://datasets/a/b@/c", "hf://datasets/a/b@..%2F.."})
    EXPECT_THAT([&] { fetch_dataset(uri, DatasetSplit::train); }, refuses_with("OWNER/NAME")) << uri;
  EXPECT_THAT(hub.take_requests(), IsEmpty());
  files["../outside.csv"] = "rows";
  EXPECT_THAT([] { rows("/main"); }, testing::ThrowsMessage<Error>(HasSubstr("no valid list of files")));
  intercept = [](const MockRequest&) { return MockReply{401, {{"X-Error-Code", "RepoNotFound"}}}; };
  EXPECT_THAT([] { rows(""); }, refuses_with("no such dataset", "HF_TOKEN"));
}

}  // namespace
}  // namespace lathe
