#include "python/native/array.hpp"

#include <boost/container/small_vector.hpp>

#include <algorithm>
#include <cstring>
#include <string_view>
#include <type_traits>

#include "api/handles.hpp"
#include "base/extent.hpp"

namespace peerlane::python {
namespace {

/// An array as its producer describes it.
struct Foreign {
  Address first = 0;
  std::uint64_t element_bytes = 1;
  boost::container::small_vector<std::uint64_t, 6> shape;
  boost::container::small_vector<std::int64_t, 6> strides;  ///< In bytes.
  bool on_host = true;
  bool read_only = false;
  CurrentStream current;
  std::shared_ptr<const void> owner;

  [[nodiscard]] std::uint64_t size() const {
    std::uint64_t bytes = element_bytes;
    for (const std::uint64_t length : shape) bytes *= length;
    return bytes;
  }

  [[nodiscard]] bool contiguous() const {
    std::uint64_t step = element_bytes;
    for (std::size_t i = shape.size(); i-- > 0; step *= shape[i]) {
      if (shape[i] != 1 && strides[i] != static_cast<std::int64_t>(step)) return size() == 0;
    }
    return true;
  }

  /// `steps` count units of `unit` bytes; null means without gaps.
  template <class Number>
  void lay_out(int rank, const Number* lengths, const Number* steps, std::uint64_t unit) {
    shape.assign(lengths, lengths + rank);
    strides.resize(shape.size());
    std::uint64_t dense = element_bytes;
    for (std::size_t i = shape.size(); i-- > 0; dense *= shape[i]) {
      strides[i] = steps != nullptr ? steps[i] * static_cast<std::int64_t>(unit)
                                    : static_cast<std::int64_t>(dense);
    }
  }
};

template <class Managed>
void adopt_managed(Managed* managed, Foreign& found) {
  found.owner = owner_of(managed, dlpack::call_deleter<Managed>);
  if constexpr (std::is_same_v<Managed, dlpack::Versioned>) {
    if (managed->major != 1)
      raise(Errc::invalid_argument, "the array speaks DLPack {}; peerlane knows 1", managed->major);
    // What is written to a copy would never reach the caller's array.
    found.read_only = (managed->flags & (dlpack::read_only | dlpack::is_copied)) != 0;
  }
  const dlpack::Array& array = managed->array;
  const std::int32_t where = array.device.device_type;
  found.on_host = where == dlpack::cpu || where == dlpack::cuda_host;
  if (!found.on_host && where != dlpack::cuda)
    raise(Errc::invalid_argument,
          "the array is on a device of DLPack type {}; pass host memory, or plain CUDA memory",
          where);
  const unsigned bits = unsigned{array.dtype.bits} * array.dtype.lanes;
  if (bits == 0 || bits % 8 != 0)
    raise(Errc::invalid_argument, "the array's elements have {} bits; view it as bytes", bits);
  found.first = address_of(array.data) + array.byte_offset;
  found.element_bytes = bits / 8;
  found.lay_out(array.ndim, array.shape, array.strides, found.element_bytes);
}

template <class Managed>
void consume(nb::handle capsule, Foreign& found) {
  auto* const managed = static_cast<Managed*>(PyCapsule_GetPointer(capsule.ptr(), Managed::fresh));
  if (managed == nullptr || PyCapsule_SetName(capsule.ptr(), Managed::used) != 0)
    throw nb::python_error();
  adopt_managed(managed, found);
}

void from_memoryview(nb::handle view, Foreign& found) {
  const Py_buffer& memory = *PyMemoryView_GET_BUFFER(view.ptr());
  found.owner = owner_of(view);
  found.first = address_of(memory.buf);
  found.element_bytes = static_cast<std::uint64_t>(memory.itemsize);
  found.read_only = memory.readonly != 0;
  found.lay_out(memory.ndim, memory.shape, memory.strides, 1);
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

const dlpack::Exchange* exchange_of(nb::handle array) {
  static const nb::handle name = interned("__dlpack_c_exchange_api__");
  const nb::object capsule = class_attribute(array, name);
  if (PyCapsule_IsValid(capsule.ptr(), "dlpack_exchange_api") == 0) return nullptr;
  const auto* exchange = static_cast<const dlpack::Exchange*>(
      PyCapsule_GetPointer(capsule.ptr(), "dlpack_exchange_api"));
  while (exchange != nullptr && exchange->major != 1) exchange = exchange->older;
  return exchange;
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

Foreign describe(nb::handle array) {
  static const nb::handle is_neg = interned("is_neg");
  static const nb::handle is_conj = interned("is_conj");
  Foreign found;
  if (const dlpack::Exchange* const exchange = exchange_of(array)) {
    dlpack::Versioned* managed = nullptr;
    if (exchange->from_object(array.ptr(), &managed) != 0) throw nb::python_error();
    adopt_managed(managed, found);
    refuse_lazy(array, is_neg);
    if (managed->array.dtype.code == dlpack::complex) refuse_lazy(array, is_conj);
    if (!found.on_host) found.current = {exchange, managed->array.device.device_id};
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
  } else if (PyCapsule_IsValid(exported.ptr(), dlpack::Versioned::fresh) != 0) {
    consume<dlpack::Versioned>(exported, found);
  } else {
    consume<dlpack::Legacy>(exported, found);
  }
  if (!found.on_host) found.current.function = both[1];
  return found;
}

/// Its bytes in logical order. It takes the array's owner. If that is a scattered view, `storage`,
/// unless null, gets its parent.
Buffer wrap_foreign(Foreign& array, const PlacePtr& place, Ordering* ordering,
                    Buffer* storage = nullptr) {
  if (array.on_host != place->is_host) {
    raise(Errc::invalid_argument, "the array is {}, and the device is {}; {}",
          array.on_host ? "in host memory" : "on a GPU", place->device.info().name,
          array.on_host ? "use a `host` device, or write()" : "use that GPU's device");
  }
  if (ordering != nullptr) ordering->follow(array.current, *place);

  if (array.contiguous())
    return place->device.wrap(pointer_to(array.first), array.size(), std::move(array.owner));

  std::uint64_t below = 0;
  std::uint64_t above = array.element_bytes;
  std::vector<std::uint64_t> shape;  // With as few dimensions as will do.
  std::vector<std::int64_t> strides;
  for (std::size_t i = 0; i < array.shape.size(); ++i) {
    const std::uint64_t length = array.shape[i];
    const std::int64_t stride = array.strides[i];
    if (length == 1) continue;
    (stride < 0 ? below : above) += (length - 1) * static_cast<std::uint64_t>(std::abs(stride));
    if (!shape.empty() && strides.back() == stride * static_cast<std::int64_t>(length)) {
      shape.back() *= length;
      strides.back() = stride;
    } else {
      shape.push_back(length);
      strides.push_back(stride);
    }
  }
  const Buffer parent =
      place->device.wrap(pointer_to(array.first - below), below + above, std::move(array.owner));
  if (storage != nullptr) *storage = parent;
  return parent.strided(shape, strides, array.element_bytes, below);
}

/// Sets `read_only` if any part is.
Buffer bytes_of(nb::handle given, const PlacePtr& place, Ordering* ordering, bool& read_only) {
  if (const PyBuffer* buffer = instance<PyBuffer>(given)) {
    read_only |= buffer->read_only;
    return buffer->buffer;
  }
  if (const PyTensor* tensor = instance<PyTensor>(given)) {
    read_only |= tensor->read_only;
    return tensor->tensor.view;
  }
  if (!PyList_Check(given.ptr()) && !PyTuple_Check(given.ptr())) {
    Foreign array = describe(given);
    read_only |= array.read_only;
    return wrap_foreign(array, place, ordering);
  }
  std::vector<Buffer> parts;
  for (const nb::handle item : given) {
    if (PyList_Check(item.ptr()) || PyTuple_Check(item.ptr()))
      throw nb::type_error("a list of buffers or arrays cannot hold lists; flatten it");
    parts.push_back(bytes_of(item, place, ordering, read_only));
  }
  return parts.empty() ? place->device.allocate(0) : concat(parts);
}

}  // namespace

PyTensor import_array(nb::handle array, const PlacePtr& place, Ordering* ordering) {
  Foreign found = describe(array);
  PyTensor result{place, {}, found.read_only};
  Tensor& tensor = result.tensor;
  tensor.view = wrap_foreign(found, place, ordering, &tensor.storage);
  if (found.contiguous()) tensor.storage = tensor.view;
  tensor.shape.assign(found.shape.begin(), found.shape.end());
  tensor.strides.assign(found.strides.begin(), found.strides.end());
  return result;
}

PyBuffer wrapped(nb::handle given, const PlacePtr& place) {
  PyBuffer result{place, {}};
  result.buffer = bytes_of(given, place, nullptr, result.read_only);
  if (attempt([&] { detail::Handles::view(result.buffer, place->device); })) {
    std::ignore = place->device.index();  // After a fork, this says so.
    raise(Errc::invalid_argument,
          "wrap: the buffer belongs to another runtime or device; copy it over, or share its "
          "memory with wrap(buffer.address(), buffer.size(), buffer) and order the work of the two "
          "yourself");
  }
  return result;
}

Buffer operand(nb::handle given, const PlacePtr& place, Use use, Ordering& ordering) {
  bool read_only = false;
  Buffer buffer = bytes_of(given, place, &ordering, read_only);
  if (use == Use::write) check_writable(read_only);
  return buffer;
}

bool has_dlpack(nb::handle object) {
  static const nb::handle name = interned("__dlpack__");
  return class_attribute(object, name).is_valid();
}

nb::object memory_of(nb::handle object) {
  nb::object view = plain_memory(object);
  return view.is_valid() ? std::move(view) : call_package("peerlane._arrays", "memory", object);
}

void check_writable(bool read_only) {
  if (!read_only) return;
  raise(Errc::invalid_argument,
        "the array is read-only, and would be written; pass a writable one, or to a kernel that "
        "only reads it, in_(array)");
}

HostBytes::HostBytes(nb::handle object, Use use) {
  Foreign array = describe(object);
  if (!array.on_host || !array.contiguous() || (array.first == 0 && array.size() > 0))
    raise(Errc::invalid_argument,
          "the data is not contiguous host memory; copy it there, or use send() and receive()");
  if (use == Use::write) check_writable(array.read_only);
  bytes = {static_cast<std::byte*>(pointer_to(array.first)), array.size()};
  owner = std::move(array.owner);
}

}  // namespace peerlane::python
