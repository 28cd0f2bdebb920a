// The indices of `blocks`, and the offsets and sizes of `ranges`.
#include <cstring>

#include "python/native/array.hpp"

namespace peerlane::python {
namespace {

using Indices = std::vector<std::uint64_t>;

template <class Integer>
Indices widen(Address at, std::uint64_t count, std::int64_t stride) {
  if (stride == sizeof(Integer) && at % sizeof(Integer) == 0) {
    const auto* const first = static_cast<const Integer*>(pointer_to(at));
    return {first, first + count};
  }
  Indices indices(count);
  for (std::uint64_t& index : indices) {
    Integer value = 0;
    std::memcpy(&value, pointer_to(at), sizeof value);
    // NOLINTNEXTLINE(bugprone-signed-char-misuse): a negative one must stay so, to be refused
    index = static_cast<std::uint64_t>(value);
    at += static_cast<std::uint64_t>(stride);
  }
  return indices;
}

/// Null unless it is an integer in this machine's byte order.
auto widener_of(Element element) -> Indices (*)(Address, std::uint64_t, std::int64_t) {
  if (element.code > Element::unsigned_integer) return nullptr;
  const bool is_signed = element.code == Element::signed_integer;
  switch (element.bytes) {
    case 1: return is_signed ? widen<std::int8_t> : widen<std::uint8_t>;
    case 2: return is_signed ? widen<std::int16_t> : widen<std::uint16_t>;
    case 4: return is_signed ? widen<std::int32_t> : widen<std::uint32_t>;
    case 8: return widen<std::uint64_t>;
    default: return nullptr;
  }
}

Indices indices_of_sequence(nb::handle given, const char* what) {
  Indices indices;
  if (!nb::try_cast(given, indices))
    throw nb::type_error(
        fmt::format("{} are a sequence or an array of integers from 0", what).c_str());
  return indices;
}

}  // namespace

std::vector<std::uint64_t> indices_from(nb::handle given, const PlacePtr& place, const char* what) {
  if (PyList_Check(given.ptr()) || (!has_dlpack(given) && PyObject_CheckBuffer(given.ptr()) == 0 &&
                                    !has_only_cuda_array_interface(given)))
    return indices_of_sequence(given, what);
  const Foreign array = describe(given);
  if (array.shape.size() != 1)
    raise(Errc::invalid_argument, "{} have {} dimensions; give them one", what, array.shape.size());
  if (array.shape[0] == 0) return {};
  const Element element = array.traits.manifest.element;
  if (element.code % Element::byte_swapped <= Element::unsigned_integer &&
      element.code >= Element::byte_swapped)
    return indices_of_sequence(given, what);
  const auto widen_all = widener_of(element);
  if (widen_all == nullptr)
    raise(Errc::invalid_argument, "{} are {}; give integers", what, name_of(element));

  if (array.on_host) return widen_all(array.first, array.shape[0], array.strides[0]);
  const HostBytes copy(call_package("peerlane._arrays", "copy_to_host", given, PyDevice{place}),
                       Use::read);
  if (copy.bytes.size() != array.size())
    raise(Errc::invalid_argument, "{} were resized during the call", what);
  return widen_all(address_of(copy.bytes.data()), array.shape[0], element.bytes);
}

}  // namespace peerlane::python
