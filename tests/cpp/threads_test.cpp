#include <gtest/gtest.h>

#include <algorithm>
#include <cfenv>
#include <numeric>
#include <thread>
#include <utility>

#include "cases.h"
#include "engine/core/float_mode.h"
#include "engine/core/simulation.h"
#include "engine/core/team.h"
#include "engine/cpu/backend.h"

namespace headwise::test {
namespace {

constexpr double costly = 1e12;

void expect_every_task_runs_once(int threads, Index tasks) {
  std::vector<int> runs(tasks);
  const Context context{.threads = threads};
  Team(context).for_each(tasks, tasks % 2 == 0 ? costly : 1e7, [&](Index task) { ++runs[task]; });
  EXPECT_EQ(runs, std::vector<int>(tasks, 1));
}

TEST(Threads, RunEveryTaskOnceWhetherHelpersSpinOrSleep) {
  for (int round = 0; round < 300; ++round) {
    expect_every_task_runs_once(1 + round % 7, round);
    if (round % 30 == 0) std::this_thread::sleep_for(std::chrono::milliseconds(2));
  }
}

TEST(Threads, ServeSeveralCallersAtOnce) {
  Case input = plain_case({{2}, 2, 2, 70, 70, 16, 16});
  const Results expected = run(input, cpu::backend);
  std::vector<std::thread> callers(4);
  for (std::thread& caller : callers) {
    caller = std::thread([&] {
      for (int round = 0; round < 5; ++round) EXPECT_EQ(run(input, cpu::backend, {.threads = 3}), expected);
    });
  }
  for (std::thread& caller : callers) caller.join();
}

/// Each thread stays until `expected` have come, or for ten seconds.
int threads_in_a_job(int expected, const std::function<void()>& meanwhile = {}) {
  std::atomic<int> arrived = 0;
  std::atomic<bool> is_over = false;
  const auto caller = std::this_thread::get_id();
  const auto deadline = std::chrono::steady_clock::now() + std::chrono::seconds(10);
  const Context context;
  Team(context).run(100, costly, [&](Worker&) {
    ++arrived;
    const bool is_caller = std::this_thread::get_id() == caller;
    while ((is_caller ? arrived < expected : !is_over) && std::chrono::steady_clock::now() < deadline) {
      std::this_thread::sleep_for(std::chrono::milliseconds(1));
    }
    if (!is_caller) return;
    if (meanwhile) meanwhile();
    is_over = true;
  });
  return arrived;
}

TEST(Threads, AreSharedBetweenCallersButNotWithAJobInsideAJob) {
  const int before = num_threads();
  set_num_threads(6);
  const auto third = [] { EXPECT_EQ(threads_in_a_job(2), 2); };
  const auto second = [&] { EXPECT_EQ(threads_in_a_job(3, [&] { std::thread(third).join(); }), 3); };
  EXPECT_EQ(threads_in_a_job(6, [&] { std::thread(second).join(); }), 6);
  EXPECT_EQ(threads_in_a_job(6, [] { EXPECT_EQ(threads_in_a_job(1), 1); }), 6);
  set_num_threads(before);
}

TEST(Threads, KeepLargeScratchOnlyWhileTheyNeedIt) {
  // Memory this large comes from the system, as zeros.
  const auto is_marked = [] {
    Scratch scratch;
    return std::exchange(scratch.take(Index{40} << 20)[4096], std::byte{7}) == std::byte{7};
  };
  std::thread([&] {
    for (int call = 0; call < 2; ++call) static_cast<void>(is_marked());
    EXPECT_TRUE(is_marked());
    for (int call = 0; call < 300; ++call) static_cast<void>(Scratch().take(100));
    EXPECT_FALSE(is_marked());
  }).join();
}

TEST(Threads, AreSimulatedOnTheCallerWithTheSameBits) {
  const Case input = plain_case({{2}, 2, 2, 70, 70, 16, 16});
  const Results expected = run(input, cpu::backend);
  const Simulation simulation(64);
  EXPECT_EQ(run(input, cpu::backend), expected);
  const Context context{.threads = 1};
  Team team(context);
  EXPECT_EQ(team.threads(), 64);
  const auto caller = std::this_thread::get_id();
  team.for_each(200, costly, [&](Index) {
    EXPECT_EQ(std::this_thread::get_id(), caller);
    EXPECT_EQ(Team(context).threads(), 1);
  });
}

TEST(Threads, InASimulationTakeTheNextClaimWhenFree) {
  std::vector<Claim> claims{{3}, {1}, {1}, {2}};
  EXPECT_EQ(makespan(claims, 1), 7);
  EXPECT_EQ(makespan(claims, 2), 4);
  EXPECT_EQ(makespan(claims, 9), 3);
  claims[3].awaited = {0, 1};
  EXPECT_EQ(makespan(claims, 9), 5);
}

TEST(Threads, WaitForEarlierTasksUntilOneFails) {
  const Context context{.threads = 5};
  std::vector<Index> order;
  const auto in_turn = [&](Worker& worker) {
    for (Index task = 0; worker.next(task) && (task == 0 || worker.wait_for(task - 1));) {
      if (task == 200) throw std::bad_alloc();
      order.push_back(task);
    }
  };
  EXPECT_THROW(Team(context).run(300, costly, in_turn, Tasks::dependent), std::bad_alloc);
  EXPECT_EQ(order.size(), 200);
  EXPECT_TRUE(std::ranges::is_sorted(order));
}

TEST(Threads, GiveTheSameBitsOnAGridOfAnySize) {
  for (const bool causal : {false, true}) {
    Case input = plain_case({{}, 3, 3, 700, 700, 8, 8});
    input.options.causal = causal;
    const Results expected = run(input, cpu::backend, {.threads = 1});
    for (const int threads : {2, 7, 40}) EXPECT_EQ(run(input, cpu::backend, {.threads = threads}), expected);
  }
}

TEST(Threads, CarryAnExceptionToTheCaller) {
  const Context context{.threads = 4};
  const auto fail_once = [](Index task) {
    if (task == 50) throw std::bad_alloc();
  };
  EXPECT_THROW(Team(context).for_each(100, costly, fail_once), std::bad_alloc);
  expect_every_task_runs_once(4, 100);
}

TEST(Threads, StopWhenTheFlagIsSet) {
  std::atomic<bool> cancel = false;
  std::atomic<int> runs = 0;
  const Context context{.threads = 3, .cancel = &cancel};
  const auto cancel_early = [&](Index) {
    // Not the tenth task alone, whose thread may be paused while the others finish.
    if (++runs >= 10) cancel = true;
  };
  EXPECT_THROW(Team(context).for_each(10'000, 1e15, cancel_early), Cancelled);
  EXPECT_LT(runs, 10'000);
}

TEST(Threads, AskOnlyTheCallerAboutInterruptsAndLetItCallAgain) {
  const std::thread::id caller = std::this_thread::get_id();
  const Context context{.threads = 3, .interrupted = [&] {
                          EXPECT_EQ(std::this_thread::get_id(), caller);
                          expect_every_task_runs_once(2, 10);
                          return true;
                        }};
  const auto nap = [](Index) { std::this_thread::sleep_for(std::chrono::milliseconds(1)); };
  EXPECT_THROW(Team(context).for_each(100'000, 1e15, nap), Cancelled);
}

TEST(Threads, ComeFromTheCallersExecutorIfGiven) {
  struct Counting final : Executor {
    int jobs = 0;
    [[nodiscard]] int threads() const override { return 3; }
    void run(int /*workers*/, Work work, void* argument) override {
      ++jobs;
      work(argument);
    }
  } executor;
  const Case input = plain_case({{2}, 2, 2, 70, 70, 16, 16});
  EXPECT_EQ(run(input, cpu::backend, {.executor = &executor}), run(input, cpu::backend));
  EXPECT_EQ(executor.jobs, 2);
}

TEST(Threads, NeitherUseNorChangeTheCallersFloatingPointMode) {
  Case input = plain_case({{}, 2, 2, 40, 40, 16, 16});
  const auto output_with = [&](int rounding) {
    const MutableTensorView output = input.arrays.filled(DType::float32, input.q.shape);
    std::fesetround(rounding);
    // The low bits of x86's register are sticky flags, not modes.
    const FloatMode::Bits before = FloatMode::current() >> 6U;
    attention(input.q, input.k, input.k, {.output = output});
    EXPECT_EQ(FloatMode::current() >> 6U, before);
    std::fesetround(FE_TONEAREST);
    return values_of(output);
  };
  EXPECT_EQ(output_with(FE_UPWARD), output_with(FE_TONEAREST));
}

}  // namespace
}  // namespace headwise::test
