"""Sheets as people save them give the clean file's rows, or a message with the row and cause."""

import csv
import datetime
import io
import zipfile

import openpyxl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from batchyard import InvalidInput, read_sheet
from batchyard.readers import sheets
from batchyard.readers.sheets import sheet, workbook
from batchyard.readers.text import warn

CLEAN = "sample_id,fastq,dose\n007,data/größe.fq,1.10\nno,data/b.fq,1e3\n"
ROWS = [
    {"sample_id": "007", "fastq": "data/größe.fq", "dose": "1.10"},
    {"sample_id": "no", "fastq": "data/b.fq", "dose": "1e3"},
]
BODY = CLEAN.partition("\n")[2]


@pytest.fixture
def read(tmp_path):
    warn.cache_clear()

    def read(contents, name="s.csv", **more):
        path = tmp_path / name
        path.write_bytes(contents.encode() if isinstance(contents, str) else contents)
        return read_sheet(path, **more)

    return read


def xlsx(*tabs, edit=lambda tab: None):
    book = openpyxl.Workbook()
    book.remove(book.active)
    for number, rows in enumerate(tabs, 1):
        tab = book.create_sheet(f"Tab{number}")
        for row in rows:
            tab.append(row)
        edit(tab)
    saved = io.BytesIO()
    book.save(saved)
    return saved.getvalue()


SAME = {
    "clean": CLEAN,
    "tabs": CLEAN.replace(",", "\t"),
    "semicolons": CLEAN.replace(",", ";"),
    "bars": CLEAN.replace(",", "|"),
    "declared separator": "sep=;\n" + CLEAN.replace(",", ";"),
    "byte-order mark and CRLF": b"\xef\xbb\xbf" + CLEAN.replace("\n", "\r\n").encode(),
    "CR": CLEAN.replace("\n", "\r"),
    "CR CR LF": CLEAN.replace("\n", "\r\r\n"),
    "UTF-16": CLEAN.replace(",", "\t").encode("utf-16"),
    "UTF-16 without a mark": CLEAN.encode("utf-16-be"),
    "Windows-1252": CLEAN.encode("cp1252"),
    "UTF-32": CLEAN.encode("utf-32"),
    "a final Ctrl-Z": CLEAN + "\x1a",
    "Markdown": "| sample_id | fastq | dose |\n|:--|---|--:|\n"
    + BODY.replace(",", " | ")
    .replace("007", "| 007")
    .replace("no ", "| no ")
    .replace("\n", " |\n"),
    "Markdown without outer bars": ("sample_id,fastq,dose\n--- , --- , ---\n" + BODY).replace(
        ",", "|"
    ),
    "an underlined header": "sample_id,fastq,dose\n-----,-----,----\n" + BODY,
    "comments below a marked header": "#sample_id,fastq,dose\n#a note\n#q2:types,a,b\n# more\n"
    + BODY,
    "a padded comment": CLEAN + "#to do,,\n",
    "sections": "[Header]\nRun,7\nDate,today\n\n[Data]\n" + CLEAN + "[Settings]\nA,1\nB,2\n",
    "padded sections": "[Header],,\nRun,7,\nBy,me,\n,,\n[Data],,\n" + CLEAN + "[Reads],,\n151,,\n",
    "empty rows": "\n,,\n" + CLEAN.replace("\n", "\n , ,\n\n"),
    "trailing empty columns": CLEAN.replace("\n", ",,\n"),
    "title": "My samples\n" + CLEAN,
    "padded title": "My samples,,\n,,\n" + CLEAN,
    "title with a comma": "Samples, March\n\n" + CLEAN,
    "title with commas over semicolons": "Lab 4, run 2, March\n" + CLEAN.replace(",", ";"),
    "metadata block": "Exported,2024-01-05\nBy,Ann\n\n" + CLEAN,
    "labels over groups of columns": "Sample,,Treatment\n" + CLEAN,
    "pasted with its fence": f"```csv\n{CLEAN}```\n",
    "comments": '# made by hand, "quickly, today\n' + CLEAN + "# c,data/c.fq,2\n",
    "header marked as a comment": "## version 2\n#" + CLEAN,
    "spaces around cells": CLEAN.replace(",", " , ").replace("\n", "\xa0\n"),
    "spaces around quotes": 'sample_id,fastq,dose\n"007" , "data/größe.fq" ,1.10\nno,data/b.fq,1e3',
    "header in other words": "Sample ID,FASTQ, Dose \n" + BODY,
    "header repeated": CLEAN.replace("no,", "sample_id,fastq,dose\nno,"),
    "index column": ",sample_id,fastq,dose\n0,007,data/größe.fq,1.10\n1,no,data/b.fq,1e3\n",
    "zeros kept by a formula": CLEAN.replace("007", '="007"'),
    "JSON Lines": '{"Sample ID": "007", "fastq": "data/größe.fq", "dose": 1.10}\n\n'
    '{"dose": 1e3, "sample_id": "no", "fastq": "data/b.fq"}\n',
    "JSON list": '[\n{"sample_id": "007", "fastq": "data/größe.fq", "dose": 1.10},\n'
    '{"sample_id": "no", "fastq": "data/b.fq", "dose": 1e3}\n]',
}


