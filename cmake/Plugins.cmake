# What other programs load. Each is a shim over the C API.

set(HEADWISE_GGML_SOURCE "" CACHE PATH "The llama.cpp or ggml tree to build the ggml back end for")

function(headwise_add_plugin target folder)
  file(GLOB sources CONFIGURE_DEPENDS src/plugins/${folder}/*.cpp)
  add_library(${target} MODULE ${sources})
  headwise_configure(${target})
  headwise_unite(${target})
  target_link_libraries(${target} PRIVATE headwise_c ${CMAKE_DL_LIBS})
  set_target_properties(${target} PROPERTIES INSTALL_RPATH $<IF:$<PLATFORM_ID:Darwin>,@loader_path,$ORIGIN>)
  # A host may close it while it still holds pointers into it.
  target_link_options(${target} PRIVATE $<$<NOT:$<PLATFORM_ID:Darwin,Windows>>:LINKER:-z,nodelete>)
endfunction()

headwise_add_plugin(headwise_onnxruntime onnxruntime)
target_compile_options(headwise_onnxruntime PRIVATE ${warm_optimisation})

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
  headwise_add_plugin(headwise_ggml ggml)
  target_include_directories(headwise_ggml SYSTEM PRIVATE ${ggml}/include ${ggml}/src)
  target_compile_definitions(headwise_ggml PRIVATE HEADWISE_GGML_VERSION="${ggml_version}")
endif()

if(SKBUILD)
  install(TARGETS headwise_onnxruntime LIBRARY DESTINATION headwise/lib)
  # ggml's structs change from build to build, so the package holds this one's source, for `headwise llama build`.
  install(DIRECTORY src/plugins/ggml DESTINATION headwise/plugins)
endif()
