// Under libFuzzer, PEERLANE_FUZZ names the target, and the first argument is its corpus. Without
// it, this is a test that feeds each target its seeds, its findings, and seeds with a few bytes
// changed.
#include <filesystem>
#include <map>
#include <random>
#include <string>

#include "base/environment.hpp"
#include "base/files.hpp"
#include "tests/fuzz/targets.hpp"

namespace {

using namespace test::fuzz;

const auto& targets() {
  static const std::map<std::string, Target> all{
      {"text", text_target()},     {"config", config_target()}, {"cache", cache_target()},
      {"layout", layout_target()}, {"frames", frames_target()}, {"requests", requests_target()}};
  return all;
}

void replay(const Target& target) {
  for (const std::string& seed : target.seeds) target.feed(seed, true);
  for (const std::string& finding : target.findings) target.feed(finding, false);
}

}  // namespace

#ifdef PEERLANE_LIBFUZZER
namespace {

const Target& chosen() {
  static const Target& target = targets().at(peerlane::environment("PEERLANE_FUZZ"));
  return target;
}

}  // namespace

// NOLINTBEGIN(readability-identifier-naming)
extern "C" int LLVMFuzzerInitialize(const int* argc, char*** argv) {
  if (*argc < 2 || !std::filesystem::is_directory((*argv)[1])) return 0;
  replay(chosen());
  for (int count = 0; const std::string& seed : chosen().seeds)
    peerlane::write_file(std::string((*argv)[1]) + "/seed-" + std::to_string(++count), seed);
  return 0;
}

extern "C" int LLVMFuzzerTestOneInput(const char* bytes, std::size_t size) {
  chosen().feed({bytes, size}, false);
  return 0;
}
// NOLINTEND(readability-identifier-naming)
#else
int main() {
  std::mt19937 random(1);
  for (const auto& [name, target] : targets()) {
    std::fprintf(stderr, "%s\n", name.c_str());
    replay(target);
    for (std::size_t round = 0; round < 200; ++round) {
      std::string input = target.seeds[round % target.seeds.size()];
      for (auto left = 1 + random() % 4; left > 0; --left)
        input[random() % input.size()] = static_cast<char>(random() % (left % 2 == 0 ? 12 : 256));
      target.feed(input, false);
    }
  }
}
#endif
