#pragma once

#include <peerlane/bytes.hpp>

#include <cstdint>
#include <functional>
#include <vector>

#include "base/failure.hpp"

namespace peerlane::runtime {

/// The bytes of a read that has started, to be fetched a piece at a time. Later work that writes
/// them waits until `finish`. Thread-safe.
class StreamingRead {
 public:
  using Fetched = std::function<void(Bytes, const Failure&)>;

  [[nodiscard]] virtual std::vector<std::uint64_t> part_sizes() const = 0;
  /// `bytes` is not 0. `done` is called on any thread, this one too.
  virtual void fetch(std::size_t part, std::uint64_t offset, std::uint64_t bytes, Fetched done) = 0;
  /// Once, when no fetch is under way, and under no lock. It ends this object.
  virtual void finish(const Failure& failure) = 0;

 protected:
  ~StreamingRead() = default;
};

}  // namespace peerlane::runtime
