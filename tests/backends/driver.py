"""Speaks to kernel_driver.c."""

import numpy as np

INSTRUCTION_SET, CREATE, BEGIN, RUN, COMMIT, STORE, LOAD, PACK, MULTIPLY, ROWWISE, MIX = range(11)
BAD_SHAPE, OUT_OF_RANGE = 1, 3


class Driver:
    def __init__(self, process):
        self._process = process
        replies = (self.ask(INSTRUCTION_SET, [number], np.zeros(16, np.uint8)) for number in range(8))
        names = (blocks[1].tobytes().strip(b"\0").decode() for _, blocks in replies)
        self.instruction_sets = list(filter(None, names))  # from the best to the scalar reference

    @property
    def every_set(self):
        return range(len(self.instruction_sets))

    def start(self, instructions=0, threads=2):
        """Readies the kernels that need no KV cache."""
        self.do(CREATE, [instructions, threads, True, 1], [1, 2])

    def ask(self, command, *blocks):
        """The status, and the blocks as the kernel left them. A list is sent as integers."""
        arrays = [np.array(one, np.int32) if isinstance(one, list) else np.ascontiguousarray(one) for one in blocks]
        self._process.stdin.write(np.int32([command, len(arrays)]).tobytes())
        for array in arrays:
            self._process.stdin.write(np.int32(array.nbytes).tobytes() + array.tobytes())
        self._process.stdin.flush()
        status = self._process.stdout.read(4)
        assert status, "the kernel has crashed; see stderr"
        read = [np.frombuffer(self._process.stdout.read(one.nbytes), one.dtype).reshape(one.shape) for one in arrays]
        return int.from_bytes(status, "little"), read

    def do(self, command, *blocks):
        status, read = self.ask(command, *blocks)
        assert status == 0
        return read
