"""Gloo processes on loopback that live for a whole test module, and run its checks together."""

import datetime
import gc
import multiprocessing
import os
import runpy
import sys
import traceback
import warnings

import torch
import torch.distributed as dist

PATIENCE = 240  # seconds, after which a rank is taken to hang


def serve(rank, store, files, pipe):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    checks = {name: check for file in files for name, check in runpy.run_path(str(file)).items()}
    gc.freeze()  # DeepSpeed's collections, and searches for FSDP1's wrappers, then pass over the libraries
    joined = None
    while True:
        name, size, number, arguments = pipe.recv()
        try:
            if number != joined:
                joined = number
                if dist.is_initialized():
                    dist.destroy_process_group()
                timeout = datetime.timedelta(seconds=PATIENCE / 2)
                dist.init_process_group("gloo", f"file://{store}{number}", timeout, size, rank)
            pipe.send((None, checks[name](*arguments)))
        except BaseException:
            pipe.send((traceback.format_exc(), None))


class Ranks:
    def __init__(self, count, folder, *files):
        # One import of torch serves all ranks.
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(
            ["fusedopt.torch", "torch.distributed.checkpoint", "torch.distributed.fsdp", "torch.distributed.optim"]
        )
        self._pipes, self._processes, self._size, self._groups = [], [], None, 0
        for rank in range(count):
            ours, theirs = context.Pipe()
            process = context.Process(target=serve, args=(rank, folder / "store", files, theirs))
            process.start()
            self._pipes.append(ours)
            self._processes.append(process)

    def run(self, name, *arguments, size=None):
        """What the check of that name returns on each of the first `size` ranks."""
        pipes = self._pipes[:size]
        self._groups += len(pipes) != self._size
        self._size = None  # after a failure, the next check gets a new process group
        for pipe in pipes:
            pipe.send((name, len(pipes), self._groups, arguments))
        answers = [pipe.recv() if pipe.poll(PATIENCE) else ("it hangs", None) for pipe in pipes]
        errors = [f"rank {rank}: {error}" for rank, (error, _) in enumerate(answers) if error]
        assert not errors, "\n".join(errors)
        self._size = len(pipes)
        return [result for _, result in answers]

    def close(self):
        for process in self._processes:
            process.kill()
            process.join()
