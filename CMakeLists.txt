cmake_minimum_required(VERSION 3.21)
# The first whose C++ library has to_chars for floating-point numbers.
if(NOT DEFINED ENV{MACOSX_DEPLOYMENT_TARGET} AND CMAKE_SOURCE_DIR STREQUAL CMAKE_CURRENT_SOURCE_DIR)
  set(CMAKE_OSX_DEPLOYMENT_TARGET 13.3 CACHE STRING "The oldest macOS to run on")
endif()
project(headwise VERSION 0.2.0 DESCRIPTION "Exact multi-head attention" LANGUAGES CXX)

option(HEADWISE_BUILD_PYTHON "Build the Python extension" OFF)
option(HEADWISE_BUILD_TESTS "Build the C++ tests; needs GoogleTest" OFF)
option(HEADWISE_BUILD_GPU_TESTS "Build the tests that need a GPU" OFF)
option(HEADWISE_WARNINGS_AS_ERRORS "Fail on a compiler warning" OFF)
option(HEADWISE_QUICK_BUILD "For tests: leave the code outside the engine and the kernels unoptimised" OFF)
option(HEADWISE_UNITY_BUILD "Compile the sources of each folder as one" ON)
set(HEADWISE_SANITIZE "" CACHE STRING "Sanitizers to build with, such as address,undefined")

if(PROJECT_IS_TOP_LEVEL AND NOT CMAKE_BUILD_TYPE AND NOT CMAKE_CONFIGURATION_TYPES)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "" FORCE)
endif()

find_package(Threads REQUIRED)
include(cmake/Settings.cmake)
include(cmake/Kernels.cmake)
include(cmake/Engine.cmake)
include(cmake/CApi.cmake)
include(cmake/Plugins.cmake)
include(cmake/Models.cmake)
include(cmake/Cuda.cmake)

# One archive with both, for programs that link -lheadwise.
headwise_add_library(headwise headwise ${engine_objects} ${models_objects})
if(NOT PROJECT_IS_TOP_LEVEL)
  # Inside another project, the models and the C API are compiled only if something links them.
  set_target_properties(headwise headwise_c headwise_c_objects headwise_onnxruntime headwise_models ${models_objects}
    PROPERTIES EXCLUDE_FROM_ALL ON)
endif()

if(HEADWISE_BUILD_PYTHON)
  add_subdirectory(python/bindings)
endif()
if(HEADWISE_BUILD_TESTS OR HEADWISE_BUILD_GPU_TESTS)
  enable_testing()
  add_subdirectory(tests/cpp)
  add_subdirectory(tests/cuda)
endif()
if(PROJECT_IS_TOP_LEVEL AND NOT SKBUILD)
  include(cmake/Install.cmake)
endif()
