// Runs what `litert-executor check --dump` wrote on a device without Python, for `check --outputs` to judge.
//
//     run_signatures LIBLITERT FOLDER [DISPATCH_FOLDER]
//
// FOLDER has the dump, and the graphs from `inspect --extract`. With a DISPATCH_FOLDER they run on the NPU.
// It opens LiteRT's library by its path and declares the little that it needs, so it builds without LiteRT's headers.

#define _POSIX_C_SOURCE 200809L

#include <dlfcn.h>
#include <limits.h>
#include <stdarg.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

enum { kCpu = 1, kNpu = 4 };              // LiteRtHwAccelerators
enum { kDispatchFolderTag = 1 };          // LiteRtEnvOptionTag
enum { kStringType = 8 };                 // LiteRtAnyType
enum { kLockToRead = 0, kLockToWrite };   // LiteRtTensorBufferLockMode

typedef void *Handle;  // to any of LiteRT's objects

typedef struct {  // a LiteRtEnvOption
  int64_t tag;
  int64_t type;
  const char *value;
} EnvironmentOption;

typedef struct {  // a LiteRtRankedTensorType, which is only passed on
  uint32_t words[18];
} TensorType;

typedef struct {
  Handle environment;
  Handle compiled;
  Handle signature;
  size_t index;
  const char *name;
  const char *folder;  // of the whole dump
} Signature;

// The inputs or the outputs of a signature.
typedef struct {
  const char *in_api;  // as in the names of LiteRT's functions
  const char *folder;
} Side;

static const Side kInputs = {"Input", "inputs"};
static const Side kOutputs = {"Output", "outputs"};
static void *library;

static void fail(const char *format, ...) {
  va_list arguments;
  va_start(arguments, format);
  vfprintf(stderr, format, arguments);
  va_end(arguments);
  fputc('\n', stderr);
  exit(1);
}

// Every function that is used here takes up to six pointers or integers, and returns a status.
typedef int (*Function)(uintptr_t, uintptr_t, uintptr_t, uintptr_t, uintptr_t, uintptr_t);

// Looks a function up. Its name lacks the prefix LiteRt, and has %s where `side` goes.
static Function function(const char *pattern, const Side *side) {
  char name[128] = "LiteRt";
  snprintf(name + strlen(name), sizeof name - strlen(name), pattern, side ? side->in_api : "");
  Function found = (Function)dlsym(library, name);
  if (!found) fail("The library has no %s. Give libLiteRt.so, of release 2.3 or later.", name);
  return found;
}

static void check(int status, const char *name) {
  if (status) fail("LiteRt%s failed with status %d. On Android, `adb logcat` has LiteRT's log.", name, status);
}

#define SIX(a, b, c, d, e, f, ...) \
  (uintptr_t)(a), (uintptr_t)(b), (uintptr_t)(c), (uintptr_t)(d), (uintptr_t)(e), (uintptr_t)(f)
#define CALL_ON(side, name, ...) check(function(name, side)(SIX(__VA_ARGS__, 0, 0, 0, 0, 0, 0)), name)
#define CALL(name, ...) CALL_ON(NULL, name, __VA_ARGS__)
#define DESTROY(kind, handle) function("Destroy" kind, NULL)(SIX(handle, 0, 0, 0, 0, 0, 0))

// Makes a buffer for each port of one side, as the accelerator wants it. Returns their number.
static size_t make_buffers(const Signature *signature, const Side *side, Handle **buffers) {
  size_t count;
  CALL_ON(side, "GetNumSignature%ss", signature->signature, &count);
  *buffers = calloc(count + 1, sizeof(Handle));
  if (!*buffers) fail("There is no memory left.");
  for (size_t port = 0; port < count; port++) {
    Handle tensor;
    Handle requirements;
    TensorType type;
    int stride_count;
    const uint32_t *strides;
    CALL_ON(side, "GetSignature%sTensorByIndex", signature->signature, port, &tensor);
    CALL("GetRankedTensorType", tensor, &type);
    CALL_ON(side, "GetCompiledModel%sBufferRequirements", signature->compiled, signature->index, port, &requirements);
    CALL("GetTensorBufferRequirementsStrides", requirements, &stride_count, &strides);
    if (stride_count) fail("The NPU pads a buffer of %s. This program takes only dense ones.", signature->name);
    CALL("CreateManagedTensorBufferFromRequirements", signature->environment, &type, requirements, *buffers + port);
  }
  return count;
}

