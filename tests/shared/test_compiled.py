"""numba's cache never outlives an edit of a kernel that another one calls."""

from envs import compiled


def test_an_edit_of_a_simulators_kernel_gives_its_planner_a_new_cache(tmp_path, monkeypatch):
    simulator, planner = tmp_path / "envs" / "game", tmp_path / "planner"
    simulator.mkdir(parents=True)
    planner.mkdir()
    monkeypatch.setattr(compiled, "__file__", str(tmp_path / "envs" / "compiled.py"))
    (planner / "search.py").write_text("from envs.compiled import kernel\nfrom envs.game.rules import step\n")
    versions = set()
    for body in ("step = 1", "step = 2", "step = 1"):
        (simulator / "rules.py").write_text(f"from envs.compiled import kernel\n{body}\n")
        versions.add(compiled._version.__wrapped__(planner))
    assert len(versions) == 2
