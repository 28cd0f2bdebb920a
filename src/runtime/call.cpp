#include "runtime/call.hpp"

namespace peerlane::detail {

std::string Call::name() const {
  if (const auto* const half = std::get_if<Half>(&kind))
    return fmt::format("{} {}", half->side == Side::send ? "send" : "receive", half->id);
  if (const auto* const access = std::get_if<Access>(&kind))
    return access->side == Side::send ? "a put" : "a get";
  if (std::holds_alternative<Launch>(kind)) return "a launch";
  return std::holds_alternative<Fill>(kind) ? "a fill" : "a copy";
}

bool Call::writes(std::size_t view) const {
  if (const auto* const launch = std::get_if<Launch>(&kind))
    return view < launch->arguments->operands.size() && launch->arguments->operands[view].writes;
  if (const auto* const half = std::get_if<Half>(&kind)) return half->side == Side::receive;
  if (const auto* const access = std::get_if<Access>(&kind)) return access->side == Side::receive;
  return view + 1 == views.size();
}

void Call::with_request(Stream stream, const std::function<void(const LaunchRequest&)>& use) const {
  const auto& launch = std::get<Launch>(kind);
  const std::vector<Operand>& recorded = launch.arguments->operands;
  boost::container::small_vector<Operand, 16> operands(recorded.begin(), recorded.end());
  for (std::size_t i = 0; i < operands.size(); ++i) operands[i].touched = views[i].view();
  Shape shape = launch.shape;
  shape.stream = stream;
  const bool has_grid = views.size() > operands.size();
  const View grid = has_grid ? views.back().view() : View{};
  use({*launch.program,
       launch.entry,
       shape,
       {operands.data(), operands.size()},
       has_grid ? &grid : nullptr});
}

AccessOptions Call::access_options(Stream stream) const {
  const auto& access = std::get<Access>(kind);
  AccessOptions made{stream, options.timeout, options.route};
  if (access.notify_id)
    made.notify = {*access.notify_id, std::as_bytes(std::span(access.notification))};
  return made;
}

Completion* Call::post(Service& service, Stream stream, Tenant* tenant) const {
  if (std::holds_alternative<Launch>(kind)) {
    Completion* made = nullptr;
    with_request(stream, [&](const LaunchRequest& request) {
      made = service.launch(device, request, tenant);
    });
    return made;
  }
  const View first = views.front().view();
  if (const auto* const fill = std::get_if<Fill>(&kind))
    return service.fill(first, std::as_bytes(std::span(fill->pattern)), stream, tenant);
  if (const auto* const access = std::get_if<Access>(&kind)) {
    return service.access(access->side, first, access->remote,
                          access->theirs.is_known() ? &access->theirs : nullptr,
                          access_options(stream), tenant);
  }
  TransferOptions now = options;
  now.stream = stream;
  if (const auto* const half = std::get_if<Half>(&kind))
    return service.transfer(half->side, half->id, first, now, tenant);
  return service.copy(first, views.back().view(), now, tenant);
}

Stream RunRequest::stream_for(Stream recorded) const noexcept {
  if (!recorded) return stream;
  for (const auto& [old, now] : streams) {
    if (old.handle() == recorded.handle()) return now;
  }
  return recorded;
}

}  // namespace peerlane::detail
