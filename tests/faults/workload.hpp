// Typical work, for tests that make one call after another fail beneath it.
#pragma once

#include <functional>
#include <string>
#include <vector>

#include "tests/support/checks.hpp"

namespace test {

/// Each returns the codes of the errors that it met. It fails the test if a future does not settle,
/// a success has a wrong byte, or later work does not get through once `mend` has been called.
using Codes = std::vector<pl::Errc>;
using Mend = std::function<void()>;

/// Launches, views, a flood of small copies, and a staged one, on two devices.
Codes work_within(const std::vector<std::string>& devices, const Mend& mend);

struct Link {
  std::vector<std::string> devices;  ///< One for each runtime.
  bool over_tcp = false;             ///< Else by `ipc`, and a Unix socket.
};
/// Small, large, scattered and relayed transfers.
Codes work_with_peer(const Link& link, const Mend& mend);

/// A client that writes, copies and reads.
Codes work_on_node(const std::vector<std::string>& devices, const Mend& mend);

}  // namespace test
