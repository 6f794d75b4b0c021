"""A chain over time: the script of docs/daily.md, damage, and arguments in the wrong place."""

import os
import re
import shutil
import subprocess
import threading
from pathlib import Path

import pytest

from ctrdist import JobError, api, cli
from tests.daily.days import files_in, first_run, rows_of_day, update, write

PAGE = (Path(__file__).parents[2] / "docs/daily.md").read_text()
# Starting Python takes seconds, so this `ctrdist` hands its arguments to the test's own process.
STAND_IN = """#!/bin/sh
printf '%s\\n' "$@" > asked
exit "$(cat answered)"
"""


@pytest.fixture
def daily(first, tmp_path, monkeypatch):
    """Runs the documented script in a folder where day 1 is served. Gives its exit status."""
    monkeypatch.chdir(tmp_path)
    shutil.copytree(first, "runs/1")
    api.export("runs/1", "bundles/1")
    Path("current").symlink_to("bundles/1")
    Path("daily.sh").write_text(re.search(r"```sh\n(#!/bin/sh.*?)```", PAGE, re.S)[1])
    Path("ctrdist").write_text(STAND_IN)
    Path("ctrdist").chmod(0o755)
    os.mkfifo("asked")
    os.mkfifo("answered")

    def run(*arguments):
        environment = os.environ | {"PATH": f"{tmp_path}:{os.environ['PATH']}"}
        script = subprocess.Popen(["sh", "daily.sh", *map(str, arguments)], env=environment)
        threading.Thread(target=lambda: (script.wait(), Path("asked").write_text(""))).start()
        while words := Path("asked").read_text().splitlines():
            Path("answered").write_text(str(cli.main(words)))
        return script.wait()

    return run


def log(number, rows=None):
    write(Path(f"logs/{number}/rows.parquet"), rows_of_day(number) if rows is None else rows)


def served():
    return int(Path("current").readlink().name)


def test_the_script_takes_a_chain_through_its_life(daily):
    log(2, rows_of_day(2).assign(click=0))
    assert daily(2) == 2 and served() == 1 and "was stopped" in Path("report.html").read_text()
    log(4)  # day 3 never comes
    assert daily(4) == 0 and served() == 4
    log(2)  # mended
    assert daily(2) == 0 and served() == 2
    assert daily(4) == 0 and daily(2) == 0 and served() == 2
    log(5, rows_of_day(5).assign(click=1))
    assert daily(5, "--accept") == 0 and served() == 5
    os.system("ln -sfn bundles/2 next && mv -T next current")
    assert daily(5) == 0 and served() == 2
    for folder in ("runs/1", "runs/4", "runs/5", "bundles/1", "bundles/4", "logs/2", "deltas"):
        shutil.rmtree(folder)
    log(5)
    assert daily(2) == 0 and daily(5) == 0 and served() == 5
    later = write(Path("later.parquet"), rows_of_day(9))
    assert api.evaluate("current", later)["calibration"] == pytest.approx(1, abs=0.15)


def test_an_unfinished_update_starts_again_once_its_rows_are_mended(first, tmp_path):
    expected = update(first, rows_of_day(3), tmp_path / "clean")
    update(first, rows_of_day(2), tmp_path)
    with pytest.raises(JobError, match="To do the day again") as refusal:
        update(first, rows_of_day(3), tmp_path)
    assert "warm_start" not in str(refusal.value)
    (tmp_path / "run/result.json").unlink()
    assert update(first, rows_of_day(3), tmp_path)["valid"] == expected["valid"]


def test_a_run_of_another_parent_is_refused_by_name(first, tmp_path):
    update(first, rows_of_day(2), tmp_path / "2")
    update(tmp_path / "2/run", rows_of_day(3), tmp_path / "3")
    data, third = tmp_path / "3/rows.parquet", tmp_path / "3/run"
    with pytest.raises(JobError, match=f"holds an update of {tmp_path}/2/run, not of {first}"):
        api.update(first, data, third)
    shutil.rmtree(tmp_path / "2")
    update(first, rows_of_day(4), tmp_path / "2")
    with pytest.raises(JobError, match="holds an update of another model that was in"):
        api.update(tmp_path / "2/run", data, third)


@pytest.fixture(scope="module")
def chain(tmp_path_factory):
    folder = tmp_path_factory.mktemp("short")
    keys = "features.user.min_count=4", "train.epochs=1", "checkpoint.every_steps=10"
    update(first_run(folder, *keys, rows=rows_of_day(1, 500)), rows_of_day(2, 500), folder / "2")
    write(folder / "logs/3/rows.parquet", rows_of_day(3, 500))
    return folder


@pytest.mark.parametrize(
    "pattern",
    [
        "runs/1/checkpoints/*/manifest.json",
        "2/run/checkpoints/*/manifest.json",
        "2/run/counts/*.parquet",
        "2/run/counts/counts.json",
        "2/run/held_out/*",
        "2/run/updates.json",
        "2/run/profile.json",
        "2/run/result.json",
    ],
)
def test_a_cut_file_is_named_and_nothing_is_written(chain, tmp_path, command, pattern):
    folder = shutil.copytree(chain, tmp_path / "copy")
    cut = max(folder.glob(pattern))
    cut.write_bytes(cut.read_bytes()[:-40])
    run = folder.joinpath(*Path(pattern).parts[:2])
    status, said = command("update", run, folder / "logs/3", tmp_path / "new")
    assert status == 2 and cut.name in said and not (tmp_path / "new").exists()


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (("2/run", "logs/3", "logs/3"), "would be read as rows"),
        (("2/run", "logs/3", "logs/3/run"), "would be read as rows"),
        (("2/run", "logs/3", "runs/1"), "holds a run that is no update"),
        (("runs/3", "logs/3", "2/run"), "has no checkpoint"),
    ],
)
def test_arguments_in_the_wrong_place_write_nothing(chain, command, arguments, cause):
    before = files_in(chain)
    status, said = command("update", *(chain / name for name in arguments))
    assert status == 2 and cause in said and files_in(chain) == before
