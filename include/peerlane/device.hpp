#pragma once

#include <peerlane/buffer.hpp>
#include <peerlane/bytes.hpp>
#include <peerlane/detail/argument.hpp>
#include <peerlane/detail/fwd.hpp>
#include <peerlane/device_info.hpp>
#include <peerlane/future.hpp>
#include <peerlane/kernel.hpp>
#include <peerlane/launch.hpp>
#include <peerlane/memory.hpp>
#include <peerlane/one_sided.hpp>
#include <peerlane/profile.hpp>
#include <peerlane/stream.hpp>
#include <peerlane/tensor_map.hpp>
#include <peerlane/transfer.hpp>

#include <array>
#include <cstddef>
#include <cstdint>
#include <initializer_list>
#include <memory>
#include <span>
#include <string>
#include <type_traits>
#include <vector>

namespace peerlane {

// NOLINTBEGIN(modernize-use-nodiscard): a future may be dropped

/// A cheap, thread-safe handle to one device of a runtime.
///
/// Operations that touch the same bytes, one of them writing, take effect in call order; all others
/// are free to overlap. Buffers must belong to this device.
class Device {
 public:
  /// No device; every call throws `invalid_argument`.
  Device() noexcept = default;

  [[nodiscard]] DeviceInfo info() const;

  /// Its place in `RuntimeOptions::devices`.
  [[nodiscard]] std::size_t index() const;

  /// Uninitialised memory from one of the device's pools. Throws `out_of_memory`.
  [[nodiscard]] Buffer allocate(std::uint64_t bytes, const AllocateOptions& options = {}) const;
  /// The same, with a `write` of `data` queued.
  [[nodiscard]] Buffer allocate(std::span<const std::byte> data,
                                const AllocateOptions& options = {}) const;
  /// Tensors in one allocation, each at the pool's alignment. It lives as long as any of them.
  [[nodiscard]] std::vector<Tensor> allocate_tensors(const std::vector<TensorSpec>& specs,
                                                     const AllocateOptions& options = {}) const;

  [[nodiscard]] MemoryUsage memory_usage() const;
  /// Waits for running work, then gives the pools' free slabs back and unloads dropped kernels.
  void trim() const;

  /// The caller's memory on this device, as a buffer. `owner` is released, never on a server
  /// thread, once the last handle and the last queued operation on it are gone.
  [[nodiscard]] Buffer wrap(void* address, std::uint64_t bytes,
                            std::shared_ptr<const void> owner = {}) const;

  /// Overwrites `to` with as many `bytes`, which it has taken when it returns.
  Future<void> write(const Buffer& to, std::span<const std::byte> bytes,
                     const Options& options = {}) const;

  Future<Bytes> read(const Buffer& from, const Options& options = {}) const;

  // Each of these is one operation, behind one fence, which succeeds or fails as a whole.
  Future<void> write(const std::vector<WritePart>& parts, const Options& options = {}) const;
  Future<std::vector<Bytes>> read(const std::vector<Buffer>& parts,
                                  const Options& options = {}) const;
  Future<std::vector<Bytes>> read(std::initializer_list<Buffer> parts,
                                  const Options& options = {}) const {
    return read(std::vector(parts), options);
  }

  /// Reads into the caller's memory, which it must leave alone until the future has settled.
  Future<void> read_into(const Buffer& from, std::span<std::byte> to,
                         const Options& options = {}) const;

  /// Repeats a pattern of 1, 2, 4 or 8 bytes over `to`, whose size is a multiple of that.
  Future<void> fill(const Buffer& to, std::span<const std::byte> pattern,
                    const Options& options = {}) const;

  /// Repeats the bytes of one value: `fill(x, 1.0f)`, `fill(x, std::uint8_t{0})`.
  template <class T,
            class = std::enable_if_t<!std::is_convertible_v<T, std::span<const std::byte>>>>
  Future<void> fill(const Buffer& to, T value, const Options& options = {}) const {
    static_assert(std::is_trivially_copyable_v<T> && !std::is_pointer_v<T> && 8 % sizeof(T) == 0,
                  "a fill pattern is a value of 1, 2, 4 or 8 bytes");
    return fill(to, std::as_bytes(std::span<const T>(&value, 1)), options);
  }

