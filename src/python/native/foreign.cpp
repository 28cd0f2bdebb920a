#include "python/native/foreign.hpp"

#include <nanobind/stl/tuple.h>

#include <cstring>
#include <string_view>
#include <type_traits>

namespace peerlane::python {
namespace {

/// `steps` count units of `unit` bytes; null means without gaps.
template <class Number>
void lay_out(Foreign& array, int rank, const Number* lengths, const Number* steps,
             std::uint64_t unit) {
  array.shape.assign(lengths, lengths + rank);
  array.strides.resize(array.shape.size());
  std::uint64_t dense = array.element_bytes;
  for (std::size_t i = array.shape.size(); i-- > 0; dense *= array.shape[i]) {
    array.strides[i] = steps != nullptr ? steps[i] * static_cast<std::int64_t>(unit)
                                        : static_cast<std::int64_t>(dense);
  }
}

template <class Managed>
void adopt_managed(Managed* managed, Foreign& found) {
  found.owner = owner_of(managed, dlpack::call_deleter<Managed>);
  if constexpr (dlpack::is_versioned<Managed>) {
    if (managed->version.major != 1)
      raise(Errc::invalid_argument, "the array speaks DLPack {}; peerlane knows 1",
            managed->version.major);
    // What is written to a copy would never reach the caller's array.
    found.traits.read_only =
        (managed->flags & (DLPACK_FLAG_BITMASK_READ_ONLY | DLPACK_FLAG_BITMASK_IS_COPIED)) != 0;
  }
  const DLTensor& array = managed->dl_tensor;
  const std::int32_t where = array.device.device_type;
  found.on_host = where == kDLCPU || where == kDLCUDAHost;
  if (!found.on_host && where != kDLCUDA)
    raise(Errc::invalid_argument,
          "the array is on a device of DLPack type {}; pass host memory, or plain CUDA memory",
          where);
  const unsigned bits = unsigned{array.dtype.bits} * array.dtype.lanes;
  if (bits == 0 || bits % 8 != 0)
    raise(Errc::invalid_argument, "the array's elements have {} bits; view it as bytes", bits);
  found.first = address_of(array.data) + array.byte_offset;
  found.element_bytes = bits / 8;
  found.traits.manifest.element = element_of(array.dtype);
  lay_out(found, array.ndim, array.shape, array.strides, found.element_bytes);
}

template <class Managed>
void consume(nb::handle capsule, Foreign& found) {
  auto* const managed =
      static_cast<Managed*>(PyCapsule_GetPointer(capsule.ptr(), dlpack::fresh<Managed>));
  if (managed == nullptr || PyCapsule_SetName(capsule.ptr(), dlpack::used<Managed>) != 0)
    throw nb::python_error();
  adopt_managed(managed, found);
}

void from_memoryview(nb::handle view, Foreign& found) {
  const Py_buffer& memory = *PyMemoryView_GET_BUFFER(view.ptr());
  found.owner = owner_of(view);
  found.first = address_of(memory.buf);
  found.element_bytes = static_cast<std::uint64_t>(memory.itemsize);
  found.traits.read_only = memory.readonly != 0;
  found.traits.manifest.element = element_of(memory);
  lay_out(found, memory.ndim, memory.shape, memory.strides, 1);
}

/// `checked` is a `peerlane._cuda_array_interface.Description`.
void from_interface(nb::handle array, nb::handle checked, Foreign& found) {
  using Numbers = std::vector<std::int64_t>;
  const auto [address, read_only, order, kind, element_bytes, shape, strides] =
      nb::cast<std::tuple<Address, bool, char, char, std::uint64_t, Numbers, Numbers>>(checked);
  found.owner = owner_of(array);
  found.on_host = false;
  found.first = address;
  found.element_bytes = element_bytes;
  found.traits.read_only = read_only;
  found.traits.manifest.element = element_of(order, kind, element_bytes);
  lay_out(found, static_cast<int>(shape.size()), shape.data(),
          strides.empty() ? nullptr : strides.data(), 1);
}

/// A `memoryview` of it; or an invalid object, where Python must have a closer look.
nb::object plain_memory(nb::handle object) {
  if (PyObject_CheckBuffer(object.ptr()) == 0) return {};
  nb::object view = nb::steal(PyMemoryView_FromObject(object.ptr()));
  if (!view.is_valid()) {
    if (PyErr_ExceptionMatches(PyExc_Exception) == 0) throw nb::python_error();
    PyErr_Clear();
    return {};
  }
  const bool may_hold_objects =
      std::strchr(PyMemoryView_GET_BUFFER(view.ptr())->format, 'O') != nullptr;
  return may_hold_objects ? nb::object() : std::move(view);
}

const DLPackExchangeAPI* exchange_of(nb::handle array) {
  static const nb::handle name = interned("__dlpack_c_exchange_api__");
  const nb::object capsule = class_attribute(array, name);
  if (PyCapsule_IsValid(capsule.ptr(), "dlpack_exchange_api") == 0) return nullptr;
  const auto* header = static_cast<const DLPackExchangeAPIHeader*>(
      PyCapsule_GetPointer(capsule.ptr(), "dlpack_exchange_api"));
  while (header != nullptr && header->version.major != 1) header = header->prev_api;
  return reinterpret_cast<const DLPackExchangeAPI*>(header);
}

/// PyTorch exports the memory of a lazily negated or conjugated view, which is not its value.
void refuse_lazy(nb::handle array, nb::handle question) {
  const nb::object method = class_attribute(array, question);
  if (!method.is_valid() || !method(array).is(Py_True)) return;
  raise(Errc::invalid_argument,
        "the tensor's memory is not its value, as {}() is true; pass "
        "tensor.resolve_conj().resolve_neg()",
        nb::str(question).c_str());
}

}  // namespace

Foreign describe(nb::handle array) {
  static const nb::handle is_neg = interned("is_neg");
  static const nb::handle is_conj = interned("is_conj");
  Foreign found;
  if (const DLPackExchangeAPI* const exchange = exchange_of(array)) {
    DLManagedTensorVersioned* managed = nullptr;
    if (exchange->managed_tensor_from_py_object_no_sync(array.ptr(), &managed) != 0)
      throw nb::python_error();
    adopt_managed(managed, found);
    refuse_lazy(array, is_neg);
    if (managed->dl_tensor.dtype.code == kDLComplex) refuse_lazy(array, is_conj);
    if (!found.on_host)
      found.traits.streams.push_back({exchange, managed->dl_tensor.device.device_id});
    return found;
  }
  // Others that have both protocols may be on a GPU, and have a stream.
  if (!has_dlpack(array) || std::string_view(Py_TYPE(array.ptr())->tp_name) == "numpy.ndarray") {
    if (const nb::object view = plain_memory(array); view.is_valid()) {
      from_memoryview(view, found);
      return found;
    }
  }

  const nb::object both = call_package("peerlane._arrays", "export", array);
  const nb::object exported = both[0];
  if (PyMemoryView_Check(exported.ptr())) {
    from_memoryview(exported, found);
  } else if (PyTuple_Check(exported.ptr())) {
    from_interface(array, exported, found);
  } else if (PyCapsule_IsValid(exported.ptr(), dlpack::fresh<DLManagedTensorVersioned>) != 0) {
    consume<DLManagedTensorVersioned>(exported, found);
  } else {
    consume<DLManagedTensor>(exported, found);
  }
  if (!found.on_host) found.traits.streams.push_back({.function = both[1]});
  return found;
}

bool has_dlpack(nb::handle object) {
  static const nb::handle name = interned("__dlpack__");
  return class_attribute(object, name).is_valid();
}

bool has_only_cuda_array_interface(nb::handle object) {
  return !has_dlpack(object) && PyObject_CheckBuffer(object.ptr()) == 0 &&
         call_package("peerlane._cuda_array_interface", "is_offered", object).is(Py_True);
}

nb::object memory_of(nb::handle object) {
  nb::object view = plain_memory(object);
  return view.is_valid() ? std::move(view) : call_package("peerlane._arrays", "memory", object);
}

HostBytes::HostBytes(nb::handle object, Use use) {
  Foreign array = describe(object);
  if (!array.on_host || !array.contiguous() || (array.first == 0 && array.size() > 0))
    raise(Errc::invalid_argument,
          "the data is not contiguous host memory; copy it there, or use send() and receive()");
  if (use == Use::write) check_writable(array.traits);
  element = array.traits.manifest.element;
  bytes = {static_cast<std::byte*>(pointer_to(array.first)), array.size()};
  owner = std::move(array.owner);
}

}  // namespace peerlane::python
