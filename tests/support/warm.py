"""Starts Python commands as forks of a process that has imported SGLang's dependencies.

Importing those is most of a CPU server's start, in each of its three processes. SGLang and the
plugin are still imported afresh in every one. The demo's tests start servers as users do.
"""

import contextlib
import ctypes
import fcntl
import functools
import gc
import importlib
import multiprocessing.util
import os
import pickle
import runpy
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
from types import SimpleNamespace

import psutil

_LIBRARIES = """torch torch._inductor.compile_fx triton transformers.modeling_layers
    transformers.processing_utils transformers.modeling_gguf_pytorch_utils compressed_tensors gguf
    tvm_ffi flashinfer flashinfer.comm xgrammar aiohttp fastapi openai.types.responses
    openai.types.realtime IPython.display"""
# Those libraries read these as they are imported. The plugin sets them for a CPU server.
_READ_ON_IMPORT = {"TRITON_INTERPRET": "1", "TORCH_COMPILE_DISABLE": "1"}
_PR_SET_PDEATHSIG, _PR_SET_CHILD_SUBREAPER = 1, 36
_prctl = ctypes.CDLL(None).prctl
_starting = threading.Lock()  # two ranks start at once, and must share one template


class _Template:
    """Its forks are orphaned at once and adopted by its owner, which can then wait for them."""

    def __init__(self, start_with):
        _prctl(_PR_SET_CHILD_SUBREAPER, 1)
        self._channel, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        with theirs:
            start_with(theirs)

    def fork(self, command, env, files, new_session=False):
        """`files` maps the new process's descriptors to ours. Returns its id."""
        request = pickle.dumps((list(map(os.fsdecode, command)), dict(env), [*files], new_session))
        socket.send_fds(self._channel, [request], [*files.values()])
        return int(self._channel.recv(16))


def _serve(channel):
    """Ends the process when the owner goes. In each fork, runs a command and then ends it."""
    while True:
        request, descriptors, *_ = socket.recv_fds(channel, 1 << 17, 16)
        if not request:
            os._exit(0)
        if (middle := os.fork()) == 0:
            break
        os.waitpid(middle, 0)
        for descriptor in descriptors:
            os.close(descriptor)
    middle = os.getpid()
    if os.fork():
        os._exit(0)
    while os.getppid() == middle:
        time.sleep(0.001)
    _prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    command, env, numbers, new_session = pickle.loads(request)
    if new_session:
        os.setsid()
    with channel:
        channel.send(b"%d" % os.getpid())
    _renumber(descriptors, numbers)
    _execute(sys.executable, command, env)


def _renumber(descriptors, numbers):
    aside = [fcntl.fcntl(one, fcntl.F_DUPFD, max(numbers) + 1) for one in descriptors]
    for descriptor in descriptors:
        os.close(descriptor)
    for descriptor, number in zip(aside, numbers, strict=True):
        os.dup2(descriptor, number)
        os.close(descriptor)


def _execute(python, command, env):
    """As `os.execve` of `python -m` or `python -c`, but keeping the libraries."""
    assert "sglang" not in sys.modules
    os.environ.clear()
    os.environ.update(env)
    sys.path[:0] = filter(None, env.get("PYTHONPATH", "").split(os.pathsep))
    tempfile.tempdir = None
    if folder := env.get("HF_MODULES_CACHE"):
        sys.modules["transformers.dynamic_module_utils"].HF_MODULES_CACHE = folder
    at = next(index for index, word in enumerate(command) if word in ("-m", "-c"))
    kind, target, *arguments = command[at:]
    sys.argv = [kind, *arguments]
    if target == "sglang.launch_server":
        workers = _Template(lambda channel: os.fork() or _serve(channel))
        multiprocessing.util.spawnv_passfds = lambda _, command, kept: workers.fork(
            command, os.environ, {number: number for number in kept}
        )
    if kind == "-m":
        runpy.run_module(target, run_name="__main__", alter_sys=True)
    else:
        exec(target, {"__name__": "__main__"})
    sys.exit()


@functools.cache
def _template():
    def start_with(channel):
        command = [sys.executable, "-m", __name__, str(channel.fileno())]
        env = {**os.environ, **_READ_ON_IMPORT}
        subprocess.Popen(command, env=env, stdin=subprocess.DEVNULL, pass_fds=[channel.fileno()])

    return _Template(start_with)


class Process:
    """As much of `subprocess.Popen` as `Server` uses."""

    def __init__(self, command, env, stdout, stderr, start_new_session=False, **_):
        errors = stdout if stderr is subprocess.STDOUT else stderr
        files = {1: stdout.fileno(), 2: errors.fileno()}
        with _starting:
            self.pid = _template().fork(command, env, files, start_new_session)
        self.wait = psutil.Process(self.pid).wait

    def poll(self):
        with contextlib.suppress(psutil.TimeoutExpired):
            return self.wait(0)


SUBPROCESS = SimpleNamespace(**{**vars(subprocess), "Popen": Process})


def run(command, env=os.environ):
    """As `subprocess.run`, capturing text. A GPU machine starts the command the usual way."""
    import torch

    if torch.cuda.is_available():
        return subprocess.run(command, env=env, capture_output=True, text=True, timeout=600)
    with tempfile.TemporaryFile("w+") as stdout, tempfile.TemporaryFile("w+") as stderr:
        status = Process(command, env, stdout, stderr).wait(600)
        stdout.seek(0)
        stderr.seek(0)
        return subprocess.CompletedProcess(command, status, stdout.read(), stderr.read())


if __name__ == "__main__":
    gc.disable()
    for library in _LIBRARIES.split():
        importlib.import_module(library)
    gc.freeze()
    gc.enable()
    os.execve = _execute  # `sglang-ddtree serve` ends by becoming SGLang
    _serve(socket.socket(fileno=int(sys.argv[1])))
