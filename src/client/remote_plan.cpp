#include "client/remote_plan.hpp"

#include "client/bodies.hpp"
#include "client/launches.hpp"

namespace peerlane::client {
namespace {

using detail::Call;

/// As the protocol has a *call*.
void put_call(Encoder body, Link& link, const Call& call) {
  const Stream stream = call.options.stream;
  if (const auto* const launch = std::get_if<Call::Launch>(&call.kind)) {
    refuse_stream(stream);
    return call.with_request({}, [&](const detail::LaunchRequest& request) {
      body(Type::launch,
           static_cast<const RemoteProgram&>(*launch->program).body_of(call.device, request));
    });
  }
  const detail::View first = call.views.front().view();
  if (const auto* const fill = std::get_if<Call::Fill>(&call.kind)) {
    body(Type::fill, fill_body(link, first, std::as_bytes(std::span(fill->pattern)), stream));
  } else if (const auto* const half = std::get_if<Call::Half>(&call.kind)) {
    body(half->side == Side::send ? Type::send : Type::receive,
         half_body(link, half->id, first, call.options));
  } else if (const auto* const access = std::get_if<Call::Access>(&call.kind)) {
    body(access->side == Side::send ? Type::put : Type::get,
         access_body(link, first, access->remote, &access->theirs, call.access_options(stream)));
  } else {
    body(Type::copy, copy_body(link, first, call.views.back().view(), call.options));
  }
}

std::uint64_t record(Link& link, std::span<const Call> calls) {
  std::string body = encoded(calls.size());
  for (std::size_t i = 0; i < calls.size(); ++i)
    detail::for_call(i, calls[i], [&] { put_call(Encoder(body), link, calls[i]); });
  return link.call(Type::record, body)->serial;
}

class RemotePlan final : public detail::Planned {
 public:
  RemotePlan(std::shared_ptr<detail::Service> owner, Link& link, std::vector<Call> recorded)
      : Planned(std::move(owner), std::move(recorded)),
        link_(link),
        handle_(service, link, record(link, calls)) {
    std::set<std::size_t> devices;
    for (const Call& call : calls) {
      devices.insert(call.device);
      if (std::holds_alternative<Call::Copy>(call.kind))
        devices.insert(call.views.front().memory->device);
      may_be_refused_ |= std::holds_alternative<Call::Half>(call.kind) ||
                         std::holds_alternative<Call::Access>(call.kind);
    }
    devices_.assign(devices.begin(), devices.end());
  }

  detail::Completion* run(const detail::RunRequest& request, detail::Tenant* /*tenant*/) override {
    refuse_stream(request.stream);
    std::string body = encoded(handle_.number, request.changes.size());
    for (const auto& [index, call] : request.changes) put_call(Encoder(body)(index), link_, call);
    RequestPtr run(new Request);
    run->type = Type::run;
    if (!devices_.empty()) {
      run->device = devices_.front();
      run->other_devices.assign(devices_.begin() + 1, devices_.end());
    }
    return link_.post(std::move(run), body, may_be_refused_ || !request.changes.empty()).release();
  }

 private:
  Link& link_;
  const Handle handle_;
  std::vector<std::size_t> devices_;
  bool may_be_refused_ = false;
};

}  // namespace

std::shared_ptr<detail::Planned> make_plan(std::shared_ptr<detail::Service> service, Link& link,
                                           std::vector<Call> calls) {
  return std::make_shared<RemotePlan>(std::move(service), link, std::move(calls));
}

}  // namespace peerlane::client
