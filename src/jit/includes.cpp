#include "jit/includes.hpp"

#include <algorithm>
#include <deque>
#include <filesystem>
#include <memory>
#include <mutex>
#include <set>
#include <unordered_map>
#include <unordered_set>

#include "backend/source_text.hpp"
#include "base/checksum.hpp"
#include "base/environment.hpp"
#include "base/failure.hpp"
#include "base/files.hpp"
#include "jit/directives.hpp"
#include "jit/folders.hpp"

namespace peerlane::jit {
namespace {

namespace fs = std::filesystem;

[[noreturn]] void refuse(const std::string& reason) {
  raise(Errc::unauthorized,
        "{}; pass the header's text in `.headers`, or list its folder under the node's "
        "`include_paths` key",
        reason);
}

bool has_dot_dot(const fs::path& path) { return std::ranges::count(path, "..") > 0; }

/// CCCL has hundreds of headers, so each is read once for as long as `identity` stays.
std::shared_ptr<const Directives> toolkit_directives(const std::string& path,
                                                     const std::string& identity) {
  struct Memo {
    std::mutex mutex;
    std::unordered_map<std::string, std::shared_ptr<const Directives>> by_identity;
  };
  static Memo& memo = *new Memo;  // Another thread may compile while the process exits.
  const std::lock_guard lock(memo.mutex);
  std::shared_ptr<const Directives>& known = memo.by_identity[identity];
  if (!known) known = std::make_shared<const Directives>(read_file(path));
  return known;
}

/// Where `name` leads from a folder that is `depth` levels below TMPDIR, if it climbs that far. The
/// host compiler works in such folders.
std::optional<fs::path> above_scratch(const fs::path& name, int depth) {
  fs::path rest;
  for (const fs::path& part : name) {
    if (depth <= 0) {
      rest /= part;
    } else if (part != "." && !part.empty()) {
      depth += part == ".." ? -1 : 1;
    }
  }
  return depth <= 0 ? std::optional(environment("TMPDIR", "/tmp") / rest) : std::nullopt;
}

class Scanner {
 public:
  Scanner(const backend::Unit& unit, const std::vector<std::string>& system)
      : source_(unit.source), system_(system), toolkit_(system) {
    if (!unit.readable_folders) return;
    std::vector<std::string> folders = *unit.readable_folders;
    for (std::string& folder : folders) folder = real_path(folder);
    readable_.emplace(folders);
  }

  Includes run() && {
    for (const std::string& path : source_.include_paths) {
      if (readable_ && !is_allowed(real_path(path)))
        refuse(fmt::format("the node lets no client read the include path {}", quote(path)));
    }
    // With its defines, as the compiler gets it: one may open a comment that the source closes.
    texts_.push_back({Place::source, backend::file_name(source_),
                      std::make_shared<const Directives>(
                          backend::numbered_source({source_, {}}, source_.source))});
    for (const auto& [name, text] : source_.headers)
      texts_.push_back({Place::header, name, std::make_shared<const Directives>(text)});

    // A file that a macro leads to may define that macro anew.
    for (std::size_t scanned = 0; scanned < texts_.size();) {
      while (scanned < texts_.size()) scan(texts_[scanned++]);
      expand_operands();
    }
    if (!toolkit_files_.empty())
      result_.fingerprint += fmt::format("toolkit {:016x}\n", checksum(toolkit_files_));
    if (readable_) result_.undefined.assign(identifiers_.begin(), identifiers_.end());
    return std::move(result_);
  }

 private:
  enum class Place { source, header, file, toolkit };
  struct Text {
    Place place;
    fs::path path;
    std::shared_ptr<const Directives> directives;
  };
  enum class Use {
    read,
    test,
    /// It may be tested for, or be any other string.
    mention
  };
  struct File {
    [[nodiscard]] bool exists() const {
      return type != fs::file_type::not_found && type != fs::file_type::directory;
    }

    fs::path real;
    fs::file_type type = fs::file_type::not_found;
    bool is_toolkits = false;
    bool is_read = false;
  };

