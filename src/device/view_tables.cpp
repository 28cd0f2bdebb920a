#include "device/view_tables.hpp"

#include <algorithm>

#include "base/thread.hpp"
#include "device/planner.hpp"
#include "memory/host_block.hpp"

namespace peerlane::device {
namespace {

/// A kernel finds runs of this size across the bus, in less time than the table's upload would
/// take.
constexpr std::uint64_t long_run = 2048;

std::uint64_t table_bytes(const Pattern& pattern) {
  return (pattern.places.size() + pattern.starts.size()) * sizeof(std::uint64_t);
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

Address ViewTables::provide(backend::Stream& stream, const Selection& view) {
  if (!view.pattern || !view.pattern->is_table()) return 0;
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
  const bool is_worth_it = std::exchange(table->was_used, true) || pattern.run_bytes < long_run;
  if (!table->on_device && is_worth_it) upload(*table);
  if (!table->on_device) return address_of(table->pinned.get());
  if (table->arrived) stream.wait(table->arrived);
  return address_of(table->on_device.get());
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
    std::copy(pattern.starts.begin(), pattern.starts.end(),
              std::copy(pattern.places.begin(), pattern.places.end(),
                        static_cast<std::uint64_t*>(memory.get())));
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
