#pragma once

#include <cstdlib>
#include <string>
#include <vector>

namespace peerlane {

/// A variable's value; `fallback` if it is unset or empty.
inline std::string environment(const char* name, const char* fallback = "") {
  const char* const value = std::getenv(name);
  return value != nullptr && *value != '\0' ? value : fallback;
}

/// The directories of a variable like PATH.
inline std::vector<std::string> path_list(const char* name) {
  const std::string all = environment(name);
  std::vector<std::string> directories;
  for (std::size_t start = 0; start < all.size(); start += directories.back().size() + 1) {
    directories.push_back(all.substr(start, all.find(':', start) - start));
  }
  std::erase(directories, "");
  return directories;
}

}  // namespace peerlane
