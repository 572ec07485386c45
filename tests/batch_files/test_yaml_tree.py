"""YAML is read as text with lines, within limits."""

import pytest

from batchyard.core.errors import InvalidInput
from batchyard.readers.nodes import Faults
from batchyard.readers.yaml_tree import MOST_BYTES, read_yaml


def plain(node):
    if isinstance(node.value, dict):
        return {key: plain(item) for key, item in node.value.items()}
    return list(map(plain, node.value)) if isinstance(node.value, list) else node.value


@pytest.fixture
def read(tmp_path):
    def read(contents):
        path = tmp_path / "b.yaml"
        path.write_bytes(contents.encode() if isinstance(contents, str) else contents)
        faults = Faults("b.yaml")
        tree = read_yaml(str(path), faults)
        if faults:
            raise InvalidInput(*faults.take())
        return tree

    return read


def test_scalars_stay_as_typed(read):
    typed = ["007", "1_000", "1e3", "1.10", "no", "2024-01-05", "01:30:00", "0x1F", "null", "~"]
    assert plain(read(f"[{', '.join(typed)}]")) == typed


def test_no_value_differs_from_empty_text(read):
    assert plain(read("a:\nb: ''\n")) == {"a": None, "b": ""}


def test_a_value_has_the_line_of_its_key(read):
    tree = read("# note\na:\n  - x\n  - y\n").value["a"]
    assert (tree.line, [item.line for item in tree.value]) == (2, [3, 4])


def test_scripts_from_windows_have_plain_line_ends(read):
    text = "run: |\r\n  echo é\r\n  true\r\nfolded: >\r\n  a\r\n  b\r\n"
    for encoding in ("utf-8-sig", "utf-16", "cp1252"):
        assert plain(read(text.encode(encoding))) == {"run": "echo é\ntrue\n", "folded": "a b\n"}


def test_merged_keys_yield_to_own_ones(read):
    tree = read("a: &a {x: 1, y: 2}\nb: &b {y: 3, z: 4}\nc: {x: 0, <<: [*a, *b]}\n")
    assert plain(tree)["c"] == {"x": "0", "y": "2", "z": "4"}


def test_json_is_read_too(read):
    assert plain(read('{\n\t"a": ["\\ud83d\\ude00", 1.10]\n}')) == {"a": ["😀", "1.10"]}


BOMB = "a0: &a0 [x, x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(30))
TOWER = "a0: &a0 [x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}]\n" for n in range(60))
REFUSED = {
    "a: 1\nb: 2\na: 3\n": 'line 3: "a" is repeated from line 1',
    "a:\n\tb: 1\n": "indent with plain spaces",
    "a: {b: out/{sample}.bam}\n": "put quotes around a value that holds {braces}",
    'a: 1\nrun: "$x" > y\n': "put the script on lines of its own",
    "a: 1\nb: 'open\nc: 2\n": "line 2: not valid YAML",
    "a:\xa01\nb: 2\n": "line 1 has a no-break space",
    "a: *.txt\n": "put quotes around a value that starts with *",
    "a: &a [*a]\n": "refers to no anchor",
    "a: ! grep x\n": "reads as a YAML tag",
    "a: !!python/name:os.getcwd x\n": "reads as a YAML tag",
    "a: 1\n---\nb: 2\n": "line 2: a second document",
    "#" * 200 + "a: 1\nb: \x1b[0m\n": "line 2: it holds a control character",
    "[" * 100: "deeper than the limit of 40",
    TOWER: "line 40: nested deeper",
    BOMB: "limit of 1,000,000 values",
    "#" * (MOST_BYTES + 1): "larger than the limit of 4 MiB",
}


@pytest.mark.parametrize("contents", REFUSED, ids=REFUSED.values())
def test_bad_yaml_is_refused_with_its_line_and_cause(read, contents):
    with pytest.raises(InvalidInput) as refusal:
        read(contents)
    assert REFUSED[contents] in str(refusal.value)
