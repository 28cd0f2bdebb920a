// Two sessions against each other, with no socket, thread or sleep. Whatever can happen next
// happens in a random order: calls, batches, cancels, single frames, a cut that each side notices
// in its own time, and a new connection.
#include "transfer/peer/session.hpp"

#include <deque>
#include <map>
#include <numeric>
#include <random>

#include "tests/support/checks.hpp"

namespace {

using pl::transfer::Agreement;
using pl::transfer::Frame;
using pl::transfer::PeerTransfer;
using pl::transfer::PeerTransferPtr;
using pl::transfer::Session;
using Patience = pl::transfer::Batches::Patience;

std::vector<std::pair<Frame, std::string>> take_frames(Session& session) {
  std::vector<std::pair<Frame, std::string>> frames;
  const std::string outbox = std::exchange(session.outbox, {});
  for (std::size_t at = 0; at < outbox.size(); at += frames.back().first.length) {
    Frame frame;
    at += outbox.copy(frame.bytes().data(), sizeof frame, at);
    frames.emplace_back(frame, outbox.substr(at, frame.length));
  }
  return frames;
}

class TwoSessions {
 public:
  explicit TwoSessions(unsigned seed) : random_(seed), has_batches_(seed % 2 == 0) { reconnect(); }

  void step() {
    const std::size_t side = random_() % 2;
    const auto choice = random_() % 100;
    if (choice < 15 && ends_[side].call) {
      go_on(side, random_() % 4 != 0 ? Patience::fresh : static_cast<Patience>(random_() % 3));
    } else if (choice < 15) {
      const std::uint64_t id = random_() % ids;
      const bool is_behind = ends_[side].halves[id].size() < ends_[1 - side].halves[id].size();
      has_batches_ && !is_behind && random_() % 16 != 0 ? begin_batch(side) : post(side, id);
    } else if (choice < 35) {
      if (const PeerTransferPtr half = some_open(side); half && !half->is_ready)
        ends_[side].session.ready(*half);
    } else if (choice < 37) {
      if (const PeerTransferPtr half = some_open(side))
        ends_[side].session.abort(*half, cancelled_);
    } else if (choice < 38) {
      notice_cut(side);
    } else if (choice < 42) {
      reconnect();
    } else {
      deliver(side);
    }
    act(side);
  }

  /// Gives every half its partner, on a link that holds.
  void finish() {
    for (const std::size_t side : {sender, receiver}) {
      while (ends_[side].call) go_on(side, Patience::gone);
      act(side);
    }
    if (is_cut_) {
      for (const std::size_t side : {sender, receiver}) notice_cut(side);
      reconnect();
    }
    for (std::uint64_t id = 0; id < ids; ++id) {
      const std::size_t count =
          std::max(ends_[sender].halves[id].size(), ends_[receiver].halves[id].size()) + 1;
      for (const std::size_t side : {sender, receiver}) {
        while (ends_[side].halves[id].size() < count) post(side, id);
        for (const PeerTransferPtr& half : ends_[side].halves[id]) {
          if (half->session != nullptr && !half->is_ready) ends_[side].session.ready(*half);
        }
        act(side);
      }
    }
    while (deliver(sender) || deliver(receiver)) {
      for (const std::size_t side : {sender, receiver}) act(side);
    }
  }

  struct Counts {
    unsigned failed = 0;
    unsigned batched = 0;
    unsigned given_up = 0;  ///< By the receiver, on a batch that the sender has posted.
  };

  void check(Counts& counts) {
    for (std::uint64_t id = 0; id < ids; ++id) {
      const auto& sends = ends_[sender].halves[id];
      const auto& receives = ends_[receiver].halves[id];
      for (std::size_t turn = 0; turn < sends.size(); ++turn) {
        REQUIRE((endings_[sends[turn].get()] == 1 && endings_[receives[turn].get()] == 1));
        if (!receives[turn]->outcome) REQUIRE(sources_[receives[turn].get()] == sends[turn].get());
        if (!sends[turn]->outcome) REQUIRE_FALSE(receives[turn]->outcome);
        counts.failed += receives[turn]->outcome ? 1U : 0U;
        counts.batched += receives[turn]->batch && !receives[turn]->outcome ? 1U : 0U;
        counts.given_up += sends[turn]->batch && !receives[turn]->batch ? 1U : 0U;
      }
      REQUIRE_FALSE(sends.back()->outcome);
    }
    for (const End& end : ends_) {
      REQUIRE((end.session.is_idle() && end.session.failed_turns() == 0));
      REQUIRE((end.session.state() == Session::State::connected && end.session.incarnation() == 1));
    }
  }

 private:
  static constexpr std::size_t sender = 0;
  static constexpr std::size_t receiver = 1;
  static constexpr std::uint64_t ids = 2;

