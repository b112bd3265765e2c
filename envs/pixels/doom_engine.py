"""Starting the Doom engine, a process of its own, so that nothing of it is left however Python ends."""

import shlex
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from common.machine import cache_dir, is_writable

# The engine writes into its working directory. Its own session spares it the terminal's Ctrl-C, so that training can
# stop in good order.
_LAUNCHER = """#!/bin/sh
echo $$ "$@" > {folder}/launched && cd {folder} &&
exec {python} -I -S -c 'import os, sys; os.setsid(); os.execv(sys.argv[1], sys.argv[1:])' {engine} "$@"
"""
_JANITOR = """
import contextlib, os, pathlib, psutil, shutil, sys
sys.stdin.readline()
folder = pathlib.Path(sys.argv[1]).rename(sys.argv[1] + "-closed")  # a launcher that is still starting now fails
with contextlib.suppress(OSError, ValueError):
    pid, *words = (folder / "launched").read_text().split()
    with contextlib.suppress(psutil.Error):
        engine = psutil.Process(int(pid))
        if os.path.join(sys.argv[1], "doom.ini") in engine.cmdline():  # else the id has passed to another process
            engine.kill()
    for kind in ("SM", "MQCtr", "MQDoom"):
        pathlib.Path("/dev/shm", "ViZDoom" + kind + words[words.index("+viz_instance_id") + 1]).unlink(missing_ok=True)
shutil.rmtree(folder, ignore_errors=True)
"""


@contextmanager
def running(game: Any, engine: Path) -> Iterator[None]:
    """Start a configured vizdoom.DoomGame. A janitor clears up once its pipe closes, which kill -9 does too."""
    home = cache_dir("doom")  # programs may not be allowed to run from the temporary folder
    folder = Path(tempfile.mkdtemp(dir=home if is_writable(home) else None))
    command = [sys.executable, "-P", "-c", _JANITOR, str(folder)]
    janitor = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.DEVNULL, start_new_session=True)
    with ExitStack() as cleanup:
        cleanup.callback(janitor.communicate, b"\n")  # a forked child may be holding the pipe open
        paths = {"folder": folder, "python": sys.executable, "engine": engine}
        launcher = folder / "launch"
        launcher.write_text(_LAUNCHER.format_map({name: shlex.quote(str(path)) for name, path in paths.items()}))
        launcher.chmod(0o700)
        game.set_vizdoom_path(str(launcher))
        game.set_doom_config_path(str(folder / "doom.ini"))
        cleanup.callback(game.close)
        game.init()
        yield
