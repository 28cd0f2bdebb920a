// What Python knows of a buffer's bytes, beyond where they are.
#pragma once

#include <nanobind/nanobind.h>

#include <boost/container/small_vector.hpp>

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "python/native/dlpack.hpp"
#include "views/manifest.hpp"

namespace peerlane::python {

namespace nb = nanobind;

/// Tells which stream the framework that made an array is using now.
struct CurrentStream {
  const DLPackExchangeAPI* exchange = nullptr;
  std::int32_t device_id = 0;
  /// Without `exchange`: a function that returns it.
  nb::object function{};

  explicit operator bool() const { return exchange != nullptr || function.is_valid(); }
  bool operator==(const CurrentStream& other) const {
    return exchange == other.exchange && device_id == other.device_id &&
           function.is(other.function);
  }
};

/// Copied and destroyed under the GIL.
struct Traits {
  /// Those of a view, which may cut across parts.
  [[nodiscard]] Traits of_view() const { return {read_only, {manifest.element}, streams}; }
  /// Null unless it says anything.
  [[nodiscard]] const Manifest* known_manifest() const {
    return manifest.is_known() ? &manifest : nullptr;
  }

  bool read_only = false;
  /// With a list too, its element is the type that all parts have, if there is one.
  Manifest manifest{};
  /// Of the frameworks whose memory it is.
  boost::container::small_vector<CurrentStream, 1> streams{};
};

/// Finds the traits of buffers that are put one after another.
class JoinedTraits {
 public:
  void add(const Traits& part, std::uint64_t bytes);
  [[nodiscard]] Traits take() && { return std::move(whole_); }

 private:
  Traits whole_;
  bool has_bytes_ = false;
};

/// Finds the types of a buffer that is made of ranges of others.
class TypedRuns {
 public:
  /// The bytes from `begin` to `end` of a buffer that has that manifest.
  void add(const Manifest& manifest, std::uint64_t begin, std::uint64_t end);
  [[nodiscard]] Manifest manifest() const;

 private:
  std::vector<Manifest::Item> runs_;
};

// These three give an unknown element for all but plain numbers.
Element element_of(const DLDataType& type);
Element element_of(const Py_buffer& memory);
/// `order` and `kind` are the first two letters of one of NumPy's type strings, such as `<f4`.
Element element_of(char order, char kind, std::uint64_t bytes);

/// The type of the first part that does not match `wanted`, for a message; else empty.
std::string find_mismatch(const Manifest& manifest, Element wanted);

/// Throws if it is read-only.
void check_writable(const Traits& traits);

}  // namespace peerlane::python
