#include "scheduler/admission.hpp"

namespace peerlane::scheduler {

Admission::Limit Admission::limit_reached(const Operation& operation, const Tenant* tenant) const {
  if (tenant != nullptr && tenant->unsettled >= tenant->max_operations)
    return {"client_pending_operations", tenant->max_operations, tenant};
  if (unretired_ >= limits_.pending_operations)
    return {"pending_operations", limits_.pending_operations};
  if (graph_.edges() > limits_.pending_conflicts)
    return {"pending_conflicts", limits_.pending_conflicts};
  return operation.taken_bytes > 0 ? write_limit_reached(operation.taken_bytes, tenant) : Limit{};
}

Admission::Limit Admission::write_limit_reached(std::uint64_t bytes, const Tenant* tenant) const {
  if (tenant != nullptr && tenant->taken_bytes > 0 &&
      tenant->taken_bytes + bytes > tenant->max_write_bytes)
    return {"client_write_bytes", tenant->max_write_bytes, tenant};
  if (taken_bytes_ > 0 && taken_bytes_ + bytes > limits_.pending_write_bytes)
    return {"pending_write_bytes", limits_.pending_write_bytes};
  return {};
}

Failure Admission::refusal(const Limit& limit) const {
  return make_failure(Errc::resource_limit,
                      "{} operations are pending and not draining, and limits.{} is {}; post "
                      "the partners that pending() shows, or raise it",
                      limit.owner != nullptr ? limit.owner->unsettled : unretired_, limit.name,
                      limit.value);
}

void Admission::take(Operation& operation, std::uint64_t bytes) noexcept {
  operation.taken_bytes += bytes;
  taken_bytes_ += bytes;
  if (operation.tenant != nullptr) operation.tenant->taken_bytes += bytes;
}

void Admission::entered(Operation& operation, Tenant* tenant) {
  ++unretired_;
  // Of a call's operations, the one that it has a future of.
  if (tenant != nullptr && operation.references() > 1) {
    operation.tenant = tenant;
    operation.tag = tenant->tag;
    ++tenant->entered;
    ++tenant->unsettled;
  }
  if (operation.taken_bytes > 0) take(operation, std::exchange(operation.taken_bytes, 0));
}

void Admission::started(Operation& operation) noexcept {
  if (operation.tenant == nullptr) return;
  operation.runs_for_tenant = true;
  ++operation.tenant->running;
}

void Admission::settled(Operation& operation) {
  taken_bytes_ -= operation.taken_bytes;
  if (operation.tenant == nullptr) return;
  Tenant& tenant = *operation.tenant;
  --tenant.unsettled;
  tenant.running -= operation.runs_for_tenant ? 1 : 0;
  tenant.taken_bytes -= operation.taken_bytes;
  tenant.settled(operation, operation.tag);
}

void Admission::drain(const Failure& cause) {
  draining_ = cause;
  notify();
}

void Admission::close() {
  closed_ = true;
  notify();
}

Failure Admission::closure() const {
  return closed_ ? make_failure(Errc::shutting_down, "the runtime has been closed; make a new one")
                 : nullptr;
}

}  // namespace peerlane::scheduler
