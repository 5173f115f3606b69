"""Tests that unnamed subjects are detected, and that a single series is accepted."""

import re
import shlex

import numpy as np
import pandas as pd
import pytest
from table_helpers import extract_advice, parse_frame

from jaximpute import Imputer
from jaximpute.errors import DataError, DataWarning
from jaximpute.tables.parse_options import as_tuple

START = pd.Timestamp("2024-01-01")
# The frequency and the row count of each single series.
SERIES_SIZES = [("h", 500), ("D", 800), ("B", 300), ("MS", 120), ("8h", 90), ("12h", 90), ("D", 21)]
SEEDS = [0, pytest.param(1, marks=pytest.mark.slow), pytest.param(2, marks=pytest.mark.slow)]


def find_advised_ids(frame, **options):
    """Return the ids that the error for `frame` advises, after checking that advice, or []."""
    try:
        parse_frame(frame, **options)
    except DataError as error:
        advice = extract_advice(error)[0]
        parse_frame(frame, **options | advice)
        parse_frame(frame, **options | {"id": False})
        return list(as_tuple(advice["id"]))
    return []


def create_panel(rng, subject_count=5, step_count=30, level_spacing=100.0):
    """Return daily random walks with gaps, and the subject and the step of each row."""
    subjects, steps = np.divmod(np.arange(subject_count * step_count), step_count)
    levels = level_spacing * rng.permutation(subject_count)[:, None]
    values = (levels + rng.normal(size=(subject_count, step_count)).cumsum(1)).ravel()
    values[rng.random(len(values)) < 0.1] = np.nan
    names = [f"s{subject}" for subject in subjects]
    frame = pd.DataFrame({"who": names, "when": START + pd.to_timedelta(steps, "D"), "x": values})
    return frame, subjects, steps


def shift_times(frame, offsets, unit):
    return frame.assign(when=frame.when + pd.to_timedelta(offsets, unit))


