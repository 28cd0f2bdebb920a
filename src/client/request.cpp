#include "client/request.hpp"

#include <sys/mman.h>

#include <cstdlib>

#include "base/extent.hpp"

namespace peerlane::client {

Message Request::message() const {
  Message message{bytes().front()};
  Decoder{answer}(message.peer, message.incarnation);
  return message;
}

std::shared_ptr<const detail::Exposed> Request::exposed() const {
  Decoder in(answer);
  return decode_exposure(in);
}

std::string encoded_exposure(const detail::Exposed& exposed, const Manifest* manifest) {
  return encoded(exposed.peer, exposed.name, exposed.id, exposed.size, exposed.writable,
                 exposed.incarnation, manifest != nullptr ? manifest->encoded() : "");
}

std::shared_ptr<const detail::Exposed> decode_exposure(Decoder& in) {
  auto exposed = std::make_shared<detail::Exposed>();
  in(exposed->peer, exposed->name, exposed->id, exposed->size, exposed->writable,
     exposed->incarnation);
  exposed->manifest = Manifest::decode(in.next<std::string_view>(), exposed->size);
  return exposed;
}

std::unique_ptr<Request::Landing> make_landing(std::span<const std::uint64_t> sizes) {
  constexpr std::uint64_t huge_page = 2 << 20;
  std::uint64_t total = 64;
  for (const std::uint64_t size : sizes) total = std::min(total + round_up(size, 64), 1UL << 62);
  const std::uint64_t alignment = total >= 2 * huge_page ? huge_page : 64;
  void* const memory = std::aligned_alloc(alignment, round_up(total, alignment));
  if (memory == nullptr)
    raise(Errc::out_of_memory, "the host has no room for {} bytes; read them in smaller slices",
          total);
  if (alignment == huge_page)
    madvise(memory, total, MADV_HUGEPAGE);  // Or faults outweigh the copy.

  auto landing = std::make_unique<Request::Landing>();
  landing->memory = {static_cast<std::byte*>(memory), [](std::byte* data) { std::free(data); }};
  for (std::byte* next = landing->memory.get(); const std::uint64_t size : sizes) {
    landing->parts.emplace_back(std::exchange(next, next + round_up(size, 64)), size);
    landing->missing += size;
  }
  return landing;
}

}  // namespace peerlane::client
