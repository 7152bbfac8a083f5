add_library(headwise_cases OBJECT arrays.cpp cases.cpp)
headwise_configure(headwise_cases)
headwise_unite(headwise_cases)
target_compile_options(headwise_cases PRIVATE -O1)
if(NOT HEADWISE_BUILD_TESTS)
  return()
endif()

include(${PROJECT_SOURCE_DIR}/cmake/GoogleTest.cmake)

file(GLOB test_sources CONFIGURE_DEPENDS *_test.cpp guarded_page.cpp main.cpp)
set_source_files_properties(guarded_page.cpp PROPERTIES SKIP_UNITY_BUILD_INCLUSION "${WIN32}")  # For <windows.h>'s macros.
add_executable(headwise_tests ${test_sources})
headwise_configure(headwise_tests)
headwise_unite(headwise_tests)
target_compile_options(headwise_tests PRIVATE ${cold_optimisation})
target_link_libraries(headwise_tests PRIVATE headwise_cases headwise headwise_c GTest::gtest)

# Only compiled here, so that they stay in step and are linted. `make fuzz` links them.
if(HEADWISE_BUILD_PYTHON)
  add_library(headwise_fuzzer OBJECT ../fuzz/network_fuzzer.cpp ../fuzz/model_file_fuzzer.cpp)
  headwise_configure(headwise_fuzzer)
  target_compile_options(headwise_fuzzer PRIVATE -O0)
endif()

foreach(example IN ITEMS main train)
  add_executable(example_${example} ${PROJECT_SOURCE_DIR}/examples/cpp/${example}.cpp)
  headwise_configure(example_${example})
  target_link_libraries(example_${example} PRIVATE headwise)
endforeach()
add_test(NAME example_main COMMAND example_main)
# These two train for a minute under QEMU, and check nothing that depends on the processor.
if(CMAKE_CROSSCOMPILING_EMULATOR MATCHES qemu)
  set(skipped --gtest_filter=-Model.AWarmStepAllocatesNothing)
else()
  add_test(NAME example_train COMMAND example_train)
endif()

enable_language(C)
add_executable(example_c ${PROJECT_SOURCE_DIR}/examples/c/main.c)
set_target_properties(example_c PROPERTIES C_STANDARD 99 C_EXTENSIONS OFF)
target_compile_options(example_c PRIVATE -Wall -Wextra -pedantic-errors)
target_link_libraries(example_c PRIVATE headwise_c)
add_test(NAME example_c COMMAND example_c)
add_test(NAME c_symbols COMMAND ${CMAKE_COMMAND} -DNM=${CMAKE_NM} -DOBJDUMP=${CMAKE_OBJDUMP} -DLIBRARY=$<TARGET_FILE:headwise_c>
  -P ${CMAKE_CURRENT_SOURCE_DIR}/check_c_symbols.cmake)

# The 16-bit products that a processor may have and yet not choose by itself.
if(NOT HEADWISE_SANITIZE)
  set(products_avx2 int16)
  set(products_avx512 vnni bfloat16)
  set(products_neon float16 bfloat16)
  set(products_wide vnni bfloat16)
endif()

# An emulator is slow at Arm's, so each takes only the tests that reach its own code.
set(filter_neon_float16 NarrowCases.Match*:*Named*/1:*AWide*/1:*LargeMean/1)
set(filter_neon_bfloat16 NarrowCases.*:*Named*/0:*AWide*/0:*LargeMean/0:*ThatCancel/0:*HiddenKeys*/0:*Ends*/0:*Padding*/0)

foreach(isa IN LISTS HEADWISE_ISAS)
  add_test(NAME ${isa} COMMAND headwise_tests --gtest_brief=1 ${skipped})
  set_tests_properties(${isa} PROPERTIES ENVIRONMENT HEADWISE_ISA=${isa} SKIP_RETURN_CODE 77)
  foreach(product IN LISTS products_${isa})
    set(filter *Narrow*:*BlockProducts*)
    if(DEFINED filter_${isa}_${product})
      set(filter ${filter_${isa}_${product}})
    endif()
    add_test(NAME ${isa}_${product} COMMAND headwise_tests --gtest_brief=1 --gtest_filter=${filter})
    set_tests_properties(${isa}_${product} PROPERTIES
      ENVIRONMENT "HEADWISE_ISA=${isa};HEADWISE_PRODUCT=${product}" SKIP_RETURN_CODE 77)
  endforeach()
  if(isa STREQUAL neon AND CMAKE_CROSSCOMPILING_EMULATOR)
    # A core with none of the extensions, on which their instructions would end the process.
    add_test(NAME neon_plain COMMAND headwise_tests --gtest_brief=1
      --gtest_filter=*ProductThatIsNamed*:*BlockProducts.EveryCount*:*BlockProducts.Huge*:*BlockProducts.Scales*)
    set_tests_properties(neon_plain PROPERTIES ENVIRONMENT QEMU_CPU=cortex-a72)
  endif()
  if(NOT HEADWISE_SANITIZE)
    add_test(NAME ${isa}_symbols COMMAND ${CMAKE_COMMAND} -DNM=${CMAKE_NM} -DISA=${isa}
      "-DOBJECTS=$<TARGET_OBJECTS:headwise_engine_${isa}>;$<TARGET_OBJECTS:headwise_models_${isa}>"
      -P ${CMAKE_CURRENT_SOURCE_DIR}/check_symbols.cmake)
  endif()
endforeach()
