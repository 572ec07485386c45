"""Pipelines that run unchanged under Hail Batch and batchyard, each with the files it must write.

    python pipelines.py MODULE PIPELINE

A pipeline gets the module, and a function that makes a batch on its `LocalBackend`. It writes
under out/.
"""

import importlib
import json
import os
import pickle
import subprocess
import sys
import warnings
from pathlib import Path

PIPELINES = {}


def writes(files):
    def register(pipeline):
        PIPELINES[pipeline.__name__] = (pipeline, files)
        return pipeline

    return register


def put(path, text):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    if not Path(path).exists():
        Path(path).write_text(text)
    return os.path.abspath(path)


def written(folder):
    out = Path(folder, "out")
    return {
        str(path.relative_to(out)): path.read_bytes().decode("latin-1")
        for path in out.rglob("*")
        if path.is_file()
    }


@writes({"all": "A 1\nB 2\nC 3\n", "again/all": "A 1\nB 2\nC 3\n", "total": "6\n", "b": "b 2\n"})
def scatter_and_gather(hb, new_batch):
    b = new_batch(name="scatter", attributes={"owner": "tests"}, default_cpu=1)
    inputs = [b.read_input(put(f"in/{s}.txt", f"{s} {n}\n")) for n, s in enumerate("abc", 1)]
    parts = []
    for file in inputs:
        j = b.new_bash_job("upper")
        j.command(f"tr a-z A-Z < {file} > {j.ofile}")
        parts.append(j.ofile)
    gather = b.new_job("gather")
    gather.command("cat " + " ".join(parts) + " > " + gather["all"])
    total = b.new_python_job()
    result = total.call(lambda p: sum(int(line[2:]) for line in open(p)), gather.all)  # noqa: SIM115
    b.write_output(gather.all, "out/all")
    b.write_output(gather.all, "out/again/all")
    b.write_output(result.as_str(), "out/total")
    b.write_output(inputs[1], os.path.abspath("out/b"))
    b.run()


@writes(
    {
        "seen": "x.bed\nbed\nbim\nbim\n",
        "in.bed": "bed\n",
        "in.index": "bim\n",
        "made.data": "1\n",
        "made.index": "2\n",
        "made.log": "3\n",
        "used": "1\n2\n3\ng.dat\nnamed.txt\n",
    }
)
def groups(hb, new_batch):
    b = new_batch()
    given = b.read_input_group(bed=put("one/x.bed", "bed\n"), index=put("two/y.bim", "bim\n"))
    look = b.new_job()
    look.command(f"basename {given.bed} > {look.o}; cat {given}.bed {given}.index >> {look.o}")
    look.command(f"cat $(dirname {given['bed']})/y.bim >> {look.o}")
    make = b.new_job()
    make.declare_resource_group(
        g={"data": "{root}.dat", "index": "{root}.dat.i", "log": "{root}_l"}
    )
    make.named.add_extension(".txt")
    make.command(f"echo 1 > {make.g}.dat; echo 2 > {make.g.index}; echo 3 > {make.g + '_l'}")
    make.command(f"touch {make.named}")
    use = b.new_job()
    use.command(f"(cat {make.g.data} {make.g.data}.i {make.g}_l; basename {make.g.data}) > {use.o}")
    use.command(f"basename {make.named} >> {use.o}")
    assert make.named.source() is make and given.source() is None
    b.write_output(look.o, "out/seen")
    b.write_output(given, "out/in")
    b.write_output(make.g, "out/made")
    b.write_output(use.o, "out/used")
    b.run()


@writes(
    {
        "tree/sub/f": "f\n",
        "quiet/g": "g\n",
        "listing": "f\ng\nsub/f\ninside\n",
        "moved": "moved\n",
        "unzipped": "zipped\n",
    }
)
def directories_and_rough_handling(hb, new_batch):
    b = new_batch()
    put("folder/file", "inside\n")
    make = b.new_job()
    make.command(f"mkdir -p {make.tree}/sub; echo f > {make.tree}/sub/f")
    make.command(f'd={make.quiet}; mkdir "$d"; echo g > "$d/g"; : {make.never_written}')
    make.command(f"echo moved > {make.a}; echo zipped | gzip > {make.z.add_extension('.gz')}")
    read = b.new_job()
    read.command(f'd={make.quiet}; cat {make.tree}/sub/f "$d/g" > {read.o}')
    read.command(f"(cd {make.tree} && find * -type f) >> {read.o}")
    read.command(f"cat {b.read_input('folder')}/file >> {read.o}")
    move = b.new_job()
    move.command(f"mv {make.a} {move.o}")
    unzip = b.new_job()
    unzip.command(f'z={make.z}; gunzip "$z"; cat "${{z%.gz}}" > {unzip.o}')
    b.write_output(make.tree, "out/tree")
    b.write_output(make.quiet, "out/quiet")
    b.write_output(read.o, "out/listing")
    b.write_output(move.o, "out/moved")
    b.write_output(unzip.o, "out/unzipped")
    b.run()