@pytest.mark.parametrize("form", SAME)
def test_a_variation_gives_the_clean_rows(read, form, capsys):
    assert read(SAME[form]) == ROWS
    assert bool(capsys.readouterr().err) == (form == "Windows-1252")


REFUSED = {
    "a,b\n1,2\n3,4,5\n": "row 3: it has 3 cells, but the header in row 1 has 2",
    "a,b\n1,2,3\n4,5,6\n": "row 2: it has 3 cells",
    "a\tb\n1\t2\n3 4\n5\t6\n": 'row 3: "3 4" is one cell',
    'a,b\n1,2\n3,"4\n5,6\n': "row 3: a quote is not closed",
    "a,b\n1,2\n#3,4\n": 'row 3: "#3" may be a value or a comment',
    "colour,note\nred,x\n#ff0000,\n": 'row 3: "#ff0000" may be a value or a comment',
    "sign,name\n+,plus\n#,hash\n": 'row 3: "#" may be a value or a comment',
    "[a]\nx,y\n1,2\n[b]\nx,y\n3,4\n": 'the sections "a", "b" each hold a table',
    "[Data]\nx,y\n1,2\n[Data]\nx,y\n3,4\n": 'row 4: a second section is called "Data"',
    "s,fq,n\na,a.fq,1\nb,b.fq,2\nTotal,,3\n": "row 4: it looks like totals",
    "s,n\na,1\nb,2\nc,4\nSum,7\n": "row 5: it looks like totals",
    "s,n\n,(mg)\na,1\n": "row 2: it looks like units",
    "": "it is empty",
    '{"a": 1}\n{"a": }\n': "row 2: not valid JSON",
    '{"a": 1}\n[1]\n': 'row 2: "[1]" is not an object',
    '{"a": ' + "[" * 100_000: "row 1: it is nested too deeply",
    b"\xd0\xcf\x11\xe0\xa1\xb1": "an old or password-protected Excel file",
    b"PK\x03\x04 cut short": "not a readable xlsx file",
    b"\x7fELF\x02\x01\x01" + bytes(range(256)): "save it as UTF-8",
}


@pytest.mark.parametrize("contents", REFUSED, ids=REFUSED.values())
def test_an_unclear_sheet_is_refused_with_the_row_and_cause(read, contents):
    with pytest.raises(InvalidInput) as refusal:
        read(contents)
    assert REFUSED[contents] in str(refusal.value)
    assert "s.csv" in str(refusal.value)


def test_separators_inside_cells_stay_there(read):
    assert read("s;dose\na;1,5\nb;2,5\n") == [{"s": "a", "dose": "1,5"}, {"s": "b", "dose": "2,5"}]
    assert read("s,tags\na,x;y;z\n") == [{"s": "a", "tags": "x;y;z"}]
    assert read("tags\nx;y\nz\nw\n") == [{"tags": "x;y"}, {"tags": "z"}, {"tags": "w"}]
    assert read("tags\nx;y\nz;w\n") == [{"tags": "x;y"}, {"tags": "z;w"}]
    assert read("tags\nx;y\nz;w\n", columns=["tags"]) == [{"tags": "x;y"}, {"tags": "z;w"}]


def test_a_sample_may_be_called_total(read):
    assert read("fraction,n\nnuclear,1\ncytosol,2\ntotal,1\n")[2] == {"fraction": "total", "n": "1"}


def test_a_quoted_hash_is_a_value(read):
    assert read('colour,n\n"#f00",1\n') == [{"colour": "#f00", "n": "1"}]


