// Plain values, between C++ and the classes of peerlane._records.
#pragma once

#include <boost/core/type_name.hpp>
#include <map>
#include <string_view>

#include "base/clock.hpp"
#include "client/fields.hpp"
#include "python/native/handles.hpp"

namespace peerlane::python {

inline const char* to_string(DataType type) {
  return std::array{"f32", "f16", "bf16"}.at(static_cast<std::size_t>(type));
}

inline const char* to_string(Side side) {
  return std::array{"none", "send", "receive"}.at(static_cast<std::size_t>(side));
}

/// The class of peerlane._records that has the name of `T`.
template <class T>
nb::handle record_class() {
  static const std::string name = boost::core::type_name<T>();
  return package("peerlane._records", &name[name.rfind(':') + 1]);
}

/// As `type(*fields)`, for a dataclass. That of a frozen one takes a tenth of a small transfer.
nb::object make_record(nb::handle type, const nb::tuple& fields);

/// A public struct, or one of its fields, as Python has it.
template <class T>
nb::object record(const T& value) {
  if constexpr (std::is_integral_v<T>) {
    return nb::cast(value);
  } else if constexpr (std::is_enum_v<T>) {
    static auto& members = *new std::map<T, nb::handle>;
    nb::handle& member = members[value];
    if (!member.is_valid())
      member =
          call_python(record_class<T>(), nb::make_tuple(text_from(to_string(value)))).release();
    return nb::borrow(member);
  } else if constexpr (std::is_same_v<T, std::string>) {
    return text_from(value);
  } else if constexpr (std::is_same_v<T, std::chrono::nanoseconds>) {
    return nb::float_(seconds(value));
  } else if constexpr (std::is_same_v<T, std::optional<Route>>) {
    return value ? record(*value) : nb::none();
  } else if constexpr (std::is_same_v<T, Dim3>) {
    return nb::make_tuple(value.x, value.y, value.z);
  } else if constexpr (requires { value.begin(); }) {
    nb::list items;
    for (const auto& item : value) items.append(record(item));
    return nb::tuple(items);
  } else {
    const auto convert = [](const auto&... field) { return nb::make_tuple(record(field)...); };
    return make_record(record_class<T>(), std::apply(convert, fields_of(value)));
  }
}

/// The same for a report. Most differ from the last one only in their time.
nb::object report_record(const Report& report);

template <class T>
nb::list records(const std::vector<T>& values) {
  return nb::list(record(values));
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
