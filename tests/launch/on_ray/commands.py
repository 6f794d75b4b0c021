"""`ctrdist` as a process of its own, with everything that it starts known by id."""

import contextlib
import subprocess
import sys
import tempfile
import time

import psutil

from ctrdist import storage


class Command:
    def __init__(self, *arguments, **options):
        self._log = tempfile.TemporaryFile("a+")  # noqa: SIM115
        command = [sys.executable, "-m", "ctrdist", *map(str, arguments)]
        self.process = subprocess.Popen(command, stdout=self._log, stderr=self._log, **options)
        self.started = set()

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self.running()
        self.process.kill()
        self.process.wait()
        for process in self.started:
            with contextlib.suppress(psutil.Error):
                process.kill()
        if error[0]:
            print(self.said)

    @property
    def said(self):
        self._log.seek(0)
        return self._log.read()

    def running(self):
        with contextlib.suppress(psutil.Error):
            self.started |= set(psutil.Process(self.process.pid).children(recursive=True))
        return self.process.poll() is None

    def until(self, condition):
        while not condition():
            assert self.running(), self.said
            time.sleep(0.1)

    def until_step(self, run_dir, step):
        self.until(
            lambda: (storage.read_json(f"{run_dir}/status.json") or {}).get("step", 0) >= step
        )

    def end(self, seconds=900):
        deadline = time.monotonic() + seconds
        while self.running():
            assert time.monotonic() < deadline, self.said
            time.sleep(0.2)
        return self.process.returncode

    def named(self, word):
        """The live processes that it started whose title holds this word."""
        return [process for process, title in self._titles() if word in title]

    def left_behind(self):
        deadline = time.monotonic() + 20
        while (left := [title for _, title in self._titles()]) and time.monotonic() < deadline:
            time.sleep(0.2)
        return left

    def _titles(self):
        self.running()
        for process in sorted(self.started, key=lambda process: process.pid):
            with contextlib.suppress(psutil.Error):  # it has ended, or is ending
                if title := " ".join(process.cmdline()):
                    yield process, title
