"""`ctrdist serve` in a process of its own, on loopback."""

import contextlib
import os
import re
import signal
import subprocess
import sys
import tempfile
import threading
import time
from dataclasses import dataclass
from pathlib import Path

import requests

from ctrdist.serve.batching import scores_alone
from ctrdist.serve.live import ServedModel


def answer(predictor, protocol, body, *arguments):
    """What the server answers to a body in one of its protocols, without HTTP."""
    call = protocol(ServedModel(predictor, ""), body, *arguments)
    return call.answer(scores_alone(predictor, call, threading.Event())).content


@dataclass
class Served:
    url: str
    process: subprocess.Popen
    log: Path
    session: requests.Session

    def metrics(self):
        return samples(self.session.get(f"{self.url}/metrics").text)

    def wait_for(self, outcome, count):
        while self.metrics()[f'ctrdist_bundle_changes_total{{outcome="{outcome}"}}'] < count:
            time.sleep(0.1)


@contextlib.contextmanager
def served(bundle, token=None, options=()):
    command = [sys.executable, "-m", "ctrdist", "serve", str(bundle), "--port", "0", *options]
    environment = os.environ | ({"CTRDIST_TOKEN": token} if token else {})
    with (
        tempfile.NamedTemporaryFile() as file,
        subprocess.Popen(command, stderr=file, env=environment) as process,
        requests.Session() as session,
    ):
        session.trust_env, log = False, Path(file.name)
        session.headers.update({"Authorization": f"Bearer {token}"} if token else {})
        try:
            while not (found := re.search(r" at (http://\S+)\n", log.read_text())):
                assert process.poll() is None, log.read_text()
                time.sleep(0.1)
            yield Served(found[1], process, log, session)
        finally:
            process.send_signal(signal.SIGINT)  # after SIGTERM it would serve on for a while


def samples(metrics):
    lines = (line.rpartition(" ") for line in metrics.splitlines() if not line.startswith("#"))
    return {name: float(value) for name, _, value in lines}


def switch(link, target):
    """As `ln -sfn` and `mv -T` do."""
    (draft := link.with_name("next")).symlink_to(target)
    draft.replace(link)
