#pragma once

#include <sys/types.h>

#include <string>
#include <vector>

namespace peerlane::cli {

/// This program again, with PEERLANE_SECRET set and no output. It is killed with this object, or
/// with this process.
class SecondProcess {
 public:
  SecondProcess(std::vector<std::string> arguments, const std::string& secret);
  SecondProcess(const SecondProcess&) = delete;
  SecondProcess& operator=(const SecondProcess&) = delete;
  ~SecondProcess();

 private:
  pid_t pid_;
};

}  // namespace peerlane::cli
