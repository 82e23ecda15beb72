#define _GNU_SOURCE
#include "system.h"

#include <stdlib.h>

// The systems differ on a request for nothing: some fail it, and a caller would take that for a lack of memory.
static size_t at_least_one(size_t bytes) { return bytes ? bytes : 1; }

#if defined(_WIN32)
#include <malloc.h>
#include <windows.h>

// Windows calls this when it loads the library, which has nothing to set up. tools/compiler.py names it to the linker.
BOOL WINAPI library_entry(HINSTANCE library, DWORD reason, void *reserved) {
  (void)library, (void)reason, (void)reserved;
  return TRUE;
}

void *aligned_new(size_t bytes) { return _aligned_malloc(at_least_one(bytes), CACHE_LINE_BYTES); }
void aligned_delete(void *memory) { _aligned_free(memory); }

void *pages_new(size_t bytes) {
  return VirtualAlloc(NULL, at_least_one(bytes), MEM_RESERVE | MEM_COMMIT, PAGE_READWRITE);
}

void pages_delete(void *pages, size_t bytes) {
  (void)bytes;
  if (pages) VirtualFree(pages, 0, MEM_RELEASE);
}

#else
#include <sys/mman.h>

void *aligned_new(size_t bytes) {
  void *memory;
  return posix_memalign(&memory, CACHE_LINE_BYTES, at_least_one(bytes)) ? NULL : memory;
}

void aligned_delete(void *memory) { free(memory); }

void *pages_new(size_t bytes) {
  void *pages = mmap(NULL, at_least_one(bytes), PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  return pages == MAP_FAILED ? NULL : pages;
}

void pages_delete(void *pages, size_t bytes) {
  if (pages) munmap(pages, at_least_one(bytes));
}
#endif
