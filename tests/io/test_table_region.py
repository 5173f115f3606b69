"""Finding the header, the units, the body and the footer of a text file."""

import io

import pandas as pd
import pytest
from io_helpers import CASES, read_source

from jaximpute.errors import DataError, OptionError

ROWS = "2026-01-01,1,5\n2026-01-02,,6\n2026-01-03,3,7\n"
DAYS = ["2026-01-01", "2026-01-02", "2026-01-03"]
LOGGER_TITLE = "TOA5,Meadow,CR1000,1001,Std.32,meadow.CR1,2002,Daily\n"


@pytest.mark.parametrize(
    "heading",
    [
        "t,a,b\n,°C,%\n",
        "t,a,b\n-,m3/s,m3/s\n",
        "t,a,b\nUTC,[m s-1],1\n",
        "t,a,b\n-,1,m\n",
        "t,a,b\n20d,14n,14n\n",
        "t,a,b\nyyyy-mm-dd,,\n",
        "t,a,b\n,,\n\ndate,float64,int32\n(day),(m),(m)\n",
        "# Gauge 7\n#\nt,a,b\n#,m,m\n",
        "#type,double,double\n#group,false,false\nt,a,b\n",
        LOGGER_TITLE + "t,a,b\nTS,m,m\n,Avg,Smp\n",
        "Logger,1001,Daily\nt,a,b\nTS,m,m\n",
        "sep=,\n2026-02-01\nt,a,b\n",
        "Station,Pier\nElevation,12\n\nt,a,b\n\n",
        "statistic,a,b\nmean,2,6\nmax,3,7\n\nt,a,b\n",
    ],
)
def test_find_table_region_skips_titles_and_units(heading):
    frame = read_source(heading + ROWS).frame
    assert list(frame) == ["t", "a", "b"]
    assert frame.t.tolist() == DAYS


@pytest.mark.parametrize(
    "header",
    ["site,2005,2006", ",2005,2006", "site,307,101", "site,00:00,00:30", "site,Jan,Feb"],
)
def test_find_table_region_takes_times_and_codes_for_names(header):
    frame = read_source(f"Report\n{header}\npier,1.5,2.5\nmill,3.5,\nweir,5.5,6.5\n").frame
    assert list(frame)[1:] == header.split(",")[1:]
    assert len(frame) == 3


@pytest.mark.parametrize(
    "text",
    [
        "2026-01-01,,\n" + ROWS,
        "2026-01-01,NA,4\n" + ROWS,
        "pier,,\npier,1.5,2\npier,2.5,3\npier,3.5,4\n",
        "NA\n1.5\n2.5\n3.5\n",
        ",7.5\n1.5,2.5\n2.5,3.5\n3.5,4.5\n",
    ],
)
def test_find_table_region_keeps_first_row_with_gap_and_no_header(text):
    assert read_source(text).frame.index.tolist() == [1, 2, 3, 4]


@pytest.mark.parametrize(
    "text",
    [
        "t,a,b\n2025-12-31,ERR,ERR\n" + ROWS,
        "t,a\n9 Jan 2026,ERR\n10 Feb 2026,1\n11 Feb 2026,2\n",
        "site,a\npier,ERR\npier,1\npier,2\n",
        "t,a,b\n1,ERR,ERR\n2,1,1\n3,2,2\n",
    ],
)
def test_find_table_region_keeps_first_row_with_error_word(text):
    assert read_source(text).frame.a.iloc[0] == "ERR"


@pytest.mark.parametrize(
    "footer", ["Total,4,18\n", ",,\nMean,2,\nSource: us,,\n", "\nstatistic,value\nmean,2\n"]
)
def test_find_table_region_reports_footer(footer):
    file = read_source("t,a,b\n" + ROWS + footer)
    assert file.frame.t.tolist() == DAYS
    assert "as totals or notes" in file.notes[0]


@pytest.mark.parametrize(
    "text",
    ["month,x\nJan,1\nFeb,2\nMar,\n", "t,Na\n1,2.5\n2,3.5\n3,\n", "x,y\n<0.1,<0.1\n2,3\n4,5\n"],
)
def test_find_table_region_keeps_unusual_first_and_last_rows(text):
    frame = read_source(text).frame
    assert ",".join(frame) == text.split()[0]
    assert len(frame) == 3


def test_find_table_region_skips_key_value_pairs_above_two_columns():
    text = "Station,Pier\nLatitude,52.5\nt,a\n" + "".join(f"{day},1.5\n" for day in DAYS)
    assert read_source(text).frame.t.tolist() == DAYS


def test_find_table_region_skips_rows_padded_to_title():
    text = LOGGER_TITLE + ("t,a,b\nTS,m,m\n" + ROWS).replace("\n", ",,,,,\n")
    assert read_source(text).frame.t.tolist() == DAYS


def test_find_table_region_skips_repeated_heading():
    heading = LOGGER_TITLE + "t,a,b\nTS,m,m\n"
    assert read_source(2 * (heading + ROWS)).frame.t.tolist() == 2 * DAYS