def generate_panels(seed):
    """Yield the name, the table and the ids of panels in various arrangements."""
    rng = np.random.default_rng(seed)
    frame, subjects, steps = create_panel(rng)
    staggered = shift_times(frame, subjects * 5, "min")
    scattered = shift_times(frame, rng.integers(0, 86_400, len(frame)), "s")
    states = {"on": rng.integers(0, 2, len(frame)), "sex": np.where(subjects % 2, "f", "m")}
    panels = {
        "same times": frame,
        "same level": create_panel(np.random.default_rng(seed), level_spacing=0)[0],
        "numbered": frame.assign(who=subjects + 1),
        "with states": frame.assign(**states),
        "staggered": staggered,
        "staggered noise": staggered.assign(x=rng.normal(size=len(frame))),
        "scattered": scattered,
        "scattered and numbered": scattered.assign(who=subjects + 101),
        "round robin": frame.assign(when=START + pd.to_timedelta(steps * 5 + subjects, "min")),
        "years": frame.assign(when=1990 + steps),
        "months": frame.assign(when=202001 + steps // 12 * 100 + steps % 12),
        "one short subject": frame[(subjects == 0) | ((subjects == 1) & (steps < 5))],
        "overlapping": shift_times(frame, subjects * 27, "D"),
        "consecutive": shift_times(frame, subjects * 90, "D"),
    }
    frame, subjects, steps = create_panel(np.random.default_rng(seed), 20, 12)
    visit_days = rng.integers(1, 60, (20, 12)).cumsum(1).ravel()
    panels["many staggered"] = shift_times(frame, subjects, "min")
    panels["visits"] = frame.assign(when=START + pd.to_timedelta(visit_days, "D"))
    for name, panel in panels.items():
        yield name, panel, ["who"]

    pairs = frame.assign(who=np.array(list("abcd"))[subjects // 5], plot=subjects % 5 + 1)
    yield "two ids", pairs, ["who", "plot"]
    yield "two ids, scattered", shift_times(pairs, rng.random(240), "D"), ["who", "plot"]
    yield "two ids and years", pairs.assign(when=2000 + steps), ["who", "plot"]
    triples = pairs.assign(
        who=np.where(subjects < 10, "a", "b"), side=np.where(subjects % 10 < 5, "l", "r")
    )
    yield "three ids", triples, ["who", "plot", "side"]


def generate_labelled_series(rng, frequency, row_count):
    """Yield the name and the table of single series with a label that affects the values."""
    times = pd.date_range(START, periods=row_count, freq=frequency)
    is_on = (rng.random(row_count) < 0.1).cumsum() % 2
    labels = {
        "state": np.array(["off", "on"])[is_on],
        "pump": is_on,
        "flag": rng.integers(0, 2, row_count),
        "weather": rng.choice(["sun", "rain", "fog"], row_count),
        "weekday": times.day_name(),
        "weekday number": times.day_of_week,
        "month": times.month_name(),
        "month number": times.month,
        "hour": times.hour,
        "year": times.year,
    }
    for name, label in labels.items():
        values = rng.permutation(30)[pd.factorize(label)[0]] * 20 + rng.normal(size=row_count)
        frame = pd.DataFrame({"when": times, "label": label, "x": values})
        yield name, frame
        yield f"{name}, absent rows", frame[rng.random(row_count) < 0.9]
        # Without dates, a few numbers that alternate or come in blocks are identical to ids.
        if (frequency, name) not in [("B", "weekday number"), ("12h", "month number")]:
            yield f"{name}, no time", frame.drop(columns="when")
    frame = pd.DataFrame({"when": times, **labels, "x": rng.normal(size=row_count).cumsum()})
    yield "all labels", frame
    yield "all labels, no time", frame.drop(columns="when")
    yield "all labels, duplicates", pd.concat([frame, frame[:8]])
    yield "all labels, irregular", shift_times(frame, rng.random(row_count), "h")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "flags", "id_name"),
    [
        ("panel.csv", [], "country"),
        ("homeassistant.csv", ["--missing", "unavailable", "unknown"], "entity_id"),
        ("no_id_staggered.csv", [], "patient"),
        ("no_id_one_duplicate.csv", [], "patient"),
        ("no_id_long.csv", ["--variable", "name", "--value", "value"], "patient"),
    ],
)
def test_fill_rejects_unnamed_subjects_with_valid_advice(
    fill_case, get_fill_error, name, flags, id_name
):
    message = get_fill_error(name, *flags)
    assert re.search(f"--id {id_name}[. ]", message)
    for advice in re.findall(r"pass (--.*?)(?:\.(?: |$)| instead)", message):
        fill_case(name, *flags, *shlex.split(advice))
    output = fill_case(name, *flags, "--id", id_name)
    if name.startswith("no_id"):
        assert re.search(r"A,2024-01-02[^\d]*(09:00,)?62\b", output)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(3))
def test_check_subjects_detects_any_arrangement(seed):
    panels = list(generate_panels(seed))
    advised_ids = {name: find_advised_ids(frame) for name, frame, _ in panels}
    assert advised_ids == {name: ids for name, _, ids in panels}


@pytest.mark.slow
def test_check_subjects_is_invariant_to_row_order_units_and_names():
    for name, frame, ids in generate_panels(seed=0):
        modified = frame.assign(x=frame.x * 1e-3 + 7, unit="kg").add_prefix("the ")
        advised_ids = find_advised_ids(modified.sample(frac=1, random_state=0))
        assert advised_ids == [f"the {id_name}" for id_name in ids], name


@pytest.mark.parametrize("seed", SEEDS)
def test_check_subjects_detects_subjects_without_dates(seed):
    dated, subjects, steps = create_panel(np.random.default_rng(seed))
    frame = dated.drop(columns="when")
    variants = [
        frame,
        frame.assign(who=subjects + 100),
        frame.assign(who=subjects)[:120],
        frame.iloc[np.argsort(steps, kind="stable")],
        frame.assign(t=steps, x=np.cos(steps)),
        frame.assign(t=steps).set_index(["who", "t"]),
        dated.set_index("who"),
    ]
    assert [find_advised_ids(variant) for variant in variants] == [["who"]] * len(variants)


