// Calls a function, and drops what it prints to C's stderr. The file descriptor stays as it is, and other threads that
// print to the stream wait for its lock, so none of their lines is lost. It is in C because a Python thread that held
// this lock could wait for the GIL, behind a thread that waits for this lock.
#define _GNU_SOURCE
#include <stdio.h>
#ifdef __linux__
#include <stdio_ext.h>
#endif

int call_unheard(int (*function)(void *, void *, void *, void *), void *a, void *b, void *c, void *d) {
#ifdef __linux__
  static char dropped[4096];
  flockfile(stderr);
  const int is_unbuffered = __fbufsize(stderr) <= 1 && !__flbf(stderr);  // otherwise the app has set it up itself
  if (is_unbuffered) {
    setvbuf(stderr, dropped, _IOFBF, sizeof dropped);
#ifdef __GLIBC__
    stderr->_IO_write_end = stderr->_IO_buf_end;  // or a stream that has been used takes its new buffer for full
#endif
  }
  const int status = function(a, b, c, d);
  if (is_unbuffered) {
    __fpurge(stderr);
    setvbuf(stderr, NULL, _IONBF, 0);
  }
  funlockfile(stderr);
  return status;
#else
  return function(a, b, c, d);
#endif
}
