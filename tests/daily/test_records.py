import json
from pathlib import Path

import pytest

from ctrdist.errors import Damaged
from ctrdist.stored.chain import Observation, RunRecord, Topic, read_chain, write_chain


@pytest.mark.parametrize("version", ["v3", "v4"])
def test_a_stored_chain_is_written_back_with_its_own_keys_and_values(tmp_path, version):
    run = Path(__file__).parents[1] / "stored" / version / "run"
    write_chain(str(tmp_path), read_chain(str(run)))
    old, new = (json.loads((folder / "updates.json").read_text()) for folder in (run, tmp_path))
    assert new["runs"] == old["runs"]


def test_a_field_with_a_slash_in_its_name_keeps_its_observations(tmp_path):
    observations = {
        Topic("missing", "km/h"): Observation(0.5, 10),
        Topic("rows"): Observation(2, 7),
    }
    record = RunRecord(run="a", files=[], observations=observations)
    write_chain(str(tmp_path), [record.without("baseline"), record.without("observations")])
    assert [record.observations for record in read_chain(str(tmp_path))] == [observations, {}]


def test_a_record_that_lacks_a_key_is_damaged(tmp_path):
    (tmp_path / "updates.json").write_text('{"version": 2, "runs": [{"run": "a"}]}')
    with pytest.raises(Damaged, match=r"updates\.json is damaged: its runs\.0\.files is missing"):
        read_chain(str(tmp_path))
