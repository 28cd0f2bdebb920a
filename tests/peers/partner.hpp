// A child process that posts one half at a time, as it is told, with the application's own memory
// and streams where its device has such.
#pragma once

#include "tests/peers/support.hpp"
#include "tests/support/application.hpp"

namespace test {

enum class Memory {
  own,         ///< From `allocate`.
  unowned,     ///< `cudaMalloc` memory that is wrapped without an owner.
  owned,       ///< The same with one.
  exportable,  ///< VMM memory that other processes can map.
};

/// Of that kind. On `host`, all but the first are plain memory.
struct Bytes {
  Bytes() = default;
  Bytes(const pl::Device& device, Memory kind, std::uint64_t size);

  std::shared_ptr<void> memory;
  pl::Buffer buffer;
};

/// The application on a device: on a GPU it holds the context, and has a stream.
struct Host {
  explicit Host(const pl::Device& device);

  [[nodiscard]] pl::Stream stream() const { return own_stream.get(); }
  void synchronise() const;

  std::optional<app::Context> context;
  app::Handle own_stream;
};

struct Task {
  enum class Kind : std::uint64_t { half, flood, trim };

  Kind kind = Kind::half;
  /// The child's. A flood sends id 1 and receives id 2 until it is killed.
  pl::Side side = pl::Side::send;
  std::uint64_t size = 0;
  std::uint64_t seed = 0;  ///< Of the bytes.
  Memory memory = Memory::own;
  std::optional<pl::Route> route{};
  bool waits_on_stream = false;
};

/// The role `partner`.
[[noreturn]] void do_tasks(const pl::Runtime& rt);

/// The role `replayer`, which captures and replays what capture_test.cpp tells it to.
[[noreturn]] void replay_exchanges(const pl::Runtime& rt);

/// Returns once the child has posted. Its id is 1.
void assign(const pl::Runtime& rt, const std::string& child, const Task& task);
/// What came of the child's last task: its route and reason if the bytes were right, else the
/// error. Empty if it does not end. It calls no driver.
std::string outcome(const pl::Runtime& rt, const std::string& child);

}  // namespace test
