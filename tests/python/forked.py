"""Two ranks that are forked, to import PyTorch only once."""

import multiprocessing


def exit_codes(run, seconds):
    """Calls `run(rank)` in each, and kills one that takes longer than `seconds`."""
    fork = multiprocessing.get_context("fork")
    ranks = [fork.Process(target=run, args=(rank,)) for rank in (0, 1)]
    for process in ranks:
        process.start()
    for process in ranks:
        process.join(seconds)
        process.kill()
        process.join()
    return [process.exitcode for process in ranks]
