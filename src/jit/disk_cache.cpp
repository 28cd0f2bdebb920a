#include "jit/disk_cache.hpp"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cstring>
#include <filesystem>
#include <random>
#include <tuple>

#include "base/checksum.hpp"
#include "base/environment.hpp"
#include "base/failure.hpp"
#include "base/files.hpp"
#include "base/log.hpp"

namespace peerlane::jit {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view magic = "peerlane kernel 2\n";
constexpr std::string_view suffix = ".plk";
constexpr std::string_view unknown_kinds = "?";

void put_number(std::string& out, std::uint64_t number) {
  out.append(reinterpret_cast<const char*>(&number), sizeof number);
}

void put_field(std::string& out, std::string_view field) {
  put_number(out, field.size());
  out += field;
}

std::string_view take(std::string_view& in, std::uint64_t bytes) {
  if (bytes > in.size()) raise(Errc::unavailable, "an entry is cut short");
  const std::string_view taken = in.substr(0, bytes);
  in.remove_prefix(bytes);
  return taken;
}

std::uint64_t take_number(std::string_view& in) {
  std::uint64_t number = 0;
  std::memcpy(&number, take(in, sizeof number).data(), sizeof number);
  return number;
}

std::string take_field(std::string_view& in) { return std::string(take(in, take_number(in))); }

std::string encode(const std::string& key, const backend::Image& image) {
  std::string body;
  put_field(body, key);
  put_field(body, image.code);
  for (const backend::Image::Entry& entry : image.entries) {
    put_field(body, entry.symbol);
    put_field(body, entry.kinds
                        ? std::string_view(reinterpret_cast<const char*>(entry.kinds->data()),
                                           4 * entry.kinds->size())
                        : unknown_kinds);
  }
  std::string file(magic);
  put_number(file, checksum(body));
  return file + body;
}

/// Nothing if it is another key's. Throws if it is damaged.
std::optional<backend::Image> decode(std::string_view file, const std::string& key) {
  if (take(file, magic.size()) != magic) raise(Errc::unavailable, "an entry is of no known format");
  if (const std::uint64_t expected = take_number(file); expected != checksum(file))
    raise(Errc::unavailable, "an entry is damaged");
  if (take_field(file) != key) return {};
  backend::Image image{take_field(file), {}};
  while (!file.empty()) {
    backend::Image::Entry& entry = image.entries.emplace_back();
    entry.symbol = take_field(file);
    if (const std::string kinds = take_field(file); kinds != unknown_kinds) {
      entry.kinds.emplace(kinds.size() / 4, U'\0');
      std::memcpy(entry.kinds->data(), kinds.data(), 4 * entry.kinds->size());
    }
  }
  return image;
}

}  // namespace

DiskCache::DiskCache(std::string directory, std::uint64_t limit_bytes)
    : directory_(limit_bytes > 0 ? std::move(directory) : ""), limit_bytes_(limit_bytes) {
  std::error_code ignored;  // The working directory may change later.
  if (!directory_.empty()) directory_ = fs::absolute(directory_, ignored);
}

std::string DiskCache::default_directory() {
  if (std::string chosen = environment("PEERLANE_CACHE_DIR"); !chosen.empty()) return chosen;
  if (const std::string caches = environment("XDG_CACHE_HOME"); !caches.empty())
    return caches + "/peerlane";
  const std::string home = environment("HOME");
  return home.empty() ? "" : home + "/.cache/peerlane";
}

// The format is part of the name, so that releases with different ones can share a directory.
std::string DiskCache::path_of(const std::string& key) const {
  return fmt::format("{}/{:016x}-2{}", directory_, checksum(key), suffix);
}

std::optional<backend::Image> DiskCache::find(const std::string& key) {
  if (directory_.empty()) return {};
  const std::string path = path_of(key);
  std::optional<backend::Image> image;
  const Failure failure = attempt([&] {
    if (std::error_code ignored; !fs::is_regular_file(path, ignored)) return;
    image = decode(read_trusted_file(path), key);  // On `host` it is native code.
    utimensat(AT_FDCWD, path.c_str(), nullptr, 0);
  });
  if (failure && failure->code() != Errc::not_found) complain(failure->what());
  return image;
}

void DiskCache::store(const std::string& key, const backend::Image& image) {
  if (directory_.empty()) return;
  const std::string path = path_of(key);
  std::string partial;
  const Failure failure = attempt([&] {
    const std::string file = encode(key, image);
    if (file.size() > limit_bytes_) return;
    if (fs::create_directories(directory_)) fs::permissions(directory_, fs::perms::owner_all);
    std::random_device random;  // Process ids repeat among the machines that share a directory.
    partial = fmt::format("{}.{:08x}{:08x}{}", path, random(), random(), suffix);
    write_file(partial, file);
    fs::permissions(partial, fs::perms::group_write | fs::perms::others_write,
                    fs::perm_options::remove);
    fs::rename(partial, path);
    evict();
  });
  if (!failure) return;
  if (!partial.empty()) unlink(partial.c_str());
  complain(failure->what());
}

/// Removes the entries used longest ago, and so also what a killed writer left.
void DiskCache::evict() const {
  std::vector<std::tuple<fs::file_time_type, std::uint64_t, fs::path>> entries;
  std::uint64_t total = 0;
  for (const fs::directory_entry& entry : fs::directory_iterator(directory_)) {
    std::error_code gone;
    const std::uint64_t size = entry.file_size(gone);
    if (gone || entry.path().extension() != suffix) continue;
    entries.emplace_back(entry.last_write_time(gone), size, entry.path());
    total += size;
  }
  std::sort(entries.begin(), entries.end());
  for (const auto& [used, size, path] : entries) {
    if (total <= limit_bytes_) return;
    unlink(path.c_str());
    total -= size;
  }
}

void DiskCache::complain(const char* what) {
  if (complained_.test_and_set()) return;
  log::warning(
      fmt::format("the kernel cache in {} costs a recompile: {}; PEERLANE_CACHE_DIR moves it",
                  quote(directory_), what));
}

}  // namespace peerlane::jit
