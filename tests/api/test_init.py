import pandas as pd
import pytest

import ctrdist
from ctrdist.config.load import load_job


def test_init_names_its_flag_for_an_encoding_and_prints_what_it_leaves_out(tmp_path, command):
    lines = ["label,cité,same,amount", *(f"{i % 2},é{i % 3},x,{i * i}" for i in range(60))]
    (data := tmp_path / "rows.csv").write_bytes("\n".join(lines).encode("windows-1252"))
    status, said = command("init", data, "-o", job := tmp_path / "job.yaml")
    assert status == 2 and "--encoding" in said
    status, said = command("init", data, "-o", job, "--encoding", "windows-1252")
    assert status == 0 and "'same' is left out" in said and "Unsure: Unsure" not in said
    assert load_job(job).data.encoding == "windows-1252" and "cité" in load_job(job).features


def test_a_float_among_decimal_commas_is_that_float_in_any_frame():
    rows = pd.DataFrame({"label": [0, 1] * 20, "shop": ["a", "b", "c", "d"] * 10})
    rows["price"] = [f"{i}.348,50" for i in range(1, 41)]
    model = ctrdist.fit(rows, label="label", features={"price": {"scale": "log"}})
    mixed = rows[:2].assign(price=pd.Series([1.348, "2,5"], dtype=object))
    plain = rows[:2].assign(price=[1.348, 2.5])
    assert model.predict(mixed) == pytest.approx(model.predict(plain), abs=1e-7)
    assert model.evaluate(mixed) == model.evaluate(plain)
