#pragma once

#include <cstdint>
#include <string>
#include <vector>

namespace test {

/// From now on, in this process, `fopen` and `rename` fail below `directory` with one of `errors`,
/// once in `period` calls on average.
void fail_file_calls(const std::string& directory, const std::vector<int>& errors, unsigned period,
                     std::uint32_t seed);

}  // namespace test
