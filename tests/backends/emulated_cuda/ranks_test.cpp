// One rank's side of NCCL. Its two peers only exchange ids; the emulation plays the rest of their part.
#include "support/ranks.h"

#include <cstdlib>

#include "backends/cuda/backend.h"
#include "backends/emulated_cuda/threads.h"
#include "support/files.h"

namespace lathe {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;

class CudaRanks : public testing::Test {
 protected:
  ~CudaRanks() override {
    emulation::gpus = {};
    emulation::peers_answer = true;
    unsetenv("OMPI_COMM_WORLD_LOCAL_RANK");
  }

  // `job` runs as rank 1. The first byte of an emulated GPU's identity is its index.
  void as_middle_rank(const std::function<void(Ranks&)>& job, char last_gpu = 2) {
    on_ranks(3, [&](const std::shared_ptr<Ranks>& ranks) {
      if (ranks->rank() == 1) return job(*ranks);
      const char gpu = ranks->rank() == 0 ? '\1' : last_gpu;
      ranks->all_gather(gpu + std::string(15, 0) +
                        std::string(128, ranks->rank() == 0 ? emulation::kNcclIdByte : 0));
    });
  }

  float* put(const std::vector<float>& values) {
    backend_->upload(memory_.get(), values.data(), 4 * std::ssize(values));
    return static_cast<float*>(memory_.get());
  }

  std::vector<float> get(int64_t count) {
    std::vector<float> values(count);
    backend_->download(values.data(), memory_.get(), 4 * count);
    return values;
  }

  const std::unique_ptr<Backend> backend_ = cuda::open(false);
  const Backend::Memory memory_ = backend_->allocate(256);
};

TEST_F(CudaRanks, EachRankTakesItsOwnGpuOrTheOnlyOneItIsShown) {
  setenv("OMPI_COMM_WORLD_LOCAL_RANK", "2", 1);
  for (const auto& [count, expected] : {std::pair{4, 2}, {1, 0}}) {
    emulation::gpus.count = count;
    cuda::open(false);
    EXPECT_EQ(emulation::gpus.current, expected);
  }
}

TEST_F(CudaRanks, TwoRanksOnOneGpuAreRefused) {
  EXPECT_THAT([&] { as_middle_rank([&](Ranks& ranks) { backend_->connect(ranks); }, 0); },
              refuses_with("ranks 1 and 2 have the same GPU"));
}

TEST_F(CudaRanks, CollectivesWorkInPlaceAndNeitherAllocateNorWait) {
  as_middle_rank([&](Ranks& ranks) {
    const std::unique_ptr<Communicator> link = backend_->connect(ranks);
    emulation::counters = {};
    float* all = put({1, 2, 3, 4, 5, 6});
    link->reduce_scatter(all, 2);
    link->all_gather(all, 8);
    link->wait(link->all_reduce(all, 1));
    EXPECT_EQ(emulation::counters.allocations + emulation::counters.waits, 0);
    EXPECT_THAT(get(6), ElementsAre(27, 12, 9, 12, 9, 12));
  });
}

TEST_F(CudaRanks, SendAndReceiveRunAsOneGroupOfCalls) {
  as_middle_rank([&](Ranks& ranks) {
    const std::unique_ptr<Communicator> link = backend_->connect(ranks);
    float* all = put({1, 2, 3, 4, 5, 6});
    link->send({0, all, 8});
    link->send_receive({2, all, 8}, {2, all + 2, 8});
    link->wait(link->receive({0, all + 4, 4}));
    EXPECT_THAT(get(6), ElementsAre(1, 2, 1, 2, 0, 6));
  });
}

// Far enough ahead, the host waits for the collectives' stream first, which shows whether that waits for the
// other.
TEST_F(CudaRanks, ACollectiveFollowsEarlierWorkHoweverFarAheadTheHostIs) {
  as_middle_rank([&](Ranks& ranks) {
    const std::unique_ptr<Communicator> link = backend_->connect(ranks);
    float* values = put({5, 0});
    const Ticket first = link->all_reduce(values, 1);
    for (int i = 0; i < 1000; ++i) link->all_reduce(values + 1, 1);
    link->wait(first);
    EXPECT_THAT(get(1), ElementsAre(15));
  });
}

TEST_F(CudaRanks, AnUnresponsivePeerTimesOut) {
  for (const bool joins : {true, false}) {
    const auto job = [&](Ranks& ranks) {
      const std::unique_ptr<Backend> backend = cuda::open(false);
      ranks.set_timeout(0.3);
      emulation::peers_answer = joins;
      const std::unique_ptr<Communicator> link = backend->connect(ranks);
      emulation::peers_answer = false;
      link->wait(link->all_reduce(put({1}), 1));
      backend->synchronize();
    };
    EXPECT_THAT([&] { as_middle_rank(job); },
                testing::ThrowsMessage<Error>(HasSubstr("rank 1 waited 0.3 s")));
  }
}

}  // namespace
}  // namespace lathe
