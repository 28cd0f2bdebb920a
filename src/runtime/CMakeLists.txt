peerlane_engine_sources(hot copy_calls.cpp launch_calls.cpp launch_operations.cpp local_memory.cpp
  local_service.cpp memory_operations.cpp streaming_read_operation.cpp streaming_write.cpp)
