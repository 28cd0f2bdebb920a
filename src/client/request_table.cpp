#include "client/request_table.hpp"

namespace peerlane::client {

void RequestTable::add(Request& request) {
  open_.emplace(request.serial, &request);
  request.share();
  books_[request.device].open.push_back(request);
  for (const std::size_t device : request.other_devices)
    books_[device].shared.insert(request.serial);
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
  for (const std::size_t device : request->other_devices) books_[device].shared.erase(serial);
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
  if (request.device != Request::no_device) note_failure(books_[request.device], request);
  for (const std::size_t device : request.other_devices) note_failure(books_[device], request);
}

// Of the failures whose futures are gone, `sync` can throw only the first.
void RequestTable::note_failure(Book& book, Request& request) {
  if (book.failed.size() >= book.compact_at) {
    bool is_first = true;
    std::erase_if(book.failed, [&](const auto& entry) {
      return entry.second->seen() ||
             (entry.second->references() <= 1 + entry.second->other_devices.size() &&
              !std::exchange(is_first, false));
    });
    book.compact_at = 2 * book.failed.size() + 64;
  }
  book.failed[request.serial] = shared(request);
}

RequestPtr RequestTable::unanswered(std::size_t device, std::uint64_t serial) {
  if (const auto& others = books_[device].shared; !others.empty() && *others.begin() <= serial)
    return shared(*find(*others.begin()));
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
