include(CMakePackageConfigHelpers)
include(GNUInstallDirs)

set(package_directory ${CMAKE_INSTALL_LIBDIR}/cmake/headwise)
install(TARGETS headwise headwise_engine headwise_models headwise_c EXPORT headwise-targets
  INCLUDES DESTINATION ${CMAKE_INSTALL_INCLUDEDIR})
install(TARGETS headwise_onnxruntime LIBRARY DESTINATION ${CMAKE_INSTALL_LIBDIR})
if(TARGET headwise_cuda)
  install(TARGETS headwise_cuda EXPORT headwise-targets)
endif()
install(DIRECTORY include/headwise TYPE INCLUDE)
headwise_install_pkg_config(${CMAKE_INSTALL_LIBDIR} ${CMAKE_INSTALL_INCLUDEDIR})
install(EXPORT headwise-targets NAMESPACE headwise:: DESTINATION ${package_directory})
write_basic_package_version_file(headwise-config-version.cmake COMPATIBILITY AnyNewerVersion)
install(FILES cmake/headwise-config.cmake ${PROJECT_BINARY_DIR}/headwise-config-version.cmake
  DESTINATION ${package_directory})
