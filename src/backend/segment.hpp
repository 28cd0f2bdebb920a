// Device memory that crosses to another process. The two ends count as holders of the bytes alike,
// so neither is harmed when the other frees them or dies.
#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <string>

#include "base/clock.hpp"
#include "base/descriptor.hpp"
#include "base/extent.hpp"
#include "base/spin.hpp"

namespace peerlane::backend {

/// What another process needs to map a segment.
struct Export {
  Descriptor file;
  std::uint64_t offset = 0;
  std::uint64_t bytes = 0;
};

/// Another process's segment, which a context can read. Its end may wait for running kernels.
class Mapping {
 public:
  Mapping() = default;
  Mapping(const Mapping&) = delete;
  Mapping& operator=(const Mapping&) = delete;
  virtual ~Mapping() = default;

  [[nodiscard]] virtual Extent extent() const noexcept = 0;
};

/// This process's side. Thread-safe.
class Segment : public Mapping {
 public:
  /// Every back end has segments of this size.
  static constexpr std::uint64_t min_bytes = std::uint64_t{2} << 20;

  /// Throws `Error`.
  [[nodiscard]] virtual Export open() const = 0;

  /// No other segment of this process ever has it, unlike its address.
  [[nodiscard]] std::uint64_t id() const noexcept { return id_; }

  /// Has `tell` called once it is being freed, in place of any that has this key.
  void on_free(const std::string& key, std::function<void()> tell);

 private:
  friend class Segments;

  static std::uint64_t next_id() noexcept;

  const std::uint64_t id_ = next_id();
  SpinMutex mutex_;
  std::map<std::string, std::function<void()>> watchers_;
};

/// A segment, without keeping it alive.
struct SegmentName {
  std::uint64_t id = 0;  ///< 0 for none.
  Extent extent;
};

/// Segments that a context holds for its pools. Thread-safe.
class Segments {
 public:
  void add(std::shared_ptr<Segment> segment);
  /// False if none begins there. It calls the watchers on this thread.
  bool free(Address start) noexcept;

  /// The one that holds all of `extent`.
  [[nodiscard]] SegmentName name_of(Extent extent) const;
  /// Null if it has been freed.
  [[nodiscard]] std::shared_ptr<Segment> find(const SegmentName& name) const;

  /// Whether another process was told to unmap a moment ago, so that memory may yet come free.
  [[nodiscard]] bool is_draining() const;

 private:
  mutable SpinMutex mutex_;
  std::map<Address, std::shared_ptr<Segment>> segments_;
  Time draining_until_;
};

}  // namespace peerlane::backend
