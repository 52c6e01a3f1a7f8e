"""A stand-in for `python` that has imported torch already, which saves seconds at each start.

The command is a small client. It hands its arguments, folder, environment and standard streams to
a server, which forks to run them; signals go to the fork, and its exit status comes back.
Tests of what happens on import need the real `sys.executable`.
"""

import atexit
import functools
import gc
import importlib
import json
import os
import runpy
import select
import shlex
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import threading
from contextlib import suppress
from pathlib import Path

PRELOADED = ("torch", "torchvision", "sklearn.datasets")
STREAMS = [0, 1, 2]


@functools.cache
def python():
    """The command's path. It takes `-m module` or a script, and their arguments."""
    folder = Path(tempfile.mkdtemp(prefix="warm-"))
    atexit.register(shutil.rmtree, folder)
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(str(folder / "socket"))
        listener.listen()
        server = subprocess.Popen(
            [sys.executable, "-u", __file__, "serve", str(listener.fileno())],
            stdin=subprocess.PIPE,
            pass_fds=[listener.fileno()],
        )
    atexit.register(server.kill)
    client = shlex.join([sys.executable, "-IS", __file__, "ask", str(folder / "socket")])
    command = folder / "python"
    command.write_text(f'#!/bin/sh\nexec {client} "$@"\n')
    command.chmod(0o755)
    return str(command)


def ask(address, arguments):
    """The client: has the server run the arguments, and ends as that process does."""
    connection = socket.socket(socket.AF_UNIX)
    connection.connect(address)
    socket.send_fds(connection, [b"."], STREAMS)
    request = {"arguments": arguments, "folder": str(Path.cwd()), "environment": dict(os.environ)}
    connection.sendall(json.dumps(request).encode() + b"\n")
    replies = connection.makefile()
    process = int(replies.readline())
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda number, _: signal_group(process, number))
    status = int(replies.readline())
    if status < 0:
        with suppress(OSError):  # SIGKILL has no handler
            signal.signal(-status, signal.SIG_DFL)
        signal.raise_signal(-status)
    sys.exit(status)


def serve(listener):
    """Gives a client's connection, in a new fork. The server itself ends with its parent."""
    gc.disable()
    for module in PRELOADED:
        importlib.import_module(module)
    gc.freeze()
    gc.enable()
    signal.signal(signal.SIGCHLD, lambda *_: os.wait())
    while sys.stdin not in select.select([listener, sys.stdin], [], [])[0]:
        with listener.accept()[0] as connection:
            if not os.fork():
                listener.close()
                signal.signal(signal.SIGCHLD, signal.SIG_DFL)
                return connection.dup()
    sys.exit()


def attend(connection):
    """Runs the client's request in a further fork, and watches over it."""
    streams = socket.recv_fds(connection, 1, len(STREAMS))[1]
    with connection.makefile() as lines:
        request = json.loads(lines.readline())
    if process := os.fork():
        supervise(process, connection)
    connection.close()
    os.setsid()
    for given, stream in zip(streams, STREAMS, strict=True):
        os.dup2(given, stream)
        os.close(given)
    run(**request)


def supervise(process, connection):
    def kill_with_the_client():
        with suppress(OSError):
            connection.recv(1)
        signal_group(process, signal.SIGKILL)

    threading.Thread(target=kill_with_the_client, daemon=True).start()
    with suppress(OSError):  # the client may be gone
        connection.sendall(b"%d\n" % process)
        connection.sendall(b"%d\n" % os.waitstatus_to_exitcode(os.waitpid(process, 0)[1]))
    os._exit(0)


def signal_group(leader, number):
    with suppress(ProcessLookupError):
        os.killpg(leader, number)


def run(arguments, folder, environment):
    """As a new interpreter would."""
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(environment)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    sys.modules["numpy"].random.seed()
    if threads := environment.get("OMP_NUM_THREADS"):
        sys.modules["torch"].set_num_threads(int(threads))
    sys.argv = arguments[1:] if arguments[0] == "-u" else arguments  # the server is unbuffered
    if sys.argv[0] == "-m":
        sys.argv, sys.path[0] = sys.argv[1:], folder
        runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
    else:
        sys.path[0] = str(Path(sys.argv[0]).resolve().parent)
        runpy.run_path(sys.argv[0], run_name="__main__")


if __name__ == "__main__":
    role, address, *arguments = sys.argv[1:]
    if role == "ask":
        ask(address, arguments)
    else:
        attend(serve(socket.socket(fileno=int(address))))