def test_cells_left_off_the_end_of_a_row_are_empty(read):
    assert read("s,r1,r2\na,x\n") == [{"s": "a", "r1": "x", "r2": ""}]


def test_mostly_empty_columns_do_not_hide_the_header(read):
    assert read("s,r1,r2\na,,\nb,,\n")[1] == {"s": "b", "r1": "", "r2": ""}
    assert read(",s\n0,a\n1,b\n") == [{"s": "a"}, {"s": "b"}]


def test_columns_that_differ_only_in_case_keep_it(read):
    assert read("n,N\n1,2\n") == [{"n": "1", "N": "2"}]


def test_asking_for_columns_finds_a_header_that_looks_like_its_title(read):
    assert read("My samples\n\nSample ID\na\n", columns=["sampleID"]) == [{"sampleID": "a"}]
    illumina = "[Header],\nDate,1/2/24\n[Data],\nSample_ID,index\na,ACGT\n"
    assert read(illumina, columns=["sample_id"]) == [{"sample_id": "a"}]


def test_a_missing_column_is_refused_with_the_nearest(read):
    with pytest.raises(InvalidInput, match='no column "fastqs"; did you mean "fastq"'):
        read(CLEAN, columns=["fastqs"])


def test_json_values_keep_their_spelling(read):
    row = '{"a": null, "b": true, "c": [1.0, {"d": "é"}], "e": 12345678901234567890123}'
    assert read(row, "s.jsonl") == [
        {"a": "", "b": "true", "c": '[1.0,{"d":"é"}]', "e": "12345678901234567890123"}
    ]


def test_xlsx_cells_read_as_they_are_shown(read):
    def style(tab):
        for cell, number_format in {"A4": "000", "B4": "0.00", "G4": "0%", "H4": "0.0"}.items():
            tab[cell].number_format = number_format

    values = [7, 1.1, datetime.date(2024, 1, 5), datetime.time(1, 30), 3.0, True, 0.5, 0.125, 1e-7]
    (row,) = read(xlsx([["Title"], [], list("abcdefghi"), values], edit=style), "s.xlsx")
    assert " ".join(row.values()) == "007 1.10 2024-01-05 01:30:00 3 TRUE 50% 0.125 0.0000001"


def test_xlsx_cells_merged_downwards_serve_each_of_their_rows(read):
    rows = [["sample", "lane"], ["a", 1], [None, 2], [None, 3]]
    found = read(xlsx(rows, edit=lambda tab: tab.merge_cells("A2:A3")), "s.xlsx")
    assert [row["sample"] for row in found] == ["a", "a", ""]


FLAWED = {
    "cell B2: its formula has no stored value": xlsx([["a", "b"], [1, "=A2+1"]]),
    'row 1: more than one column is called "b"': "a,b,b\n1,2,3\n",
    'more than one column is called "b"': '{"a": 1, "b": 2, "b": 3}',
    'row 1: "b" is nested too deeply, or is not valid Unicode': '{"a": 1, "b": "\\ud800"}',
}


@pytest.mark.parametrize("cause", FLAWED)
def test_a_flawed_column_is_refused_only_where_it_is_used(read, cause, capsys):
    assert read(FLAWED[cause], columns=["a"]) == [{"a": "1"}]
    assert not capsys.readouterr().err
    with pytest.raises(InvalidInput, match=cause):
        read(FLAWED[cause], columns=["a", "B"])
    assert read(FLAWED[cause]) == [{"a": "1"}]
    assert cause in capsys.readouterr().err


def test_a_long_cell_is_read(read):
    limit = csv.field_size_limit()
    assert read("a,b\n1," + "x" * 200_000) == [{"a": "1", "b": "x" * 200_000}]
    assert csv.field_size_limit() == limit


