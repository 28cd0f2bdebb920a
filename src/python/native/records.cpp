#include "python/native/records.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include "base/fields.hpp"

namespace peerlane::python {
namespace {

template <class Struct>
Struct filled(const char* what, nb::handle given) {
  Struct result;
  if (given.is_none()) return result;
  if (!nb::isinstance<nb::dict>(given))
    throw nb::type_error(fmt::format("{} is a dict of numbers, by name", what).c_str());
  for (const auto [key, value] : nb::borrow<nb::dict>(given)) {
    const std::string name = nb::str(key).c_str();
    std::uint64_t* found = nullptr;
    std::string names;
    for_each_field(result, [&](std::string_view known, std::uint64_t& field) {
      if (known == name) found = &field;
      names += fmt::format(" {}", known);
    });
    if (found == nullptr)
      raise(Errc::invalid_argument, "{} has no member '{}'; use these:{}", what, name, names);
    if (!nb::try_cast(value, *found))
      raise(Errc::invalid_argument, "{}.{} is {}; give a whole number from 0", what, name,
            nb::repr(value).c_str());
  }
  return result;
}

}  // namespace

namespace {

nb::object checked(PyObject* made) {
  if (made == nullptr) throw nb::python_error();
  return nb::steal(made);
}

nb::object blank_object(nb::handle type) {
  return checked(
      PyBaseObject_Type.tp_new(reinterpret_cast<PyTypeObject*>(type.ptr()), nb::tuple().ptr(), {}));
}

}  // namespace

nb::object report_record(const Report& report) {
  static const nb::handle type = record_class<Report>();
  static const nb::handle time = interned("time");
  static Report last;
  static auto& its_fields = *new nb::dict;
  last.time = report.time;
  if (nb::len(its_fields) == 0 || fields_of(std::as_const(last)) != fields_of(report)) {
    its_fields = nb::dict(record(report).attr("__dict__"));
    last = report;
  }
  const nb::object fields = checked(PyDict_Copy(its_fields.ptr()));
  fields[time] = record(report.time);
  nb::object made = blank_object(type);
  if (PyObject_GenericSetDict(made.ptr(), fields.ptr(), nullptr) != 0) throw nb::python_error();
  return made;
}

nb::object make_record(nb::handle type, const nb::tuple& fields) {
  static const nb::handle in_order = interned("__match_args__");
  const nb::tuple names(type.attr(in_order));
  nb::object made = blank_object(type);
  for (std::size_t i = 0; i < names.size(); ++i) {
    if (PyObject_GenericSetAttr(made.ptr(), names[i].ptr(), fields[i].ptr()) != 0)
      throw nb::python_error();
  }
  return made;
}

Limits limits_from(nb::handle members) { return filled<Limits>("limits", members); }

Alignment alignment_from(nb::handle members) { return filled<Alignment>("alignment", members); }

std::optional<Tls> tls_from(nb::handle tls) {
  if (tls.is_none()) return std::nullopt;
  if (!nb::isinstance(tls, package("peerlane._records", "Tls")))
    throw nb::type_error("tls is a peerlane.Tls, or None");
  const auto file = [&](const char* name) {
    const nb::object path = nb::getattr(tls, name);
    return path.is_none() ? nb::str("") : nb::str(path);
  };
  return Tls{file("certificate_file").c_str(), file("key_file").c_str(),
             file("authority_file").c_str()};
}

std::string secret_from(nb::handle secret) {
  if (!PyUnicode_Check(secret.ptr()) && PyObject_CheckBuffer(secret.ptr()) == 0)
    throw nb::type_error("a secret is bytes, or a str");
  // `os.environ` and `sys.argv` hold the bytes that are not UTF-8 as surrogates.
  const auto bytes =
      nb::steal<nb::bytes>(PyUnicode_Check(secret.ptr())
                               ? PyUnicode_AsEncodedString(secret.ptr(), "utf-8", "surrogateescape")
                               : PyBytes_FromObject(secret.ptr()));
  if (!bytes.is_valid()) throw nb::python_error();
  return {bytes.c_str(), bytes.size()};
}

Timeout timeout_from(nb::handle span) {
  if (const UnlessLost* const given = instance<UnlessLost>(span)) return given->timeout;
  double count = 0;
  if (!nb::try_cast(span, count)) {
    if (!nb::hasattr(span, "total_seconds"))
      throw nb::type_error("a timeout is a number of seconds, a timedelta, or peerlane.forever");
    count = nb::cast<double>(span.attr("total_seconds")());
  }
  if (std::isnan(count)) raise(Errc::invalid_argument, "the timeout is NaN; give seconds");
  return std::chrono::duration<double>(count);
}

std::size_t choose(const char* what, nb::handle given,
                   std::initializer_list<std::string_view> names) {
  const std::string name = nb::str(given).c_str();
  const auto* const found = std::find(names.begin(), names.end(), name);
  if (found == names.end())
    raise(Errc::invalid_argument, "there is no {} '{}'; use one of {}", what, name,
          fmt::join(names, ", "));
  return static_cast<std::size_t>(found - names.begin());
}

std::optional<Route> route_from(nb::handle name) {
  if (name.is_none()) return std::nullopt;
  return member<Route>("route", name, {"direct", "staged", "tcp", "ipc", "ucx"});
}

}  // namespace peerlane::python