  struct InFlight {
    Frame frame;
    std::string body{};
    const PeerTransfer* data_of = nullptr;
  };
  struct End {
    Session session;
    std::array<std::vector<PeerTransferPtr>, ids> halves{};
    std::deque<InFlight> inbox{};
    std::optional<Agreement> call{};  ///< It posts nothing else meanwhile.
  };

  void begin_batch(std::size_t side) {
    ends_[side].call = {side == sender ? pl::Side::send : pl::Side::receive, batch_,
                        ids + ++calls_};
  }

  void go_on(std::size_t side, Patience patience) {
    End& end = ends_[side];
    if (!end.call->is_decided()) return end.session.batches.advance(*end.call, patience);
    if (end.call->state == Agreement::State::agreed) {
      const auto half = std::make_shared<PeerTransfer>();
      half->batch = batch_;
      half->incarnation = end.call->incarnation;
      for (auto& halves : end.halves) halves.push_back(half);
      offer(side, end.call->id, half);
    } else {
      for (const std::uint64_t id : batch_->ids) post(side, id);
    }
    end.call.reset();
  }

  void post(std::size_t side, std::uint64_t id) {
    offer(side, id, ends_[side].halves[id].emplace_back(std::make_shared<PeerTransfer>()));
  }

  void offer(std::size_t side, std::uint64_t id, const PeerTransferPtr& half) {
    half->side = side == sender ? pl::Side::send : pl::Side::receive;
    half->id = id;
    half->posted = pl::Time(std::chrono::seconds(++calls_));
    ends_[side].session.offer(half, {});
  }

  PeerTransferPtr some_open(std::size_t side) {
    std::vector<PeerTransferPtr> open;
    std::ranges::copy_if(ends_[side].halves[random_() % ids], std::back_inserter(open),
                         [](const auto& half) { return half->session != nullptr; });
    return open.empty() ? nullptr : open[random_() % open.size()];
  }

  /// Does what a connection and its transport would with the session's output.
  void act(std::size_t side) {
    Session& session = ends_[side].session;
    std::deque<InFlight>& wire = ends_[1 - side].inbox;
    for (const PeerTransferPtr& receive : std::exchange(session.undecided, {})) {
      if (receive->session != nullptr)
        session.receives.go(*receive, pl::transfer::RouteReason::behind_tcp);
    }
    for (const auto& [frame, body] : take_frames(session)) {
      if (!is_cut_) wire.push_back({frame, body});
    }
    for (const PeerTransferPtr& send : std::exchange(session.cleared, {})) {
      send->chunks = 1;
      if (!is_cut_)
        wire.push_back({{.type = Frame::Type::data, .serial = send->serial}, {}, send.get()});
    }
    for (const PeerTransferPtr& half : std::exchange(session.ended, {})) ++endings_[half.get()];
  }

  bool deliver(std::size_t side) {
    End& end = ends_[side];
    if (end.inbox.empty()) return false;
    const InFlight next = std::move(end.inbox.front());
    end.inbox.pop_front();
    if (next.data_of == nullptr) {
      REQUIRE(end.session.handle(next.frame, next.body));
    } else if (const auto receive =
                   end.session.receives.receive_of(next.frame.serial, pl::Route::tcp)) {
      sources_[receive.get()] = next.data_of;
      end.session.receives.landed(*receive);
    }
    return true;
  }

  /// The other side may still read what was sent before.
  void notice_cut(std::size_t side) {
    is_cut_ = true;
    ends_[side].inbox.clear();
    if (ends_[side].session.is_connected()) ends_[side].session.disconnect(lost_);
    act(side);
  }

  void reconnect() {
    if (std::ranges::any_of(ends_, [](const End& end) { return end.session.is_connected(); }))
      return;
    is_cut_ = false;
    const std::array said{ends_[sender].session.resumption(), ends_[receiver].session.resumption()};
    ++token_;
    for (const std::size_t side : {sender, receiver}) {
      ends_[side].session.connect(said[1 - side], token_, false);
      act(side);
    }
  }