// Reads each input from its file, or writes each output to its file.
static void transfer(const Signature *signature, const Side *side, Handle *buffers, size_t count) {
  int is_input = side == &kInputs;
  for (size_t port = 0; port < count; port++) {
    const char *name;
    size_t size;
    void *content;
    char path[PATH_MAX];
    CALL_ON(side, "GetSignature%sName", signature->signature, port, &name);
    CALL("GetTensorBufferPackedSize", buffers[port], &size);
    snprintf(path, sizeof path, "%s/%s/%s/%s.raw", signature->folder, signature->name, side->folder, name);
    FILE *file = fopen(path, is_input ? "rb" : "wb");
    if (!file) fail("%s cannot be opened.", path);

    CALL("LockTensorBuffer", buffers[port], &content, is_input ? kLockToWrite : kLockToRead);
    size_t done = is_input ? fread(content, 1, size, file) : fwrite(content, 1, size, file);
    CALL("UnlockTensorBuffer", buffers[port]);
    if (is_input && (done != size || fgetc(file) != EOF)) {
      fail("%s does not have %zu bytes. Dump the bundle that these graphs were compiled from.", path, size);
    }
    if (fclose(file) || done != size) fail("%s cannot be written. Free some space.", path);
  }
}

static void destroy_buffers(Handle *buffers, size_t count) {
  for (size_t port = 0; port < count; port++) DESTROY("TensorBuffer", buffers[port]);
  free(buffers);
}

// Runs a signature if the dump has inputs for it. Returns whether it did.
static int run_signature(const Signature *signature) {
  char path[PATH_MAX];
  snprintf(path, sizeof path, "%s/%s/inputs", signature->folder, signature->name);
  if (access(path, F_OK)) return 0;
  snprintf(path, sizeof path, "%s/%s/outputs", signature->folder, signature->name);
  mkdir(path, 0777);  // `adb push` may leave an empty folder out

  Handle *inputs;
  Handle *outputs;
  size_t input_count = make_buffers(signature, &kInputs, &inputs);
  size_t output_count = make_buffers(signature, &kOutputs, &outputs);
  transfer(signature, &kInputs, inputs, input_count);
  CALL("RunCompiledModel", signature->compiled, signature->index, input_count, inputs, output_count, outputs);
  transfer(signature, &kOutputs, outputs, output_count);
  destroy_buffers(inputs, input_count);
  destroy_buffers(outputs, output_count);
  printf("Ran %s.\n", signature->name);
  return 1;
}

// Returns how many signatures of a graph it ran.
static int run_graph(Handle environment, int accelerators, const char *folder, const char *section) {
  char path[PATH_MAX];
  snprintf(path, sizeof path, "%s/%s.tflite", folder, section);
  if (access(path, F_OK)) return 0;

  Handle model;
  Handle options;
  Signature signature = {.environment = environment, .folder = folder};
  CALL("CreateModelFromFile", environment, path, &model);
  CALL("CreateOptions", &options);
  CALL("SetOptionsHardwareAccelerators", options, accelerators);
  CALL("CreateCompiledModel", environment, model, options, &signature.compiled);

  int ran = 0;
  size_t count;
  CALL("GetNumModelSignatures", model, &count);
  for (signature.index = 0; signature.index < count; signature.index++) {
    CALL("GetModelSignature", model, signature.index, &signature.signature);
    CALL("GetSignatureKey", signature.signature, &signature.name);
    ran += run_signature(&signature);
  }
  DESTROY("CompiledModel", signature.compiled);
  DESTROY("Options", options);
  DESTROY("Model", model);
  return ran;
}

int main(int argc, char **argv) {
  if (argc != 3 && argc != 4) fail("Usage: run_signatures LIBLITERT FOLDER [DISPATCH_FOLDER]");
  library = dlopen(argv[1], RTLD_NOW);
  if (!library) fail("%s", dlerror());

  int is_on_npu = argc == 4;
  EnvironmentOption dispatch_folder = {kDispatchFolderTag, kStringType, argv[3]};
  Handle environment;
  CALL("CreateEnvironment", is_on_npu, &dispatch_folder, &environment);
  // The CPU takes only what the compiler left: it cannot run a compiled piece, so nothing falls back.
  int accelerators = is_on_npu ? kNpu | kCpu : kCpu;
  int ran = run_graph(environment, accelerators, argv[2], "tf_lite_prefill_decode");
  if (!ran) fail("%s lacks the graphs of `inspect --extract`, or the inputs of `check --dump`.", argv[2]);
  run_graph(environment, accelerators, argv[2], "tf_lite_mtp_drafter");
  return 0;
}
