#pragma once

#include <boost/intrusive/list.hpp>
#include <boost/unordered/unordered_flat_map.hpp>
#include <map>
#include <set>
#include <vector>

#include "client/request.hpp"

namespace peerlane::client {

/// A client's requests that have no answer yet, and the failures that `sync` has yet to throw.
/// Guarded by its link's mutex.
class RequestTable {
 public:
  /// Keeps a reference of its own.
  void add(Request& request);
  [[nodiscard]] Request* find(std::uint64_t serial) const;
  /// Null if there is none.
  RequestPtr take(std::uint64_t serial);
  std::vector<RequestPtr> take_all();

  void note_failure(Request& request);

  /// One of the device's, up to `serial`, that has no answer; or null.
  RequestPtr unanswered(std::size_t device, std::uint64_t serial);
  /// Forgets the device's failures up to `serial`, and returns the first that nobody has seen.
  RequestPtr take_failures(std::size_t device, std::uint64_t serial);

 private:
  struct Book {
    boost::intrusive::list<Request> open;
    std::set<std::uint64_t> shared;  ///< Open ones of other books.
    std::map<std::uint64_t, RequestPtr> failed;
    std::size_t compact_at = 64;
  };

  static void note_failure(Book& book, Request& request);
  static RequestPtr shared(Request& request) {
    request.retain();
    return RequestPtr(&request);
  }

  boost::unordered_flat_map<std::uint64_t, Request*> open_;
  std::map<std::size_t, Book> books_;
};

}  // namespace peerlane::client
