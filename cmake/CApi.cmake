# headwise::c: the engine behind a C99 header, in a shared library that exports nothing else.

file(GLOB c_sources CONFIGURE_DEPENDS src/engine/c/*.cpp)
add_library(headwise_c_objects OBJECT ${c_sources})
headwise_configure(headwise_c_objects)
headwise_unite(headwise_c_objects)
target_compile_definitions(headwise_c_objects PRIVATE HEADWISE_VERSION="${PROJECT_VERSION}")
target_compile_options(headwise_c_objects PRIVATE ${warm_optimisation})
add_library(headwise_c SHARED $<TARGET_OBJECTS:headwise_c_objects>)
add_library(headwise::c ALIAS headwise_c)
headwise_configure(headwise_c)
target_include_directories(headwise_c PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>)
target_link_libraries(headwise_c PRIVATE headwise_engine)
set_target_properties(headwise_c PROPERTIES EXPORT_NAME c LINKER_LANGUAGE CXX)
if(APPLE)
  target_link_options(headwise_c PRIVATE LINKER:-exported_symbol,_headwise_*)
elseif(WIN32)
  target_sources(headwise_c PRIVATE src/engine/c/exports.def)
else()
  # Hidden visibility leaves the standard library's templates exported. And it stays loaded, as its threads stay alive.
  target_link_options(headwise_c PRIVATE
    LINKER:--version-script=${PROJECT_SOURCE_DIR}/src/engine/c/exports.map LINKER:-z,nodelete)
endif()

# Installs headwise.pc, which finds the rest from its own place.
function(headwise_install_pkg_config library_directory include_directory)
  foreach(directory IN ITEMS library_directory include_directory)
    cmake_path(ABSOLUTE_PATH ${directory} BASE_DIRECTORY ${CMAKE_INSTALL_PREFIX} OUTPUT_VARIABLE absolute_${directory})
  endforeach()
  file(RELATIVE_PATH to_headers ${absolute_library_directory}/pkgconfig ${absolute_include_directory})
  configure_file(${PROJECT_SOURCE_DIR}/cmake/headwise.pc.in headwise.pc @ONLY)
  install(FILES ${CMAKE_CURRENT_BINARY_DIR}/headwise.pc DESTINATION ${library_directory}/pkgconfig)
endfunction()

# Makes the source tree's package look like the wheel's to a C program. `target` is built after headwise_c.
function(headwise_link_c_library target package)
  set(to_headers ../../include)
  configure_file(${PROJECT_SOURCE_DIR}/cmake/headwise.pc.in package/headwise.pc @ONLY)
  # The linker opens the first name, and the program then asks for the second, which has the version.
  add_custom_command(TARGET ${target} POST_BUILD
    COMMAND ${CMAKE_COMMAND} -E make_directory ${package}/lib/pkgconfig
    COMMAND ln -sf $<TARGET_LINKER_FILE:headwise_c> $<TARGET_FILE:headwise_c> ${package}/lib
    COMMAND ${CMAKE_COMMAND} -E copy ${CMAKE_CURRENT_BINARY_DIR}/package/headwise.pc ${package}/lib/pkgconfig
    COMMAND ln -sfn ../../include ${package}/include)
endfunction()

if(SKBUILD)
  # A wheel holds no symbolic links, so there the library has one name.
  install(TARGETS headwise_c DESTINATION headwise/lib)
  install(FILES include/headwise/c_api.h DESTINATION headwise/include/headwise)
  headwise_install_pkg_config(headwise/lib headwise/include)
else()
  set_target_properties(headwise_c PROPERTIES SOVERSION 1)
endif()