WARNED = {
    "data/a.bam\ndata/b.bam\n": 'row 1: "data/a.bam" is taken for the header',
    "SRR001\nSRR002\n": 'row 1: "SRR001" is taken for the header',
    "NA12878\nHG00096\n": 'row 1: "NA12878" is taken for the header',
    "Boston\nParis\nRome\n": 'row 1: "Boston" is taken for the header',
    "chrM\t0\t100\nchr1\t100\t200\n": 'row 1: "chrM", "0", "100" is taken for the header',
    "F1 I1 0 0 1 -9\nF2 I2 0 0 2 -9\n": 'row 1: "F1 I1 0 0 1 -9" is taken for the header',
    "a,.,b\n1,2,3\n": 'column 2, headed ".", has values but no name',
    "a,,b\n1,2,3\n": "column 2 has values but no name",
    '{"a": 1, "%": 2}': 'the key "%" is no name',
    "sample\na\nsample\n": 'a row that repeats the header "sample" is left out',
    "2019,2020\n1,2\n\na,b\nc,3\n": '"2019", "2020" in row 1 is left out',
    "My tags\nx;y\nz;w\n": 'row 1: "My tags" may be a title',
    "a\nжизнь\n".encode("cp1251"): 'read as Windows-1252, so line 2 has "æèçíü"',
    "a\né\n".encode() + "é\n".encode("cp1252"): 'read as Windows-1252, so line 2 has "Ã©"',
}


@pytest.mark.parametrize("contents", WARNED, ids=WARNED.values())
def test_what_may_be_lost_or_garbled_gets_one_line(read, contents, capsys):
    read(contents)
    (line,) = capsys.readouterr().err.splitlines()
    assert "s.csv" in line
    assert WARNED[contents] in line


@pytest.mark.parametrize(
    "contents",
    [
        "sample\nliver\nbrain\n",
        "city\nBoston\n",
        "run\nSRR1\n",
        "s,r1,r2\na,x1,y1\n",
        "fq1\na/b.fq",
    ],
)
def test_a_plain_header_is_not_warned_of(read, contents, capsys):
    assert read(contents)
    assert not capsys.readouterr().err


HEADERLESS = {
    "my data/a,1.bam\nb;c.bam\n": [["my data/a,1.bam"], ["b;c.bam"]],
    "x;y\nz;w\nx;y\n": [["x;y"], ["z;w"], ["x;y"]],
    'track name="a b"\n# c\nchr1\t0\t9\nchr1\t0\t9\n': [["chr1", "0", "9"]] * 2,
    "F1 I1  0\n  F2\tI2 -9 \n": [["F1", "I1", "0"], ["F2", "I2", "-9"]],
    "a b,1\nc d,\n": [["a b", "1"], ["c d", ""]],
    "a;1,5\nb;2\n": [["a", "1,5"], ["b", "2"]],
    xlsx([["a", 1], ["b", 2]]): [["a", "1"], ["b", "2"]],
}


@pytest.mark.parametrize("contents", HEADERLESS, ids=range(len(HEADERLESS)))
def test_a_file_without_a_header_keeps_every_row(read, contents, capsys):
    names = ["One", "two", "three"][: len(HEADERLESS[contents][0])]
    rows = [dict(zip(names, row, strict=True)) for row in HEADERLESS[contents]]
    assert read(contents, columns=names, header=False) == rows
    assert not capsys.readouterr().err


def test_the_names_must_fit_a_file_without_a_header(read, capsys):
    assert read("c\t0\t9\n", columns=["x", "y"], header=False) == [{"x": "c", "y": "0"}]
    assert "column 3 has values but no name" in capsys.readouterr().err
    read("Title,\na,1\nb,2\n", columns=["x", "y"], header=False)
    assert "row 1: it looks like a title" in capsys.readouterr().err
    for contents, columns, cause in [
        ("a,1\n", None, "without a header it needs columns"),
        ("a,1\n", ["x", "x"], "a name is repeated"),
        ("a,1\n", ["x", "y", "z"], "3 columns are named, but its rows have 2"),
        ("a 1\nb 2\nc d 3\n", ["x", "y"], "row 3: it has 3 cells, but most have 2"),
        ("a 1 x\nb 2\nc 3 z\n", ["x", "y", "z"], "row 2: it has 2 cells, but most have 3"),
    ]:
        with pytest.raises(InvalidInput, match=cause):
            read(contents, columns=columns, header=False)


def test_columns_that_blanks_separate_are_found_by_their_names(read):
    assert read("FID IID  y\nf i  1\n", columns=["iid", "y"]) == [{"iid": "i", "y": "1"}]


