// Allocating, reading, writing and filling.
#include <peerlane/device.hpp>

#include <limits>

#include "api/handles.hpp"

namespace peerlane {
namespace {

using detail::Handles;
using detail::named;
using detail::Recording;
using detail::usable;
using detail::View;

void check_size(const Buffer& buffer, std::size_t bytes) {
  if (bytes == buffer.size()) return;
  raise(Errc::size_mismatch, "{} bytes were given for a buffer of {}; slice them to one size",
        bytes, buffer.size());
}

/// Resolves each part of a batch, and says which one is at fault.
template <class Part, class Resolve>
auto resolve_each(std::span<const Part> parts, Resolve resolve) {
  std::vector<decltype(resolve(parts[0]))> resolved;
  resolved.reserve(parts.size());
  try {
    for (const Part& part : parts) resolved.push_back(resolve(part));
  } catch (const Error& error) {
    raise(error.code(), "part {}: {}", resolved.size(), error.what());
  }
  return resolved;
}

/// Returns the bytes that it takes.
std::uint64_t lay_out(const TensorSpec& spec, std::uint64_t alignment, Tensor& tensor) {
  if (spec.shape.size() > Pattern::max_rank || spec.element_bytes == 0) {
    raise(Errc::invalid_argument,
          "a tensor has {} dimensions and elements of {} bytes; it may have up to {}, and needs a "
          "byte or more",
          spec.shape.size(), spec.element_bytes, Pattern::max_rank);
  }
  tensor.shape = spec.shape;
  tensor.strides.resize(spec.shape.size());
  std::uint64_t bytes = spec.element_bytes;
  for (std::size_t i = spec.shape.size(); i-- > 0 && bytes >> 60 == 0;) {
    if (spec.pitched && i + 2 == spec.shape.size()) bytes = round_up(bytes, alignment);
    tensor.strides[i] = static_cast<std::int64_t>(bytes);
    if (__builtin_mul_overflow(bytes, spec.shape[i], &bytes)) bytes = ~std::uint64_t{0};
  }
  return bytes;
}

}  // namespace

Buffer Device::allocate(std::uint64_t bytes, const AllocateOptions& options) const {
  return named("allocate", [&] {
    return Handles::buffer(usable(service_, "Device").allocate(index_, bytes, options), bytes);
  });
}

Buffer Device::allocate(std::span<const std::byte> data, const AllocateOptions& options) const {
  Buffer buffer = allocate(data.size(), options);
  write(buffer, data);
  return buffer;
}

std::vector<Tensor> Device::allocate_tensors(const std::vector<TensorSpec>& specs,
                                             const AllocateOptions& options) const {
  return named("allocate_tensors", [&] {
    const Alignment both = usable(service_, "Device").alignment();
    const std::uint64_t alignment = options.pinned ? both.pinned : both.device;
    std::vector<Tensor> tensors(specs.size());
    std::vector<Extent> places;
    std::uint64_t total = 0;
    for (std::size_t i = 0; i < specs.size(); ++i) {
      const std::uint64_t bytes = lay_out(specs[i], alignment, tensors[i]);
      if ((bytes | total) >> 60 != 0)
        raise(Errc::invalid_argument, "the size overflows at tensor {}; check its shape", i);
      total = round_up(total, alignment) + bytes;
      places.push_back({total - bytes, total});
    }

    const Buffer whole = allocate(total, options);
    std::vector<WritePart> contents;
    for (std::size_t i = 0; i < specs.size(); ++i) {
      Tensor& tensor = tensors[i];
      tensor.storage = whole.slice(places[i].begin, places[i].size());
      tensor.view = tensor.storage.strided(tensor.shape, tensor.strides, specs[i].element_bytes);
      contents.push_back({specs[i].data.empty() ? whole.slice(0, 0) : tensor.view, specs[i].data});
    }
    write(contents);
    return tensors;
  });
}

Buffer Device::wrap(void* address, std::uint64_t bytes, std::shared_ptr<const void> owner) const {
  return Handles::wrap(*this, address, bytes, std::move(owner), true);
}

Buffer Handles::wrap(const Device& device, void* address, std::uint64_t bytes,
                     std::shared_ptr<const void> owner, bool may_lend) {
  return named("wrap", [&] {
    detail::Service& service = usable(device.service_, "Device");
    const Address start = address_of(address);
    if ((address == nullptr && bytes > 0) || bytes > std::numeric_limits<Address>::max() - start) {
      raise(Errc::invalid_argument,
            "there cannot be {} bytes at {:#x}; check the pointer and the size", bytes, start);
    }
    return Handles::buffer(
        service.wrap(device.index_, {start, start + bytes}, std::move(owner), may_lend), bytes);
  });
}

MemoryUsage Device::memory_usage() const { return usable(service_, "Device").memory_usage(index_); }

void Device::trim() const { usable(service_, "Device").trim(index_); }

Future<void> Device::write(const Buffer& to, std::span<const std::byte> bytes,
                           const Options& options) const {
  return named("write", [&] {
    const detail::Written part{Handles::view(to, *this), bytes};
    check_size(to, bytes.size());
    return Handles::future<Future<void>>(
        service_, Recording::refused_by(*service_).write(index_, {&part, 1}, options.stream));
  });
}

Future<void> Device::write(const std::vector<WritePart>& parts, const Options& options) const {
  return named("write", [&] {
    detail::Service& service = usable(service_, "Device");
    const auto resolved = resolve_each(std::span(parts), [&](const WritePart& part) {
      const detail::Written written{Handles::view(part.to, *this), part.bytes};
      check_size(part.to, part.bytes.size());
      return written;
    });
    return Handles::future<Future<void>>(
        service_, Recording::refused_by(service).write(index_, resolved, options.stream));
  });
}

Future<Bytes> Device::read(const Buffer& from, const Options& options) const {
  return named("read", [&] {
    const View view = Handles::view(from, *this);
    return Handles::future<Future<Bytes>>(
        service_, Recording::refused_by(*service_).read(index_, {&view, 1}, options.stream));
  });
}

Future<std::vector<Bytes>> Device::read(const std::vector<Buffer>& parts,
                                        const Options& options) const {
  return named("read", [&] {
    detail::Service& service = usable(service_, "Device");
    const auto views = resolve_each(std::span(parts),
                                    [&](const Buffer& part) { return Handles::view(part, *this); });
    return Handles::future<Future<std::vector<Bytes>>>(
        service_, Recording::refused_by(service).read(index_, views, options.stream));
  });
}

Future<void> Device::read_into(const Buffer& from, std::span<std::byte> to,
                               const Options& options) const {
  return named("read_into", [&] {
    const View view = Handles::view(from, *this);
    check_size(from, to.size());
    return Handles::future<Future<void>>(
        service_, Recording::refused_by(*service_).read_into(view, to.data(), options.stream));
  });
}

Future<void> Device::fill(const Buffer& to, std::span<const std::byte> pattern,
                          const Options& options) const {
  return Handles::fill(*this, to, pattern, options.stream, nullptr);
}

Future<void> Handles::fill(const Device& device, const Buffer& to,
                           std::span<const std::byte> pattern, Stream stream, Tenant* tenant) {
  return named("fill", [&] {
    const View view = Handles::view(to, device);
    if (pattern.empty() || 8 % pattern.size() != 0 || to.size() % pattern.size() != 0) {
      raise(Errc::invalid_argument,
            "a pattern of {} bytes cannot fill {}; use one of 1, 2, 4 or 8 bytes that divides the "
            "size",
            pattern.size(), to.size());
    }
    if (Recording* const recording = Recording::of(*device.service_))
      return recording->add<Future<void>>(
          {Call::Fill{{reinterpret_cast<const char*>(pattern.data()), pattern.size()}},
           device.index_,
           {held(to)},
           {stream}});
    return Handles::future<Future<void>>(device.service_,
                                         device.service_->fill(view, pattern, stream, tenant));
  });
}

}  // namespace peerlane
