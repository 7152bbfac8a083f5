find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module ${SKBUILD_SABI_COMPONENT})
execute_process(COMMAND ${Python_EXECUTABLE} -m nanobind --cmake_dir
  OUTPUT_VARIABLE nanobind_ROOT OUTPUT_STRIP_TRAILING_WHITESPACE)
find_package(nanobind CONFIG REQUIRED)

file(GLOB binding_sources CONFIGURE_DEPENDS *.cpp)
# The stable ABI is used only where a wheel asks for it, from Python 3.12 on.
nanobind_add_module(_core STABLE_ABI NOMINSIZE NB_SUPPRESS_WARNINGS ${binding_sources})
headwise_configure(_core)
headwise_unite(_core)
foreach(runtime IN ITEMS nanobind-static nanobind-static-abi3)
  if(TARGET ${runtime})
    headwise_unite(${runtime})
  endif()
endforeach()
target_link_libraries(_core PRIVATE headwise ${CMAKE_DL_LIBS})
set(libraries _core)
if(TARGET headwise_cuda)
  add_dependencies(_core headwise_cuda)
  list(APPEND libraries headwise_cuda)
endif()

if(SKBUILD)
  install(TARGETS ${libraries} LIBRARY DESTINATION headwise)
else()
  # A development build runs from the source tree, where links stand for the wheel's other folders.
  set(package ${PROJECT_SOURCE_DIR}/python/headwise)
  set_target_properties(${libraries} PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${package})
  add_dependencies(_core headwise_onnxruntime)
  if(TARGET headwise_preload)
    add_dependencies(_core headwise_preload)
    set(preload $<TARGET_FILE:headwise_preload>)
  endif()
  headwise_link_c_library(_core ${package})
  add_custom_command(TARGET _core POST_BUILD
    COMMAND ln -sf $<TARGET_FILE:headwise_onnxruntime> ${preload} ${package}/lib
    COMMAND ln -sfn ../../src/plugins ${package}/plugins)
endif()
