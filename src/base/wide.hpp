#pragma once

#if defined(__has_feature)
#if __has_feature(thread_sanitizer)
#define PEERLANE_CLANG_TSAN
#endif
#endif

/// Marks a function whose loop over a long list gains from AVX2. The loader picks the version that
/// the processor can run, which is too early for ThreadSanitizer.
#if defined(__x86_64__) && !defined(__SANITIZE_THREAD__) && !defined(PEERLANE_CLANG_TSAN)
#define PEERLANE_WIDE __attribute__((target_clones("avx2", "default")))
#else
#define PEERLANE_WIDE
#endif
