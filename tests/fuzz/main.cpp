// Under libFuzzer, PEERLANE_FUZZ names the target. Without it, this is a test that feeds each
// target the inputs that once broke it, and seeded random ones.
#include <map>
#include <random>
#include <string>

#include "base/environment.hpp"
#include "tests/fuzz/targets.hpp"

namespace {

using namespace test::fuzz;

const auto& targets() {
  static const std::map<std::string, void (*)(std::string_view)> all{{"text", feed_text},
                                                                     {"config", feed_config},
                                                                     {"cache", feed_cache},
                                                                     {"frames", feed_frames},
                                                                     {"requests", feed_requests}};
  return all;
}

}  // namespace

#ifdef PEERLANE_LIBFUZZER
// NOLINTNEXTLINE(readability-identifier-naming)
extern "C" int LLVMFuzzerTestOneInput(const char* bytes, std::size_t size) {
  static const auto feed = targets().at(peerlane::environment("PEERLANE_FUZZ"));
  feed({bytes, size});
  return 0;
}
#else
int main() {
  std::mt19937 random(1);
  for (const auto& [name, feed] : targets()) {
    for (int round = 0; round < 200; ++round) {
      std::string input(random() % 64, '\0');
      for (char& each : input) each = static_cast<char>(random() % (round % 2 == 0 ? 256 : 12));
      feed(input);
    }
  }
}
#endif
