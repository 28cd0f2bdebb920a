#include "client/request_table.hpp"

namespace peerlane::client {

namespace {

std::uint32_t books_holding(const Request& failed) {
  return failed.other_device != Request::no_device && failed.other_device != failed.device ? 2 : 1;
}

}  // namespace

void RequestTable::add(Request& request) {
  open_.emplace(request.serial, &request);
  request.share();
  books_[request.device].open.push_back(request);
  if (request.other_device != Request::no_device)
    books_[request.other_device].copies_from.insert(request.serial);
}

Request* RequestTable::find(std::uint64_t serial) const {
  const auto found = open_.find(serial);
  return found != open_.end() ? found->second : nullptr;
}

RequestPtr RequestTable::take(std::uint64_t serial) {
  const auto found = open_.find(serial);
  if (found == open_.end()) return {};
  RequestPtr request(found->second);
  open_.erase(found);
  auto& list = books_[request->device].open;
  list.erase(list.iterator_to(*request));
  if (request->other_device != Request::no_device)
    books_[request->other_device].copies_from.erase(serial);
  return request;
}

std::vector<RequestPtr> RequestTable::take_all() {
  std::vector<RequestPtr> all;
  for (auto& [device, book] : books_) {
    while (!book.open.empty()) all.push_back(take(book.open.front().serial));
  }
  return all;
}

void RequestTable::note_failure(Request& request) {
  for (const std::size_t device : {request.device, request.other_device}) {
    if (device != Request::no_device) note_failure(books_[device], request);
  }
}

// Of the failures whose futures are gone, `sync` can throw only the first.
void RequestTable::note_failure(Book& book, Request& request) {
  if (book.failed.size() >= book.compact_at) {
    bool is_first = true;
    std::erase_if(book.failed, [&](const auto& entry) {
      return entry.second->seen() || (entry.second->references() <= books_holding(*entry.second) &&
                                      !std::exchange(is_first, false));
    });
    book.compact_at = 2 * book.failed.size() + 64;
  }
  book.failed[request.serial] = shared(request);
}

RequestPtr RequestTable::unanswered(std::size_t device, std::uint64_t serial) {
  if (const auto& copies = books_[device].copies_from; !copies.empty() && *copies.begin() <= serial)
    return shared(*find(*copies.begin()));
  auto& list = books_[device].open;
  if (list.empty() || list.front().serial > serial) return {};
  return shared(list.back().serial <= serial ? list.back() : list.front());
}

RequestPtr RequestTable::take_failures(std::size_t device, std::uint64_t serial) {
  auto& failed = books_[device].failed;
  RequestPtr first;
  for (auto next = failed.begin(); next != failed.end() && next->first <= serial;
       next = failed.erase(next)) {
    if (!first && !next->second->seen()) first = std::move(next->second);
  }
  return first;
}

}  // namespace peerlane::client
