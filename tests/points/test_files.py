"""However a table is saved, it gives the same points."""

import contextlib
import csv
import io
import zipfile
from pathlib import Path

import openpyxl
import pandas as pd
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import sl_tracker
from sl_tracker import InputError, read_points
from sl_tracker.limits import MAX_ROWS, MAX_TABLE_BYTES
from sl_tracker.points.table import write_csv

CORE = ["params", "tokens", "loss"]
in_one_folder = settings(suppress_health_check=[HealthCheck.function_scoped_fixture])

SIZE_STYLES = [str, "{:,}".format, "{:.6e}".format, lambda size: f"{size / 1e6:g}M"]
HEADERS = [CORE, ["N", "D", "Val Loss"], ["Model size ", "TRAINING TOKENS", "eval/loss"]]
runs = st.lists(
    st.tuples(
        st.integers(10, 9999).map(lambda count: count * 10**6),
        st.integers(100, 9999).map(lambda count: count * 10**7),
        st.integers(2000, 2900).map(lambda loss: loss / 1000),
    ),
    min_size=5,
    max_size=12,
)


@in_one_folder
@given(
    rows=runs,
    separator=st.sampled_from(",;\t"),
    size_style=st.sampled_from(SIZE_STYLES),
    headers=st.sampled_from(HEADERS),
    title=st.sampled_from(["", "Ladder results\n\n", "Exported: 2026-03-01\nBy: Zoë\n"]),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
    line_end=st.sampled_from(["\n", "\r\n", "\r"]),
    quoting=st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    gap=st.integers(0, 12),
)
def test_any_mix_of_habits(rows, separator, size_style, headers, title, encoding, line_end, quoting, gap):
    marks = str.maketrans(",.", ".,") if separator == ";" else {}
    cells = [[size_style(params), size_style(tokens), str(loss)] for params, tokens, loss in rows]
    lines = [[*headers, "notes"], *([*(cell.translate(marks) for cell in row), "a, b; c"] for row in cells)]
    lines.insert(gap + 1, [])
    text = io.StringIO()
    csv.writer(text, delimiter=separator, quoting=quoting, lineterminator="\n").writerows(lines)
    Path("runs.csv").write_text(title + text.getvalue(), encoding=encoding, newline=line_end)
    points = read_points("runs.csv")
    assert list(points[CORE].itertuples(index=False, name=None)) == rows
    assert set(points["left_out"]) == {""}


@in_one_folder
@given(st.integers(0, 400), st.integers(0, 30), st.binary(max_size=6), st.sampled_from(["csv", "jsonl"]))
def test_a_damaged_file_keeps_its_numbers_sound_or_gives_our_error(ladder, start, length, junk, kind):
    table = ladder[CORE].head(20)
    content = (table.to_csv() if kind == "csv" else table.to_json(orient="records", lines=True)).encode()
    Path(f"runs.{kind}").write_bytes(content[:start] + junk + content[start + length :])
    with contextlib.suppress(InputError):
        assert (read_points(f"runs.{kind}").query("left_out == ''")[CORE] > 0).all(axis=None)


@pytest.mark.parametrize(
    ("name", "save"),
    [
        ("runs.xlsx", lambda table, name: table.to_excel(name, index=False, startrow=2)),
        ("runs.parquet", lambda table, name: table.set_index("run").to_parquet(name)),
        ("runs.jsonl", lambda table, name: table.to_json(name, orient="records", lines=True)),
        ("runs.json", lambda table, name: table.to_json(name, orient="records")),
        ("runs.txt", lambda table, name: table.to_csv(name, sep=";", decimal=",", index=False)),
    ],
)
def test_formats(ladder, ladder_csv, name, save):
    save(ladder, name)
    pd.testing.assert_frame_equal(read_points(name), read_points(ladder_csv))


def test_a_messy_sheet_gives_the_fit_of_the_clean_one(ladder):
    messy = ladder[["loss", "tokens", "params"]].set_axis(["Val Loss", "D", "N"], axis=1)[::-1]
    Path("runs.csv").write_text("Ladder;;\n;;\n" + messy.to_csv(sep=";", decimal=",", index=False))
    fits = [sl_tracker.fit(source, draws=20).predict("1B", "20B") for source in ("runs.csv", ladder[CORE])]
    pd.testing.assert_frame_equal(*fits)


def test_names_in_any_script_survive(read_text):
    name = "勒喀啦唱" * 3
    points = read_text(f"study,run,N,D,loss\nZoe\u0308,{name},1M,1B,3\nZoë,b,2M,1B,2.9\n")
    assert points[["study", "run"]].to_numpy().tolist() == [["Zoë", name], ["Zoë", "b"]]


