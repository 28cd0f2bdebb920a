#include "transfer/transports/ucx/lender.hpp"

namespace peerlane::transfer {

void UcxLender::start(PeerTransferPtr send) {
  const std::optional<RdmaPlace> place = RdmaPlace::of(*send);
  if (!place) return chunks_.add(std::move(send), *this);
  Lane& lane = lanes_[chunks_.is_small(place->bytes.size()) ? 0 : 1];
  lane.sends.add(std::make_shared<InPlace>(InPlace{std::move(send), place->bytes, place->is_view}));
}

void UcxLender::flush() {
  for (Lane& lane : lanes_) {
    lane.sends.pump(
        [&](const InPlace&) { return link_.terms.chunk_bytes; },
        [&](const InPlace&, std::uint64_t, std::uint64_t) { return lane.room > 0; },
        [&](const std::shared_ptr<InPlace>& place, std::uint64_t offset, std::uint64_t bytes) {
          const PeerTransferPtr& send = place->send;
          if (send->session == nullptr) return;
          --lane.room;
          Loan loan{send->stage.memory, send->region, [&lane] { ++lane.room; }};
          if (place->is_view) {
            loan.memory = hold_unsettled(link_, shared_.fabric(), send);
            loan.of_view = send.get();
          }
          lend({.serial = send->serial, .first = offset}, &lane == lanes_.data(),
               place->view.part(offset, bytes), std::move(loan));
        });
  }
}

void UcxLender::send(const Chunk& chunk, std::function<void()> written) {
  shared_.regions().with_staging(
      link_, chunk.extent(),
      [this, chunk, written = std::move(written)](const Failure& failure,
                                                  net::RdmaRegionPtr region) {
        if (!failure)
          return lend(chunk.frame, chunk.is_small, {chunk.extent()},
                      {chunk.memory, std::move(region), written});
        path_.fail(RouteReason::ucx_failed, failure);
        if (PeerTransfer* const send = link_.session.sends.find(chunk.frame.serial))
          link_.session.abort(*send, failure);
        written();
      });
}

void UcxLender::lend(const Frame& chunk, bool is_small, const Selection& bytes, Loan loan) {
  std::string body;
  bytes.for_each_run(
      [&](Extent run) { body.append(reinterpret_cast<const char*>(&run), sizeof run); });
  if (loan.region) body += loan.region->key;
  link_.session.send_frame({.type = Frame::Type::ucx_data,
                            .kind = is_small ? std::uint8_t{0} : std::uint8_t{1},
                            .serial = chunk.serial,
                            .first = chunk.first,
                            .second = bytes.size()},
                           body);
  lent_views_ += loan.of_view != nullptr ? 1 : 0;
  loans_.emplace_hint(loans_.end(), ++last_number_, std::move(loan));
}

void UcxLender::take_fetched(const Frame& frame) {
  require_frame(frame.serial <= last_number_, "the fetch of a chunk that was never lent");
  if (const auto found = loans_.find(frame.serial); found != loans_.end()) end(found);
}

void UcxLender::end(std::map<std::uint64_t, Loan>::iterator loan) {
  const Loan ended = std::move(loans_.extract(loan).mapped());
  lent_views_ -= ended.of_view != nullptr ? 1 : 0;
  ended.on_return();
}

bool UcxLender::is_overdue() {
  bool is_any = false;
  for (auto& [number, loan] : loans_) {
    if (loan.of_view != nullptr && loan.of_view->session == nullptr)
      is_any |= std::exchange(loan.was_over, true);
  }
  return is_any;
}

// The peer hears that a send is over before it can open the path again, so it reads none of these.
void UcxLender::recall() {
  for (auto next = loans_.begin(); next != loans_.end();) {
    if (const auto loan = next++; loan->second.was_over) end(loan);
  }
}

std::shared_ptr<void> UcxLender::lent_memory() const {
  auto all = std::make_shared<std::vector<std::shared_ptr<const void>>>();
  for (const auto& [number, loan] : loans_) all->insert(all->end(), {loan.memory, loan.region});
  return all;
}

void UcxLender::close() {
  for (Lane& lane : lanes_) lane.sends.clear();
  loans_.clear();
  lent_views_ = 0;
}

}  // namespace peerlane::transfer
