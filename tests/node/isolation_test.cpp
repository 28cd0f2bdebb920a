// What a node keeps apart between its clients, and what those who have gone leave behind.
#include "api/handles.hpp"
#include "base/files.hpp"
#include "tests/node/clients.hpp"

using namespace test;

TEST_SUITE_BEGIN("node");

TEST_CASE("clients without a space, or with different ones, do not share ids") {
  const LocalNode node(config_with());
  std::vector<pl::Runtime> clients;
  for (const char* space : {"", "", "1", "2"}) clients.push_back(connect(node, "same", space));
  for (std::size_t i = 0; i < clients.size(); ++i) {
    clients[i].device(0).send(1, upload(clients[i].device(0), noise(100, i)));
    send_text(clients[i], 1, std::to_string(i)).get();
  }
  for (std::size_t i = clients.size(); i-- > 0;) {
    const pl::Buffer y = clients[i].device(1).allocate(100);
    clients[i].device(1).receive(1, y);
    CHECK(holds(y, noise(100, i)));
    CHECK(next_message(clients[i], 1) == std::to_string(i));
  }
  clients[0].device(0).receive(2, clients[0].device(0).allocate(4)).cancel();
  clients[1].forget(2);
  CHECK(clients[1].stats().failed_turns == 1);
  CHECK_FAILS(connect(node, "", std::string(256, 's')), invalid_argument, "255");
}

TEST_CASE("a message waits in its space for a later client, and none is dropped silently") {
  const LocalNode node(config_with({.abandoned_message_bytes = 250 * kib}));
  const std::string text(100 * kib, 'x');
  const std::string log = stderr_of([&] {
    for (const char* space : {"oldest", "older", "newest", ""})
      send_text(connect(node, "", space), 1, text + space).get();
  });
  CHECK(log.find("dropped with the space 'oldest'") != std::string::npos);
  CHECK(log.find("1 messages that client 4 had sent to itself are dropped") != std::string::npos);
  CHECK_FAILS(connect(node, "", "oldest").receive_message(1, {.timeout = a_while}).get(), timeout);
  for (const char* space : {"older", "newest"})
    CHECK(next_message(connect(node, "", space), 1) == text + space);
}

TEST_CASE_FIXTURE(TwoClients, "a receive_message that timed out or was cancelled takes no turn") {
  CHECK_FAILS(two.receive_message(1, {.timeout = a_while}).get(), timeout);
  const pl::Future<pl::Bytes> cancelled = two.receive_message(1);
  CHECK(pl::detail::Handles::ticket(cancelled).cancel());
  CHECK_FAILS(cancelled.get(), cancelled);
  send_text(one, 1, "first").get();
  CHECK(next_message(two, 1) == "first");
}