  [[nodiscard]] bool is_allowed(const fs::path& real) const {
    return !readable_ || readable_->contain(real) || toolkit_.contain(real);
  }

  void give_up(const Text& text, std::string_view what) {
    if (readable_) {
      refuse(fmt::format("the node cannot tell which files {} reads, since it has {}",
                         quote(text.path.string()), what));
    }
    result_.is_complete = false;
    result_.is_cacheable = false;
  }

  void scan(const Text& text) {
    const Directives& directives = *text.directives;
    if (!directives.obstacle.empty()) give_up(text, directives.obstacle);
    for (const std::string& operand : directives.operands) {
      if (const std::optional<HeaderName> name = HeaderName::parse(operand)) {
        follow(text, *name, Use::read);
      } else {
        computed_.emplace_back(&text, operand);
      }
    }
    for (const HeaderName& name : directives.tested) follow(text, name, Use::test);
    for (const HeaderName& name : directives.mentioned) {
      // The Toolkit's strings are messages and PTX.
      if (text.place != Place::toolkit || !name.is_quoted) follow(text, name, Use::mention);
    }
    if (text.place != Place::toolkit && (directives.uses_clock || directives.has_computed_test))
      result_.is_cacheable = false;
  }

  void expand_operands() {
    std::vector<const Directives*> all;
    all.reserve(texts_.size());
    for (const Text& text : texts_) all.push_back(text.directives.get());
    for (const auto& [text, operand] : computed_) {
      const std::optional<Expansion> expansion = Expansion::of(operand, all);
      if (!expansion) {
        give_up(*text, quote("#include " + operand));
        continue;
      }
      // The user's macros may lead to the compiler's own, whose bodies are in no text.
      if (text->place != Place::toolkit || user_defines_any(expansion->identifiers)) {
        result_.is_cacheable = false;
        identifiers_.insert(expansion->identifiers.begin(), expansion->identifiers.end());
      }
      for (const HeaderName& name : expansion->names) follow(*text, name, Use::read);
    }
  }

  [[nodiscard]] bool user_defines_any(const std::set<std::string>& names) const {
    return std::ranges::any_of(texts_, [&](const Text& text) {
      return text.place != Place::toolkit &&
             std::ranges::any_of(names, [&](const std::string& name) {
               return text.directives->macros.contains(name);
             });
    });
  }

  /// All the paths at which NVRTC or the host compiler may look.
  [[nodiscard]] std::vector<fs::path> candidates(const Text& text, const HeaderName& name) const {
    const fs::path path = name.path;
    if (path.is_absolute()) return {path};
    std::vector<fs::path> paths;
    if (name.is_quoted) paths.push_back(text.path.parent_path() / path);
    for (const std::string& folder : source_.include_paths) paths.push_back(folder / path);
    for (const std::string& folder : system_) paths.push_back(folder / path);
    if (text.place == Place::toolkit || !has_dot_dot(path)) return paths;
    const auto add = [&](const fs::path& relative, int depth) {
      if (const auto above = above_scratch(relative, depth)) paths.push_back(*above);
    };
    add(path, 2);
    if (name.is_quoted && text.place == Place::source) add(path, 1);
    if (name.is_quoted && text.place == Place::header) add(text.path.parent_path() / path, 2);
    return paths;
  }

