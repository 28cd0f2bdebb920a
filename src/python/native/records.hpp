// Plain values, between C++ and the classes of peerlane._records.
#pragma once

#include <initializer_list>
#include <string_view>

#include "python/native/handles.hpp"

namespace peerlane::python {

nb::object record(const DeviceInfo& info);
nb::object record(const MemoryUsage& usage);
nb::object record(const PeerInfo& peer);
nb::object record(const Pending& pending);
nb::object record(const Report& report);
nb::object record(const RouteInfo& route);
nb::object record(const Stats& stats);

template <class T>
nb::list records(const std::vector<T>& values) {
  nb::list list;
  for (const T& value : values) list.append(record(value));
  return list;
}

/// A field of a record, or `TypeError`.
template <class T>
T converted(nb::handle record, const char* field) {
  const nb::object value = record.attr(field);
  T result{};
  if (!nb::try_cast(value, result))
    throw nb::type_error(fmt::format("`{}` cannot be {}", field, nb::repr(value).c_str()).c_str());
  return result;
}

/// The defaults, changed by a dict of members, which may be None.
Limits limits_from(nb::handle members);
Alignment alignment_from(nb::handle members);
std::optional<Tls> tls_from(nb::handle tls);

/// From bytes, or a `str` as UTF-8.
std::string secret_from(nb::handle secret);

/// `_UnlessLost(seconds)`: how the package itself asks for a `Timeout::unless_lost`.
struct UnlessLost {
  Timeout timeout;
};

/// From seconds, a `timedelta`, or an `UnlessLost`.
Timeout timeout_from(nb::handle span);
double seconds_of(std::chrono::nanoseconds span);

/// The place of `given` among `names`.
std::size_t choose(const char* what, nb::handle given,
                   std::initializer_list<std::string_view> names);

/// `names` are those of all its members, in order.
template <class Enum>
Enum member(const char* what, nb::handle given, std::initializer_list<std::string_view> names) {
  return static_cast<Enum>(choose(what, given, names));
}

/// None is no route.
std::optional<Route> route_from(nb::handle name);

}  // namespace peerlane::python
