#include <numeric>
#include <set>

#include "formats/megatron/corpus_writer.h"
#include "support/files.h"
#include "support/models.h"
#include "train/jobs/pretraining_data.h"

namespace lathe {
namespace {

using testing::ElementsAre;
using Words = std::vector<std::string>;

class Pretraining : public testing::Test {
 protected:
  // Its ids count up from `first`.
  std::string corpus(const char* name, TokenId first, int documents, int length) const {
    CorpusWriter writer(folder / name, IdType::u16, true);
    for (std::vector<TokenId> ids(length); documents-- > 0; first += length) {
      std::iota(ids.begin(), ids.end(), first);
      writer.append(ids);
      writer.end_sequence();
      writer.end_document();
    }
    writer.commit();
    return writer.prefix();
  }

  static TrainingData load(PretrainingSources sources, const TrainOptions& options = {}) {
    ThreadPool threads(1);
    sources.sequence_length = 4;
    return load_pretraining_data(sources, tiny_model("llama"), options, threads).data;
  }

  static std::vector<TokenId> starts_of(const std::vector<Example>& examples) {
    std::vector<TokenId> starts;
    starts.reserve(examples.size());
    for (const Example& example : examples) starts.push_back(example.ids[0]);
    return starts;
  }

  static std::vector<Example> first_samples(const TrainingData& data, int64_t count) {
    std::vector<Example> examples;
    for (const SampleIndex& index :
         Schedule({.batch = count, .steps = 1, .learning_rate = 1}, data.size).examples_of(1))
      examples.push_back(data.at(index));
    return examples;
  }