  /// Compiles on the calling thread and loads the result. The driver makes a load wait for running
  /// kernels. Throws `compile_failed` with the log, or `not_found` for a missing entry.
  [[nodiscard]] Kernel compile(const KernelSource& source) const;
  /// Several kernels of one module, which share its `__device__` variables. `.entry` stays empty.
  [[nodiscard]] std::vector<Kernel> compile(const KernelSource& source,
                                            const std::vector<std::string>& entries) const;

  /// Loads ready code on a GPU. Only the count and sizes of its arguments can be checked.
  [[nodiscard]] Kernel load(const KernelImage& image) const;
  [[nodiscard]] std::vector<Kernel> load(const KernelImage& image,
                                         const std::vector<std::string>& entries) const;

  /// A `CUkernel` or `cudaKernel_t` that the application has loaded, with its attributes as they
  /// are now. It must stay loaded until `owner` is released.
  [[nodiscard]] Kernel adopt(CUkern_st* kernel, std::shared_ptr<const void> owner = {}) const;
  /// The same for a `CUfunction` of this device's context, in which alone it runs.
  [[nodiscard]] Kernel adopt(CUfunc_st* function, std::shared_ptr<const void> owner = {}) const;

  /// A `Buffer` becomes a pointer that is read and written, `in` and `out` say less, and anything
  /// else goes by value. Throws `invalid_argument` if shape or arguments do not fit the kernel.
  template <class... Args>
  Future<void> launch(const Kernel& kernel, const Shape& shape, const Args&... args) const {
    const std::array<detail::Argument, sizeof...(Args)> arguments{detail::argument(args)...};
    return launch_erased(kernel, nullptr, shape, arguments);
  }

  /// As `launch`, with the grid that `grid` holds, as three 32-bit numbers, after the earlier work
  /// on it. `shape.grid` is left out. A grid beyond the limits fails the future. Since it may be
  /// empty, `out` counts as reading too.
  template <class... Args>
  Future<void> launch_indirect(const Kernel& kernel, const Buffer& grid, const Shape& shape,
                               const Args&... args) const {
    const std::array<detail::Argument, sizeof...(Args)> arguments{detail::argument(args)...};
    return launch_erased(kernel, &grid, shape, arguments);
  }

  /// Describes a tensor that starts at the contiguous `buffer`'s first byte and lies within it.
  /// Throws `invalid_argument` for a broken constraint, and `unavailable` if the device lacks the
  /// feature.
  [[nodiscard]] TensorMap tensor_map(const Buffer& buffer, const TensorMapSpec& spec) const;

  /// Starts to time the launches that follow. Never waits.
  [[nodiscard]] Profile start_profile() const;

  /// The n-th send of an id pairs with the n-th receive of that id; either may come first. Sends
  /// are not buffered: later writes to `from` wait until the bytes have left.
  Transfer send(std::uint64_t id, const Buffer& from, const TransferOptions& options = {}) const;
  Transfer receive(std::uint64_t id, const Buffer& to, const TransferOptions& options = {}) const;

  /// These copy from and to an exposure, with no call of its owner's, and take no turn. They are
  /// ordered here like a receive and a send, and not with the owner's work. They throw if the two
  /// sizes differ, or the exposure cannot be written, and fail with `not_found` if it has gone. A
  /// `put` that has failed may still land, until the owner's `withdraw()` has succeeded.
  Transfer get(const Remote& from, const Buffer& to, const AccessOptions& options = {}) const;
  Transfer put(const Buffer& from, const Remote& to, const AccessOptions& options = {}) const;

  /// Waits for the device's earlier operations, and throws the first of their failures that no
  /// `get()`, `wait_on()` or earlier `sync()` has covered.
  void sync() const;

  friend bool operator==(const Device&, const Device&) noexcept = default;

 private:
  friend struct detail::Handles;

  Future<void> launch_erased(const Kernel& kernel, const Buffer* grid, const Shape& shape,
                             std::span<const detail::Argument> arguments) const;

  std::shared_ptr<detail::Service> service_;
  std::size_t index_ = 0;
};

// NOLINTEND(modernize-use-nodiscard)

}  // namespace peerlane
