#include "engine/platform/control_group.h"

#include <gtest/gtest.h>

#include <cmath>
#include <filesystem>
#include <fstream>
#include <map>

#include "engine/platform/platform.h"

namespace headwise::test {
namespace {

ControlGroupLimits limits_with(const std::string& groups, std::map<std::string, std::string> files) {
  const std::filesystem::path root = ::testing::TempDir() + "headwise_groups_" + std::to_string(platform::process_id());
  files["../../../proc/self/cgroup"] = groups;
  for (const auto& [name, text] : files) {
    const auto path = (root / "sys/fs/cgroup" / name).lexically_normal();
    std::filesystem::create_directories(path.parent_path());
    std::ofstream(path) << text << '\n';
  }
  const ControlGroupLimits limits = control_group_limits(root.string());
  std::filesystem::remove_all(root);
  return limits;
}

TEST(ControlGroups, GiveTheTightestLimitOnTheWayUp) {
  const ControlGroupLimits limits = limits_with("0::/pod/job", {{"pod/job/cpu.max", "max 100000"},
                                                                {"pod/cpu.max", "250000 100000"},
                                                                {"cpu.max", "800000 100000"},
                                                                {"other/cpu.max", "1000 100000"},
                                                                {"pod/job/memory.max", "4096"},
                                                                {"pod/memory.max", "max"}});
  EXPECT_EQ(limits.processors, 2.5);
  EXPECT_EQ(limits.memory_bytes, 4096);
}

TEST(ControlGroups, OfVersionOneAreFoundInsideAContainer) {
  const ControlGroupLimits limits =
      limits_with("5:memory:/docker/1f\n4:cpu,cpuacct:/docker/1f\n0::/", {{"cpu,cpuacct/cpu.cfs_quota_us", "200000"},
                                                                          {"cpu,cpuacct/cpu.cfs_period_us", "100000"},
                                                                          {"memory/memory.limit_in_bytes", "8192"}});
  EXPECT_EQ(limits.processors, 2);
  EXPECT_EQ(limits.memory_bytes, 8192);
}

TEST(ControlGroups, MayHaveNoLimit) {
  for (const char* groups : {"", "nonsense", "1:cpu:/"}) {
    const ControlGroupLimits limits =
        limits_with(groups, {{"cpu/cpu.cfs_quota_us", "-1"}, {"cpu/cpu.cfs_period_us", "100000"}});
    EXPECT_TRUE(std::isinf(limits.processors) && std::isinf(limits.memory_bytes));
  }
}

}  // namespace
}  // namespace headwise::test
