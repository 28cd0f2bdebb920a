#include "client/launches.hpp"

namespace peerlane::client {
namespace {

constexpr std::size_t max_forms = 4096;
/// No element of an argument asks for more.
constexpr std::uint64_t widest_alignment = 256;

void put_operand(Link& link, const detail::Operand& operand, Encoder body, Encoder form) {
  const detail::View& touched = operand.touched;
  std::uint64_t use = operand.value != nullptr ? by_value : std::uint64_t{0};
  if (touched.memory != nullptr) {
    use |=
        (operand.reads ? reads : std::uint64_t{0}) | (operand.writes ? writes : std::uint64_t{0});
    if (touched.layout != nullptr || touched.extent != operand.passed) use |= with_view;
    if (operand.tensor != nullptr) use |= with_view | as_tensor;
    if (operand.element.bytes != 0) use |= with_element;
  }
  body(operand.kind, use);
  form(operand.kind, use, operand.size);
  if (operand.value != nullptr)
    body(std::string_view(static_cast<const char*>(operand.value), operand.size));
  if (touched.memory == nullptr) return;

  if ((use & with_element) != 0) {
    body(operand.element.code, operand.element.bytes);
    form(operand.element.code, operand.element.bytes);
  }
  body(remote_memory(touched).ref_of(operand.passed));
  form(operand.passed.size(), operand.passed.begin % widest_alignment);
  if ((use & with_view) == 0) return;
  const Ref view = ref_of(link, touched);
  body(view);
  // A scattered view may name a byte twice, so each is a form of its own.
  touched.layout != nullptr ? form(view)
                            : form(view.bytes, touched.extent.begin - operand.passed.begin);
  if (operand.tensor == nullptr) return;
  body(operand.tensor->shape, operand.tensor->strides);
  form(operand.tensor->shape, operand.tensor->strides);
}

}  // namespace

void RemoteProgram::encode(std::size_t device, const detail::LaunchRequest& launch,
                           std::string& body, std::string& form) const {
  form.clear();
  Encoder{form}(device, handle_.number, launch.entry, launch.shape,
                launch.grid != nullptr ? ref_of(link_, *launch.grid) : Ref{},
                launch.operands.size());
  body = form;
  for (const detail::Operand& operand : launch.operands)
    put_operand(link_, operand, Encoder(body), Encoder(form));
}

std::string RemoteProgram::body_of(std::size_t device, const detail::LaunchRequest& launch) const {
  std::string body;
  std::string form;
  encode(device, launch, body, form);
  return body;
}

RequestPtr RemoteProgram::launch(RequestPtr request, const detail::LaunchRequest& launch) {
  thread_local std::string body;
  thread_local std::string form;
  encode(request->device, launch, body, form);

  std::unique_lock lock(mutex_);
  const bool is_known = forms_.contains(form);
  lock.unlock();
  request = link_.post(std::move(request), body, !is_known);
  // One that has failed may not have come as far as the checks.
  if (is_known || (request->settled() && request->failure)) return request;
  lock.lock();
  if (forms_.size() == max_forms) forms_.clear();
  forms_.insert(form);
  return request;
}

}  // namespace peerlane::client
