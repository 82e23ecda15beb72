// A qemu plugin that counts how often each instruction of an aarch64 program runs between two calls of getppid.
//
// At each second call it prints a line "ADDRESS ENCODING COUNT" for every instruction of each block that ran, and then
// an empty line. Blocks may overlap. Only one thread may run meanwhile.
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>

// conda-forge's qemu has no qemu-plugin.h, so these declare what is needed of its version 5.
typedef struct Translation Translation;
typedef struct Instruction Instruction;
typedef void SyscallCallback(uint64_t plugin, unsigned cpu, int64_t number);  // the call's arguments follow
void qemu_plugin_register_vcpu_tb_trans_cb(uint64_t plugin, void (*callback)(uint64_t, Translation *));
void qemu_plugin_register_vcpu_tb_exec_cb(Translation *, void (*callback)(unsigned, void *), int flags, void *data);
void qemu_plugin_register_vcpu_syscall_cb(uint64_t plugin, SyscallCallback *callback);
uint64_t qemu_plugin_tb_vaddr(const Translation *);
size_t qemu_plugin_tb_n_insns(const Translation *);
Instruction *qemu_plugin_tb_get_insn(const Translation *, size_t index);
size_t qemu_plugin_insn_data(const Instruction *, void *to, size_t bytes);

const int qemu_plugin_version = 5;

enum { GETPPID = 173 };

typedef struct Block {
  struct Block *next;
  uint64_t address, count;
  size_t length;
  uint32_t encodings[];
} Block;

static Block *blocks;
static int is_counting;

static void count_block(unsigned cpu, void *block) {
  (void)cpu;
  if (is_counting) ((Block *)block)->count++;
}

static void add_block(uint64_t plugin, Translation *translation) {
  (void)plugin;
  const size_t length = qemu_plugin_tb_n_insns(translation);
  Block *block = malloc(sizeof(Block) + length * sizeof(uint32_t));
  if (!block) abort();
  *block = (Block){.next = blocks, .address = qemu_plugin_tb_vaddr(translation), .length = length};
  for (size_t index = 0; index < length; index++) {
    qemu_plugin_insn_data(qemu_plugin_tb_get_insn(translation, index), &block->encodings[index], sizeof(uint32_t));
  }
  blocks = block;
  qemu_plugin_register_vcpu_tb_exec_cb(translation, count_block, 0, block);
}

static void start_or_report(uint64_t plugin, unsigned cpu, int64_t number) {
  (void)plugin, (void)cpu;
  if (number != GETPPID) return;
  is_counting = !is_counting;
  if (is_counting) return;
  for (Block *block = blocks; block; block = block->next) {
    for (size_t index = 0; block->count && index < block->length; index++) {
      const uint64_t address = block->address + index * sizeof(uint32_t);
      printf("%" PRIu64 " %" PRIu32 " %" PRIu64 "\n", address, block->encodings[index], block->count);
    }
    block->count = 0;
  }
  printf("\n");
  fflush(stdout);
}

int qemu_plugin_install(uint64_t plugin) {
  qemu_plugin_register_vcpu_tb_trans_cb(plugin, add_block);
  qemu_plugin_register_vcpu_syscall_cb(plugin, start_or_report);
  return 0;
}