  void follow(const Text& text, const HeaderName& name, Use use) {
    // NVRTC keeps its predefined macros in a header that is no file.
    if (use == Use::read && name.path.find("__nv_nvrtc") != std::string::npos)
      give_up(text, "an include of NVRTC's own header");
    // The Toolkit's headers name each other thousands of times.
    if (text.place == Place::toolkit && use == Use::read && !name.is_quoted &&
        !toolkit_names_.insert(name.path).second)
      return;
    const auto is_header = [&](const fs::path& path) { return source_.headers.contains(path); };
    if ((text.place == Place::source || text.place == Place::header) && is_header(name.path) &&
        !text.directives->has_include_next)
      return;

    bool is_found = text.place == Place::header &&
                    is_header((text.path.parent_path() / name.path).lexically_normal());
    bool looks_outside = false;
    bool finds_outside = false;
    for (const fs::path& path : candidates(text, name)) {
      File& file = look_up(path);
      if (file.is_toolkits || is_allowed(file.real)) {
        is_found |= file.exists();
        if (file.exists() && use == Use::read) read(text, path, file);
      } else {
        looks_outside = true;
        // Under /proc, a descriptor's link may come and go while the compiler runs.
        finds_outside |= file.exists() || file.real.string().starts_with("/proc/");
      }
    }
    // A path to the outside is refused whether or not a file is there.
    const bool is_path = name.path.starts_with('/') || has_dot_dot(name.path);
    if (use != Use::mention && (finds_outside || (looks_outside && is_path && !is_found &&
                                                  text.place != Place::toolkit))) {
      refuse(fmt::format("the node lets no client read {}, which {} includes", quote(name.path),
                         quote(text.path.string())));
    }
  }

  File& look_up(const fs::path& path) {
    const auto [entry, is_new] = files_.try_emplace(path);
    File& file = entry->second;
    if (!is_new) return file;
    std::error_code error;
    file.type = fs::status(path, error).type();
    // The compiler cannot open it either.
    if (error == std::errc::permission_denied) file.type = fs::file_type::not_found;

    // A Toolkit may be made of links to its files.
    const fs::path normal = path.lexically_normal();
    if (toolkit_.contain(normal) &&
        (!has_dot_dot(path) || fs::equivalent(path.parent_path(), normal.parent_path(), error))) {
      file.real = normal;
    } else if (readable_ || file.exists()) {
      file.real = real_path(path);
    }
    file.is_toolkits = toolkit_.contain(file.real);
    if (file.exists()) {
      (file.is_toolkits ? toolkit_files_ : result_.fingerprint) +=
          fmt::format("{} is {}\n", path.string(), file.real.string());
    }
    return file;
  }

  void read(const Text& includer, const fs::path& path, File& file) {
    if (std::exchange(file.is_read, true)) return;
    // Its quoted names are looked for beside the link that led to it.
    const fs::path place =
        file.real == path.lexically_normal() && (file.is_toolkits || !has_dot_dot(path))
            ? file.real
            : real_path(fs::path(".") / path.parent_path()) / path.filename();
    if (!scanned_.insert(place).second) return;
    if (file.type != fs::file_type::regular || attempt([&] { add_text(place, file); }))
      give_up(includer, fmt::format("the include {}, which cannot be read", quote(path.string())));
  }

  void add_text(const fs::path& place, const File& file) {
    if (file.is_toolkits) {
      const std::string identity =
          fmt::format("{} {} {}\n", file.real.string(), fs::file_size(file.real),
                      fs::last_write_time(file.real).time_since_epoch().count());
      toolkit_files_ += identity;
      texts_.push_back({Place::toolkit, place, toolkit_directives(file.real, identity)});
      return;
    }
    const std::string text = read_file(file.real);
    result_.fingerprint +=
        fmt::format("{} {} {:016x}\n", file.real.string(), text.size(), checksum(text));
    texts_.push_back({Place::file, place, std::make_shared<const Directives>(text)});
  }

  const KernelSource& source_;
  const std::vector<std::string>& system_;
  const Folders toolkit_;
  std::optional<Folders> readable_;

  std::deque<Text> texts_;  ///< It grows while they are in use.
  std::vector<std::pair<const Text*, std::string>> computed_;
  std::set<std::string> identifiers_;
  std::unordered_map<std::string, File> files_;
  std::set<std::string> scanned_;
  std::unordered_set<std::string> toolkit_names_;
  std::string toolkit_files_;
  Includes result_;
};

}  // namespace

Includes find_includes(const backend::Unit& unit, const std::vector<std::string>& system) {
  return Scanner(unit, system).run();
}

}  // namespace peerlane::jit
