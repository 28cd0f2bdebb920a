// What the fuzzer feeds. Each takes any bytes, and aborts if the product misbehaves.
#pragma once

#include <cstdio>
#include <cstdlib>
#include <string_view>

namespace test::fuzz {

void feed_text(std::string_view input);
void feed_config(std::string_view input);
void feed_cache(std::string_view input);
void feed_frames(std::string_view input);
void feed_requests(std::string_view input);

inline void require(bool holds, const char* what) {
  if (holds) return;
  std::fprintf(stderr, "BROKEN: %s\n", what);
  std::abort();
}

}  // namespace test::fuzz
