// Streams a file of any size through a kernel on one device, on through the other devices, and into
// another file. Several chunks are under way at once, so the disk, the kernel and the copies
// overlap; peerlane keeps each chunk's own steps in order.
#include <peerlane/peerlane.hpp>

#include <CLI/CLI.hpp>
#include <deque>
#include <iostream>
#include <vector>

#include "files.hpp"

namespace pl = peerlane;

namespace {

struct Job {
  std::string input;
  std::string kernel;
  std::string output;
  std::string entry = "transform";
  std::vector<std::string> devices;
  std::uint64_t element_bytes = 1;
  std::uint64_t chunk_bytes = 8 << 20;
};

constexpr std::size_t chunks_under_way = 4;

/// Queues all the steps of one chunk. Its buffers live as long as that work does.
pl::Future<pl::Bytes> submit(const pl::Runtime& rt, const pl::Kernel& kernel,
                             std::span<const std::byte> chunk, std::size_t count) {
  pl::Buffer here = rt.device(0).allocate(chunk.size());
  rt.device(0).write(here, chunk);
  rt.device(0).launch(kernel, pl::elementwise(count), here, count);
  for (std::size_t next = 1; next < rt.device_count(); ++next) {
    const pl::Buffer there = rt.device(next).allocate(chunk.size());
    rt.device(next - 1).send(next, here);
    rt.device(next).receive(next, there);
    here = there;
  }
  return here.device().read(here);
}

void run(const Job& job) {
  Input input(job.input);
  const pl::Runtime rt({.devices = job.devices});
  // With a wrong --element-bytes, the kernel would run past the end of its chunk.
  const std::string check =
      "\n\ntemplate <class T, class N> __device__ T element_of(void (*)(T*, "
      "N));\nstatic_assert(sizeof(element_of(" +
      job.entry + ")) == " + std::to_string(job.element_bytes) +
      ", \"give the size of T with --element-bytes\");";
  const pl::Kernel kernel = rt.device(0).compile(
      {.source = Input(job.kernel).read_all() + check, .entry = job.entry, .name = job.kernel});
  Output output(job.output);

  std::vector<std::byte> room(std::max<std::uint64_t>(job.chunk_bytes / job.element_bytes, 1) *
                              job.element_bytes);
  std::deque<pl::Future<pl::Bytes>> under_way;
  std::uint64_t total = 0;
  for (auto chunk = input.read(room); !chunk.empty() || !under_way.empty();
       chunk = input.read(room)) {
    total += chunk.size();
    if (chunk.size() % job.element_bytes != 0) {
      throw std::runtime_error(job.input + " has " + std::to_string(total) +
                               " bytes, which is no multiple of --element-bytes");
    }
    if (!chunk.empty())
      under_way.push_back(submit(rt, kernel, chunk, chunk.size() / job.element_bytes));
    if (chunk.empty() || under_way.size() == chunks_under_way) {
      output.write(under_way.front().get());
      under_way.pop_front();
    }
  }
  output.commit();

  std::cerr << total << " bytes went through " << job.devices[0];
  for (std::size_t i = 1; i < rt.device_count(); ++i) {
    std::cerr << ", then " << job.devices[i] << " ("
              << to_string(rt.route(rt.device(i - 1), rt.device(i)).route) << ")";
  }
  std::cerr << ".\n";
}

int parse_and_run(int argc, char** argv) {
  Job job;
  CLI::App app(
      "Runs a kernel over a file on one device, moves the result to the next, and writes it out.");
  app.add_option("input", job.input, "The data")->required();
  app.add_option("kernel", job.kernel,
                 "CUDA C++ with __global__ void transform(T* data, size_t count),\nlaunched with "
                 "one thread for each element of a chunk")
      ->required();
  app.add_option("output", job.output, "Replaced only on success")->required();
  app.add_option("--entry", job.entry, "The kernel's name")->capture_default_str();
  app.add_option("--devices", job.devices,
                 "Comma-separated. Default: two GPUs, the one GPU twice, or host twice")
      ->delimiter(',')
      ->allow_extra_args(false);
  app.add_option("--element-bytes", job.element_bytes, "The size of T")
      ->capture_default_str()
      ->check(CLI::Range(1, 1 << 30));
  app.add_option("--chunk", job.chunk_bytes, "The size of a chunk, such as 8M")
      ->transform(CLI::AsSizeValue(false))
      ->check(CLI::Range(1, 1 << 30));
  app.footer("Example:\n  pipeline README.md tools/examples/pipeline/upper.cu loud.txt");
  try {
    app.parse(argc, argv);
  } catch (const CLI::ParseError& error) {
    return app.exit(error) == 0 ? 0 : 2;
  }
  if (job.devices.empty()) {
    const std::vector<pl::DeviceInfo> found = pl::devices();  // The GPUs, then `host`.
    job.devices = {found[0].name, found[found.size() > 2 ? 1 : 0].name};
  }
  run(job);
  return 0;
}

}  // namespace

int main(int argc, char** argv) {
  try {
    return parse_and_run(argc, argv);
  } catch (const std::exception& error) {
    std::cerr << "pipeline: " << error.what() << '\n';
    return 1;
  }
}
