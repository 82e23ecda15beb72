// What the kernels need from the operating system, in the same words on Linux, macOS and Windows.
#ifndef LITERT_EXECUTOR_SYSTEM_H_
#define LITERT_EXECUTOR_SYSTEM_H_

#include <stddef.h>

// Marks a function or a constant that ctypes looks up. Put it first in the declaration.
#if defined(_WIN32)
#define EXPORTED __declspec(dllexport)
#else
#define EXPORTED __attribute__((visibility("default")))
#endif

// The widest cache line of any processor that we run on, which is Apple's. Intel's fetch lines of 64 bytes in pairs.
enum { CACHE_LINE_BYTES = 128 };

// Uninitialized memory of any size, 0 included, that starts on a cache line. Returns NULL if there is none left.
void *aligned_new(size_t bytes);
void aligned_delete(void *memory);  // takes NULL too

// Zeroed pages, which take memory only when they are touched. Returns NULL if there are none left.
void *pages_new(size_t bytes);
void pages_delete(void *pages, size_t bytes);  // takes NULL too

#endif
