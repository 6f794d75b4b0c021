"""Runs a tutorial page as a reader would, but with its commands in this process."""

import contextlib
import re
import shlex
from pathlib import Path

import numpy as np
import pandas as pd

from ctrdist import cli
from tests.serve.served import served

DOCS = Path(__file__).parents[1] / "docs"


def follow(page):
    """Saves its job files, and runs its `sh` blocks. Gives the answer to each `curl`."""
    text = (DOCS / page).read_text()
    for name, job in re.findall(r"Save this as `([\w.]+)`.*?```yaml\n(.*?)```", text, re.S):
        Path(name).write_text(job)
    answers = []
    with contextlib.ExitStack() as stack:
        for line in "".join(re.findall(r"```sh\n(.*?)```", text, re.S)).splitlines():
            match shlex.split(line, comments=True):
                case ["ctrdist", "serve", bundle, *options, "&"]:
                    server = stack.enter_context(served(bundle, options=options))
                case ["ctrdist", *arguments]:
                    assert cli.main(arguments) == 0, line
                case ["curl", url, "-d", body]:
                    answer = server.session.post(url.replace("localhost:8000", server.url), body)
                    assert answer.ok, answer.text
                    answers.append(answer.json())
                case _:
                    raise AssertionError(f"{page}: can't run {line!r}")
    return answers


def write_films(users=60, films=40, each=20):
    """Three files like MovieLens-1M's. Odd users mostly watch odd films, and like only those."""
    random = np.random.default_rng(0)
    user_ids, film_ids = np.arange(1, users + 1), np.arange(1, films + 1)
    events = []
    for user in user_ids:
        weights = np.where(film_ids % 2 == user % 2, 10, 1)
        for time, film in enumerate(random.choice(film_ids, each, False, weights / weights.sum())):
            events.append((user, film, 5 if film % 2 == user % 2 else 2, 978_300_000 + 60 * time))
    files = {
        "events": pd.DataFrame(events, columns=["user", "item", "rating", "time"]),
        "users": pd.DataFrame({"user": user_ids, "gender": np.where(user_ids % 2, "F", "M")}),
        "items": pd.DataFrame({"item": film_ids, "year": 1950 + film_ids}),
    }
    files["users"] = files["users"].assign(age=18 + user_ids % 7, occupation=user_ids % 5)
    files["items"]["genres"] = np.where(film_ids % 2, "Drama|War", "Comedy")
    for name, rows in files.items():
        rows.to_csv(f"{name}.csv", index=False)
