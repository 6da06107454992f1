#include "data/corpus/corpus_jobs.h"

#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstring>
#include <limits>
#include <utility>

#include "core/error.h"
#include "core/progress.h"
#include "data/corpus/documents.h"
#include "data/corpus/source_list.h"
#include "data/readers/data_files.h"
#include "formats/megatron/corpus_writer.h"

namespace lathe {
namespace {

namespace fs = std::filesystem;

void check_stop(const CorpusJob& job) {
  if (job.should_stop && job.should_stop()) fail("stopped. No corpus was made.");
}

std::string describe(const CorpusWriter& writer) {
  return fmt::format("documents {}, tokens {}", format_count(writer.documents()),
                     format_count(writer.tokens()));
}

std::vector<Path> input_files(const std::vector<std::string>& inputs) {
  for (const std::string& input : inputs) {
    if (names_corpus(input))
      fail_input("{}: is a corpus, not text. 'lathe corpus merge' joins those.", input);
  }
  return data_files({inputs.begin(), inputs.end()});
}

// Each file's size, or 0 for a pipe. Checking them all first reports a bad file before hours of work.
std::vector<int64_t> input_sizes(const std::vector<Path>& files) {
  std::vector<int64_t> sizes;
  for (const Path& file : files) {
    if (::access(file.c_str(), R_OK) != 0)
      fail_input("{}: {}. Check the path.", file.string(), std::strerror(errno));
    const bool is_regular = fs::is_regular_file(file);
    sizes.push_back(is_regular ? static_cast<int64_t>(fs::file_size(file)) : 0);
    if (is_regular && sizes.back() == 0)
      fail_input("{}: is empty. Name a file that holds data.", file.string());
  }
  return sizes;
}

// Copies a corpus's ids, and skips its sparse holes without reading them.
class IdCopier {
 public:
  explicit IdCopier(const CorpusFile& corpus)
      : corpus_(corpus), descriptor_(::open((corpus.prefix() + ".bin").c_str(), O_RDONLY | O_CLOEXEC)) {}
  IdCopier(const IdCopier&) = delete;
  IdCopier& operator=(const IdCopier&) = delete;
  ~IdCopier() {
    if (descriptor_ >= 0) ::close(descriptor_);
  }

  // Copies the start of `tokens`, and returns how many that was.
  int64_t copy_some(IndexRange tokens, CorpusWriter& writer) {
    constexpr int64_t kBlock = 1 << 18;
    if (tokens.begin < searched_from_ || tokens.begin >= data_.end) find_data(tokens.begin);
    if (tokens.begin < data_.begin) {
      const int64_t count = std::min(tokens.end, data_.begin) - tokens.begin;
      writer.append_zeros(count);
      return count;
    }
    block_.resize(std::min({kBlock, tokens.size(), data_.end - tokens.begin}));
    corpus_.read(tokens.begin, block_);
    writer.append(block_);
    return std::ssize(block_);
  }

 private:
  void find_data(int64_t token) {
    constexpr int64_t kNever = std::numeric_limits<int64_t>::max();
    const int64_t width = id_bytes(corpus_.type());
    searched_from_ = token;
    const int64_t begin = ::lseek(descriptor_, token * width, SEEK_DATA);
    const int64_t end = begin < 0 ? begin : ::lseek(descriptor_, begin, SEEK_HOLE);
    // ENXIO says that only a hole follows. After any other failure, all of it counts as data.
    data_ = end < 0 ? IndexRange{errno == ENXIO ? kNever : token, kNever}
                    : IndexRange{begin / width, end / width};
  }

  const CorpusFile& corpus_;
  int descriptor_;
  int64_t searched_from_ = 0;
  IndexRange data_;  // the first tokens from there that are not in a hole
  std::vector<TokenId> block_;
};

}  // namespace

CorpusResult build_corpus(const CorpusJob& job, const ReadOptions& options, const TextFormat& format,
                          ThreadPool& threads) {
  const std::vector<Path> files = input_files(job.inputs);
  const std::vector<int64_t> sizes = input_sizes(files);
  int64_t total = 0, earlier_files = 0;
  for (const int64_t size : sizes) total += size;
  CorpusWriter writer(job.out, id_type_for(format.tokenizer->size()), job.overwrite);
  DocumentEncoder encoder(options, format, threads, job.text_keys);
  Progress progress("build", std::count(sizes.begin(), sizes.end(), 0) > 0 ? 0 : total);
  for (size_t i = 0; i < sizes.size(); ++i) {
    int64_t last_read = 0;
    const auto write = [&](std::span<const TokenId> ids, bool ends_document, int64_t bytes_read) {
      writer.append(ids);
      if (ends_document) {
        writer.end_sequence();
        writer.end_document();
      }
      check_stop(job);
      // The reading runs ahead of the writing, so the count before this one is nearer the truth.
      const int64_t done = earlier_files + last_read;
      if (std::exchange(last_read, bytes_read) != bytes_read && done > 0)
        progress.update(done, describe(writer));
    };
    encoder.encode(files[i], write);
    earlier_files += sizes[i];
  }
  writer.commit();
  progress.update(total, describe(writer));
  encoder.warn_of_left_out("");
  return {writer.prefix(), writer.documents(), writer.tokens()};
}

CorpusResult merge_corpora(const CorpusJob& job) {
  constexpr int64_t kWorkBetweenPauses = 1 << 20;  // tokens and sequences
  std::vector<std::unique_ptr<const CorpusFile>> corpora;
  IdType type = IdType::u16;
  int64_t total = 0;
  for (const std::string& input : job.inputs) {
    const ListedSource source = list_sources({input}).front();
    if (!source.holds_corpora)
      fail_input("{}: is not a corpus. 'lathe corpus build' makes one of text.", input);
    for (const Path& path : source.files) {
      const CorpusFile& corpus = *corpora.emplace_back(std::make_unique<const CorpusFile>(path));
      corpus.warn_of_oddities();
      total += corpus.check_index().tokens;
      corpus.release();
      if (corpus.type() != IdType::u8 && corpus.type() != IdType::u16) type = IdType::i32;
    }
  }

  CorpusWriter writer(job.out, type, job.overwrite);
  Progress progress("merge", total);
  for (const std::unique_ptr<const CorpusFile>& corpus : corpora) {
    IdCopier copier(*corpus);
    int64_t work = 0;
    const auto count_work = [&](int64_t amount) {
      if ((work += amount) < kWorkBetweenPauses) return;
      work = 0;
      corpus->release();
      check_stop(job);
      if (writer.tokens() < total) progress.update(writer.tokens(), describe(writer));
    };
    for (int64_t document = 0; document < corpus->documents(); ++document) {
      const IndexRange sequences = corpus->sequences_of(document);
      for (int64_t sequence = sequences.begin; sequence < sequences.end; ++sequence) {
        for (IndexRange rest = corpus->tokens_of(sequence); rest.size() > 0;) {
          const int64_t copied = copier.copy_some(rest, writer);
          rest.begin += copied;
          count_work(copied);
        }
        writer.end_sequence();
      }
      writer.end_document();
      count_work(1);
    }
    corpus->release();
  }
  check_stop(job);
  writer.commit();
  progress.update(total, describe(writer));
  return {writer.prefix(), writer.documents(), writer.tokens()};
}

}  // namespace lathe
