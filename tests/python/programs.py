import contextlib
import socket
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


@contextlib.contextmanager
def reserved_port():
    """One that the system gives nobody else meanwhile, and a server with SO_REUSEADDR may take."""
    with socket.socket() as holder:
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind(("127.0.0.1", 0))
        yield holder.getsockname()[1]


def torchrun(ranks, *arguments, **options):
    launcher = "-m", "torch.distributed.run", "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"
    return python(
        *launcher, "--local-addr=127.0.0.1", f"--nproc-per-node={ranks}", *arguments, **options
    )
