#include "python/native/ranks.hpp"

#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/tuple.h>

#include "net/address.hpp"
#include "net/crypto.hpp"
#include "python/native/future.hpp"
#include "runtime/local_service.hpp"
#include "runtime/rank_calls.hpp"

namespace peerlane::python {
namespace {

struct PyRankCalls {
  explicit PyRankCalls(nb::handle given)
      : runtime(runtime_of(given)),
        calls(dynamic_cast<runtime::Hosting&>(detail::Handles::service(*runtime)).ranks()) {}

  /// Throws after a fork.
  runtime::RankCalls* operator->() const {
    detail::Handles::service(*runtime);
    return &calls;
  }

  std::shared_ptr<const Runtime> runtime;
  runtime::RankCalls& calls;
};

void watch_id(const PyRankCalls& self, bool is_message, std::uint64_t id, nb::handle callback) {
  if (callback.is_none()) return self->watch(is_message, id, {});
  self->watch(is_message, id,
              [function = owner_of(callback)](const std::string& peer, const Failure& loss) {
                call_back(function, [&] {
                  return nb::make_tuple(text_from(peer), text_from(loss ? loss->what() : ""));
                });
              });
}

using PyBatch =
    std::tuple<std::string, std::vector<std::uint64_t>, nb::bytes, std::optional<std::uint64_t>>;

auto negotiate_batches(const PyRankCalls& self, const std::vector<PyBatch>& given, double patience,
                       double timeout) {
  using Seconds = std::chrono::duration<double>;
  std::vector<runtime::WantedBatch> batches;
  batches.reserve(given.size());
  for (const auto& [peer, ids, shape, send_as] : given)
    batches.push_back({peer, ids, {shape.c_str(), shape.size()}, send_as});
  return unlocked([&] {
    return self->negotiate(batches, Timeout(Seconds(patience)), Timeout(Seconds(timeout)));
  });
}

void abandon_ids(const PyRankCalls& self, std::uint64_t begin, std::uint64_t end,
                 const std::string& peer, const std::string& cause, bool even_paired) {
  self->abandon({begin, end}, peer,
                make_failure(peer.empty() ? Errc::cancelled : Errc::peer_lost, "{}", cause),
                even_paired);
}

}  // namespace

void bind_ranks(nb::module_& module) {
  using Self = const PyRankCalls&;
  using Text = const std::string&;
  const nb::call_guard<Unlocked> without_gil;
  nb::class_<PyRankCalls>(module, "_RankCalls", nb::is_final())
      .def(nb::init<nb::handle>())
      .def("expect_ranks", [](Self self) { self->expect_ranks(); })
      .def(
          "listen", [](Self self, Text address) { return self->listen(address); }, without_gil)
      .def("trust", [](Self self, Text peer, Text secret) { self->trust(peer, secret); })
      .def("watch", watch_id, nb::arg(), nb::arg(), nb::arg().none())
      .def(
          "senders",
          [](Self self, bool is_message, std::uint64_t id) {
            return self->senders(is_message, id);
          },
          without_gil)
      .def("negotiate", negotiate_batches)
      .def("expire_in",
           [](Self self, const PyFuture& half, double seconds) {
             self->expire_in(detail::Handles::completion(half.ticket()),
                             Timeout(std::chrono::duration<double>(seconds)));
           })
      .def("abandon", abandon_ids, without_gil);

  nb::class_<net::KeyPair>(module, "_KeyPair", nb::is_final())
      .def(nb::init())
      .def("public_key",
           [](const net::KeyPair& self) {
             const std::string key = self.public_key();
             return nb::bytes(key.data(), key.size());
           })
      .def("secret_with", [](const net::KeyPair& self, const nb::bytes& other) {
        return self.secret_with({other.c_str(), other.size()});
      });
  module.def("_interface_addresses", net::interface_addresses);
}

}  // namespace peerlane::python
