"""A path stays whole wherever a command puts it. Real shells are the judges."""

import os
import subprocess

import pytest

from batchyard.hail.quoting import HOLE, filled

PATH = '/a b/it\'s "so" $HOME `id` * \\n'

# In each script and in what it prints, @ stands for the path.
CASES = {
    "p @ @.bai x=@": "[@][@.bai][x=@]",
    'p "@" "a @ b" "it\'s @"': "[@][a @ b][it's @]",
    "p '@' 'a \"@\" $b'": '[@][a "@" $b]',
    'p \\\' @ \\" @ "\\"@"': '[\'][@]["][@]["@]',
    "# it's a comment with @\np @ # and \"another\np @": "[@][@]",
    "p a#'b @' $#": "[a#b @][0]",
    'p "$(p @ "@" \'@\') @"': "[[@][@][@] @]",
    'p "`p @`" @': "[[@]][@]",
    'p "${none:-@}" ${none:-@} "${none:-"@"}" ${#none} @': "[@][@][@][0][@]",
    'p "$(case a in a) p @ ;; esac) @"': "[[@] @]",
    'p "$(echo case) @" "$( (p @) ) @"': "[case @][[@] @]",
    "p $((1<<2)) $(( (1<<2) * 2 ))\np '@'": "[4][8][@]",
    'cat <<END\nit\'s "@" $(p @)\nEND\np @': 'it\'s "@" [@]\n[@]',
    "cat <<'END'\n$a `b` \\ \\$ '@'\\\nEND\np @": "$a `b` \\ \\$ '@'\\\n[@]",
    'cat <<-"THE END"; p @\n\t$a @\n\tTHE END\np @': "$a @\n[@][@]",
    "cat <<'A'; cat <<\\B\nit's $a\nA\n$b @\nB\np @": "it's $a\n$b @\n[@]",
    "p \\\n@": "[@]",
    'f=@; p "$f"': "[@]",
}
OF_BASH = {
    "p $'a\\'b\\t@\\t'": "[a'b\t@\t]",
    "cat <<< @\np '@'": "@\n[@]",
    "files=(@ '@'); p \"${files[1]}\"; cat <(p @)": "[@][@]",
    "((n = 1 << 2)); [[ @ == /a* ]] &&\np $n '@'": "[4][@]",
}


@pytest.mark.parametrize(
    ("shell", "script"), [*(("sh", s) for s in CASES), *(("bash", s) for s in CASES | OF_BASH)]
)
def test_a_path_stays_whole(shell, script):
    text = filled(script.replace("@", HOLE), ["${path}"] * script.count("@"))
    printed = subprocess.check_output(
        [shell, "-c", 'p() { printf "[%s]" "$@"; }\n' + text],
        env={"path": PATH, "PATH": os.environ["PATH"]},
        text=True,
    )
    assert printed == (CASES | OF_BASH)[script].replace("@", PATH)


@pytest.mark.parametrize("script", ["'@", '"$(@', "cat <<'A'\n@", "cat <<A @", "@\\", "`${@"])
def test_an_unfinished_script_is_left_for_the_shell_to_refuse(script):
    assert "${path}" in filled(script.replace("@", HOLE), ["${path}"])
