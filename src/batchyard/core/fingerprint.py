"""What a job's result depends on, as named parts, and how two such descriptions differ."""

from collections.abc import Callable, Mapping
from functools import lru_cache
from hashlib import sha256

from msgspec import json

from .call import Need
from .options import OPTIONS, Options
from .spec import STATE_FOLDER, JobSpec, ResultOf, Variable, files_of

Fingerprint = dict[str, str]
"""A digest for each part. A part's name is as a message would say it."""

ABSENT = "absent"
FIELD = "\t"
"""In a part's name, the separator between a value and the path to one of its fields."""


def digest(value: object) -> str:
    """A digest of plain data."""
    return sha256(json.encode(value)).hexdigest()[:32]


_HAIL_OUTPUT = "hb_out"
"""Marks a job of the Hail layer, whose `stage_in` must not count: 0.1.0 ran it without that."""
script_digest = lru_cache(maxsize=256)(digest)


@lru_cache(maxsize=256)
def option_parts(options: Options) -> Fingerprint:
    # Defaults are left out, so that an option added by a later version reruns nothing.
    defaults = Options()
    return {
        f"option {name}": digest(getattr(options, name))
        for name, option in OPTIONS.items()
        if option.fingerprinted and getattr(options, name) != getattr(defaults, name)
    }


def shown(path: str) -> str:
    """A path as the user knows it: a `Temp` by its name, wherever it is kept."""
    if path.startswith(STATE_FOLDER):
        parts = path.split("/", 6)
        if len(parts) == 7 and parts[3] == "temp":
            return parts[6]
    return path


def _layout(variables: tuple[Variable, ...]) -> str:
    layout: list[object] = []
    for variable in variables:
        files = [(shown(f.path), f.suffixes, f.directory, f.optional) for f in variable.items]
        layout.append((variable.name, variable.shape, variable.keys, files))
    return digest(layout)


def input_part(path: str) -> str:
    return f'input "{shown(path)}"'


def input_parts(spec: JobSpec, content: Callable[[str], str]) -> Fingerprint:
    parts: Fingerprint = {}
    for _, _, path in files_of(spec.inputs):
        name = input_part(path)
        # Temps may share a name, and then count together, in their order.
        parts[name] = digest((parts[name], content(path))) if name in parts else content(path)
    return parts


def fingerprint(
    spec: JobSpec,
    content: Callable[[str], str],
    result: Callable[[Need | ResultOf], str],
    code_in: Callable[[int], int | None],
) -> Fingerprint:
    """Describe `spec`, given the digest of each input's `content` and of each job's `result`.

    `code_in` says which of a `Need`'s digests of code applies to a job's result, if any.
    """
    if call := spec.call:
        parts = {"function": call.function.digest, "arguments": call.digest}
        for index, need in enumerate(call.needs, 1):
            parts[f"result {index}"] = result(need)
            if need.behind and (kind := code_in(need.job)) is not None and need.behind[kind]:
                parts[f"the code behind result {index}"] = need.behind[kind]
        if call.extra:
            parts |= call.extra
    else:
        parts = {"script": script_digest(spec.script)}
    for param in spec.params:
        items = [[result(i)] if type(i) is ResultOf else i for i in param.items]
        parts[f'param "{param.name}"'] = digest((param.shape, param.keys, items))
    if spec.inputs:
        parts |= input_parts(spec, content)
        parts["list of inputs"] = _layout(spec.inputs)
    if spec.outputs:
        parts["list of outputs"] = _layout(spec.outputs)
    if spec.options.given:
        for path in spec.options.files:
            parts[f'file "{path}"'] = content(path)
        parts.update(option_parts(spec.options))
        if spec.options.stage_in and spec.outputs and spec.outputs[0].name == _HAIL_OUTPUT:
            del parts["option stage_in"]
    return parts


def but_for_inputs(encoded: bytes) -> str:
    """A digest of a fingerprint, without what its inputs hold."""
    parts = json.decode(encoded).items()
    return digest(sorted(part for part in parts if not part[0].startswith('input "')))


def inputs_in(parts: Fingerprint) -> list[str]:
    """The inputs that were there, as `shown` spells them."""
    there = (name for name, content in parts.items() if content != ABSENT)
    return [name[len('input "') : -1] for name in there if name.startswith('input "')]


def _change(name: str, old: object, new: object) -> str:
    # A tracked package's part is its version, where the others have a digest.
    return f"{name} changed" + f" from {old} to {new}" * name.startswith('package "')


def _is_inside(field: str, name: str) -> bool:
    return field.startswith((name + ".", name + "[") if FIELD in name else name + FIELD)


def differences(old: Mapping[str, object], new: Mapping[str, object]) -> list[str]:
    """
    >>> differences({"script": "1", "option env": "2"}, {"script": "3"})
    ['script changed', 'option env was removed']
    >>> differences({"a": 1, "a\\t.x": 1, "a\\t.y": 1}, {"a": 2, "a\\t.x": 1, "a\\t.y": 2})
    ['a.y changed']
    """
    changed = [name for name, part in new.items() if old.get(name) != part]
    fields = [name for name in changed if FIELD in name and name in old]
    found = [
        _change(name, old[name], new[name]) if name in old else f"{name} is new"
        for name in changed
        if name in old or FIELD not in name
        if not any(_is_inside(field, name) for field in fields)
    ]
    found += [f"{name} was removed" for name in old if name not in new and FIELD not in name]
    return [change.replace(FIELD, "") for change in found]
