#include "tools/bench/result.hpp"

#include <unistd.h>

#include <algorithm>
#include <fstream>

namespace peerlane::bench {

double Samples::percentile(unsigned percent) const {
  std::vector<double> sorted = values_;
  std::sort(sorted.begin(), sorted.end());
  return sorted[(sorted.size() * percent + 99) / 100 - 1];
}

double resident_bytes() {
  double total = 0;
  double resident = 0;
  std::ifstream("/proc/self/statm") >> total >> resident;
  return resident * static_cast<double>(sysconf(_SC_PAGESIZE));
}

void repeat(Clock::duration time, std::initializer_list<Result*> results,
            const std::function<void()>& round) {
  round();
  for (Result* result : results) result->own = result->bare = {};
  const Time end = Clock::now() + time;
  for (unsigned done = 0; done < 5 || Clock::now() < end; ++done) round();
}

}  // namespace peerlane::bench
