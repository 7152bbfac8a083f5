# The same cases run on the kernels' host emulation and on a GPU. They use no GoogleTest, so that they build offline.

function(add_cases target library memory_source)
  add_executable(${target} main.cpp ${memory_source})
  headwise_configure(${target})
  target_include_directories(${target} PRIVATE ../cpp)
  target_link_libraries(${target} PRIVATE headwise_cases headwise_engine ${library})
endfunction()

# Its fibers need the compiler's own longjmp, which the thread sanitizer cannot follow. The wide build differs only in
# its CPU kernels.
if(HEADWISE_BUILD_TESTS AND CMAKE_SYSTEM MATCHES Linux AND CMAKE_SYSTEM_PROCESSOR STREQUAL x86_64
    AND NOT HEADWISE_SANITIZE MATCHES thread AND NOT HEADWISE_ISAS STREQUAL wide)
  file(GLOB emulation CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/src/engine/cuda/emulation/*.cpp)
  add_library(headwise_cuda_emulated SHARED ${cuda_kernels} ${cuda_host_sources} ${emulation})
  headwise_configure(headwise_cuda_emulated)
  headwise_unite(headwise_cuda_emulated)
  set_source_files_properties(${cuda_kernels} PROPERTIES LANGUAGE CXX)
  target_include_directories(headwise_cuda_emulated PRIVATE ${PROJECT_SOURCE_DIR}/src/engine/cuda/emulation)
  target_compile_definitions(headwise_cuda_emulated PRIVATE HEADWISE_CUDA_EMULATED=1)
  target_compile_options(headwise_cuda_emulated PRIVATE -O1 -fno-strict-aliasing -fcf-protection=none)
  # GCC must not conclude that a switch of fibers leaves some registers alone.
  set_source_files_properties(${emulation} PROPERTIES
    COMPILE_OPTIONS "-O2;-fno-sanitize=all;$<$<CXX_COMPILER_ID:GNU>:-fno-ipa-ra>")
  if(HEADWISE_SANITIZE AND CMAKE_CXX_COMPILER_ID STREQUAL GNU)
    # Global and shared memory lie on the heap, and are what ASan watches. It cannot watch a fiber's stack.
    set_source_files_properties(${cuda_kernels} PROPERTIES COMPILE_OPTIONS --param=asan-stack=0)
  endif()
  add_cases(headwise_emulated_cases headwise_cuda_emulated host_memory.cpp)
  add_test(NAME cuda_emulation COMMAND headwise_emulated_cases)
endif()

if(HEADWISE_BUILD_GPU_TESTS)
  add_cases(headwise_gpu_cases headwise_cuda gpu_memory.cu)
endif()
