#include "backend/source_text.hpp"

#include <cxxabi.h>

#include <algorithm>
#include <cstdlib>
#include <sstream>

#include "base/failure.hpp"

namespace peerlane::backend {

const std::string_view prelude = R"(
#define INFINITY (__builtin_bit_cast(float, 0x7f800000))
#define NAN (__builtin_bit_cast(float, 0x7fc00000))
#ifdef __CUDACC_RTC__
// NVRTC 13 has these only in a header. As templates they give way to its own.
template <int = 0> __device__ void cudaGridDependencySynchronize() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}
template <int = 0> __device__ void cudaTriggerProgrammaticLaunchCompletion() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;" ::: "memory");
#endif
}
#endif
namespace __peerlane {
// The bits above the letter are those of `Parameter::is_bool` and `is_struct`.
template <class T> struct Kind {
  static constexpr unsigned type = 'o' | (__is_class(T) || __is_union(T)) << 9;
};
#define __PEERLANE_KIND(T, L) template <> struct Kind<T> { static constexpr unsigned type = L; };
__PEERLANE_KIND(bool, 'o' | 1 << 8)
__PEERLANE_KIND(float, 'f') __PEERLANE_KIND(double, 'f')
__PEERLANE_KIND(short, 'i') __PEERLANE_KIND(unsigned short, 'i')
__PEERLANE_KIND(int, 'i') __PEERLANE_KIND(unsigned, 'i')
__PEERLANE_KIND(long, 'i') __PEERLANE_KIND(unsigned long, 'i')
__PEERLANE_KIND(long long, 'i') __PEERLANE_KIND(unsigned long long, 'i')
template <class T, class U> constexpr bool same = false;
template <class T> constexpr bool same<T, T> = true;
// The bits of `Parameter::element`, which are 0 unless T is a scalar. The codes are DLPack's.
template <class T> __host__ __device__ constexpr unsigned element() {
#define __PEERLANE_SCALAR(code, bytes) unsigned(1 << 7 | (bytes) << 18 | (code) << 24)
  if constexpr (same<T, bool>) {
    return __PEERLANE_SCALAR(6, 1);
  } else if constexpr (Kind<T>::type == 'f' || same<T, long double>) {
    return __PEERLANE_SCALAR(2, sizeof(T));
  } else if constexpr (Kind<T>::type == 'i' || same<T, signed char> || same<T, char16_t> ||
                       same<T, char32_t> || same<T, wchar_t>) {
    return __PEERLANE_SCALAR(T(-1) > T(0), sizeof(T));
  } else if constexpr (__is_class(T)) {
    // By name: a declaration of these structs would clash with a source's own typedef.
    const struct { const char* end; unsigned length, code, bytes; } floats[] = {
        {"= __half]", 9, 2, 2}, {"= __nv_bfloat16]", 16, 4, 2}, {"= __nv_fp8_e4m3]", 16, 10, 1},
        {"= __nv_fp8_e5m2]", 16, 12, 1}, {"= __nv_fp8_e8m0]", 16, 14, 1}};
    for (const auto& each : floats) {
      const char* const end = __PRETTY_FUNCTION__ + sizeof(__PRETTY_FUNCTION__) - 1 - each.length;
      unsigned i = 0;
      while (i < each.length && end[i] == each.end[i]) ++i;
      if (i == each.length) return __PEERLANE_SCALAR(each.code, each.bytes);
    }
  }
  return 0;
}
template <class T> struct Element { static constexpr unsigned bits = element<T>(); };
template <class T> struct Element<const T> : Element<T> {};
template <class T> struct Element<volatile T> : Element<T> {};
template <class T> struct Element<const volatile T> : Element<T> {};
template <class T> struct Kind<T*> { static constexpr unsigned type = 'p' | Element<T>::bits; };
template <class T, decltype(sizeof(0)) N> struct Kind<T (*)[N]> : Kind<T*> {};
template <unsigned...> struct Kinds {};
template <class... A> __device__ Kinds<Kind<A>::type...> kinds(void (*)(A...));
}
)";

std::string file_name(const KernelSource& source) {
  std::string name = source.name.empty() ? "kernel.cu" : source.name;
  const auto ends_the_literal = [](unsigned char c) { return c < ' ' || c == '"' || c == '\\'; };
  std::replace_if(name.begin(), name.end(), ends_the_literal, '_');
  return name;
}

std::string numbered_source(const Unit& unit, std::string_view text) {
  const KernelSource& source = unit.source;
  constexpr std::string_view byte_order_mark = "\xEF\xBB\xBF";
  if (text.starts_with(byte_order_mark)) text.remove_prefix(byte_order_mark.size());
  std::string macros;
  for (const std::string& name : unit.undefined) macros += fmt::format("#undef {}\n", name);
  for (const auto& [name, value] : source.defines)
    macros += fmt::format("#define {} {}\n", name, value);
  if (source.checked) macros += "#define PEERLANE_CHECKED 1\n";
  return fmt::format("{}#line 1 \"{}\"\n{}\n\n", macros, file_name(source), text);
}

std::string address_expression(const std::string& entry) {
  const std::unique_ptr<char, void (*)(void*)> demangled(
      entry.starts_with("_Z") ? abi::__cxa_demangle(entry.c_str(), nullptr, nullptr, nullptr)
                              : nullptr,
      std::free);
  if (!demangled || !std::string_view(demangled.get()).ends_with(')')) return "&" + entry;
  // It reads `name(parameters)`, with `void` before that for a template.
  std::string_view text = demangled.get();
  if (text.starts_with("void ")) text.remove_prefix(5);
  std::size_t open = text.size() - 1;
  for (int depth = 1; depth > 0 && open > 0;) {
    --open;
    depth += text[open] == ')' ? 1 : text[open] == '(' ? -1 : 0;
  }
  return fmt::format("static_cast<void (*){}>(&{})", text.substr(open), text.substr(0, open));
}

void raise_compile_error(const Unit& unit, std::string_view target, std::string_view log,
                         std::string_view entry_file, std::string_view advice) {
  const KernelSource& source = unit.source;
  constexpr std::size_t longest = 16384;
  std::istringstream lines{std::string(log)};
  std::string first_error;
  while (std::getline(lines, first_error) && first_error.find("error:") == std::string::npos &&
         first_error.find("error #") == std::string::npos) {
  }
  const std::string_view shown = log.substr(0, std::min(longest, log.find_last_not_of('\n') + 1));
  if (first_error.starts_with(entry_file)) {
    std::string entries;
    for (const std::string& entry : unit.entries)
      entries += (entries.empty() ? "" : " or ") + quote(entry);
    raise(Errc::not_found,
          "{} has no __global__ function {}, or more than one; check `.entry`:\n{}",
          quote(source.name), entries, first_error);
  }
  raise(Errc::compile_failed, "{} does not compile for {}; {}:\n{}", quote(source.name), target,
        advice, shown);
}

}  // namespace peerlane::backend
