// It takes the place of two of the C library's functions, for the whole program.
#include "tests/unit/failing_files.hpp"

#include <dlfcn.h>

#include <cerrno>
#include <cstdio>
#include <random>

namespace {

struct Plan {
  std::string directory;
  std::vector<int> errors;
  unsigned period;
  std::mt19937 random;
};
Plan* plan = nullptr;

bool fails(std::string_view path) {
  if (plan == nullptr || !path.starts_with(plan->directory) || plan->random() % plan->period != 0)
    return false;
  errno = plan->errors[plan->random() % plan->errors.size()];
  return true;
}

}  // namespace

void test::fail_file_calls(const std::string& directory, const std::vector<int>& errors,
                           unsigned period, std::uint32_t seed) {
  static Plan current{};
  plan = &(current = {directory, errors, period, std::mt19937(seed)});
}

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name)
std::FILE* fopen(const char* path, const char* mode) {
  return fails(path) ? nullptr
                     : reinterpret_cast<std::FILE* (*)(const char*, const char*)>(
                           dlsym(RTLD_NEXT, "fopen"))(path, mode);
}

int rename(const char* from, const char* to) noexcept {
  return fails(to) ? -1
                   : reinterpret_cast<int (*)(const char*, const char*)>(
                         dlsym(RTLD_NEXT, "rename"))(from, to);
}
// NOLINTEND(readability-inconsistent-declaration-parameter-name)
