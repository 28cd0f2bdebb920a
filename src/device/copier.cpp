#include "device/copier.hpp"

#include <boost/container/static_vector.hpp>
#include <cstring>
#include <vector>

#include "memory/host_copy.hpp"

namespace peerlane::device {
namespace {

/// More than one block moves in the time that a signal saves.
constexpr std::uint64_t max_signalled = 64 << 10;
/// Less crosses the bus sooner if the kernel touches the pinned memory itself.
constexpr std::uint64_t min_packed = 64 << 10;
constexpr std::uint64_t chunk_bytes = std::uint64_t{8} << 20;

const char* why_no_kernels(const Site& site, const Limits& limits) {
  if (limits.copy_sms == 0) return "limits.copy_sms is 0";
  return site.kernels || site.context->is_host()
             ? nullptr
             : "NVRTC is missing, or cannot compile for this GPU";
}

}  // namespace

Copier::Copier(const Site& site, const Limits& limits)
    : on_host_(site.context->is_host()),
      kernels_(site.kernels),
      without_kernels_(why_no_kernels(site, limits)),
      max_calls_(std::max(limits.view_pieces, Plan::few_runs)),
      tables_(site.context, limits.view_table_bytes) {}

Link Copier::link_of(backend::Ends ends) const noexcept {
  if (on_host_ || ends.to == ends.from) return Link::local;
  return ends.to == nullptr || ends.from == nullptr ? Link::bus : Link::peer;
}

Failure Copier::check(const Plan& plan) const {
  if (plan.calls <= max_calls_) return {};
  return make_failure(Errc::resource_limit,
                      "it would take about {} of the driver's copies, and limits.view_pieces is "
                      "{}; move it in slices, or raise that",
                      plan.calls, max_calls_);
}

template <class Launch>
void Copier::serialized(backend::Stream& stream, Launch launch) {
  if (last_kernel_) stream.wait(last_kernel_);
  launch();
  if (is_throttled()) last_kernel_ = stream.record();
}

void Copier::copy(backend::Stream& stream, const Selection& to, const Selection& from,
                  backend::Ends ends, const Plan& plan) {
  if (plan.mover != Mover::kernel) {
    for_each_box(to, from, [&](const Box& box) { stream.copy(box, ends); });
  } else if (on_host_) {
    stream.call([to, from] { memory::copy_now(to, from); });
  } else if (plan.shared_runs > 0) {
    boost::container::static_vector<kernels::Copy, Plan::few_runs> copies;
    list_copies(to, from, copies);
    copy_each(stream, {copies.data(), copies.size()});
  } else if (!pack(stream, to, from, ends)) {
    gather(stream, to, from);
  }
}

void Copier::gather(backend::Stream& stream, const Selection& to, const Selection& from) {
  const kernels::Operand target = tables_.provide(stream, to);
  const kernels::Operand source = tables_.provide(stream, from);
  serialized(stream, [&] { kernels_->gather(stream, target, source); });
}

// A kernel that crossed the bus itself would hold its multiprocessors twenty times as long.
bool Copier::pack(backend::Stream& stream, const Selection& to, const Selection& from,
                  backend::Ends ends) {
  const bool uploads = ends.from == nullptr;
  const Selection& host = uploads ? from : to;
  if (link_of(ends) != Link::bus || host.pattern || host.size() < min_packed) return false;
  std::shared_ptr<void>& memory = chunks_[&stream];
  if (!memory) memory = tables_.allocate(chunk_bytes);
  if (!memory) return false;

  const Address start = address_of(memory.get());
  for (std::uint64_t done = 0; done < host.size(); done += chunk_bytes) {
    const std::uint64_t bytes = std::min(chunk_bytes, host.size() - done);
    const Selection chunk{{start, start + bytes}};
    if (uploads) {
      stream.copy(start, from.part(done, bytes).range, ends);
      gather(stream, to.part(done, bytes), chunk);
    } else {
      gather(stream, chunk, from.part(done, bytes));
      stream.copy(to.range.begin + done, chunk.range, ends);
    }
  }
  return true;
}

bool Copier::copy_and_signal(backend::Stream& stream, kernels::Copy copy, backend::Ends ends,
                             kernels::Signal signal) {
  if (!kernels_ || is_throttled() || ends.to != ends.from || copy.bytes > max_signalled)
    return false;
  kernels_->copy_and_signal(stream, copy, signal);
  return true;
}

void Copier::copy_each(backend::Stream& stream, std::span<const kernels::Copy> copies) {
  if (!on_host_) return serialized(stream, [&] { kernels_->copy_each(stream, copies); });
  stream.call([list = std::vector(copies.begin(), copies.end())] {
    for (const kernels::Copy& each : list)
      std::memcpy(pointer_to(each.to), pointer_to(each.from), each.bytes);
  });
}

void Copier::fill(backend::Stream& stream, const Selection& to, std::uint64_t pattern) {
  if (on_host_) return stream.call([to, pattern] { memory::fill_now(to, pattern); });
  const kernels::Operand target = tables_.provide(stream, to);
  serialized(stream, [&] { kernels_->fill(stream, target, pattern); });
}

void Copier::close() noexcept {
  last_kernel_.reset();
  chunks_.clear();
  tables_.close();
}

}  // namespace peerlane::device
