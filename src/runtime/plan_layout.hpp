// Decides which of a plan's operations are fused, and in what order its parts are posted. Pure.
#pragma once

#include <peerlane/stream.hpp>

#include <boost/container/small_vector.hpp>
#include <boost/container/static_vector.hpp>
#include <cstdint>
#include <optional>
#include <span>
#include <vector>

namespace peerlane::runtime {

/// A device whose bytes an operation touches, and the recorded stream that it follows there.
struct Seat {
  std::size_t device = 0;
  Stream stream{};
};
/// The first device does the work.
using Seats = boost::container::static_vector<Seat, 2>;

/// One call, or a send and a receive that pair with each other.
struct PlanNode {
  struct Need {
    std::size_t node = 0;
    bool reads_result = false;
  };

  boost::container::small_vector<std::size_t, 2> calls;  ///< Rising.
  std::vector<Need> needs{};
  Seats seats{};                  ///< None unless it can be fused.
  const void* context = nullptr;  ///< Of the first seat.
  bool takes_turn = false;        ///< With a partner outside the plan.
  bool may_change = false;        ///< A run is likely to replace one of its views.
  /// Unless it is 0, it can be in one batch with others that have the same number.
  std::size_t kin = 0;
  /// Of a half with a peer: the one that takes the turn before its own, if the plan has that.
  std::optional<std::size_t> turn_before{};
};

/// Nodes that are posted as one operation; or without seats, one node that is posted as its calls.
struct PlanPart {
  std::vector<std::size_t> nodes;  ///< In an order in which they can run.
  Seats seats{};
  /// All of the earlier parts' calls come before its own, and all of the later parts' after them.
  /// So it is in its place whatever bytes it touches.
  bool is_pivot = false;
  /// Later parts of its kin that can be posted with it, as a batch. No other part takes a turn of
  /// their ids before them.
  std::vector<std::size_t> followers{};
};

/// `nodes` are in the order of their first calls. The result is nothing if they wait for each other
/// in a cycle, or if turns would be taken in another order than that of the calls.
///
/// The nodes of a part, or of a batch, wait for the same unfused nodes and streams, and read the
/// results of the same. So none is held back for a partner that it does not need, or fails with it.
std::optional<std::vector<PlanPart>> lay_out(std::span<const PlanNode> nodes);

}  // namespace peerlane::runtime
