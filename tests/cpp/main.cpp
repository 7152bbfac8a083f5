#include <gtest/gtest.h>

#include <iostream>

#include "headwise/headwise.h"

int main(int argc, char** argv) {
  constexpr int skipped = 77;
  testing::InitGoogleTest(&argc, argv);
  try {
    std::cout << "Instruction set: " << headwise::build_info().isa << '\n';
  } catch (const headwise::InvalidArgument& error) {
    std::cout << error.what() << '\n';
    return skipped;
  }
  return RUN_ALL_TESTS();
}
