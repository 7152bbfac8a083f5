# The CUDA back end: a shared library with no Python in it, which needs a driver only once it is called.

set(default_build_cuda AUTO)
if(DEFINED ENV{HEADWISE_BUILD_CUDA})
  set(default_build_cuda $ENV{HEADWISE_BUILD_CUDA})
endif()
set(HEADWISE_BUILD_CUDA ${default_build_cuda} CACHE STRING "ON, OFF, or AUTO to build it if there are nvcc and a GPU")
set(HEADWISE_CUDA_ARCHITECTURES "" CACHE STRING "Such as 80;90. By default this machine's GPUs, or else those two")
set(HEADWISE_CUDA_ONLY_SIZE "" CACHE STRING "64, 128 or 256 builds only that head size in bfloat16, for quick tuning")

file(GLOB cuda_kernels CONFIGURE_DEPENDS src/engine/cuda/kernels/*.cu)
file(GLOB cuda_host_sources CONFIGURE_DEPENDS src/engine/cuda/*.cpp)
foreach(part IN ITEMS element formats problem tensor views)
  list(APPEND cuda_host_sources ${PROJECT_SOURCE_DIR}/src/engine/core/${part}.cpp)
endforeach()

if(NOT HEADWISE_BUILD_CUDA)
  return()
endif()
execute_process(COMMAND nvidia-smi --query-gpu=compute_cap --format=csv,noheader OUTPUT_VARIABLE report ERROR_QUIET)
string(REGEX MATCHALL "([89]|[1-9][0-9])\\.[0-9]\n" present "${report}")
string(REGEX REPLACE "[.\n]" "" present "${present}")
if(HEADWISE_BUILD_CUDA STREQUAL "AUTO")
  if(present)
    include(CheckLanguage)
    check_language(CUDA)
  endif()
  if(NOT present OR NOT CMAKE_CUDA_COMPILER)
    return()
  endif()
  execute_process(COMMAND ${CMAKE_CUDA_COMPILER} --version OUTPUT_VARIABLE version)
  execute_process(COMMAND ${CMAKE_CUDA_COMPILER} --list-gpu-code OUTPUT_VARIABLE known ERROR_QUIET)
  string(REGEX MATCHALL "[0-9]+" known "${known}")
  set(unknown ${present})
  list(REMOVE_ITEM unknown ${known} "")
  string(REGEX REPLACE ".*release ([0-9.]+).*" "\\1" version "${version}")
  if(version VERSION_LESS 12.1 OR (unknown AND NOT HEADWISE_CUDA_ARCHITECTURES))
    message(WARNING "Headwise is built without CUDA: ${CMAKE_CUDA_COMPILER} is older than 12.1, or than this GPU")
    return()
  endif()
endif()
enable_language(CUDA)
if(CMAKE_CUDA_COMPILER_VERSION VERSION_LESS 12.1)
  message(FATAL_ERROR "Headwise needs nvcc 12.1 or later, or HEADWISE_BUILD_CUDA=OFF; found ${CMAKE_CUDA_COMPILER_VERSION}")
endif()

# One PTX serves every architecture, so the compiler's slow front half runs once.
if(HEADWISE_CUDA_ARCHITECTURES OR present)
  set(codes ${HEADWISE_CUDA_ARCHITECTURES})
  if(NOT codes)
    set(codes ${present})
  endif()
  list(REMOVE_DUPLICATES codes)
  list(TRANSFORM codes PREPEND sm_)
else()
  set(codes sm_80 sm_90 compute_80)
endif()
list(TRANSFORM codes PREPEND --generate-code=arch=compute_80,code=)

add_library(headwise_cuda SHARED ${cuda_kernels} ${cuda_host_sources} src/engine/cuda/gpu/runtime.cu)
add_library(headwise::cuda ALIAS headwise_cuda)
headwise_configure(headwise_cuda)
target_include_directories(headwise_cuda PRIVATE src/engine/cuda/gpu)
target_compile_definitions(headwise_cuda PRIVATE HEADWISE_CUDA_EMULATED=0
  $<$<BOOL:${HEADWISE_CUDA_ONLY_SIZE}>:HEADWISE_CUDA_ONLY_SIZE=${HEADWISE_CUDA_ONLY_SIZE}>)
# Only explicit multiply-adds fuse, as on the CPU.
target_compile_options(headwise_cuda PRIVATE
  $<$<COMPILE_LANGUAGE:CUDA>:-std=c++20 --expt-relaxed-constexpr -fmad=false -lineinfo ${codes}>)
target_link_options(headwise_cuda PRIVATE LINKER:--exclude-libs,ALL LINKER:--no-undefined)
set_target_properties(headwise_cuda PROPERTIES
  CUDA_ARCHITECTURES OFF CUDA_RUNTIME_LIBRARY Static CUDA_VISIBILITY_PRESET hidden EXPORT_NAME cuda)

set(spill_flags -Xptxas=--warn-on-spills)
if(HEADWISE_WARNINGS_AS_ERRORS)
  list(APPEND spill_flags --Werror=all-warnings -Xptxas=--warning-as-error)
endif()
foreach(kernel IN ITEMS forward query_gradients key_gradients)
  set_source_files_properties(src/engine/cuda/kernels/${kernel}.cu PROPERTIES COMPILE_OPTIONS "${spill_flags}")
endforeach()

add_executable(headwise_time_kernel EXCLUDE_FROM_ALL tools/time_kernel.cu
  src/engine/attention/cuda.cpp src/engine/attention/validate_options.cpp src/engine/attention/validate_shapes.cpp
  src/engine/attention/validate_memory.cpp src/engine/attention/validate_results.cpp src/engine/core/overlap.cpp
  src/engine/core/element.cpp src/engine/core/formats.cpp src/engine/core/problem.cpp src/engine/core/tensor.cpp
  src/engine/core/views.cpp)
headwise_configure(headwise_time_kernel)
target_compile_options(headwise_time_kernel PRIVATE $<$<COMPILE_LANGUAGE:CUDA>:-std=c++20>)
target_link_libraries(headwise_time_kernel PRIVATE headwise_cuda)
