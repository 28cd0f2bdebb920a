#include "python/native/records.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include "base/fields.hpp"

namespace peerlane::python {
namespace {

template <class... Fields>
nb::object make_record(const char* name, Fields&&... fields) {
  return call_package("peerlane._records", name, std::forward<Fields>(fields)...);
}

nb::object enumerator(const char* type, std::string_view name) {
  return make_record(type, nb::str(name.data(), name.size()));
}

nb::tuple tuple_of(const Dim3& size) { return nb::make_tuple(size.x, size.y, size.z); }

nb::object type_record(DataType type) {
  return enumerator("DataType",
                    std::array{"f32", "f16", "bf16"}.at(static_cast<std::size_t>(type)));
}

nb::object pool_record(const PoolUsage& pool) {
  return make_record("PoolUsage", pool.allocations, pool.bytes_in_use, pool.padding_bytes,
                     pool.reserved_bytes);
}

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

nb::object record(const DeviceInfo& info) {
  const Features& has = info.features;
  nb::list wmma;
  for (const MatrixProduct& product : has.wmma) {
    wmma.append(make_record("MatrixProduct", type_record(product.input),
                            type_record(product.accumulator), product.m, product.n, product.k));
  }
  return make_record("DeviceInfo", info.name, info.model, info.uuid, info.architecture,
                     info.memory_bytes, info.multiprocessors, tuple_of(info.max_grid),
                     tuple_of(info.max_block), info.max_block_threads, info.max_shared_bytes,
                     make_record("Features", has.warp_size, has.warp_match, has.warp_reduce,
                                 has.cooperative_launch, has.clusters, has.programmatic_launch,
                                 has.tensor_maps, has.wide_tensor_maps, nb::tuple(wmma)));
}

nb::object record(const MemoryUsage& usage) {
  return make_record("MemoryUsage", pool_record(usage.device), pool_record(usage.pinned));
}

nb::object record(const PeerInfo& peer) {
  return make_record("PeerInfo", peer.name, enumerator("PeerState", to_string(peer.state)),
                     peer.route ? enumerator("Route", to_string(*peer.route)) : nb::none(),
                     peer.incarnation, peer.address, text_from(peer.reason));
}

nb::object record(const Pending& pending) {
  const auto side = static_cast<std::size_t>(pending.side);
  return make_record("Pending", pending.operation, pending.device,
                     enumerator("Side", std::array{"none", "send", "receive"}.at(side)), pending.id,
                     pending.peer, seconds_of(pending.age), pending.waits_for, pending.bytes,
                     pending.client);
}

nb::object record(const Report& report) {
  return make_record("Report", enumerator("Route", to_string(report.route)), report.reason,
                     report.bytes, seconds_of(report.time),
                     enumerator("Mover", to_string(report.mover)), report.incarnation);
}

nb::object record(const RouteInfo& route) {
  return make_record("RouteInfo", enumerator("Route", to_string(route.route)), route.reason);
}

nb::object record(const Stats& stats) {
  return with_fields<Stats>(
      [&](auto... field) { return make_record("Stats", stats.*field.pointer...); });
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

double seconds_of(std::chrono::nanoseconds span) {
  return std::chrono::duration<double>(span).count();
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
