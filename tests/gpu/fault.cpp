// A real fault on a real GPU. It ends CUDA for the whole process, so it has one of its own.
#include "tests/support/rig.hpp"

namespace {

TEST_CASE_FIXTURE(test::Pair,
                  "an illegal address loses every device of the context, and all settles") {
  const pl::Kernel add = test::compile(a, "add");
  const pl::Buffer x = a.allocate(4);
  const pl::Buffer y = b.allocate(4);
  const pl::Transfer unpaired = b.receive(1, b.allocate(4));
  const pl::Future<void> faulty = a.launch(add, {}, std::uint64_t{8}, 1U, std::size_t{1});
  a.fill(x, 1);
  const pl::Transfer copied = rt.copy(x, y);
  CHECK_FAILS(faulty.get(), device_lost, "ILLEGAL_ADDRESS", "restart");
  CHECK_FAILS(copied.get(), device_lost);
  CHECK_FAILS(unpaired.get(), device_lost);
  CHECK_FAILS(b.read(y).get(), device_lost);
  CHECK_FAILS(b.allocate(1), device_lost);
  CHECK_FAILS(b.sync(), device_lost);
}

}  // namespace

int main(int argc, char** argv) {
  if (pl::devices().size() == 1) return test::without_gpu();
  return test::run_on({{"cuda:0", "cuda:0"}}, argc, argv);
}
