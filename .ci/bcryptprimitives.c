// Rust's standard library takes its random numbers from this library of Windows, which Wine 8 lacks.
#include <stddef.h>

unsigned char SystemFunction036(void *buffer, unsigned long bytes);  // RtlGenRandom

__declspec(dllexport) int ProcessPrng(void *buffer, size_t bytes) { return SystemFunction036(buffer, bytes); }

int library_entry(void) { return 1; }