@writes({"it's done": "text\nit's a $file.txt\ntext\ntext\ntext\n"})
def quotes(hb, new_batch):
    b = new_batch()
    awkward, plain = (
        b.read_input(put("it's a $file.txt", "text\n")),
        b.read_input(put("p", "text\n")),
    )
    j = b.new_job("a job's name")
    j.command(f'cat {awkward} > {j.o}; basename {awkward} >> "{j.o}"')
    j.command(f'echo "$(cat "{plain}")" >> {j.o}  # it\'s {plain}')
    j.command(f"sh -c 'cat \"{plain}\"' >> {j.o}")
    j.command(f"sh >> {j.o} <<'END'\nword=cat\n$word \"{plain}\"\nEND")
    b.write_output(j.o, "out/it's done")
    b.run()


async def doubled(number):
    return 2 * number


def described(group, nested, *, out):
    Path(out).write_text("from python\n")
    return {"group": {key: Path(path).read_text() for key, path in group.items()}, "rest": nested}


def appended(items):
    items.append(0)
    return len(items)


@writes(
    {
        "str": "é\n".encode().decode("latin-1"),
        "repr": "'é'\n".encode().decode("latin-1"),
        "json": '{"group": {"a": "a\\n"}, "rest": [[3, {"k": 6}], 1]}\n',
        "both": "from python\n6\nresult2-str.txt\n",
        "facts": "[2, 2, 'yes', True]\n",
        "loaded": "3",
    }
)
def python_jobs(hb, new_batch):
    b = new_batch()
    first = b.new_python_job("first")
    three = first.call(lambda a, b: a + b, 1, b=2)
    six = first.call(doubled, three)
    letter = first.call(lambda: "é")
    second = b.new_python_job("second")
    group = b.read_input_group(a=put("a", "a\n"))
    table = second.call(described, group, [(three, {"k": six}), 1], out=second.ofile)
    third = b.new_python_job()
    third.env("SET", "yes")
    shared = [1]
    facts = [third.call(appended, shared), third.call(appended, shared)]
    facts.append(third.call(lambda: os.environ["SET"]))
    facts.append(third.call(lambda path: type(path) is str, second.ofile))
    shell = b.new_job()
    shell.command(f"(cat {second.ofile} {six.as_str()}; basename {six.as_str()}) > {shell.o}")
    b.write_output(letter.as_str(), "out/str")
    b.write_output(letter.as_repr(), "out/repr")
    b.write_output(table.as_json(), "out/json")
    b.write_output(third.call(lambda x: x, facts).as_repr(), "out/facts")
    b.write_output(shell.o, "out/both")
    b.write_output(three, "three.pickle")
    b.run()
    put("out/loaded", str(pickle.loads(Path("three.pickle").read_bytes())))


@writes({"first": "1\n", "second": "1\n2\n", "apart": "apart\n", "always": "absent\n", "code": "3"})
def order_and_failure(hb, new_batch):
    b = new_batch()
    second, first = b.new_job("step-2"), b.new_job("step-1")
    first.command(f"echo 1 > {first.o}")
    b.write_output(first.o, "out/first")
    second.command(f"(cat '{os.path.abspath('out/first')}'; echo 2) > {second.o}")
    second.depends_on(*b.select_jobs("step-1"))
    broken, skipped, always, apart = (b.new_job(name) for name in ("a-step-1", "b", "c", "d"))
    broken.command(f": {broken.o}; exit 3")
    skipped.depends_on(broken).command(f"echo never > {skipped.o}")
    always.always_run().command(f"[ -e {broken.o} ] || echo absent > {always.o}")
    apart.command(f"echo apart > {apart.o}")
    for job, name in ((second, "second"), (skipped, "never"), (always, "always"), (apart, "apart")):
        b.write_output(job.o, f"out/{name}")
    try:
        b.run()
    except subprocess.CalledProcessError as error:
        put("out/code", str(error.returncode))


@writes({"set": "value sh\n", "default": "bash\n"})
def setters(hb, new_batch):
    b = new_batch(default_memory="standard", default_storage="1G", default_shell="/bin/bash")
    j = b.new_job("set", {"a": "b"}, shell="/bin/sh")
    assert j.cpu("250m").memory("300Mi").storage(1000).spot(False).n_max_attempts(3) is j
    assert j.env("NAME", "value") is None
    j.command(f'[ -d "$BATCH_TMPDIR" ] && echo $NAME $unset ${{BASH_VERSION:+ba}}sh > {j.o}')
    k = b.new_job().cpu(4096).memory("1Pi")
    k.command(f"false | true; [[ a ]] && echo bash > {k.o}").command("  ")
    b.new_job("empty")
    b.new_python_job("empty")
    b.write_output(j.o, "out/set")
    b.write_output(k.o, "out/default")
    b.run(verbose=True, delete_scratch_on_exit=False)


