# What other programs load. Each is a shim over the C API.

set(HEADWISE_GGML_SOURCE "" CACHE PATH "The llama.cpp or ggml tree to build the ggml back end for")

# The sources are those of the folders that follow.
function(headwise_add_plugin target)
  list(TRANSFORM ARGN REPLACE ".+" "src/plugins/\\0/*.cpp" OUTPUT_VARIABLE patterns)
  file(GLOB sources CONFIGURE_DEPENDS ${patterns})
  add_library(${target} MODULE ${sources})
  headwise_configure(${target})
  headwise_unite(${target})
  target_link_libraries(${target} PRIVATE ${CMAKE_DL_LIBS})
  set_target_properties(${target} PROPERTIES INSTALL_RPATH $<IF:$<PLATFORM_ID:Darwin>,@loader_path,$ORIGIN>)
  # A host may close it while it still holds pointers into it.
  target_link_options(${target} PRIVATE $<$<NOT:$<PLATFORM_ID:Darwin,Windows>>:LINKER:-z,nodelete>)
endfunction()

headwise_add_plugin(headwise_onnxruntime onnxruntime)
target_compile_options(headwise_onnxruntime PRIVATE ${warm_optimisation})
target_link_libraries(headwise_onnxruntime PRIVATE headwise_c)

if(CMAKE_SYSTEM_NAME STREQUAL "Linux" AND CMAKE_SIZEOF_VOID_P EQUAL 8)
  # It holds the engine, so that it is one file to copy.
  headwise_add_plugin(headwise_preload ggml ggml/preload)
  target_sources(headwise_preload PRIVATE $<TARGET_OBJECTS:headwise_c_objects>)
  target_link_libraries(headwise_preload PRIVATE headwise_engine)
  set_target_properties(headwise_preload PROPERTIES INSTALL_RPATH "")
  target_link_options(headwise_preload PRIVATE
    LINKER:--version-script=${PROJECT_SOURCE_DIR}/src/plugins/ggml/preload/exports.map,-Bsymbolic,--gc-sections)
  # The system's C++ library, loaded first, would take the place of a newer one that the program brings.
  include(CheckLinkerFlag)
  check_linker_flag(CXX "-static-libstdc++;-static-libgcc" HEADWISE_HAS_STATIC_RUNTIME)
  if(HEADWISE_HAS_STATIC_RUNTIME AND NOT HEADWISE_SANITIZE)
    target_link_options(headwise_preload PRIVATE -static-libstdc++ -static-libgcc)
  endif()
  if(NOT PROJECT_IS_TOP_LEVEL)
    set_target_properties(headwise_preload PROPERTIES EXCLUDE_FROM_ALL ON)
  elseif(SKBUILD)
    install(TARGETS headwise_preload LIBRARY DESTINATION headwise/lib)
  endif()
endif()

if(HEADWISE_GGML_SOURCE)
  set(ggml ${HEADWISE_GGML_SOURCE})
  if(EXISTS ${ggml}/ggml/CMakeLists.txt)
    set(ggml ${ggml}/ggml)
  endif()
  if(NOT EXISTS ${ggml}/src/ggml-backend-impl.h)
    message(FATAL_ERROR "HEADWISE_GGML_SOURCE is ${HEADWISE_GGML_SOURCE}; expected the source of llama.cpp or ggml")
  endif()
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${ggml}/CMakeLists.txt)
  file(STRINGS ${ggml}/CMakeLists.txt ggml_version REGEX "^set\\(GGML_VERSION_(MAJOR|MINOR|PATCH) [0-9]+\\)")
  list(TRANSFORM ggml_version REPLACE "[^0-9]" "")
  list(JOIN ggml_version . ggml_version)
  headwise_add_plugin(headwise_ggml ggml ggml/backend)
  target_link_libraries(headwise_ggml PRIVATE headwise_c)
  target_include_directories(headwise_ggml SYSTEM PRIVATE ${ggml}/include ${ggml}/src)
  target_compile_definitions(headwise_ggml PRIVATE HEADWISE_GGML_VERSION="${ggml_version}")
endif()

if(SKBUILD)
  install(TARGETS headwise_onnxruntime LIBRARY DESTINATION headwise/lib)
  # ggml's structs change from build to build, so the package holds the back end's source, for `headwise llama build`.
  install(DIRECTORY src/plugins/ggml DESTINATION headwise/plugins PATTERN preload EXCLUDE)
endif()