  const TempFolder folder;
};

TEST(Split, RoundsAsMegatronLmDoes) {
  EXPECT_THAT(split_bounds("969, 30, 1", 1000), ElementsAre(0, 969, 999, 1000));
  EXPECT_THAT(split_bounds("1/2/1", 10), ElementsAre(0, 2, 8, 10));
  EXPECT_THAT(split_bounds("100", int64_t{1} << 40), ElementsAre(0, 1L << 40, 1L << 40, 1L << 40));
  for (const char* bad : {"", "0,1", "1,-1", "1,,1", "1,1,1,1", "90%", "nan"})
    EXPECT_THAT([&] { split_bounds(bad, 10); }, refuses_with("--split", "98,1,1")) << bad;
}

TEST_F(Pretraining, ASplitCutsBetweenDocuments) {
  const std::string prefix = corpus("a", 0, 10, 10);
  const TrainingData data = load({.data = {prefix + ".bin"}, .split = "66,21,13"});
  EXPECT_EQ(data.size, 17);
  EXPECT_THAT(data.at({16, 0, 0}).ids, ElementsAre(64, 65, 66, 67, 68));
  EXPECT_THAT(starts_of(data.validation), ElementsAre(70, 74, 78, 82, 86));
  EXPECT_THAT(data.test.back().ids, ElementsAre(98, 99));
  for (const Example& example : first_samples(data, 100))
    EXPECT_THAT(example.ids, testing::Each(testing::Lt(70)));
  EXPECT_THAT(starts_of(load({.data = {prefix}, .split = "7,3", .validation_sequences = 2}).validation),
              ElementsAre(70, 86));
}

TEST_F(Pretraining, ACorpusTrainsAsItsTextDoes) {
  const std::string prefix = corpus("a", 'A', 3, 10);
  std::string text(30, ' ');
  std::iota(text.begin(), text.end(), 'A');
  // Each holds out what follows its first 25 tokens, which for the text includes an end token.
  const TrainingData plain = load({.data = {folder.write("a.txt", text).string()}, .validation_share = 0.19});
  const TrainingData built = load({.data = {prefix}, .validation_share = 0.16});
  EXPECT_EQ(starts_of(first_samples(plain, 40)), starts_of(first_samples(built, 40)));
  EXPECT_THAT(plain.validation.back().ids, ElementsAre('A' + 29, 256));
}

TEST_F(Pretraining, ABlendWalksThroughEachMemberBeforeRepeatingIt) {
  const std::string small = corpus("small", 0, 1, 21), large = corpus("large", 50, 1, 201);
  const TrainingData data = load({.data = {"3", small, "1", large, "0", "unused"}});
  std::vector<TokenId> of_small, of_large;
  for (const TokenId start : starts_of(first_samples(data, 200)))
    (start < 50 ? of_small : of_large).push_back(start);
  ASSERT_EQ(of_large.size(), 50);
  EXPECT_EQ(std::set(of_large.begin(), of_large.end()).size(), 50);
  EXPECT_FALSE(std::is_sorted(of_large.begin(), of_large.end()));
  for (auto epoch = of_small.begin(); epoch != of_small.end(); epoch += 5)
    EXPECT_EQ(std::set(epoch, epoch + 5).size(), 5);

  const TrainingData by_size = load({.data = {folder.path().string()}});
  const std::vector<TokenId> epoch = starts_of(first_samples(by_size, by_size.size));
  EXPECT_EQ(std::set(epoch.begin(), epoch.end()).size(), 55);
}

TEST_F(Pretraining, IdentityFollowsContentNotPaths) {
  const std::string a = corpus("a", 0, 4, 10), moved = corpus("far/b", 0, 4, 10),
                    other = corpus("c", 1, 4, 10);
  EXPECT_EQ(load({.data = {a}}).identity, load({.data = {moved}}).identity);
  EXPECT_EQ(load({.data = {"1", a, "3", other}}).identity, load({.data = {"2", moved, "6", other}}).identity);
  const std::set<std::string> identities{load({.data = {a}}).identity, load({.data = {other}}).identity,
                                         load({.data = {a}, .split = "3,1"}).identity,
                                         load({.data = {"1", a, "3", other}}).identity,
                                         load({.data = {"1", a, "2", other}}).identity};
  EXPECT_EQ(identities.size(), 5);
}

TEST_F(Pretraining, IdsAreHeldToTheVocabulary) {
  const std::string fits = corpus("a", 252, 1, 5), large = corpus("b", 290, 1, 10);
  EXPECT_EQ(corpus_vocabulary({.data = {fits}, .test = {large}}), 300);
  EXPECT_EQ(corpus_vocabulary({.data = {fits, folder.write("a.txt", "text").string()}}), std::nullopt);
  EXPECT_THAT([&] { load({.data = {fits, large}}); }, refuses_with(large, "token 299", "257"));
  EXPECT_THAT([&] { load({.data = {fits}, .validation = {large}}); }, refuses_with(large, "257"));
}

TEST_F(Pretraining, NothingIsPredictedFromAMaskedEnd) {
  const std::string rows = folder.write("a.jsonl", R"({"text": "a"} {"text": "bc"})").string();
  EXPECT_THAT(load({.data = {rows}, .mask_after_end = true}).at({0, 0, 0}).trained,
              ElementsAre(false, true, false, true, true));
}

TEST_F(Pretraining, ListsAreReadOrExplained) {
  EXPECT_EQ(read_source_list(folder.write("list", "0.5 a web\r\n\n# note\n1e-1\tb.bin\n")),
            (Words{"0.5", "a", "1e-1", "b.bin"}));
  EXPECT_EQ(read_source_list(folder.write("args", "1 a 2\nb")), (Words{"1", "a", "2", "b"}));
  const std::string a = corpus("a", 0, 4, 10);
  EXPECT_EQ(list_sources({"1 " + a + " 2 " + a}).size(), 2);
  make_folder(folder / "empty");
  const std::pair<Words, const char*> bad[] = {{{"1", a, "2"}, "expected a weight"},
                                               {{"-1", a}, "expected a weight"},
                                               {{a, "2", a}, "before every path"},
                                               {{"0", a}, "every weight"},
                                               {{a + "x"}, "No such file"},
                                               {{(folder / "empty").string()}, "no corpus in it"},
                                               {{corpus("short", 0, 1, 4)}, "too few"}};
  for (const auto& list : bad) EXPECT_THAT([&] { load({.data = list.first}); }, refuses_with(list.second));
}

}  // namespace
}  // namespace lathe
