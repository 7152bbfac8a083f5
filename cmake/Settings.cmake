if(NOT CMAKE_CXX_COMPILER_ID MATCHES "GNU|Clang")
  message(FATAL_ERROR "Headwise needs GCC or Clang for their vector extensions; found ${CMAKE_CXX_COMPILER_ID}")
elseif(CMAKE_CXX_COMPILER_ID STREQUAL "GNU" AND CMAKE_CXX_COMPILER_VERSION VERSION_LESS 12)
  message(FATAL_ERROR "Headwise needs GCC 12 or later; found ${CMAKE_CXX_COMPILER_VERSION}")
elseif(WIN32 AND NOT (MINGW AND CMAKE_CXX_COMPILER_ID STREQUAL "Clang"))
  message(FATAL_ERROR "On Windows, Headwise needs Clang with the MinGW-w64 headers. GCC misaligns AVX values on the stack")
endif()
if(WIN32 AND PROJECT_IS_TOP_LEVEL AND NOT CMAKE_RUNTIME_OUTPUT_DIRECTORY)
  set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})  # A program finds its libraries beside it.
endif()

if(PROJECT_IS_TOP_LEVEL AND NOT DEFINED CMAKE_CXX_COMPILER_LAUNCHER)
  find_program(HEADWISE_CCACHE ccache)
  if(HEADWISE_CCACHE)
    set(CMAKE_CXX_COMPILER_LAUNCHER ${HEADWISE_CCACHE})
  endif()
endif()

# The settings of every target of ours.
function(headwise_configure target)
  target_compile_features(${target} PRIVATE cxx_std_20)
  target_include_directories(${target} PRIVATE ${headwise_SOURCE_DIR}/include ${headwise_SOURCE_DIR}/src)
  set_target_properties(${target} PROPERTIES
    POSITION_INDEPENDENT_CODE ON CXX_VISIBILITY_PRESET hidden VISIBILITY_INLINES_HIDDEN ON CXX_SCAN_FOR_MODULES OFF)
  # Only explicit multiply-adds fuse, so that the backward pass recomputes the forward pass's very bits. A parent
  # project's -ffast-math would break the handling of NaN and of hidden keys.
  target_compile_options(${target} PRIVATE $<$<COMPILE_LANGUAGE:CXX>:-fno-fast-math -ffp-contract=off -fno-math-errno
    -Wall -Wextra -Wno-psabi $<$<BOOL:${HEADWISE_WARNINGS_AS_ERRORS}>:-Werror>>)
  # A parent project with no build type would otherwise get no optimisation at all.
  target_compile_options(${target} PRIVATE $<$<AND:$<COMPILE_LANGUAGE:CXX>,$<STREQUAL:$<CONFIG>,>>:-O3>)
  # Windows has no C++ runtime of MinGW's own.
  target_link_options(${target} PRIVATE $<$<PLATFORM_ID:Windows>:-static -pthread>)
  if(HEADWISE_SANITIZE)
    target_compile_options(${target} PRIVATE -fsanitize=${HEADWISE_SANITIZE} -fno-sanitize-recover=all -g1)
    target_link_options(${target} PUBLIC -fsanitize=${HEADWISE_SANITIZE})
  endif()
endfunction()

# Adds src/<part>/<folder> to the list <part>_objects.
function(headwise_add_folder part folder)
  file(GLOB sources CONFIGURE_DEPENDS src/${part}/${folder}/*.cpp)
  add_library(headwise_${part}_${folder} OBJECT ${sources})
  headwise_configure(headwise_${part}_${folder})
  headwise_unite(headwise_${part}_${folder})
  set(${part}_objects ${${part}_objects} headwise_${part}_${folder} PARENT_SCOPE)
endfunction()

# Small files spend their time on the standard headers, and on the same templates.
function(headwise_unite target)
  set_target_properties(${target} PROPERTIES UNITY_BUILD ${HEADWISE_UNITY_BUILD} UNITY_BUILD_BATCH_SIZE 0)
endfunction()

# A static library of the object libraries that follow, which users link as headwise::<name>.
function(headwise_add_library target name)
  list(TRANSFORM ARGN REPLACE ".+" "$<TARGET_OBJECTS:\\0>" OUTPUT_VARIABLE objects)
  add_library(${target} STATIC ${objects})
  add_library(headwise::${name} ALIAS ${target})
  headwise_configure(${target})
  set_target_properties(${target} PROPERTIES EXPORT_NAME ${name} LINKER_LANGUAGE CXX)
  target_include_directories(${target} PUBLIC $<BUILD_INTERFACE:${headwise_SOURCE_DIR}/include>)
  target_compile_features(${target} PUBLIC cxx_std_20)
  target_link_libraries(${target} PRIVATE Threads::Threads)
endfunction()

# For code that is never the slow part. It compiles in half the time, which counts most under a sanitizer.
set(cold_optimisation -Os)
set(warm_optimisation -O2)
if(HEADWISE_SANITIZE OR HEADWISE_QUICK_BUILD)
  set(warm_optimisation -O0)
  set(cold_optimisation -O0)
endif()