@writes({"one": "1\n", "two": "1\n2\n", "ledger": "ran\n"})
def second_run(hb, new_batch):
    dry = new_batch(name="dry")
    j = dry.new_job()
    j.command(f"echo no > {j.o}")
    dry.write_output(j.o, "out/dry")
    dry.run(dry_run=True)
    b = new_batch()
    j = b.new_job()
    j.command(f"echo ran >> '{put('out/ledger', '')}'; echo 1 > {j.o}")
    b.write_output(j.o, "out/one")
    b.run()
    k = b.new_job().depends_on(j)
    k.command(f"(cat {b.read_input('out/one')}; echo 2) > {k.o}")
    b.write_output(k.o, "out/two")
    b.run()


@writes({"all": "0\n1\n2\n3\n4\n", "jobs": "0-0 0-1 0-2 1-0 1-1 2-0"})
def concatenation(hb, new_batch):
    b = new_batch()
    files = [b.read_input(put(f"{n}/part", f"{n}\n")) for n in range(5)]
    b.write_output(hb.concatenate(b, files, branching_factor=2), "out/all")
    put("out/jobs", " ".join(j.name[12:] for j in b.select_jobs("concatenate-")))
    b.run()


@writes({"fam": "".join(f"f{n}\tp{n}\t0\t0\t1\t-9\n" for n in range(3)), "bed": "l\x1b\x01\x0b"})
def plink(hb, new_batch):
    b = new_batch()
    groups = []
    for n, genotype in enumerate(["A A", "A C", "C C"]):
        j = b.new_job()
        j.declare_resource_group(o={key: "{root}." + key for key in ("bed", "bim", "fam")})
        j.command(f"echo f{n} p{n} 0 0 1 -9 {genotype} > {j.t}.ped; echo 1 s 0 5 > {j.t}.map")
        j.command(f"plink --file {j.t} --make-bed --out {j.o}")
        groups.append(j.o)
    merged = hb.plink_merge(b, groups, branching_factor=2)
    # Hail returns a plain file here, whose path is the root all the same.
    keep = b.new_job()
    keep.command(f"cp {merged}.fam {keep.fam}; cp {merged}.bed {keep.bed}")
    b.write_output(keep.fam, "out/fam")
    b.write_output(keep.bed, "out/bed")
    b.run()


def cycle(b):
    one, two = b.new_job(), b.new_job()
    one.depends_on(two.depends_on(one))
    b.run()


def of_another_batch(hb, b):
    other = hb.Batch(backend=hb.LocalBackend())
    b.new_job().command(f"cat {other.read_input(put('a', ''))}")


MISTAKES = {
    "unmentioned in a command": lambda hb, b: b.new_job().command(f"cat {b.new_job().o}"),
    "unmentioned in a call": lambda hb, b: b.new_python_job().call(print, b.new_job().o),
    "unmentioned output": lambda hb, b: b.write_output(b.new_job().o, "out/x"),
    "text as output": lambda hb, b: b.write_output("x", "out/x"),
    "job in a command": lambda hb, b: b.new_job().command(f"cat {b.new_job()}"),
    "batch in a command": lambda hb, b: b.new_job().command(f"cat {b}"),
    "result in a command": lambda hb, b: b.new_job().command(f"{b.new_python_job().call(int)}"),
    "another batch": of_another_batch,
    "two extensions": lambda hb, b: b.new_job().o.add_extension(".a").add_extension(".b"),
    "no such member": lambda hb, b: b.read_input_group(a=put("a", "")).b,
    "group of text": lambda hb, b: b.new_job().declare_resource_group(a="x"),
    "wrong arguments": lambda hb, b: b.new_python_job().call(appended),
    "no function": lambda hb, b: b.new_python_job().call(3),
    "job as argument": lambda hb, b: b.new_python_job().call(print, b.new_job()),
    "nothing to concatenate": lambda hb, b: hb.concatenate(b, []),
    "text to concatenate": lambda hb, b: hb.concatenate(b, ["a"]),
    "nothing to merge": lambda hb, b: hb.plink_merge(b, []),
    "file to merge": lambda hb, b: hb.plink_merge(b, [b.read_input(put("a", ""))]),
    "cycle": lambda hb, b: cycle(b),
}


@writes({"refused": json.dumps(list(MISTAKES))})
def mistakes(hb, new_batch):
    refused = []
    for name, mistake in MISTAKES.items():
        try:
            mistake(hb, new_batch())
        except hb.BatchException:
            refused.append(name)
    put("out/refused", json.dumps(refused))


def main(module, name):
    hb = importlib.import_module(module)
    with hb.LocalBackend() as backend, warnings.catch_warnings():
        warnings.simplefilter("ignore")
        PIPELINES[name][0](hb, lambda **options: hb.Batch(backend=backend, **options))


if __name__ == "__main__":
    main(*sys.argv[1:])
