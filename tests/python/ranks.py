"""Real processes on loopback that run functions of the tests."""

import multiprocessing
import os
import traceback
from datetime import timedelta

import torch
import torch.distributed as dist


def _serve(rank, count, store, pipe):
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo" if os.uname().sysname == "Linux" else "lo0")
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{store}", timedelta(seconds=120), count, rank)
    # The last ranks, so that a rank's number in a group is not its number in the world.
    groups = {size: dist.new_group(range(count - size, count)) for size in range(1, count + 1)}
    while True:
        function, size, arguments = pipe.recv()
        try:
            pipe.send((function(groups[size], *arguments), None))
        except BaseException:
            pipe.send((None, traceback.format_exc()))


class Ranks:
    def __init__(self, count, store):
        context = multiprocessing.get_context("spawn")
        self.pipes, self.processes = [], []
        for rank in range(count):
            ours, theirs = context.Pipe()
            self.pipes.append(ours)
            self.processes.append(context.Process(target=_serve, args=(rank, count, store, theirs), daemon=True))
            self.processes[-1].start()
            theirs.close()

    def run(self, size, function, *arguments):
        """What `function(group, *arguments)` gives on each of `size` ranks. A rank that has died gives None."""
        for pipe in self.pipes[-size:]:
            pipe.send((function, size, arguments))
        results = []
        for pipe in self.pipes[-size:]:
            assert pipe.poll(200), "a rank hangs"
            try:
                results.append(pipe.recv())
            except EOFError:
                results.append((None, None))
        assert not any(failure for _, failure in results), "\n".join(failure or "" for _, failure in results)
        return [result for result, _ in results]

    def close(self):
        for process in self.processes:
            process.kill()
            process.join()
