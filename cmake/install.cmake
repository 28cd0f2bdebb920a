# The installed package: one shared library, its headers, and the program. The library holds all
# layers, so that a user of it needs none of their headers or packages.
include(CMakePackageConfigHelpers)
include(GNUInstallDirs)

set(exports ${CMAKE_CURRENT_LIST_DIR}/exports.map)
set(nothing ${PROJECT_BINARY_DIR}/shared.cpp)  # A target must have a source.
file(CONFIGURE OUTPUT ${nothing} CONTENT "")
add_library(peerlane_shared SHARED ${nothing})
target_link_libraries(peerlane_shared PRIVATE $<LINK_LIBRARY:WHOLE_ARCHIVE,peerlane>)
target_link_options(peerlane_shared PRIVATE LINKER:--version-script=${exports} LINKER:--no-undefined)
target_compile_features(peerlane_shared PUBLIC cxx_std_20)
# Options and reports gain members, so only releases of one minor version share an ABI.
set_target_properties(peerlane_shared PROPERTIES
  OUTPUT_NAME peerlane EXPORT_NAME peerlane LINK_DEPENDS ${exports}
  VERSION ${PROJECT_VERSION} SOVERSION ${PROJECT_VERSION_MAJOR}.${PROJECT_VERSION_MINOR})

set(package_directory ${CMAKE_INSTALL_LIBDIR}/cmake/peerlane)
install(TARGETS peerlane_shared EXPORT peerlane INCLUDES DESTINATION ${CMAKE_INSTALL_INCLUDEDIR})
install(DIRECTORY ${PROJECT_SOURCE_DIR}/include/peerlane TYPE INCLUDE)
install(EXPORT peerlane NAMESPACE peerlane:: FILE peerlaneTargets.cmake DESTINATION ${package_directory})
write_basic_package_version_file(${PROJECT_BINARY_DIR}/peerlaneConfigVersion.cmake
  COMPATIBILITY SameMajorVersion)
install(FILES ${CMAKE_CURRENT_LIST_DIR}/peerlaneConfig.cmake ${PROJECT_BINARY_DIR}/peerlaneConfigVersion.cmake
  DESTINATION ${package_directory})
if(TARGET peerlane_program)
  install(TARGETS peerlane_program)
endif()
