#include "transfer/transports/ucx/path.hpp"

#include "base/log.hpp"
#include "transfer/peer/peer_context.hpp"

namespace peerlane::transfer {

net::Done UcxPath::while_current(net::Done step) {
  return link_.guarded(
      [this, generation = generation_, step = std::move(step)](const Failure& news) {
        if (port_ && generation == generation_) step(news);
      });
}

void UcxPath::open() {
  if (!port_) begin(generation_ + 1);
}

void UcxPath::begin(std::uint64_t generation) {
  drop();
  generation_ = generation;
  const auto address = std::make_shared<std::string>();
  const net::Done announce = while_current([this, address](const Failure& failure) {
    if (failure) return fail(RouteReason::ucx_failed, failure);
    const net::RdmaRegion& own = shared_.probe();
    link_.session.send_frame({.type = Frame::Type::ucx_address,
                              .serial = generation_,
                              .first = own.extent.begin,
                              .second = own.key.size()},
                             own.key + *address);
    is_announced_ = true;
    probe();
  });
  port_ = shared_.fabric().open([address, announce](const Failure& failure, std::string own) {
    *address = std::move(own);
    announce(failure);
  });
}

void UcxPath::take_address(const Frame& frame, std::string_view body) {
  const bool closes = frame.error != 0 || body.empty();
  if (closes && frame.error == 0 && frame.kind == 0) {
    has_probe_failed_ = false;
    events_.on_interruption();
  }
  if (frame.serial < generation_) return;
  if (closes) {
    // Both ends may have failed at once.
    const bool is_news = port_ || frame.serial > generation_ || !setback_;
    drop();
    generation_ = frame.serial;
    if (frame.error == 0 || !is_news) return;
    const auto reason = static_cast<RouteReason>(frame.kind);
    return set_back(
        reason == RouteReason::ucx_silent_probe || reason == RouteReason::ucx_wrong_probe
            ? reason
            : RouteReason::ucx_failed,
        make_failure(Errc::unavailable, "on its side: {}", quote(body, 1000)));
  }
  if (frame.serial > generation_) begin(frame.serial);
  if (!port_) return;
  require_frame(!other_ && frame.second < body.size(), "a UCX address out of turn");
  other_ = {frame.first, std::string(body.substr(0, frame.second)),
            std::string(body.substr(frame.second))};
  probe();
}

// Its time runs only from the peer's answer, so a peer that is paused is waited for.
void UcxPath::probe() {
  if (!is_announced_ || !other_) return;
  port_->connect(other_->address);
  const auto words = std::make_shared<std::vector<std::uint64_t>>(shared_.probe_words().size());
  const Extent room{address_of(words->data()), address_of(words->data() + words->size())};
  const net::Done judge = while_current([this, words](const Failure& failure) {
    if (failure && !std::exchange(has_probe_failed_, true)) return close(true);
    if (failure) return fail(RouteReason::ucx_failed, failure);
    has_probe_failed_ = false;
    if (*words != shared_.probe_words())
      return fail(RouteReason::ucx_wrong_probe,
                  make_failure(Errc::unavailable, "a probe has arrived with wrong bytes"));
    if (std::exchange(setback_, {}))
      log::info(fmt::format("UCX works again with {}", quote(link_.session.peer())));
    deadline_.reset();
    is_open_ = is_proven_ = true;
    events_.on_open();
  });
  const auto region = std::make_shared<net::RdmaRegionPtr>();
  const net::Done read = while_current([this, region, room, judge](const Failure& failure) {
    if (failure) return fail(RouteReason::ucx_failed, failure);
    port_->read({*region, other_->key, {{room.begin, other_->probe, room.size()}}}, judge);
  });
  shared_.fabric().post_registration([&fabric = shared_.fabric(), region, room, read] {
    read(attempt([&] { *region = fabric.register_host(room); }));
  });

  deadline_ = std::make_shared<net::Done>(while_current([this](const Failure&) {
    if (is_open_) return;
    fail(RouteReason::ucx_silent_probe,
         make_failure(Errc::timeout, "no probe has crossed in {:.3g} s on {}", seconds(timeout()),
                      shared_.fabric().found().transports));
  }));
  link_.context.network->after(timeout(), [weak = std::weak_ptr(deadline_)] {
    if (const auto expire = weak.lock()) (*expire)({});
  });
}

void UcxPath::close(bool is_broken) {
  if (!port_) return;
  link_.session.send_frame({.type = Frame::Type::ucx_address,
                            .kind = is_broken ? std::uint8_t{1} : std::uint8_t{0},
                            .serial = generation_});
  drop();
}

void UcxPath::fail(RouteReason reason, const Failure& cause) {
  link_.session.send_failure({.type = Frame::Type::ucx_address,
                              .kind = static_cast<std::uint8_t>(reason),
                              .serial = generation_},
                             cause);
  drop();
  set_back(reason, cause);
}

// Each try may cost the transfers that it takes, so the pauses grow while it keeps failing.
void UcxPath::set_back(RouteReason reason, const Failure& cause) {
  using namespace std::chrono_literals;
  constexpr std::chrono::milliseconds longest_pause = 256s;
  const Time now = Clock::now();
  if (now >= retry_at_) {
    const bool is_first = pause_ == pause_.zero() || now > retry_at_ + 4 * longest_pause;
    pause_ = is_first ? 1s : std::min(4 * pause_, longest_pause);
    retry_at_ = now + pause_;
  }
  const std::string news =
      fmt::format("UCX does not work with {}: {}", quote(link_.session.peer()), cause->what());
  std::exchange(setback_, reason) ? log::info(news) : log::warning(news);
  events_.on_failure(make_failure(Errc::unavailable, "{}; post both halves again", news));
}

void UcxPath::drop() {
  if (port_) port_->keep(events_.on_closing());
  port_.reset();
  other_.reset();
  deadline_.reset();
  is_announced_ = is_open_ = false;
}

}  // namespace peerlane::transfer
