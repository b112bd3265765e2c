"""Each script, from its command line to a score, at tiny settings."""

import json
import math

import pytest
from launching import MAPF, SCRIPTS, WORLD, assert_same_run, call, rows

pytestmark = pytest.mark.smoke


@pytest.mark.parametrize("script", SCRIPTS, ids=lambda script: script.stem)
def test_a_script_trains_resumes_exactly_and_evaluates(script, tmp_path, capsys):
    alone = {MAPF: ["--num-workers", 0], WORLD: ["--num-workers", 1]}.get(script, [])
    unbroken, resumed = tmp_path / "unbroken", tmp_path / "resumed"
    assert call(script, "--preset", "smoke", *alone, "--run-dir", unbroken) == 0
    assert call(script, "--preset", "smoke", *alone, "--run-dir", resumed, "--max-minutes", 0) == 0
    assert len(rows(resumed)) == 1
    assert call(script, *alone, "--run-dir", resumed, "--resume") == 0
    assert_same_run(unbroken, resumed)
    assert call(script, "eval", "--checkpoint", resumed, "--episodes", 2, *alone * (script == WORLD)) == 0
    result = json.loads(capsys.readouterr().out)
    assert result["episodes"] == 2 and math.isfinite(result["score"])
