#pragma once

#include <peerlane/peerlane.hpp>

#include <memory>
#include <utility>

#include "api/recording.hpp"
#include "base/completion.hpp"
#include "base/failure.hpp"
#include "runtime/service.hpp"

namespace peerlane::detail {

/// Runs a public call, and puts its name before what it throws.
template <class Call>
auto named(const char* name, Call call) {
  try {
    return call();
  } catch (...) {
    const Failure failure = current_failure();
    raise(failure->code(), "{}: {}", name, failure->what());
  }
}

/// The service behind a handle. Throws if the handle is empty, or was inherited through a fork.
inline Service& usable(const std::shared_ptr<Service>& service, const char* handle) {
  if (!service) {
    raise(Errc::invalid_argument, "the {} is empty: default-constructed, or moved from", handle);
  }
  if (service->forked()) {
    raise(Errc::unavailable,
          "the {} was inherited through fork(), and its threads were not; make a new runtime in "
          "the child",
          handle);
  }
  return *service;
}

inline void check(const TransferOptions& options) {
  if (options.timeout.count() < 0) {
    raise(Errc::invalid_argument, "the timeout is {} ns; give 0 or more, or pl::forever",
          options.timeout.count());
  }
}

/// Of a kept buffer, or an exposure.
inline void check_shared_name(std::string_view name) {
  if (name.empty() || name.size() > 255)
    raise(Errc::invalid_argument, "the name has {} bytes; give 1 to 255", name.size());
}

inline void check_slice(std::uint64_t offset, std::uint64_t bytes, std::uint64_t size) {
  if (offset <= size && bytes <= size - offset) return;
  raise(Errc::invalid_argument,
        "slice: {} bytes from offset {} do not fit in a buffer of {}; keep offset + bytes within "
        "size()",
        bytes, offset, size);
}

/// Throws unless `touched`, which a launch declares, lies within the buffer that it passes.
void check_within(View touched, Extent passed);

/// Opens and builds the public handles.
struct Handles {
  static Runtime runtime(std::shared_ptr<Service> service) { return {std::move(service), nullptr}; }

  static Device device(std::shared_ptr<Service> service, std::size_t index) {
    Device device;
    device.service_ = std::move(service);
    device.index_ = index;
    return device;
  }

  static Buffer buffer(std::shared_ptr<Memory> memory, std::uint64_t size) {
    Buffer buffer;
    buffer.memory_ = std::move(memory);
    buffer.size_ = size;
    return buffer;
  }

  static Buffer buffer(HeldView held);
  static const std::shared_ptr<Memory>& memory(const Buffer& buffer) { return buffer.memory_; }

  static std::vector<Kernel> kernels(const std::shared_ptr<Program>& program, std::size_t count) {
    std::vector<Kernel> all(count);
    for (std::size_t i = 0; i < count; ++i) {
      all[i].program_ = program;
      all[i].entry_ = i;
    }
    return all;
  }

  static std::size_t entry(const Kernel& kernel) { return kernel.entry_; }

  template <class Result>
  static Result future(const std::shared_ptr<Service>& service, Completion* completion) {
    Result result;
    result.ticket_ = Ticket(service, completion);
    return result;
  }

  template <class T>
  static const Ticket& ticket(const Future<T>& future) {
    return future.ticket_;
  }

  static bool wait_on_until(const Ticket& ticket, Stream stream, Time deadline) {
    Completion& completion = ticket.checked();
    return ticket.service_->wait_on(completion, stream, deadline);
  }

  /// As `Service::enqueue_wait`.
  static bool enqueue_wait(const Ticket& ticket, Stream stream, Time deadline,
                           const std::function<void(const Failure&)>& before_release);

  static Completion& completion(const Ticket& ticket) { return ticket.checked(); }
  template <class T>
  static Completion& completion(const Future<T>& future) {
    return future.ticket_.checked();
  }

  // The public calls of these names, for a `tenant`, and with what only the library's own front
  // ends know.
  /// For arguments that are known only at run time. `grid` may be null.
  static Future<void> launch(const Device& device, const Kernel& kernel, const Buffer* grid,
                             const Shape& shape, std::span<const Argument> arguments,
                             Tenant* tenant = nullptr);
  /// A manifest may be null.
  static Transfer transfer(const Device& device, Side side, std::uint64_t id, const Buffer& buffer,
                           const Manifest* manifest, const TransferOptions& options,
                           Tenant* tenant = nullptr);
  static Transfer copy(const Runtime& runtime, const Buffer& from, const Manifest* from_manifest,
                       const Buffer& to, const Manifest* to_manifest,
                       const TransferOptions& options, Tenant* tenant = nullptr);
  template <class Result>
  static Result message(const Runtime& runtime, Side side, std::uint64_t id,
                        std::span<const std::byte> bytes, const MessageOptions& options,
                        Tenant* tenant) {
    return named(side == Side::send ? "send_message" : "receive_message", [&] {
      check({.timeout = options.timeout});
      return future<Result>(
          runtime.service_,
          Recording::refused_by(service(runtime)).message(side, id, bytes, options, tenant));
    });
  }
  static Future<void> fill(const Device& device, const Buffer& to,
                           std::span<const std::byte> pattern, Stream stream, Tenant* tenant);
  /// `may_lend` is as `Service::wrap` has it.
  static Buffer wrap(const Device& device, void* address, std::uint64_t bytes,
                     std::shared_ptr<const void> owner, bool may_lend);
  static Profile start_profile(const Device& device, Tenant* tenant);
  static void keep(const Runtime& runtime, std::string_view name, const Buffer& buffer,
                   Tenant* tenant);

