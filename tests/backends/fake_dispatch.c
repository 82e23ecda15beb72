// A dispatch library whose functions are all in fake_chip.py, which sets these pointers before LiteRT loads it.
int (*fake_get_api)(void *api);
int (*fake_query_interface)(int which, void **result);

typedef struct {
  int major, minor, patch;
} Version;

// LiteRT 2.3's entry point.
int LiteRtDispatchGetApi(void *api) { return fake_get_api(api); }

// LiteRT 2.4's.
int LiteRtDispatchQueryInterface(int which, Version version, void **result) {
  (void)version;
  return fake_query_interface(which, result);
}