def test_find_table_region_distinguishes_unit_from_missing_token():
    file = read_source("t,a\n-,mm\n1,1\n2,MM\n3,3\n", missing=("MM",))
    assert file.descriptions == [["-", "mm"]]


def test_find_table_region_ignores_remark_in_every_record():
    text = "t,a,b,remark\n" + (",m,m\n" + ROWS).replace("\n", ",checked\n")
    assert read_source(text).frame.t.tolist() == DAYS


@pytest.mark.parametrize("heading", [",north,south\nt,x,x\n", "t,x,x\n,north,south\n"])
def test_find_table_region_qualifies_repeated_names(heading):
    assert [set(name.split()) for name in read_source(heading + ROWS).frame] == [
        {"t"},
        {"x", "north"},
        {"x", "south"},
    ]


@pytest.mark.parametrize("separator", ["\n", "Second,,\n", "2026-01-04,4,8\n"])
def test_find_table_region_names_both_headers_of_two_tables(separator):
    text = "day,c,d\n" + ROWS + separator + "t,a,b\n" + ROWS
    with pytest.raises(DataError, match=r"`header_line=1` for the first, or `header_line=6`"):
        read_source(text)
    assert read_source(text, header_line=1).frame.index[-1] < 6
    assert read_source(text, header_line=6).frame.index.tolist() == [7, 8, 9]


def test_find_table_region_obeys_data_line():
    assert read_source("t,a,b\nheight,2,10\n" + ROWS, data_line=3).frame.t.tolist() == DAYS


def test_find_table_region_rejects_data_line_at_header():
    with pytest.raises(OptionError, match="must be greater"):
        read_source("a\n1\n2\n", header_line=2, data_line=2)


def test_find_table_region_names_all_long_records():
    with pytest.raises(DataError, match=r"line 3 has 3 fields.*Also too long: lines 6, 8\."):
        read_source("a,b\n1,2\n3,4,5\n6,7\n1,2\n8,9,0\n1,2\n1,2,3\n")


def test_read_file_takes_annotations_for_comments():
    frame = read_source(CASES / "annotated.csv").frame
    assert list(frame)[1:5] == ["result", "table", "_time", "_value"]
    assert frame.index[0] == 5


def test_read_file_skips_summary_above_data():
    frame = read_source(CASES / "summary_above.csv").frame
    assert list(frame) == ["Line", "Date", "Time", "Activity", "Light"]
    assert len(frame) == 300


def test_read_file_keeps_clock_times_as_names():
    assert list(read_source(CASES / "day_rows.csv").frame)[:3] == ["date", "00:00", "00:30"]


def test_read_file_repeats_date_that_is_written_once():
    frame = read_source("day,at,x\n2026-01-01,06:00,1\n,18:00,2\n2026-01-02,06:00,3\n").frame
    assert frame.day.tolist() == ["2026-01-01", "2026-01-01", "2026-01-02"]


def test_read_file_keeps_missing_date_among_repeated_ones():
    frame = read_source("day,at,x\n2026-01-01,06:00,1\n2026-01-01,18:00,2\n,06:00,3\n").frame
    assert frame.day.iloc[2] == ""


def test_fill_fills_first_row_without_header(fill):
    assert fill(CASES / "headerless.csv").splitlines()[0] == b"2025-01-01,10.5"


def test_fill_keeps_annotations(fill):
    options = ["--time", "_time", "--id", "table"]
    expected = (CASES / "annotated.csv").read_bytes().splitlines()[:5]
    assert fill(CASES / "annotated.csv", *options).splitlines()[:5] == expected


def test_fill_keeps_unnamed_statistics_beside_table(fill):
    text = "t,a,,\n1,1.5,mean,3.5\n2,{},max,5.5\n3,3.5,,\n4,4.5,,\n5,5.5,,\n"
    assert fill(text.format("")).decode() == text.format(2.5)


def test_fill_changes_only_gaps_of_logger_file(fill, capsys):
    expected = (CASES / "toa5.dat").read_bytes()
    for value in (b"8.1", b"8.53", b"7.21"):
        expected = expected.replace(b'"NAN"', value, 1)
    # The file's humidity is a linear function of its temperature, which would decide one fill.
    options = ["--time", "TIMESTAMP", "--no-constraints"]
    assert fill(CASES / "toa5.dat", *options, out="out.csv") == expected
    assert "Kept lines 3, 4 as units or types" in capsys.readouterr().out


@pytest.mark.parametrize(("out", "delimiter"), [("out.txt", "\t"), ("out.csv", ",")])
def test_fill_keeps_units_with_either_delimiter(fill, out, delimiter):
    text = fill(CASES / "reddyproc.txt", "--missing", "-9999", out=out).decode()
    assert text.splitlines()[1].split(delimiter) == ["-", "-", "-", "umolm-2s-1", "Wm-2", "degC"]
    table = pd.read_csv(io.StringIO(text), sep=delimiter, skiprows=[1])
    assert table.NEE[5:7].tolist() == [2.5975, 2.955]
