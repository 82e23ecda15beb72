// A dispatch library whose functions are all in fake_chip.py, which sets this pointer before LiteRT loads it.
int (*fake_get_api)(void *api);

int LiteRtDispatchGetApi(void *api) { return fake_get_api(api); }
