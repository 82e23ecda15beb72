// What a test's program lacks when it is linked to Windows' own C runtime alone: see tools/compiler.py.
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>

enum { UNEXPANDED_ARGUMENTS = 1 };

int _configure_narrow_argv(int mode);
int main(int count, char **words);

void __main(void) {}  // the compiler calls it from main, to run constructors

void start(void) { exit(_configure_narrow_argv(UNEXPANDED_ARGUMENTS) ? EXIT_FAILURE : main(__argc, __argv)); }

// MinGW's headers turn printf into this.
int __mingw_printf(const char *format, ...) {
  va_list values;
  va_start(values, format);
  const int written = __stdio_common_vfprintf(0, stdout, format, NULL, values);
  va_end(values);
  return written;
}