def test_a_section_is_chosen_by_its_columns_or_its_name(read, tmp_path):
    rows = [["[Header]"], ["Run", "7"], ["[BCL_Data]"], ["Sample_ID", "Index"], ["a", "AC;GT"]]
    rows += [["[Cloud_Data]"], ["Sample_ID", "Project"], ["a", "p"]]
    text = "".join(",".join(row) + "\n" for row in rows)
    for name, contents in {"s.csv": text, "s.xlsx": xlsx(rows)}.items():
        assert read(contents, name, columns=["index"]) == [{"index": "AC;GT"}]
        assert read_sheet(f"{tmp_path}/{name}#Cloud_Data") == [{"sample_id": "a", "project": "p"}]
    assert read_sheet(f"{tmp_path}/s.xlsx#Tab1#BCL_Data") == [{"sample_id": "a", "index": "AC;GT"}]
    with pytest.raises(InvalidInput, match='no section is called "Cloud"; did you mean'):
        read_sheet(f"{tmp_path}/s.csv#Cloud")
    assert read("dose\n[a]\nb\n") == [{"dose": "[a]"}, {"dose": "b"}]


def test_quotes_that_enclose_no_cell_of_a_tsv_are_text(read):
    rows = read('s\tnote\na\t"\nb\t"\nc\t"x\nd\ty"\ne\t"q"\n')
    assert [row["note"] for row in rows] == ['"', '"', '"x', 'y"', "q"]
    assert read('s\tnote\na\t"x\ny"\n') == [{"s": "a", "note": "x\ny"}]


def test_a_csv_cell_may_start_with_a_quoted_word(read):
    rows = read('s,note\n"a","big" tube\nb,"x, y"\n')
    assert rows == [{"s": "a", "note": '"big" tube'}, {"s": "b", "note": "x, y"}]


def test_a_small_workbook_cannot_stand_for_too_many_cells(read, monkeypatch):
    monkeypatch.setattr(sheet, "MOST_CELLS", 100_000)
    with pytest.raises(InvalidInput, match="100,000 cells"):
        read(xlsx([["s"], ["a"], *[{"XFD": 1}] * 10]))
    with pytest.raises(InvalidInput, match="100,000 cells"):
        read("a,b" + "," * 1000 + "\n" + "1,2\n" * 1000)
    monkeypatch.setattr(workbook, "MOST_BYTES", 5000)
    with pytest.raises(InvalidInput, match="its cells hold more than the limit"):
        read(xlsx([["x" * 1000]] * 10))


def test_an_xlsx_tab_is_chosen_only_where_that_is_clear(read, tmp_path):
    first, second = [["a", "b"], [1, 2]], [["c", "d"], [3, 4]]
    assert read(xlsx([["Read me"]], first, []), "s.xlsx") == [{"a": "1", "b": "2"}]
    assert read(xlsx(first, second), "s.xlsx", columns=["c"]) == [{"c": "3"}]
    with pytest.raises(InvalidInput, match='"Tab1", "Tab2" each hold a table'):
        read_sheet(tmp_path / "s.xlsx")
    assert read_sheet(f"{tmp_path}/s.xlsx#Tab2") == [{"c": "3", "d": "4"}]


def test_a_sheet_past_a_limit_is_refused(read, tmp_path, monkeypatch):
    with open(tmp_path / "huge.csv", "wb") as file:
        file.truncate(sheets.MOST_BYTES + 1)
    with pytest.raises(InvalidInput, match="limit of 256 MiB"):
        read_sheet(tmp_path / "huge.csv")
    monkeypatch.setattr(sheet, "MOST_ROWS", 1)
    with pytest.raises(InvalidInput, match="limit of 1 rows"):
        read(CLEAN)
    monkeypatch.setattr(workbook, "MOST_UNPACKED_BYTES", 1000)
    packed = io.BytesIO()
    with zipfile.ZipFile(packed, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("xl/sharedStrings.xml", " " * 2000)
    with pytest.raises(InvalidInput, match="unpacks to more than the limit"):
        read(packed.getvalue())


CELLS = st.text(' ,;\t|"\n#=aé1.', min_size=1, max_size=6).map(lambda cell: f"x{cell}x")


@pytest.mark.slow
@settings(derandomize=True, max_examples=150, deadline=None, database=None)
@given(st.lists(st.tuples(CELLS, CELLS, CELLS), min_size=1, max_size=4), st.sampled_from(",;\t"))
def test_what_a_csv_writer_wrote_is_read_back(tmp_path_factory, rows, separator):
    path = tmp_path_factory.getbasetemp() / "written.csv"
    with open(path, "w", newline="", encoding="utf-8") as file:
        csv.writer(file, delimiter=separator).writerows([("a", "b", "c"), *rows])
    assert [tuple(row.values()) for row in read_sheet(path)] == rows
