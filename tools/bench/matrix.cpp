// Large transfers between every pair of devices: one way, and then both ways at once.
#include "tools/bench/payload.hpp"

namespace peerlane::bench {
namespace {

void run_pair(const Setup& setup, const PayloadKernels& kernels, std::uint64_t bytes,
              std::size_t first, std::size_t second, bool both_ways) {
  Setup there = setup;
  there.sender = first;
  there.receiver = second;
  Setup back = there;
  std::swap(back.sender, back.receiver);
  Payload out(there, kernels, bytes, 1);
  std::optional<Payload> in;
  std::vector<Payload*> payloads{&out};
  if (both_ways) payloads.push_back(&in.emplace(back, kernels, bytes, 1));

  Result result = out.result(both_ways ? "both_ways" : "one_way");
  result.bytes *= payloads.size();
  result.pair = {first, second};
  const auto checked = [&](const auto& moves) {
    result.wrong_bytes += out.checked([&] {
      if (!in) return moves();
      result.wrong_bytes += in->checked(moves);
    });
  };
  const auto each_baseline = [&](const auto& call) {
    for (Payload* payload : payloads)
      payload->baseline().within([&] { call(payload->baseline()); });
  };
  repeat(setup.time_per_row, {&result}, [&] {
    checked([&] {
      result.own.add(time_of([&] {
        for (std::size_t i = 0; i < payloads.size(); ++i) (void)payloads[i]->post(0, i);
        there.from().sync();
        there.to().sync();
      }));
    });
    checked([&] {
      each_baseline([](CopyBaseline& bare) { bare.prepare(); });
      result.bare.add(time_of([&] {
        each_baseline([&](CopyBaseline& bare) { bare.copy(0, bytes); });
        each_baseline([](CopyBaseline& bare) { bare.wait(); });
      }));
      each_baseline([&](CopyBaseline& bare) { bare.deliver(0, bytes); });
    });
  });
  setup.report(result);
}

}  // namespace

void run_matrix(const Setup& setup) {
  const PayloadKernels kernels(setup.from());
  const std::size_t count = setup.runtime.device_count();
  for (const std::uint64_t bytes : setup.sizes) {
    for (const bool both_ways : {false, true}) {
      for (std::size_t first = 0; first < count; ++first) {
        for (std::size_t second = both_ways ? first : 0; second < count; ++second) {
          if (first != second || count == 1)
            run_pair(setup, kernels, bytes, first, second, both_ways);
        }
      }
    }
  }
}

}  // namespace peerlane::bench
