if(NOT CMAKE_CXX_COMPILER_ID MATCHES "GNU|Clang")
  message(FATAL_ERROR "Headwise needs GCC or Clang for their vector extensions; found ${CMAKE_CXX_COMPILER_ID}")
elseif(CMAKE_CXX_COMPILER_ID STREQUAL "GNU" AND CMAKE_CXX_COMPILER_VERSION VERSION_LESS 12)
  message(FATAL_ERROR "Headwise needs GCC 12 or later; found ${CMAKE_CXX_COMPILER_VERSION}")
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
  if(HEADWISE_SANITIZE)
    target_compile_options(${target} PRIVATE -fsanitize=${HEADWISE_SANITIZE} -fno-sanitize-recover=all -g1)
    target_link_options(${target} PUBLIC -fsanitize=${HEADWISE_SANITIZE})
  endif()
endfunction()

# For code that is never the slow part. It compiles in half the time, which counts most under a sanitizer.
set(cold_optimisation -Os)
if(HEADWISE_SANITIZE)
  set(cold_optimisation -O0)
endif()
