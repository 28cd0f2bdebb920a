peerlane_library(peerlane_base
  SOURCES call_stack.cpp completion.cpp failure.cpp files.cpp futex.cpp line_writer.cpp log.cpp names.cpp
          shared_library.cpp shared_memory.cpp thread.cpp topology.cpp units.cpp worker.cpp
  USES spdlog::spdlog ${CMAKE_DL_LIBS})

# Boost.Stacktrace finds files, lines and hidden names with the libbacktrace that comes with GCC.
# Without that, it knows only exported names.
execute_process(COMMAND ${CMAKE_CXX_COMPILER} -print-file-name=libbacktrace.a
  OUTPUT_VARIABLE backtrace OUTPUT_STRIP_TRAILING_WHITESPACE)
cmake_path(REPLACE_FILENAME backtrace include/backtrace.h OUTPUT_VARIABLE backtrace_header)
set_source_files_properties(call_stack.cpp PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
if(IS_ABSOLUTE "${backtrace}" AND EXISTS "${backtrace_header}")
  set(PEERLANE_HAS_LIBBACKTRACE 1 PARENT_SCOPE)
  target_link_libraries(peerlane_base PRIVATE ${backtrace})
  set_property(SOURCE call_stack.cpp PROPERTY COMPILE_DEFINITIONS BOOST_STACKTRACE_USE_BACKTRACE
    BOOST_STACKTRACE_BACKTRACE_FORCE_STATIC "BOOST_STACKTRACE_BACKTRACE_INCLUDE_FILE=\"${backtrace_header}\"")
endif()
