#include "device/view_tables.hpp"

#include <algorithm>

#include "base/thread.hpp"
#include "base/wide.hpp"
#include "device/planner.hpp"
#include "memory/host_block.hpp"

namespace peerlane::device {
namespace {

/// A kernel finds runs of this size across the bus, in less time than the table's upload would
/// take; but not for more bytes than the second, since each of its waves waits for the bus anew.
constexpr std::uint64_t long_run = 2048;
constexpr std::uint64_t max_without_upload = std::uint64_t{96} << 20;

std::uint64_t table_bytes(const Pattern& pattern) {
  return (pattern.places.size() + pattern.starts.size()) *
         (kernels::is_narrow(pattern) ? sizeof(std::uint32_t) : sizeof(std::uint64_t));
}

PEERLANE_WIDE void write_table(const Pattern& pattern, void* memory) {
  const std::vector<std::uint64_t>& places = pattern.places;
  if (kernels::is_narrow(pattern)) {
    std::ranges::transform(places, static_cast<std::uint32_t*>(memory),
                           [](std::uint64_t place) { return static_cast<std::uint32_t>(place); });
  } else {
    std::ranges::copy(pattern.starts,
                      std::ranges::copy(places, static_cast<std::uint64_t*>(memory)).out);
  }
}

}  // namespace

ViewTables::ViewTables(const std::shared_ptr<backend::Context>& context, std::uint64_t limit_bytes)
    : context_(*context),
      device_(std::make_shared<memory::Pool>(context, backend::Space::device, limit_bytes, 256)),
      pinned_(std::make_shared<memory::Pool>(context, backend::Space::pinned, limit_bytes, 256)) {}

std::shared_ptr<void> ViewTables::take(const std::shared_ptr<memory::Pool>& pool,
                                       std::uint64_t bytes) {
  const Address block = pool->allocate(bytes);
  return memory::hold(pool, block != 0 ? block : pool->squeeze_in(bytes));
}

kernels::Operand ViewTables::provide(backend::Stream& stream, const Selection& view) {
  if (!view.pattern || !view.pattern->is_table()) return {view};
  const Pattern& pattern = *view.pattern;
  const std::lock_guard lock(pattern.kept_mutex);

  const auto table = std::static_pointer_cast<Table>(pattern.keep(this, [&] {
    return std::shared_ptr<Table>(new Table{table_bytes(pattern), pinned(pattern)},
                                  [birthplace = Birthplace()](Table* ended) {
                                    if (!birthplace.forked()) delete ended;
                                  });
  }));

  if (Failure fault; table->arrived && table->arrived->poll(fault)) table->arrived.reset();
  // Many views are used only once. And a full GPU can still copy.
  const bool is_worth_it = std::exchange(table->was_used, true) || pattern.run_bytes < long_run ||
                           view.size() > max_without_upload;
  if (!table->on_device && is_worth_it) upload(*table);
  if (!table->on_device) return {view, address_of(table->pinned.get()), true};
  if (table->arrived) stream.wait(table->arrived);
  return {view, address_of(table->on_device.get())};
}

std::shared_ptr<StepTable> ViewTables::for_steps(const Selection& view) {
  if (!view.pattern || !view.pattern->is_table()) return {};
  const Pattern& pattern = *view.pattern;
  const std::lock_guard lock(pattern.kept_mutex);
  return std::static_pointer_cast<StepTable>(pattern.keep(&device_, [&] {
    const std::uint64_t bytes = round_up(table_bytes(pattern), 16);
    auto table = std::make_shared<StepTable>(StepTable{bytes, pinned(pattern), {}});
    if (pattern.run_bytes < long_run) table->on_device = take(device_, bytes);
    if (table->on_device) ++uploads_;
    return table;
  }));
}

void ViewTables::prepare(const Selection& view) {
  if (!view.pattern || view.pattern->places.size() <= Plan::few_runs) return;
  const std::lock_guard lock(view.pattern->kept_mutex);
  const auto pin = [&] { pinned(*view.pattern); };
  if (!attempt(pin)) return;
  trim();        // Free slabs of other sizes may be in the way, and a server may not wait for this.
  attempt(pin);  // If the table is needed after all, `provide` fails.
}

std::shared_ptr<void> ViewTables::pinned(const Pattern& pattern) {
  return pattern.keep(nullptr, [&] {
    std::shared_ptr<void> memory = take(pinned_, table_bytes(pattern));
    if (!memory) {
      raise(Errc::out_of_memory,
            "there is no room for a view's table of {} bytes; drop views, or raise "
            "limits.view_table_bytes from {}",
            table_bytes(pattern), pinned_->limit());
    }
    write_table(pattern, memory.get());
    return memory;
  });
}

void ViewTables::upload(Table& table) {
  std::shared_ptr<void> memory = take(device_, table.bytes);
  if (!memory) return;
  if (!stream_) stream_ = context_.make_stream([] {});
  const Address start = address_of(table.pinned.get());
  stream_->copy(address_of(memory.get()), {start, start + table.bytes}, {&context_, nullptr});
  table.on_device = std::move(memory);
  table.arrived = stream_->record();
  ++uploads_;
}

void ViewTables::trim() noexcept {
  device_->trim();
  pinned_->trim();
}

}  // namespace peerlane::device
