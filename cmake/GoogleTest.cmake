# Provides GTest::gtest: from sources that are at hand, else as installed, else from GitHub.
find_path(HEADWISE_GOOGLETEST_SOURCE googletest/src/gtest-all.cc
  PATHS /usr/src/googletest ${PROJECT_SOURCE_DIR}/build/googletest/usr/src/googletest
  NO_DEFAULT_PATH NO_CMAKE_FIND_ROOT_PATH)
if(NOT HEADWISE_GOOGLETEST_SOURCE AND NOT CMAKE_CROSSCOMPILING)
  find_package(GTest QUIET)
endif()
if(TARGET GTest::gtest)
  return()
endif()

if(NOT HEADWISE_GOOGLETEST_SOURCE)
  include(FetchContent)
  FetchContent_Declare(googletest GIT_REPOSITORY https://github.com/google/googletest.git GIT_TAG v1.15.2
    GIT_SHALLOW ON SOURCE_SUBDIR not-added)
  FetchContent_MakeAvailable(googletest)
  set(HEADWISE_GOOGLETEST_SOURCE ${googletest_SOURCE_DIR})
endif()
add_library(gtest STATIC ${HEADWISE_GOOGLETEST_SOURCE}/googletest/src/gtest-all.cc)
add_library(GTest::gtest ALIAS gtest)
target_compile_features(gtest PUBLIC cxx_std_20)
target_compile_options(gtest PRIVATE -O0)
target_include_directories(gtest SYSTEM PUBLIC ${HEADWISE_GOOGLETEST_SOURCE}/googletest/include
  PRIVATE ${HEADWISE_GOOGLETEST_SOURCE}/googletest)
target_link_libraries(gtest PUBLIC Threads::Threads)