def test_quotes_that_first_appear_late_are_honoured(read_text):
    points = read_text("run,N,D,loss\n" + "a,1M,1B,3.5\n" * 3000 + '"b, c","2,000,000",1B,3\n')
    assert points.iloc[-1][["run", "params"]].tolist() == ["b, c", 2e6]


def test_notes_and_totals_are_listed_not_fitted(read_text):
    rows = "".join(f"web,{size}M,2B,3.{9 - size}\n" for size in range(1, 5))
    points = read_text(f"study,N,D,loss\n,count,count,nats\n{rows}Average,2.5M,2B,3.65\n* preliminary\n")
    assert points["left_out"].str[:9].tolist() == ["no number", "", "", "", "", "a summary", "no number"]
    assert set(points["study"]) == {"web"}
    assert points["run"].iloc[-1] == "row 8"


def test_the_sheet_with_results_is_found_and_two_are_not_pooled(ladder):
    with pd.ExcelWriter("runs.xlsx") as book:
        pd.DataFrame({"read me": ["loss"]}).to_excel(book, sheet_name="notes")
        ladder.to_excel(book, sheet_name="March")
    assert len(read_points("runs.xlsx")) == len(ladder)
    book = openpyxl.load_workbook("runs.xlsx")
    book.copy_worksheet(book["March"])
    book.save("runs.xlsx")
    with pytest.raises(InputError, match=r"several sheets.*March Copy"):
        read_points("runs.xlsx")


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("runs.csv", b"", "is empty"),
        ("runs.csv", b"N,D,loss\n", "no rows below its header"),
        ("runs.csv", b"N,D,loss\n1M,1B,3\n1,300,000,1B,3\n2M,1B,3\n", "row 3: 5 values under the 3 headers"),
        ("runs.csv", b'run,N,D,loss\n"a,1M,1B,3\nb,2M,1B,3\n', "stray quotation mark"),
        ("runs.csv", bytes(range(256)) * 4, "not text"),
        ("runs.xlsx", b"N,D,loss", "damaged"),
        ("runs.parquet", b"N,D,loss", "damaged"),
        ("runs.jsonl", b'{"N": 1}\n[2]\n', "row 2: each row must be one JSON object"),
        ("runs.xls", b"x", "save the table as .xlsx"),
    ],
)
def test_a_file_that_cannot_be_read_is_named_with_the_cause(name, content, message):
    Path(name).write_bytes(content)
    with pytest.raises(InputError, match=f"{name}.*{message}"):
        read_points(name)


@pytest.mark.parametrize("source", ["absent.csv", ".", 7, None])
def test_what_is_no_table_is_refused(source):
    with pytest.raises(InputError, match=r"cannot be read|holds no logs|must be a DataFrame"):
        read_points(source)


def test_limits():
    Path("long.csv").write_text("N,D,loss\n" + "1,1,1\n" * (MAX_ROWS + 1))
    long = pd.DataFrame(1.0, range(MAX_ROWS + 1), CORE)
    long.to_parquet("long.parquet")
    Path("long.jsonl").write_text("{}\n" * (MAX_ROWS + 2))
    for source in ("long.csv", "long.parquet", "long.jsonl", long):
        with pytest.raises(InputError, match=f"limit of {MAX_ROWS:,} rows"):
            read_points(source)
    with Path("large.csv").open("wb") as file:
        file.truncate(MAX_TABLE_BYTES + 1)
    with zipfile.ZipFile("large.xlsx", "w", zipfile.ZIP_DEFLATED, compresslevel=1) as packed:
        packed.write("large.csv")
    for source in ("large.csv", "large.xlsx"):
        with pytest.raises(InputError, match=r"limit of \d+ MB"):
            read_points(source)


def test_an_exported_table_holds_no_formula_and_reads_back_exactly(ladder):
    names = ["=SUM(A1)", "+1", "-x", "@a", "'=quoted", 'say "a,b"', "two\nlines"]
    points = read_points(ladder.head(7).assign(run=names, loss=ladder["loss"].head(7) / 3))
    write_csv(points.assign(**{"=header": -1.5}), "points.csv")
    with Path("points.csv").open(newline="") as file:
        rows = list(csv.reader(file))
    assert not any(cell.startswith(tuple("=+-@")) for cell in [*rows[0], *(row[1] for row in rows)])
    assert rows[1][-1] == "-1.5"
    pd.testing.assert_frame_equal(read_points("points.csv").iloc[:, :-1], points)
