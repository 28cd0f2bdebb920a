// A device's memory and transfers.
#include <nanobind/stl/pair.h>

#include <algorithm>

#include "base/extent.hpp"
#include "python/native/array.hpp"
#include "python/native/future.hpp"
#include "python/native/records.hpp"

namespace peerlane::python {
namespace {

/// Runs `call` without the GIL. Memory that a framework has given back may be all that it lacks.
template <class Call>
auto allocating(const Place& place, Call call) {
  begin_call(place);
  try {
    return unlocked(call);
  } catch (const Error& error) {
    if (error.code() != Errc::out_of_memory || !await_returned_memory(place.ordinal)) throw;
  }
  return unlocked(call);
}

/// Throws unless the device's side of a copy and the host's agree on their type.
void check_types(const char* call, const Operand& on_device, const HostBytes& on_host) {
  const std::string found = find_mismatch(on_device.traits.manifest, on_host.element);
  if (found.empty()) return;
  raise(Errc::invalid_argument,
        "{}: the device's array holds {} and the host's {}; convert one, or view one as uint8 to "
        "move the bits",
        call, found, name_of(on_host.element));
}

PyBuffer allocate(const PyDevice& self, nb::handle size_or_data, bool persistent, bool pinned) {
  const Device& device = self.place->device;
  const AllocateOptions options{.persistent = persistent, .pinned = pinned};
  if (!nb::hasattr(size_or_data, "__len__") && PyIndex_Check(size_or_data.ptr()) != 0) {
    std::uint64_t size = 0;
    if (!nb::try_cast(size_or_data, size))
      raise(Errc::invalid_argument, "allocate: {} is no size; give a count of bytes",
            nb::repr(size_or_data).c_str());
    return {self.place, allocating(*self.place, [&] { return device.allocate(size, options); })};
  }
  const HostBytes data(size_or_data, Use::read);
  return {self.place,
          allocating(*self.place, [&] { return device.allocate(data.bytes, options); })};
}

nb::list allocate_tensors(const PyDevice& self, const nb::iterable& given, bool persistent,
                          bool pinned) {
  std::vector<TensorSpec> specs;
  std::vector<HostBytes> contents;
  for (const nb::handle one : given) {
    TensorSpec& spec = specs.emplace_back();
    spec.shape = converted<std::vector<std::uint64_t>>(one, "shape");
    spec.element_bytes = converted<std::uint64_t>(one, "element_bytes");
    spec.pitched = converted<bool>(one, "pitched");
    if (const nb::object data = one.attr("data"); !data.is_none())
      spec.data = contents.emplace_back(data, Use::read).bytes;
  }
  nb::list tensors;
  for (Tensor& tensor : allocating(*self.place, [&] {
         return self.place->device.allocate_tensors(specs, {persistent, pinned});
       }))
    tensors.append(PyTensor{self.place, std::move(tensor)});
  return tensors;
}

PyFuture write_one(const PyDevice& self, nb::handle to, nb::handle data, nb::handle stream) {
  Ordering ordering = begin_call(*self.place, stream);
  const Operand target = operand(to, self.place, Use::write, ordering);
  const HostBytes source(data, Use::read);
  check_types("write", target, source);
  return submit(self.place, ordering, [&] {
    return self.place->device.write(target.buffer, source.bytes, {ordering.start()});
  });
}

PyFuture write_parts(const PyDevice& self,
                     const std::vector<std::pair<nb::object, nb::object>>& given,
                     nb::handle stream) {
  Ordering ordering = begin_call(*self.place, stream);
  std::vector<HostBytes> sources;
  std::vector<WritePart> parts;
  parts.reserve(given.size());
  for (const auto& [to, data] : given) {
    Operand target = operand(to, self.place, Use::write, ordering);
    check_types("write", target, sources.emplace_back(data, Use::read));
    parts.push_back({std::move(target.buffer), sources.back().bytes});
  }
  return submit(self.place, ordering,
                [&] { return self.place->device.write(parts, {ordering.start()}); });
}

// The results of the next two are for the host, so their `wait()` must block.

PyFuture read_back(const PyDevice& self, nb::handle from, nb::handle stream) {
  const Device& device = self.place->device;
  Ordering ordering = begin_call(*self.place, stream);
  if (!PyList_Check(from.ptr()) && !PyTuple_Check(from.ptr())) {
    const Buffer source = operand(from, self.place, Use::read, ordering).buffer;
    return {self.place, unlocked([&] { return device.read(source, {ordering.start()}); })};
  }
  std::vector<Buffer> parts;
  for (const nb::handle part : from)
    parts.push_back(operand(part, self.place, Use::read, ordering).buffer);
  return {self.place, unlocked([&] { return device.read(parts, {ordering.start()}); })};
}

PyFuture read_into(const PyDevice& self, nb::handle from, nb::handle to, nb::handle stream) {
  Ordering ordering = begin_call(*self.place, stream);
  const Operand source = operand(from, self.place, Use::read, ordering);
  const HostBytes target(to, Use::write);
  check_types("read_into", source, target);
  const Future<void> done = unlocked([&] {
    return self.place->device.read_into(source.buffer, target.bytes, {ordering.start()});
  });
  done.on_ready([kept_until_then = target.owner] {});
  return {self.place, done};
}

PyFuture fill_with(const PyDevice& self, nb::handle to, nb::handle pattern, nb::handle stream) {
  Ordering ordering = begin_call(*self.place, stream);
  const Operand target = operand(to, self.place, Use::write, ordering);
  const HostBytes value(pattern, Use::read);
  // Zero is the same in all types.
  if (std::ranges::any_of(value.bytes, [](std::byte byte) { return byte != std::byte{}; }))
    check_types("fill", target, value);
  return submit(self.place, ordering, [&] {
    return self.place->device.fill(target.buffer, std::span<const std::byte>(value.bytes),
                                   {ordering.start()});
  });
}

template <Use use>
PyTransfer post_half(const PyDevice& self, std::uint64_t id, nb::handle data, nb::handle stream,
                     std::string peer, nb::handle timeout, nb::handle route) {
  const Device& device = self.place->device;
  Ordering ordering = begin_call(*self.place, stream);
  const Operand half = operand(data, self.place, use, ordering);
  const TransferOptions options = transfer_options(ordering, std::move(peer), timeout, route);
  return submit<PyTransfer>(self.place, ordering, [&] {
    return detail::Handles::transfer(device, use == Use::read ? Side::send : Side::receive, id,
                                     half.buffer, half.traits.known_manifest(), options);
  });
}

void sync_device(const PyDevice& self) {
  retry_loans();
  self.place->unconfirmed = {};  // A sync covers these.
  auto syncs = std::exchange(self.place->abandoned_syncs, {});
  syncs.push_back(in_background([device = self.place->device] { device.sync(); }).share());
  try {
    for (const auto& sync : syncs) wait_for_background(sync);
  } catch (const nb::python_error&) {
    auto& abandoned = self.place->abandoned_syncs;
    abandoned.insert(abandoned.end(), syncs.begin(), syncs.end());
    throw;
  }
  for (const auto& sync : syncs) sync.get();
}

}  // namespace

nb::class_<PyDevice> bind_device(nb::module_& module) {
  const auto stream = "stream"_a = nb::none();
  const auto peer = "peer"_a = "";
  const auto timeout = "timeout"_a = nb::none();
  const auto route = "route"_a = nb::none();
  nb::class_<PyDevice> device(module, "Device", nb::is_final());
  device.def("info", [](const PyDevice& self) { return record(self.place->device.info()); })
      .def("index", [](const PyDevice& self) { return self.place->device.index(); })
      .def("allocate", allocate, "size_or_data"_a, nb::kw_only(), "persistent"_a = false,
           "pinned"_a = false)
      .def("allocate_tensors", allocate_tensors, "specs"_a, nb::kw_only(), "persistent"_a = false,
           "pinned"_a = false)
      .def("memory_usage",
           [](const PyDevice& self) {
             return record(unlocked([&] { return self.place->device.memory_usage(); }));
           })
      .def("trim",
           [](const PyDevice& self) {
             await_returned_memory(self.place->ordinal);
             unlocked([&] { self.place->device.trim(); });
           })
      .def(
          "wrap",
          [](const PyDevice& self, nb::handle array) {
            begin_call(*self.place);
            return wrapped(array, self.place);
          },
          "array"_a)
      .def(
          "wrap",
          [](const PyDevice& self, Address address, std::uint64_t bytes, nb::handle owner) {
            begin_call(*self.place);
            return PyBuffer{self.place,
                            self.place->device.wrap(pointer_to(address), bytes, owner_of(owner))};
          },
          "address"_a, "bytes"_a, "owner"_a = nb::none())
      .def("write", write_one, "to"_a, "data"_a, nb::kw_only(), stream)
      .def("write", write_parts, "parts"_a, nb::kw_only(), stream)
      .def("read", read_back, "source"_a, nb::kw_only(), stream)
      .def("read_into", read_into, "source"_a, "to"_a, nb::kw_only(), stream)
      .def("fill", fill_with, "to"_a, "pattern"_a, nb::kw_only(), stream)
      .def("send", post_half<Use::read>, "id"_a, "source"_a, nb::kw_only(), stream, peer, timeout,
           route)
      .def("receive", post_half<Use::write>, "id"_a, "to"_a, nb::kw_only(), stream, peer, timeout,
           route)
      .def("sync", sync_device)
      .def("__repr__",
           [](const PyDevice& self) {
             return fmt::format("<peerlane.Device {}: {}>", self.place->index, self.place->name);
           })
      .def(
          "__eq__",
          [](const PyDevice& self, const PyDevice& other) { return self.place == other.place; },
          nb::is_operator())
      .def("__hash__", [](const PyDevice& self) { return address_of(self.place.get()) / 8; });
  return device;
}

}  // namespace peerlane::python
