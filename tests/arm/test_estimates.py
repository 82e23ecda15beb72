"""How `python -m benchmarks arm` counts instructions, on a program whose counts are known."""

import subprocess

import pytest

from benchmarks import arm

pytestmark = pytest.mark.extended

# The loop runs before, between and after the marks. Its first turn is part of another of qemu's blocks.
PROGRAM = r"""
#include <unistd.h>

__attribute__((noinline)) static void loop(long turns) {
  __asm__ volatile("nop\n 1: .rept 6\n sdot v0.4s, v1.16b, v2.16b\n .endr\n subs %0, %0, 1\n b.ne 1b"
                   : "+r"(turns) : : "v0", "cc");
}

int main(void) {
  loop(7);
  getppid();
  loop(1000);
  getppid();
  loop(9);
}
"""


def test_counter_finds_a_loop_between_its_marks(arm_python, tmp_path):
    tools, program = arm_python.parent / "host" / "bin", tmp_path / "program"
    options = ["-O1", "-static", "-march=armv8.2-a+dotprod", "-o", program, "-x", "c", "-"]
    subprocess.run([tools / "aarch64-conda-linux-gnu-gcc", *options], input=PROGRAM, text=True, check=True)
    plugin = arm.build_counter(tmp_path)
    report = subprocess.check_output([tools / "qemu-execve-aarch64", "-plugin", plugin, program], text=True)
    repeated = [loop for loop in arm.loops_of(report.strip()) if loop.times > 2]
    assert [(loop.times, len(loop.encodings)) for loop in repeated] == [(1000, 8)]