  /// A manifest may be null.
  static Exposure expose(const Runtime& runtime, std::string_view name, const Buffer& buffer,
                         const Manifest* manifest, const ExposeOptions& options, Tenant* tenant);
  static Future<Remote> remote(const Runtime& runtime, std::string_view peer, std::string_view name,
                               const RemoteOptions& options, Tenant* tenant);
  /// A `put` is the `send` side. A manifest may be null.
  static Transfer access(const Device& device, Side side, const Buffer& buffer, const Manifest* own,
                         const Remote& remote, const Manifest* theirs, const AccessOptions& options,
                         Tenant* tenant = nullptr);

  /// Throws if it names a byte twice.
  static void check_destination(const Remote& remote);

  // The two steps of `Runtime::record`.
  static std::vector<Call> record(const Runtime& runtime, const std::function<void()>& post);
  static Plan plan(const Runtime& runtime, std::vector<Call> calls);
  /// `request` has the streams to replace; and its changes, unless `options` has views.
  static Run run(const Plan& plan, const RunOptions& options, RunRequest request, Tenant* tenant);
  static const Planned& planned(const Plan& plan) { return *plan.planned_; }

  static Remote remote(std::shared_ptr<Service> service, RemoteView view);
  /// Throws if it is empty.
  static RemoteView view(const Remote& remote);
  static Subscription subscription(std::shared_ptr<Service> service, std::uint64_t id) {
    Subscription subscription;
    subscription.service_ = std::move(service);
    subscription.id_ = id;
    return subscription;
  }

  static std::uint64_t id(const Exposure& exposure) { return exposure.id_; }
  static const std::shared_ptr<Service>& service(const Remote& remote) { return remote.service_; }
  static Service& service(const Runtime& runtime) { return usable(runtime.service_, "Runtime"); }

  static View view(const Buffer& buffer) {
    usable(buffer.memory_ ? buffer.memory_->service : no_service, "Buffer");
    if (buffer.layout_)
      return {buffer.memory_.get(), buffer.layout_->selection.range, buffer.layout_.get()};
    const Address start = buffer.memory_->extent.begin + buffer.offset_;
    return {buffer.memory_.get(), {start, start + buffer.size_}};
  }

  /// `manifest` may be null.
  static HeldView held(const Buffer& buffer, const Manifest* manifest = nullptr) {
    return {buffer.memory_, view(buffer).extent, buffer.layout_,
            manifest != nullptr ? *manifest : Manifest{}};
  }

  /// Throws unless the buffer belongs to `service`.
  static View view(const Buffer& buffer, const Service& service) {
    const View found = view(buffer);
    if (found.memory->service.get() != &service) {
      raise(Errc::invalid_argument,
            "the buffer belongs to another runtime; allocate or wrap it in this one");
    }
    return found;
  }

  /// Throws unless the buffer belongs to `device`.
  static View view(const Buffer& buffer, const Device& device) {
    const View found = view(buffer, usable(device.service_, "Device"));
    if (found.memory->device != device.index_) {
      raise(Errc::invalid_argument,
            "the buffer belongs to device {}, not to device {}; use buffer.device(), or copy it "
            "over first",
            found.memory->device, device.index_);
    }
    return found;
  }

  /// Throws unless the kernel belongs to `service`.
  static Program& program(const Kernel& kernel, const Service& service) {
    if (&usable(kernel.program_ ? kernel.program_->service : no_service, "Kernel") != &service) {
      raise(Errc::invalid_argument,
            "the kernel belongs to another runtime; compile it in this one");
    }
    return *kernel.program_;
  }

  /// Throws unless the device belongs to `service`.
  static std::size_t index(const Device& device, const Service& service) {
    if (&usable(device.service_, "Device") != &service) {
      raise(Errc::invalid_argument, "the device belongs to another runtime; use this one's");
    }
    return device.index_;
  }

 private:
  static constinit inline const std::shared_ptr<Service> no_service{};
};

}  // namespace peerlane::detail