@pytest.mark.parametrize(
    "ids", [[7, 3, 12], [366998410, 211234560, 257000111], [1.5, 2.5, 3.5], ["001", "002", "003"]]
)
def test_check_subjects_detects_numeric_ids_of_unequal_groups(ids):
    rng = np.random.default_rng(0)
    tracks = []
    for subject_id, row_count in zip(ids, [14, 120, 33], strict=True):
        times = START + pd.to_timedelta(rng.integers(5, 40, row_count).cumsum(), "min")
        values = rng.normal(0, 5) + rng.normal(0, 0.02, row_count).cumsum()
        tracks.append(pd.DataFrame({"who": subject_id, "when": times, "x": values}))
    assert find_advised_ids(pd.concat(tracks, ignore_index=True).sort_values("when")) == ["who"]


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(3))
def test_check_subjects_accepts_series_with_labels(seed):
    rng = np.random.default_rng(seed)
    rejected = []
    for frequency, row_count in SERIES_SIZES:
        for name, frame in generate_labelled_series(rng, frequency, row_count):
            if find_advised_ids(frame):
                rejected.append((frequency, row_count, name))
    assert not rejected


@pytest.mark.parametrize("seed", SEEDS)
def test_check_subjects_accepts_date_parts(seed):
    rng = np.random.default_rng(seed)
    hours = pd.date_range(START, periods=2000, freq="h")
    cycle = 10 * np.sin(np.arange(2000) * np.pi / 12) + rng.normal(0, 0.1, 2000)
    parts = {"y": hours.year, "m": hours.month, "d": hours.day, "h": hours.hour}
    assert not find_advised_ids(pd.DataFrame({**parts, "x": cycle}))
    assert not find_advised_ids(pd.DataFrame({"d": hours.day_of_year, "h": hours.hour, "x": cycle}))
    shifts = np.where(hours.hour < 12, "early", "late")
    frame = pd.DataFrame({"when": hours, "shift": shifts, "x": rng.normal(size=2000)})
    assert not find_advised_ids(frame[hours.hour.isin([8, 18])])


def test_check_subjects_warns_when_ids_may_be_date_parts():
    flies, days = np.divmod(np.arange(250), 25)
    eggs = np.random.default_rng(0).normal(size=250)
    frame = pd.DataFrame({"fly": flies, "day": days, "eggs": eggs})
    with pytest.warns(DataWarning, match=r"read as one series.*`id='fly', time='day'`"):
        assert len(parse_frame(frame).notes) == 1


def test_check_subjects_detects_subjects_with_numeric_time():
    frame = pd.DataFrame({"t": [1, 2, 3] * 2, "site": list("aaabbb"), "x": 1.0})
    assert find_advised_ids(frame, time="t") == ["site"]


def test_check_subjects_extends_insufficient_id():
    frame, subjects, _ = create_panel(np.random.default_rng(0), subject_count=6)
    frame = frame.assign(site=subjects // 3, who=subjects % 3)
    assert find_advised_ids(frame, id="site") == ["site", "who"]


def test_check_subjects_suggests_hour_as_time():
    hours = pd.date_range(START, periods=72, freq="h")
    frame = pd.DataFrame({"day": hours.normalize(), "hour": hours.hour, "x": np.arange(72.0)})
    with pytest.raises(DataError, match=r"`time=\['day', 'hour'\]`"):
        parse_frame(frame)
    assert parse_frame(frame, time=["day", "hour"]).schema.step == 3600


def test_transform_rejects_subjects_unless_id_is_false():
    frame, _, _ = create_panel(np.random.default_rng(0))
    with pytest.raises(DataError, match="fit a new model with `id='who'`"):
        Imputer("linear").fit(frame[:30]).transform(frame)
    assert Imputer("linear", id=False).fit(frame[:30]).transform(frame).x.notna().all()


@pytest.mark.slow
def test_check_subjects_accepts_real_tables(real_data):
    for path in sorted(real_data.glob("tables/*.csv.gz")):
        frame = pd.read_csv(path)
        id_name = "id" if "id" in frame else None
        for time in ("time", None):
            parse_frame(frame, time=time, id=id_name)
            if id_name:
                assert find_advised_ids(frame, time=time) == ["id"]
    parse_frame(pd.read_csv(real_data / "etth1/ETTh1.csv"))
    parse_frame(pd.read_csv(real_data / "pm25/pm25_missing.txt"))
    air_quality = pd.read_csv(real_data / "italy_air_quality/AirQualityUCI.csv", sep=";", dtype=str)
    with pytest.warns(DataWarning, match="No observations"):
        assert parse_frame(air_quality, missing=-200).schema.time == ("Date", "Time")
