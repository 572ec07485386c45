"""The program that starts in an image's own Python: `inside.py init BOX` or `inside.py call BOX`.

That may be any Python 3, so this file stands alone and keeps to old syntax. `init` is a container's
first process where the image may have no shell, and does all that `entry.shell_entry` does.
"""

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any


def _load(path: str) -> "dict[str, Any]":
    import json

    with open(path, "rb") as file:
        return dict(json.loads(file.read().decode()))


def _write(path: str, text: str) -> None:
    with open(path + ".partial", "w") as file:
        file.write(text)
    os.rename(path + ".partial", path)


def _obey(everyone: int) -> None:
    """A line on stdin asks for TERM, and its end for KILL."""
    try:
        for _ in sys.stdin.buffer:
            os.kill(everyone, 15)
        os.kill(everyone, 9)
    finally:
        os._exit(0)


def _start(box: str, secrets: "dict[str, str]") -> None:
    import signal

    entry = _load(box + "/entry")
    environment = dict(os.environ, **entry["variables"])
    environment.update(secrets)
    for name, folder in entry["first"].items():
        environment[name] = ":".join(filter(None, [folder, environment.get(name)]))
    if not os.access(environment.get("HOME", ""), os.W_OK):
        environment["HOME"] = box + "/home"
    os.umask(entry["umask"])
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)
    try:
        os.chdir(environment["PWD"])
    except OSError:
        _write(box + "/no-cwd", "")
        os._exit(1)
    os.execve(sys.executable, [sys.executable, *entry["command"][1:]], environment)


def _init(box: str) -> None:
    import json
    import signal

    _write(box + "/started", "")
    if sys.argv[3:]:  # A person is at stdin, and the greeting is in this file.
        _start(box, _load(sys.argv[3]))
    signal.signal(signal.SIGTERM, lambda number, frame: None)
    secrets = json.loads(sys.stdin.buffer.readline().decode())
    job = os.fork()
    if not job:
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        _start(box, secrets)
    watcher = os.fork()
    if not watcher:
        _obey(-1 if os.getppid() == 1 else 0)
    pid, status = os.wait()
    while pid != job:
        pid, status = os.wait()
    usage = []
    for name in _load(box + "/entry")["usage"]:
        if os.access("/sys/fs/cgroup/" + name, os.R_OK):
            with open("/sys/fs/cgroup/" + name) as file:
                usage += [name + " " + line for line in file]
    _write(box + "/usage", "".join(usage))
    code = 128 + os.WTERMSIG(status) if os.WIFSIGNALED(status) else os.WEXITSTATUS(status)
    _write(box + "/status", str(code))
    _outlast(box, watcher)
    os._exit(code)


def _outlast(box: str, watcher: int) -> None:
    """Wait for the processes that the job has left, and tell the supervisor of them."""
    import time

    outputs = _load(box + "/entry")["outputs"]
    while os.getpid() == 1:
        try:
            while os.waitpid(-1, os.WNOHANG)[0]:
                pass
            names = ""
            for pid in set(filter(str.isdigit, os.listdir("/proc"))) - {"1", str(watcher)}:
                with open("/proc/" + pid + "/comm") as file:
                    names += file.read().strip() + "/"
                for number in os.listdir("/proc/" + pid + "/fd") if outputs else ():
                    if os.readlink("/proc/" + pid + "/fd/" + number).startswith(outputs + "/"):
                        _write(box + "/open", "")
            if not names:
                break
            _write(box + "/left", names)
        except ChildProcessError:
            break
        except OSError:
            pass  # A process has ended, or closed a file, while it was looked at.
        time.sleep(0.05)
    _write(box + "/alone", "")


def _call(box: str) -> None:
    import json
    from importlib import import_module

    request = _load(box + "/request")
    wanted, present = request["call"]["version"], ".".join(map(str, sys.version_info[:2]))
    if request["image"] and present != wanted:
        from shutil import which

        other = which("python" + wanted)
        if other and "again" not in sys.argv:
            os.execv(other, [other, *sys.argv, "again"])
        message = (
            'its image "{0}" has Python {1}, and cannot run a function from Python {2}; '
            "use an image with {2}, such as python:{2}-slim, or run the batch with {1}"
        )
        reply = {"status": "setup", "message": message.format(request["image"], present, wanted)}
    else:
        sys.path.insert(0, request["home"])
        interpreter = import_module(request["runtime"] + ".interpreter")
        if request["image"] or "own_packages" in request["call"]:
            import_module("cloudpickle")  # The driver's, whichever the image has.
        del sys.path[0]
        if request["debug"]:
            sys.exit(import_module(request["runtime"] + ".debugger").debug(request))
        reply = interpreter.call_once(request)
    if request["debug"]:
        sys.exit(reply["message"])
    _write(box + "/reply", json.dumps(reply))


if __name__ == "__main__":
    if sys.path[0] == os.path.dirname(os.path.realpath(__file__)):
        del sys.path[0]
    {"init": _init, "call": _call}[sys.argv[1]](sys.argv[2])
