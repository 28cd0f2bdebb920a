import subprocess
import sys
import textwrap


def python(*arguments, status=0, **options):
    done = subprocess.run(
        [sys.executable, *map(str, arguments)],
        capture_output=True,
        text=True,
        timeout=200,
        **options,
    )
    assert done.returncode == status, done.stdout + done.stderr
    return done.stdout


def script(text, **options):
    return python("-c", textwrap.dedent(text), **options)


def torchrun(ranks, *arguments):
    launcher = "-m", "torch.distributed.run", "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"
    return python(*launcher, "--local-addr=127.0.0.1", f"--nproc-per-node={ranks}", *arguments)
