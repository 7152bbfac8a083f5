# Compiles kernels once for each instruction set. src/engine/cpu/isa.cpp chooses one at run time.

# The table of instruction sets, best first, with the features that each is compiled for and asks of the processor.
set(known_isas avx512 avx2 neon portable wide)
set(features_avx2 avx2 fma f16c)
set(features_avx512 ${features_avx2} avx512f avx512dq avx512bw avx512vl)
set(features_wide ${features_avx2})

set(default_isas portable)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64|amd64")
  list(APPEND default_isas avx2 avx512)
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64|arm64")
  list(APPEND default_isas neon)
endif()
set(HEADWISE_ISAS "${default_isas}" CACHE STRING "The instruction sets to compile the kernels for")
# For builds that are slow to compile: `common` is one that nearly every processor of this kind runs, `runnable` is
# all that this one runs, and `native` is the best of those.
if(HEADWISE_ISAS MATCHES "^(common|native|runnable)$")
  set(avx512_flag "")
  if(NOT HEADWISE_ISAS STREQUAL "common" AND EXISTS /proc/cpuinfo)
    file(STRINGS /proc/cpuinfo avx512_flag REGEX "avx512bw" LIMIT_COUNT 1)
  endif()
  if(NOT avx512_flag)
    list(REMOVE_ITEM default_isas avx512)
  endif()
  if(HEADWISE_ISAS STREQUAL "runnable")
    set(HEADWISE_ISAS ${default_isas})
  else()
    list(POP_BACK default_isas HEADWISE_ISAS)
  endif()
endif()

# isa_table.h gives the table to C++: HEADWISE_FOR_EACH_ISA(row) calls row(name, whether this processor runs it).
set(rows "")
foreach(isa IN LISTS known_isas)
  if(isa IN_LIST HEADWISE_ISAS)
    list(TRANSFORM features_${isa} PREPEND -m OUTPUT_VARIABLE flags_${isa})
    # The builtin also asks whether the system saves the registers. Not every compiler's knows F16C, which comes with AVX2.
    list(REMOVE_ITEM features_${isa} f16c)
    list(TRANSFORM features_${isa} REPLACE ".+" " && __builtin_cpu_supports(\"\\0\")" OUTPUT_VARIABLE tests)
    string(APPEND rows " row(${isa}, true" ${tests} ")")
  endif()
endforeach()
set(generated_headers ${PROJECT_BINARY_DIR}/generated)
file(CONFIGURE OUTPUT ${generated_headers}/isa_table.h CONTENT "#define HEADWISE_FOR_EACH_ISA(row)${rows}\n")

# Adds src/<part>/<folder> to <part>_objects, once for each instruction set.
function(headwise_add_kernels part folder)
  file(GLOB_RECURSE sources CONFIGURE_DEPENDS src/${part}/${folder}/*.cpp)
  foreach(isa IN LISTS HEADWISE_ISAS)
    set(target headwise_${part}_${isa})
    add_library(${target} OBJECT ${sources})
    headwise_configure(${target})
    headwise_unite(${target})
    target_compile_definitions(${target} PRIVATE HEADWISE_ISA=${isa} HEADWISE_ISA_${isa})
    # Optimised in every build type: unoptimised, they would emit shared inline functions with these instructions.
    target_compile_options(${target} PRIVATE ${flags_${isa}} -O2)
    # They are vectorised by hand. The compiler would only move address arithmetic into the busy vector units.
    target_compile_options(${target} PRIVATE -fno-tree-vectorize -fno-tree-slp-vectorize)
    if(HEADWISE_SANITIZE)
      target_compile_definitions(${target} PRIVATE HEADWISE_SANITIZED)
    endif()
    if(HEADWISE_SANITIZE OR isa STREQUAL wide)
      target_compile_options(${target} PRIVATE -O1)
    endif()
    list(APPEND ${part}_objects ${target})
  endforeach()
  set(${part}_objects ${${part}_objects} PARENT_SCOPE)
endfunction()
