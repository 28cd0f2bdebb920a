#pragma once

#include <map>
#include <nlohmann/json.hpp>
#include <string>
#include <string_view>
#include <vector>

namespace peerlane::node {

/// A JSON file as people save one, and where each of its values stands. All here throws
/// `invalid_argument`.
class Document {
 public:
  using Json = nlohmann::ordered_json;

  /// One value, with the way to it.
  struct Value {
    [[noreturn]] void refuse(std::string_view fault) const;

    [[nodiscard]] std::string text() const;
    [[nodiscard]] bool flag() const;
    [[nodiscard]] std::vector<Value> items(std::string_view example) const;
    /// With `known`, any other key is refused.
    [[nodiscard]] std::map<std::string, Value> members(
        const std::vector<std::string_view>& known = {}) const;
    /// For a message: `the number 5`.
    [[nodiscard]] std::string shown() const;

    const Document& document;
    const Json& json;
    std::string path;
  };

  explicit Document(std::string file);

  [[nodiscard]] Value root() const { return {*this, json_, ""}; }

 private:
  void parse();
  [[noreturn]] void refuse_at(std::size_t offset, std::string_view fault) const;

  const std::string file_;
  const std::string text_;
  std::map<std::string, std::size_t> places_;  ///< By path.
  Json json_;
};

/// The bytes of a file of up to 1 MiB.
std::string read_small_file(const std::string& file);

/// `did you mean 'x'?` if one is near, or else all of them.
std::string suggest(std::string_view given, const std::vector<std::string_view>& known);

}  // namespace peerlane::node
