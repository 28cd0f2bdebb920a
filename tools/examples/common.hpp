#pragma once

#include <peerlane/peerlane.hpp>

#include <algorithm>
#include <iostream>
#include <string>
#include <vector>

/// Calls `run` with the devices named on the command line, or else with `least` or more of the
/// machine's. It returns whether its result is that of a single device. Returns the exit status.
template <class Run>
int run_example(int argc, char** argv, std::size_t least, Run run) {
  std::vector<std::string> names(argv + 1, argv + argc);
  if (!names.empty() && (names.size() < least || names[0].starts_with('-'))) {
    std::cerr << "usage: " << argv[0] << " [DEVICE...], with " << least
              << " or more, like cuda:0 or host\n";
    return 2;
  }
  try {
    if (names.empty()) {
      std::vector<peerlane::DeviceInfo> found = peerlane::devices();  // The GPUs, then `host`.
      if (found.size() > 1) found.pop_back();
      while (names.size() < std::max(least, found.size()))
        names.push_back(found[names.size() % found.size()].name);
    }
    const peerlane::Runtime runtime({.devices = names});
    const bool right = run(runtime);
    std::cout << "On " << names.size() << " devices, the result "
              << (right ? "matches" : "DIFFERS from") << " that of one.\n";
    return right ? 0 : 1;
  } catch (const std::exception& error) {
    std::cerr << argv[0] << ": " << error.what() << '\n';
    return 1;
  }
}

inline bool same(const peerlane::Bytes& one, const peerlane::Bytes& other) {
  return std::equal(one.begin(), one.end(), other.begin(), other.end());
}
