#pragma once

#include <cstdint>
#include <string>

namespace test {

/// Makes one call fail for want of memory, after `skip` have passed. It counts those of the whole
/// program that make, connect, watch, read or write a socket, or make shared memory.
void fail_socket_call(std::uint64_t skip);

/// Ends that, and returns the call that failed, or nothing.
std::string mend_sockets();

}  // namespace test
