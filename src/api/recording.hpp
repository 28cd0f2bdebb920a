#pragma once

#include <vector>

#include "runtime/call.hpp"

namespace peerlane::detail {

/// While it lives, it takes this thread's calls to one service, which then do not run.
class Recording {
 public:
  /// Throws `invalid_argument` if there is one already.
  explicit Recording(const Service& service) : service_(service), outer_(innermost) {
    if (of(service) != nullptr)
      raise(Errc::invalid_argument,
            "this thread is recording already; record one plan, and run it within the other");
    innermost = this;
  }
  Recording(const Recording&) = delete;
  Recording& operator=(const Recording&) = delete;
  ~Recording() { innermost = outer_; }

  /// Null unless this thread is recording the calls to it.
  static Recording* of(const Service& service) noexcept {
    Recording* each = innermost;
    while (each != nullptr && &each->service_ != &service) each = each->outer_;
    return each;
  }

  /// For the calls that would wait for operations, or come between them.
  static Service& refused_by(Service& service) {
    if (of(service) != nullptr)
      raise(Errc::invalid_argument,
            "a plan holds only launches, fills, copies, sends, receives, gets and puts; make this "
            "call before record(), or beside run()");
    return service;
  }

  /// Returns the call's future, which is empty.
  template <class Result>
  Result add(Call call) {
    calls.push_back(std::move(call));
    return {};
  }

  std::vector<Call> calls;

 private:
  static constinit inline thread_local Recording* innermost = nullptr;

  const Service& service_;
  Recording* const outer_;
};

}  // namespace peerlane::detail
