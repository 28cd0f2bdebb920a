#include "memory/registry.hpp"

#include "backend/open.hpp"
#include "memory/pool.hpp"
#include "tests/support/checks.hpp"

namespace {

using pl::memory::Registration;
using test::mib;

struct RegisteredPool {
  Registration range_of_new_block() {
    block = pool.allocate(mib);
    return registry->find({block, block + mib});
  }
  void free_block() {
    pool.release(block);
    pool.trim();
  }

  std::shared_ptr<pl::memory::Registry> registry = std::make_shared<pl::memory::Registry>();
  pl::memory::Pool pool{pl::backend::open(std::vector<std::string>{"host"})[0],
                        pl::backend::Space::device,
                        64 * mib,
                        256,
                        pl::memory::Backing::exported,
                        registry};
  pl::Address block = 0;
};

TEST_CASE_FIXTURE(RegisteredPool, "a pool's slab is in the registry until it is freed") {
  const Registration range = range_of_new_block();
  REQUIRE(range.id != 0);
  CHECK(range.sharing == pl::backend::Sharing::descriptors);
  CHECK(registry->segment_of(range)->extent() == range.extent);
  CHECK(registry->find({block, range.extent.end + 1}).id == 0);
  free_block();
  CHECK(registry->find(range.extent).id == 0);
  CHECK(registry->segment_of(range) == nullptr);
  CHECK_FALSE(registry->is_draining());
}

TEST_CASE_FIXTURE(RegisteredPool, "freeing a slab revokes each holder's latest handle, once") {
  const Registration range = range_of_new_block();
  std::string revoked;
  CHECK(registry->add_handle(range, "a", [&] { revoked += "old "; }));
  CHECK(registry->add_handle(range, "a", [&] { revoked += "a "; }));
  CHECK(registry->add_handle(range, "b", [&] { revoked += "b "; }));
  CHECK(revoked.empty());
  free_block();
  CHECK(revoked == "a b ");
  CHECK(registry->is_draining());
}

TEST_CASE("new memory at an old address is another range") {
  pl::memory::Registry registry;
  const pl::Extent extent{4096, 8192};
  registry.add(extent, nullptr, false);
  const Registration old = registry.find(extent);
  CHECK_FALSE(registry.remove(extent.begin));
  registry.add(extent, nullptr, false);
  CHECK(registry.find(extent).id > old.id);
  CHECK_FALSE(registry.add_handle(old, "a", [] {}));
}

}  // namespace