  std::mt19937 random_;
  const bool has_batches_;
  const std::shared_ptr<const pl::transfer::Batch> batch_ =
      std::make_shared<pl::transfer::Batch>(std::vector<std::uint64_t>{0, 1}, "");
  std::array<End, 2> ends_{End{{"a", "b", {}}}, End{{"b", "a", {}}}};
  std::map<const PeerTransfer*, const PeerTransfer*> sources_;  ///< By receive.
  std::map<const PeerTransfer*, unsigned> endings_;
  std::uint64_t token_ = 0;
  unsigned calls_ = 0;
  bool is_cut_ = false;
  const pl::Failure cancelled_ = pl::make_failure(pl::Errc::cancelled, "cancelled");
  const pl::Failure lost_ = pl::make_failure(pl::Errc::peer_lost, "lost");
};

TEST_CASE("in any order of calls, frames, cancels and cuts, a receive gets its own turn or fails") {
  TwoSessions::Counts counts;
  for (unsigned seed = 0; seed < 4000; ++seed) {
    CAPTURE(seed);
    TwoSessions sessions(seed);
    for (int step = 0; step < 400; ++step) sessions.step();
    sessions.finish();
    sessions.check(counts);
  }
  CHECK(counts.failed > 2000);
  CHECK(counts.batched > 200);
  CHECK(counts.given_up > 20);
}

TEST_CASE("a count of failed turns that crosses their forget does not bring them back") {
  Session sender("a", "b", {});
  Session receiver("b", "a", {});
  sender.connect(receiver.resumption(), 1, false);
  receiver.connect({}, 1, false);
  const auto send = std::make_shared<PeerTransfer>();
  sender.offer(send, {});
  sender.abort(*send, pl::make_failure(pl::Errc::cancelled, "cancelled"));
  for (const auto& [frame, body] : take_frames(sender)) receiver.handle(frame, body);
  sender.forget(0);
  for (const auto& [frame, body] : take_frames(receiver)) sender.handle(frame, body);
  CHECK(sender.failed_turns() == 0);
}

/// A sender and a receiver that are connected, and about to post one batch.
struct Agreeing {
  explicit Agreeing(const pl::Limits& limits = {}, std::uint64_t count = 8)
      : sender("a", "b", limits), receiver("b", "a", limits) {
    std::vector<std::uint64_t> ids(count);
    std::iota(ids.begin(), ids.end(), 0);
    batch = std::make_shared<pl::transfer::Batch>(std::move(ids), "");
    sending = {pl::Side::send, batch, count};
    receiving = {pl::Side::receive, batch};
    connect();
  }

  void connect() {
    const auto of_sender = sender.resumption();
    sender.connect(receiver.resumption(), 1, false);
    receiver.connect(of_sender, 1, false);
  }
  void exchange() {
    for (const auto& [frame, body] : take_frames(sender)) receiver.handle(frame, body);
    for (const auto& [frame, body] : take_frames(receiver)) sender.handle(frame, body);
  }
  void advance() {
    exchange();
    if (!sending.is_decided()) sender.batches.advance(sending, Patience::fresh);
    receiver.batches.advance(receiving, Patience::fresh);
  }
  /// Until the sender's verdict is on its way.
  void confirm() {
    for (int round = 0; round < 3; ++round) advance();
    REQUIRE(sending.state == Agreement::State::agreed);
  }
  void agree() {
    confirm();
    advance();
    REQUIRE(receiving.state == Agreement::State::agreed);
  }

  static PeerTransferPtr post(Session& session, const Agreement& what,
                              const pl::Failure& refusal = {}) {
    auto half = std::make_shared<PeerTransfer>();
    half->side = what.side;
    half->id = what.id;
    half->batch = what.batch;
    half->incarnation = what.incarnation;
    session.offer(half, refusal);
    return half;
  }

  Session sender;
  Session receiver;
  std::shared_ptr<const pl::transfer::Batch> batch;
  Agreement sending;
  Agreement receiving;
  const pl::Failure cancelled = pl::make_failure(pl::Errc::cancelled, "cancelled");
};

TEST_CASE("a batch that is agreed is posted, though its ends have no room for failed turns") {
  Agreeing ends({.failed_turns = 1});
  Agreeing::post(ends.sender, {pl::Side::send, nullptr, 100}, ends.cancelled);
  Agreeing::post(ends.receiver, {pl::Side::receive, nullptr, 101}, ends.cancelled);
  ends.agree();
  const PeerTransferPtr send = Agreeing::post(ends.sender, ends.sending);
  const PeerTransferPtr receive = Agreeing::post(ends.receiver, ends.receiving);
  ends.exchange();
  CHECK((send->is_paired || receive->is_paired));
  for (Session* each : {&ends.sender, &ends.receiver}) each->disconnect(ends.cancelled);
}

TEST_CASE_FIXTURE(Agreeing, "a batch leaves no turn with a peer that knows nothing of it") {
  agree();
  sender.disconnect(cancelled);
  Session restarted("b", "a", {});
  sender.connect(restarted.resumption(), 2, false);
  Session added_anew("b", "a", {}, receiver.incarnation());
  for (const auto& [session, what] :
       {std::pair(&sender, sending), std::pair(&added_anew, receiving)}) {
    CHECK(post(*session, what)->outcome->code() == pl::Errc::peer_lost);
    CHECK(session->failed_turns() == 0);
  }
}

TEST_CASE("a link that is cut with the verdict of a long batch comes back") {
  Agreeing ends({.pending_operations = 1, .failed_turns = 1}, 5000);
  ends.confirm();
  const PeerTransferPtr send = Agreeing::post(ends.sender, ends.sending);
  for (Session* each : {&ends.sender, &ends.receiver}) each->disconnect(ends.cancelled);
  ends.connect();
  ends.exchange();
  CHECK(ends.receiver.state() == Session::State::connected);
}

}  // namespace
