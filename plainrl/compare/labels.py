"""What sets runs apart, in a few plain words: their script, and the flags in which they differ."""

import hashlib
import json
from collections.abc import Iterable, Sequence
from typing import Any

from common.errors import flag
from common.messages import say
from common.provenance import CodeRecord
from plainrl.compare.runs import METHODS, Method, RunRecord

Traits = dict[str, str]  # "method", "script" and each flag's name -> the words that a label has for it

_MOST_FLAGS = 3  # beyond these, a label has only the flags that it needs


def describe(runs: Sequence[RunRecord]) -> dict[RunRecord, Traits]:
    """Two runs have equal traits if their code and flags are the same."""
    traits = {}
    for run in runs:
        flags = {name: _flag_words(name, value) for name, value in run.settings.items()}
        traits[run] = flags | {"method": run.method, "script": _script_words(run, runs)}
    return traits


def differing(traits: Sequence[Traits]) -> list[str]:
    """The traits that are not the same for all. One that only some have counts."""
    names = dict.fromkeys(name for each in traits for name in each)
    return [name for name in names if len({each.get(name) for each in traits}) > 1]


def spelled(names: Iterable[str]) -> str:
    return ", ".join(name if name in ("method", "script") else flag(name) for name in names)


def label_flags(rivals: Sequence[Sequence[Traits]]) -> list[str]:
    """The flags for labels to show, so that the runs within each set of `rivals` can be told apart."""
    names = list(dict.fromkeys(name for traits in rivals for name in differing(traits)))
    flags = [name for name in names if name not in ("method", "script")]
    if len(flags) <= _MOST_FLAGS:
        return flags

    def count_labels(shown: list[str]) -> int:
        return sum(len({tuple(map(each.get, ["script", *shown])) for each in traits}) for traits in rivals)

    needed: list[str] = []
    for name in sorted(flags, key=lambda name: not name.startswith(("preset", "load_"))):  # which explain most
        if count_labels([*needed, name]) > count_labels(needed):
            needed.append(name)
    if len(needed) < len(flags):
        say(f"note: the groups also differ in {spelled(name for name in flags if name not in needed)}")
    return needed


def _flag_words(name: str, value: Any) -> str:
    if isinstance(value, bool):
        return flag(name if value else f"no_{name}")
    items = value if isinstance(value, list) else [value]
    # From Python, 1 can stand where the command line gives 1.0.
    words = [str(item).removesuffix(".0") if isinstance(item, float) else str(item) for item in items]
    return " ".join([flag(name), *words])


def _script_words(run: RunRecord, runs: Sequence[RunRecord]) -> str:
    recorded = [other for other in runs if other.method == run.method and other.scripts]
    digests = [script["sha256"] for script in run.scripts] or _presumed_digests(run, recorded)
    if not digests:
        return f"{run.method} (script not recorded)" if recorded else run.method

    # Copies with the same content go by one name, which is the released script's if that is among them.
    released = METHODS.get(run.method, Method()).script
    scripts = [script for other in recorded for script in other.scripts]
    scripts.sort(key=lambda script: (script["name"] != released, script["name"]))
    names: dict[str, str] = {}
    for script in scripts:
        names.setdefault(script["sha256"], script["name"])

    words = []
    for digest in digests:
        is_ambiguous = list(names.values()).count(names[digest]) > 1
        words.append(f"{names[digest]} ({digest[:7]})" if is_ambiguous else names[digest])
    for index, script in enumerate(run.scripts):
        words[index] += _further_code(script, [other for other in recorded if other.panel == run.panel])
    return " then ".join(words)


def _further_code(script: CodeRecord, rivals: Sequence[RunRecord]) -> str:
    """Names the version of the extras and of the user's environment, if these runs have more than one."""
    words = ""
    for kind in ("extras", "environment"):
        versions = {_version(each[kind]) for other in rivals for each in other.scripts if kind in each}
        if len(versions) > 1 and kind in script:
            words += f" with {kind} {_version(script[kind])}"
    return words


def _version(digests: dict[str, str]) -> str:
    return hashlib.sha256(json.dumps(digests, sort_keys=True).encode()).hexdigest()[:7]


def _presumed_digests(run: RunRecord, recorded: Sequence[RunRecord]) -> list[str]:
    """A run that recorded no script counts as the released one's, if one version of that has the same set of flags."""
    released = METHODS.get(run.method, Method()).script
    alike = [other.scripts for other in recorded if other.settings.keys() == run.settings.keys()]
    digests = {scripts[0]["sha256"] for scripts in alike if [script["name"] for script in scripts] == [released]}
    if len(digests) != 1:
        return []
    say(f"note: {run.folder} recorded no script, and is taken for a run of {released}")
    return list(digests)
