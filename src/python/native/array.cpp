#include "python/native/array.hpp"

#include <algorithm>
#include <type_traits>

#include "base/extent.hpp"

namespace peerlane::python {
namespace {

/// An array as its producer describes it.
struct Foreign {
  Address first = 0;
  std::uint64_t element_bytes = 1;
  std::vector<std::uint64_t> shape;
  std::vector<std::int64_t> strides;  ///< In bytes.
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
Foreign adopt_managed(Managed* managed) {
  Foreign found;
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
  return found;
}

template <class Managed>
Foreign consume(nb::handle capsule) {
  auto* const managed = static_cast<Managed*>(PyCapsule_GetPointer(capsule.ptr(), Managed::fresh));
  if (managed == nullptr || PyCapsule_SetName(capsule.ptr(), Managed::used) != 0)
    throw nb::python_error();
  return adopt_managed(managed);
}

Foreign from_memoryview(nb::handle view) {
  const Py_buffer& memory = *PyMemoryView_GET_BUFFER(view.ptr());
  Foreign found;
  found.owner = owner_of(view);
  found.first = address_of(memory.buf);
  found.element_bytes = static_cast<std::uint64_t>(memory.itemsize);
  found.read_only = memory.readonly != 0;
  found.lay_out(memory.ndim, memory.shape, memory.strides, 1);
  return found;
}

const dlpack::Exchange* exchange_of(nb::handle array) {
  static const nb::handle name = PyUnicode_InternFromString("__dlpack_c_exchange_api__");
  const nb::object capsule = nb::getattr(array.type(), name, nb::handle());
  if (PyCapsule_IsValid(capsule.ptr(), "dlpack_exchange_api") == 0) return nullptr;
  const auto* exchange = static_cast<const dlpack::Exchange*>(
      PyCapsule_GetPointer(capsule.ptr(), "dlpack_exchange_api"));
  while (exchange != nullptr && exchange->major != 1) exchange = exchange->older;
  return exchange;
}

/// PyTorch exports the memory of a lazily negated or conjugated view, which is not its value.
void refuse_lazy(nb::handle array, nb::handle question) {
  const nb::object method = nb::getattr(array.type(), question, nb::handle());
  if (!method.is_valid() || !method(array).is(Py_True)) return;
  raise(Errc::invalid_argument,
        "the tensor's memory is not its value, as {}() is true; pass "
        "tensor.resolve_conj().resolve_neg()",
        nb::str(question).c_str());
}

Foreign describe(nb::handle array) {
  static const nb::handle is_neg = PyUnicode_InternFromString("is_neg");
  static const nb::handle is_conj = PyUnicode_InternFromString("is_conj");
  if (const dlpack::Exchange* const exchange = exchange_of(array)) {
    dlpack::Versioned* managed = nullptr;
    if (exchange->from_object(array.ptr(), &managed) != 0) throw nb::python_error();
    Foreign found = adopt_managed(managed);
    refuse_lazy(array, is_neg);
    if (managed->array.dtype.code == dlpack::complex) refuse_lazy(array, is_conj);
    if (!found.on_host) found.current = {exchange, managed->array.device.device_id};
    return found;
  }

  static const nb::handle export_one = package("peerlane._arrays", "export").release();
  const nb::object both = export_one(array);
  const nb::object exported = both[0];
  if (PyMemoryView_Check(exported.ptr())) return from_memoryview(exported);
  Foreign found = PyCapsule_IsValid(exported.ptr(), dlpack::Versioned::fresh) != 0
                      ? consume<dlpack::Versioned>(exported)
                      : consume<dlpack::Legacy>(exported);
  if (!found.on_host) found.current.function = both[1];
  return found;
}

PyTensor wrap_foreign(Foreign array, const PlacePtr& place, Ordering* ordering) {
  if (array.on_host != place->is_host) {
    raise(Errc::invalid_argument, "the array is {}, and the device is {}; {}",
          array.on_host ? "in host memory" : "on a GPU", place->device.info().name,
          array.on_host ? "use a `host` device, or write()" : "use that GPU's device");
  }
  if (ordering != nullptr) ordering->follow(array.current, *place);

  PyTensor result{place, {}, array.read_only};
  Tensor& tensor = result.tensor;
  if (array.contiguous()) {
    tensor.view = tensor.storage =
        place->device.wrap(pointer_to(array.first), array.size(), std::move(array.owner));
  } else {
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
    tensor.storage =
        place->device.wrap(pointer_to(array.first - below), below + above, std::move(array.owner));
    tensor.view = tensor.storage.strided(shape, strides, array.element_bytes, below);
  }
  tensor.shape = std::move(array.shape);
  tensor.strides = std::move(array.strides);
  return result;
}

}  // namespace

PyTensor import_array(nb::handle array, const PlacePtr& place, Ordering* ordering) {
  return wrap_foreign(describe(array), place, ordering);
}

PyBuffer buffer_from(nb::handle given, const PlacePtr& place, Ordering* ordering) {
  if (const PyBuffer* buffer = instance<PyBuffer>(given)) return *buffer;
  if (const PyTensor* tensor = instance<PyTensor>(given))
    return {tensor->place, tensor->tensor.view, tensor->read_only};
  if (!PyList_Check(given.ptr()) && !PyTuple_Check(given.ptr())) {
    PyTensor tensor = import_array(given, place, ordering);
    return {place, std::move(tensor.tensor.view), tensor.read_only};
  }
  std::vector<Buffer> parts;
  bool read_only = false;
  for (const nb::handle item : given) {
    if (PyList_Check(item.ptr()) || PyTuple_Check(item.ptr()))
      throw nb::type_error("a list of buffers or arrays cannot hold lists; flatten it");
    PyBuffer part = buffer_from(item, place, ordering);
    read_only |= part.read_only;
    parts.push_back(std::move(part.buffer));
  }
  return {place, parts.empty() ? place->device.allocate(0) : concat(parts), read_only};
}

Buffer operand(nb::handle given, const PlacePtr& place, Use use, Ordering& ordering) {
  PyBuffer found = buffer_from(given, place, &ordering);
  if (use == Use::write) check_writable(found.read_only);
  return std::move(found.buffer);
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