TEST_CASE("the turns that departed clients left with a peer keep no other client out") {
  pl::node::Config config = config_with();
  config.runtime.limits.failed_turns = 1024;
  const LocalNode node(config);
  const pl::Runtime peer(
      {.devices = {rig().devices[0]}, .limits = {.failed_turns = 1}, .name = "peer"});
  peer.add_peer("node", node.url());
  std::uint64_t id = 1000;
  for (int client = 0; client < 4; ++client) {
    const pl::Runtime rt = node.connect();
    rt.add_peer("peer");
    rt.send_message(0, {}, {.peer = "peer"}).get();
    const pl::Buffer x = rt.device(0).allocate(4);
    const std::uint64_t first = id;
    const auto abort_requests = [&] {
      while (id < 10'000) rt.device(0).send(++id, x, {.peer = "peer"}).cancel();
    };
    CHECK_FAILS(abort_requests(), resource_limit, "forget");
    CHECK(id - first > 100);
  }
}

TEST_CASE("a plan counts against its client, and its run ends with that client") {
  const LocalNode node(config_with({.client_handles = 12}));
  const pl::Runtime peer({.devices = {rig().devices[0]}, .name = "peer"});
  peer.add_peer("node", node.url());
  const pl::Runtime other = node.connect();
  other.add_peer("peer");
  const pl::Buffer y = other.device(0).allocate(4);
  pl::Runtime rt = node.connect();
  const pl::Buffer x = rt.device(0).allocate(4);
  const auto fills = [&](int count) {
    return rt.record([&] {
      for (int i = 0; i < count; ++i) rt.device(0).fill(x, i);
    });
  };
  pl::Plan plan = fills(6);
  CHECK_FAILS(fills(6), resource_limit, "client_handles");
  plan = {};
  fills(6).run().get();

  plan = rt.record([&] {
    rt.device(1).receive(1, rt.device(1).allocate(4));
    rt.device(0).send(1, x, {.peer = "peer"});
  });
  CHECK_FAILS(plan.run({.stream = nullptr}), invalid_argument, "stream");
  const pl::Run run = plan.run();
  CHECK_FAILS(other.device(0).send(1, y, {.peer = "peer"}), invalid_argument, "ambiguous");
  rt.close();
  CHECK_FAILS(run.get(), shutting_down);
  CHECK(other.pending().empty());
  CHECK(other.device(0).send(1, y, {.peer = "peer"}).cancel());
}

TEST_CASE("two clients cannot use one id with one peer at once, unless they share a space") {
  const LocalNode node(config_with());
  const pl::Runtime one = connect(node, "", "team");
  const pl::Runtime mate = connect(node, "", "team");
  const pl::Runtime other = node.connect();
  const pl::Runtime peer({.devices = {rig().devices[0]}, .name = "peer"});
  one.add_peer("peer");
  CHECK(other.peers().at(0).state == pl::PeerState::connecting);
  peer.add_peer("node", node.url());
  const auto receive = [](const pl::Runtime& rt, const pl::Buffer& to) {
    return rt.device(0).receive(1, to, {.peer = "peer"});
  };
  const pl::Buffer x = one.device(0).allocate(8);
  const pl::Buffer y = mate.device(0).allocate(8);
  const pl::Buffer z = other.device(0).allocate(8);
  const std::array waiting{receive(one, x), receive(mate, y)};
  CHECK_FAILS(receive(other, z), invalid_argument, "ambiguous", "'peer'");
  CHECK_FAILS(other.device(0).send(1, z, {.peer = "peer"}), invalid_argument, "ambiguous");
  CHECK_FAILS(other.forget(1, "peer"), invalid_argument, "ambiguous");
  const pl::Future<pl::Bytes> message = other.receive_message(1, {.peer = "peer"});
  CHECK_FAILS(one.receive_message(1, {.peer = "peer"}), invalid_argument, "ambiguous");
  CHECK_FAILS(one.receive_message(1, {pl::any_peer}), invalid_argument, "ambiguous", "'peer'");
  const std::array from_any{one.receive_message(2, {pl::any_peer}),
                            mate.receive_message(2, {"peer"})};
  for (const std::string& name : {pl::any_peer, std::string("peer")})
    CHECK_FAILS(other.receive_message(2, {name}), invalid_argument, "ambiguous");

  for (std::uint64_t i = 0; i < 3; ++i)
    peer.device(0).send(1, upload(peer.device(0), noise(8, i)), {.peer = "node"});
  for (const pl::Transfer& each : waiting) CHECK(each.get().incarnation == 1);
  receive(other, z);
  CHECK((holds(x, noise(8, 0)) && holds(y, noise(8, 1)) && holds(z, noise(8, 2))));
  peer.send_message(1, noise(3, 1), {.peer = "node"});
  CHECK(equal(message.get(), noise(3, 1)));

  const pl::PeerInfo info = other.peers().at(0);
  CHECK((info.name == "peer" && info.state == pl::PeerState::connected && info.incarnation == 1));
  CHECK(info.route == pl::Route::ipc);
}

TEST_CASE("a client's waiting exposures and accesses count against its own limits") {
  const LocalNode node(config_with({.client_pending_operations = 8, .client_view_pieces = 100}));
  const pl::Runtime rt = node.connect();
  const pl::Device device = rt.device(0);
  rt.expose("source", device.allocate(1000));
  std::vector<std::uint64_t> indices(40);
  for (std::uint64_t i = 0; i < indices.size(); ++i) indices[i] = i * i % 997;
  const pl::Remote scattered = rt.remote("", "source").get().blocks(1, indices);
  const pl::Buffer x = device.allocate(40);
  device.receive(1, x);
  const pl::Transfer first = device.get(scattered, x);
  device.get(scattered, x);
  CHECK_FAILS(device.get(scattered, x).get(), resource_limit, "client_view_pieces");
  CHECK(device.get(scattered.slice(1, 3), device.allocate(3)).get().bytes == 3);
  CHECK(first.cancel());
  CHECK(device.get(scattered, device.allocate(40)).get().bytes == 40);

  const auto expose_many = [&] {
    for (int i = 0; i < 8; ++i) rt.expose(std::to_string(i), x);
  };
  CHECK_FAILS(expose_many(), resource_limit, "client_pending_operations");
}

TEST_CASE("what a client leaves counts against its name, and against nobody else") {
  pl::node::Config config = config_with({.client_memory_bytes = mib});
  config.runtime.limits.kept_buffers = 1;
  config.runtime.limits.message_bytes = 100;
  const LocalNode node(config);
  const std::string text(60, 'x');
  const auto leave_things = [&](const pl::Runtime& rt, const std::string& key) {
    rt.keep(key, rt.device(0).allocate(mib));
    send_text(rt, 1, text).get();
  };
  leave_things(connect(node, "alice", "s"), "first");
  const pl::Runtime alice = connect(node, "alice", "s");
  CHECK_FAILS(alice.device(0).allocate(1), out_of_memory, "kept buffers");
  CHECK_FAILS(alice.keep("more", alice.device(0).allocate(0)), resource_limit, "kept_buffers");
  CHECK_FAILS(send_text(alice, 2, text).get(), resource_limit, "message_bytes");

  for (const char* name : {"bob", "alice", ""})
    CHECK_NOTHROW(leave_things(connect(node, name, "s"), std::string("of ") + name));
  const pl::Runtime bob = connect(node, "bob", "s");
  bob.drop("first");
  CHECK(next_message(bob, 1) == text);
  CHECK_NOTHROW(leave_things(alice, "second"));
}

TEST_CASE("clients without a name cannot leave ever more") {
  pl::node::Config config = config_with({.client_memory_bytes = mib});
  config.runtime.limits.message_bytes = 100;
  const LocalNode node(config);
  const std::string text(100, 'x');
  for (const char* key : {"1", "2"}) {
    const pl::Runtime rt = connect(node, "", "s");
    rt.keep(key, rt.device(0).allocate(mib));
    send_text(rt, 1, text).get();
  }
  const pl::Runtime third = connect(node, "", "s");
  const pl::Buffer x = third.device(0).allocate(mib);
  CHECK_FAILS(third.keep("3", x), resource_limit, "`.name`");
  CHECK_FAILS(send_text(third, 1, text), resource_limit, "`.name`");
  CHECK_NOTHROW(send_text(connect(node, "", "elsewhere"), 1, text).get());
  third.drop("1");
  CHECK(next_message(third, 1) == text);
  CHECK_NOTHROW(third.keep("3", x));
  CHECK_NOTHROW(send_text(third, 1, text).get());
}

TEST_CASE("a new buffer reads as zeros, and making it is no operation") {
  const TwoClients clients({.client_pending_operations = 1});
  const pl::Device second = clients.two.device(0);
  for (const pl::AllocateOptions options :
       {pl::AllocateOptions{}, {.pinned = true}, {.persistent = true}}) {
    for (const std::uint64_t bytes : {std::uint64_t{101}, 3 * mib}) {
      clients.a.fill(clients.a.allocate(bytes, options), std::uint8_t{7}).get();
      CHECK(eventually([&] {
        const pl::MemoryUsage usage = clients.a.memory_usage();
        return usage.device.bytes_in_use + usage.pinned.bytes_in_use == 0;
      }));
      const pl::Transfer at_limit = second.receive(1, second.allocate(0));
      const std::uint64_t succeeded = clients.two.stats().succeeded;
      const pl::Buffer x = second.allocate(bytes, options);
      CHECK(clients.two.stats().succeeded == succeeded);
      clients.a.send(1, clients.a.allocate(0)).get();
      CHECK(holds(x, repeated(bytes, 0)));
    }
  }
}

TEST_CASE_FIXTURE(TwoClients, "each client has its own __device__ variables") {
  const pl::KernelSource source{
      .source = "__device__ int calls; __global__ void count(int* x) { *x = ++calls; }",
      .entry = "count"};
  const pl::Device same = two.device(0);
  const std::array kernels{std::pair(a, a.compile(source)), std::pair(same, same.compile(source))};
  for (const auto& [device, kernel] : kernels) {
    const pl::Buffer x = device.allocate(sizeof(int));
    device.launch(kernel, {}, x);
    CHECK(download<int>(x)[0] == 1);
  }
}

TEST_CASE("a client's source includes only from the node's include_paths") {
  const pl::ScratchDirectory open;
  const pl::ScratchDirectory closed;
  for (const auto* folder : {&open, &closed})
    pl::write_file(folder->path("value.h"), "#define VALUE 5\n");
  pl::node::Config config = config_with();
  config.include_paths = {open.path("")};
  const LocalNode node(config);
  const pl::Runtime rt = node.connect();
  const auto compile_with = [&](const std::string& header) {
    return rt.device(0).compile(
        {.source =
             fmt::format("#include \"{}\"\n__global__ void k(int* x) {{ *x = VALUE; }}", header),
         .entry = "k"});
  };
  CHECK_NOTHROW(compile_with("value.h"));
  CHECK_NOTHROW(compile_with(open.path("value.h")));
  CHECK_THROWS_AS(compile_with(closed.path("value.h")), pl::Error);
  CHECK_THROWS_AS(compile_with(open.path("../../../../../..") + closed.path("value.h")), pl::Error);
}

TEST_SUITE_END();
