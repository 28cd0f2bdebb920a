#pragma once

#include <nlohmann/json.hpp>
#include <set>

#include "base/clock.hpp"
#include "base/failure.hpp"
#include "tools/cli/output.hpp"

namespace peerlane::cli {

/// Its name, versions and devices, and its RDMA adapters.
Json describe_machine(const Runtime& runtime);
void print_machine(const Json& machine);

/// What a selftest has found: a table that grows as it goes, or JSON at its end.
class SelftestResults {
 public:
  explicit SelftestResults(bool as_json) : as_json_(as_json) {}

  /// The `result` and `detail` of a check that has failed with `failure`, or else has passed.
  static Json verdict(const Failure& failure, const std::string& detail = {});
  static Json verdict_of(std::string_view result, const std::string& detail) {
    return {{"result", result}, {"detail", detail}};
  }

  /// `from` and `to` are numbers or names.
  void note(std::string_view check, const Json& from, const Json& to, const Json& verdict);
  /// A route is not tried again once it has timed out. Null unless it has.
  [[nodiscard]] Json skipped(std::string_view check) const;
  /// Prints the end, or the document with the results added. Returns the exit status.
  [[nodiscard]] int conclude(Json document) const;

 private:
  const bool as_json_;
  const Time start_ = Clock::now();
  Json checks_ = Json::array();
  unsigned failures_ = 0;
  std::set<std::string, std::less<>> timed_out_;
};

}  // namespace peerlane::cli
