# What all of the project's targets share.

if(PEERLANE_SANITIZE)
  add_compile_options(-fsanitize=${PEERLANE_SANITIZE} -fno-sanitize-recover=all -fno-omit-frame-pointer)
  add_link_options(-fsanitize=${PEERLANE_SANITIZE})
endif()

# Warnings, the language level and the include paths of the project's own code.
function(peerlane_own_code target)
  target_compile_features(${target} PUBLIC cxx_std_20)
  # Parsing the same headers is most of the time of a build and of clang-tidy, so files share units.
  set_target_properties(${target} PROPERTIES
    CXX_EXTENSIONS OFF POSITION_INDEPENDENT_CODE ON UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 8)
  target_compile_options(${target} PRIVATE
    -Wall -Wextra -Wpedantic -Wshadow -Wconversion -fno-semantic-interposition
    $<$<BOOL:${PEERLANE_WERROR}>:-Werror>)
  target_include_directories(${target} PRIVATE
    ${PROJECT_SOURCE_DIR}/include ${PROJECT_SOURCE_DIR}/src ${PROJECT_SOURCE_DIR})
  target_link_libraries(${target} PRIVATE fmt::fmt Boost::headers Threads::Threads)
endfunction()

function(peerlane_library target)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" "" "SOURCES;USES")
  add_library(${target} STATIC ${arg_SOURCES})
  peerlane_own_code(${target})
  target_link_libraries(${target} PRIVATE ${arg_USES})
endfunction()

# Adds files to peerlane_engine. Those of one `unit` are compiled together, whatever their folders:
# a call passes through most files of the unit `hot`, where they inline into each other.
function(peerlane_engine_sources unit)
  target_sources(peerlane_engine PRIVATE ${ARGN})
  set_source_files_properties(${ARGN} TARGET_DIRECTORY peerlane_engine PROPERTIES UNITY_GROUP ${unit})
endfunction()

# Makes <embedded/NAME.hpp>, with the text of each file as peerlane::embedded::<its stem>.
function(peerlane_embed target name)
  set(text "#pragma once\n#include <string_view>\nnamespace peerlane::embedded {\n")
  foreach(file IN LISTS ARGN)
    get_filename_component(stem ${file} NAME_WE)
    file(READ ${file} contents)
    string(APPEND text "inline constexpr std::string_view ${stem} = R\"embedded(${contents})embedded\";\n")
    set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${file})
  endforeach()
  string(APPEND text "}\n")
  set(header ${CMAKE_CURRENT_BINARY_DIR}/generated/embedded/${name}.hpp)
  file(WRITE ${header}.new "${text}")
  file(COPY_FILE ${header}.new ${header} ONLY_IF_DIFFERENT)
  target_include_directories(${target} SYSTEM PRIVATE ${CMAKE_CURRENT_BINARY_DIR}/generated)
endfunction()
