"""Turns the values of numpy, pandas, polars, pyarrow and SciPy into simpler ones, for skillgate_report.

None of these libraries is imported here. A value can come from one only if the skill has imported it.
"""

from __future__ import annotations

import datetime
import struct
import sys
from collections.abc import Sequence
from typing import Any


class NoJsonFormError(Exception):
    """Raised for a value that JSON could hold only by losing a part of it. The message follows the value's name."""


def nan_is_missing() -> bool:
    """Whether NaN stands for a missing value, as it does in numpy and pandas.

    Their `to_dict` and `tolist` give plain floats, so a NaN itself does not show where it came from.
    """
    return "numpy" in sys.modules


def simplify(value: Any) -> Any:
    """Returns a simpler value that means the same, or `value` itself if it is from none of these libraries."""
    for base in type(value).__mro__:
        name = str(base.__module__).partition(".")[0]
        if name in SIMPLIFIERS and name in sys.modules:
            return SIMPLIFIERS[name](value, sys.modules[name])
    return value


def from_numpy(value: Any, numpy: Any) -> Any:
    if isinstance(value, numpy.ndarray):
        return from_array(value, numpy)
    if isinstance(value, numpy.datetime64):
        return from_datetime64(value, numpy)
    # This comes before the integers, of which numpy counts it as one.
    if isinstance(value, numpy.timedelta64):
        return from_timedelta64(value, numpy)
    if isinstance(value, numpy.floating):
        # The shortest digits keep a float32 of 0.1 from becoming 0.10000000149011612. Text keeps a long double whole.
        digits = numpy.format_float_scientific(value, unique=True)
        is_too_precise = value.itemsize > 8 and numpy.isfinite(value) and type(value)(repr(float(value))) != value
        return digits if is_too_precise and value != float(value) else float(digits)
    if isinstance(value, numpy.void) and value.dtype.names:
        return {name: value[name] for name in value.dtype.names}
    return value.item() if isinstance(value, numpy.generic) else value


def from_array(array: Any, numpy: Any) -> Any:
    if any(hasattr(type(array), name) for name in ("unit", "units")) or "units" in getattr(array, "__dict__", ()):
        raise NoJsonFormError("has a unit, which JSON cannot hold; return its number and its unit apart")
    # numpy imports this part of itself only when it is used.
    masked = sys.modules.get("numpy.ma")
    if masked and isinstance(array, masked.MaskedArray):
        if array.ndim:
            return [array[position] for position in range(len(array))]
        if array.dtype.names:
            return {name: array[name] for name in array.dtype.names}
        return None if array.mask else numpy.asarray(array)[()]
    # A row of a `matrix` is a matrix again, so it would never come apart.
    array = numpy.asarray(array)
    if array.dtype.kind in "biuUO" or array.dtype == numpy.float64:
        return array.tolist()
    return list(array) if array.ndim else array[()]


def from_datetime64(moment: Any, numpy: Any) -> Any:
    if numpy.isnat(moment):
        return None
    if numpy.datetime_data(moment.dtype)[0] not in ("Y", "M", "W", "D"):
        rounded = moment.astype("datetime64[us]")
        if rounded == moment and isinstance(rounded.item(), datetime.datetime):
            return rounded.item()
    return str(moment)


def from_timedelta64(span: Any, numpy: Any) -> Any:
    if numpy.isnat(span):
        return None
    if numpy.datetime_data(span.dtype)[0] in ("Y", "M", "generic"):
        raise NoJsonFormError(f"is {span}, which is no fixed number of seconds")
    return float(span / numpy.timedelta64(1, "s"))


def from_pandas(value: Any, pandas: Any) -> Any:
    if value is pandas.NaT or value is pandas.NA:
        return None
    if isinstance(value, pandas.DataFrame):
        return from_frame(value, pandas)
    if isinstance(value, pandas.Series):
        return from_series(value, pandas)
    if isinstance(value, pandas.Timedelta):
        # Its own `total_seconds` drops the nanoseconds.
        return value.to_timedelta64()
    if isinstance(value, (pandas.Period, pandas.Interval)):
        return str(value)
    if isinstance(value, pandas.MultiIndex):
        return list(value)
    if isinstance(value, pandas.Index):
        return list(value.array)
    return list(value) if isinstance(value, pandas.api.extensions.ExtensionArray) else value


def from_frame(frame: Any, pandas: Any) -> list[dict[Any, Any]]:
    # Each column is read by itself, since reading a row would turn its integers into floats.
    columns = [(column_name(label), list(frame.iloc[:, at].array)) for at, label in enumerate(frame.columns)]
    index = frame.index
    return records(columns if only_counts_rows(index, pandas) else with_labels(index, columns), len(frame))


def only_counts_rows(index: Any, pandas: Any) -> bool:
    return isinstance(index, pandas.RangeIndex) and (index.name, index.start, index.step) == (None, 0, 1)


def from_series(series: Any, pandas: Any) -> Any:
    index, values = series.index, list(series.array)
    if only_counts_rows(index, pandas):
        return values
    if index.nlevels == 1 and index.is_unique and not any(isinstance(label, tuple) for label in index):
        return dict(zip(index.get_level_values(0).array, values))
    name = "value" if series.name is None or series.name in index.names else column_name(series.name)
    return records(with_labels(index, [(name, values)]), len(values))


def with_labels(index: Any, columns: list[tuple[Any, list[Any]]]) -> list[tuple[Any, list[Any]]]:
    """Puts a column for each level of the index before the others."""
    taken, levels = dict(columns), []
    for level, name in enumerate(index.names):
        labels = list(index.get_level_values(level).array)
        if name is None:
            name = "index" if index.nlevels == 1 and "index" not in taken else f"level_{level}"
        # `set_index(..., drop=False)` leaves the labels in a column too. Text is compared since NaN equals nothing.
        if name not in taken or list(map(str, taken[name])) != list(map(str, labels)):
            levels.append((column_name(name), labels))
    return levels + columns


def column_name(label: Any) -> Any:
    """Joins the levels of a label such as `("sales", "sum")`, which `agg` and `pivot_table` make."""
    return ".".join(str(part) for part in label if str(part)) if isinstance(label, tuple) else label


def records(columns: Sequence[tuple[Any, Sequence[Any]]], length: int) -> list[dict[Any, Any]]:
    """One object for each row of a table."""
    seen = set()
    for name, _ in columns:
        if name in seen:
            raise NoJsonFormError(f"has two columns named `{name}`, and a JSON object can hold only one")
        seen.add(name)
    return [{name: values[row] for name, values in columns} for row in range(length)]


def from_polars(value: Any, polars: Any) -> Any:
    if isinstance(value, polars.DataFrame):
        return records([(column.name, from_polars(column, polars)) for column in value.get_columns()], value.height)
    if not isinstance(value, polars.Series):
        return value
    kind = value.dtype
    # Python's own dates and times have no nanoseconds.
    has_nanoseconds = getattr(kind, "time_unit", None) == "ns"
    if kind == polars.Datetime and has_nanoseconds:
        return value.dt.to_string("%Y-%m-%dT%H:%M:%S%.f" + ("%:z" if kind.time_zone else "")).to_list()
    if kind == polars.Duration and has_nanoseconds:
        return [None if count is None else count / 10**9 for count in value.to_physical()]
    if kind == polars.Time:
        return value.dt.to_string("%H:%M:%S%.f").to_list()
    if kind == polars.Struct:
        rows = from_polars(value.struct.unnest(), polars)
        return [None if is_null else row for row, is_null in zip(rows, value.is_null())]
    if kind in (polars.List, polars.Array):
        return [value[position] for position in range(len(value))]
    return floats(value.to_list(), kind == polars.Float32) if kind.is_float() else value.to_list()


def from_pyarrow(value: Any, pyarrow: Any) -> Any:
    if isinstance(value, (pyarrow.Table, pyarrow.RecordBatch)):
        columns = [from_pyarrow(column, pyarrow) for column in value.columns]
        return records(list(zip(value.schema.names, columns)), value.num_rows)
    if isinstance(value, pyarrow.Scalar):
        return from_pyarrow(pyarrow.repeat(value, 1), pyarrow)[0]
    if not isinstance(value, (pyarrow.Array, pyarrow.ChunkedArray)):
        return value
    if value.type == pyarrow.time64("ns"):
        return value.cast(pyarrow.string()).to_pylist()
    if pyarrow.types.is_floating(value.type):
        return floats(value.to_pylist(), value.type == pyarrow.float32())
    return value.to_pylist()


def from_scipy(value: Any, scipy: Any) -> Any:
    if hasattr(value, "toarray"):
        raise NoJsonFormError("is sparse; return its `toarray()`, or its rows, columns and values")
    return value._asdict() if hasattr(value, "_asdict") else value


def floats(column: list[Any], is_float32: bool) -> list[Any]:
    """A column of floats, with NaN as a missing value."""
    return [None if it is None or it != it else shortest_float32(it) if is_float32 else it for it in column]


def shortest_float32(number: float) -> float:
    """The number with the fewest digits that is the same float32."""
    if abs(number) > 3.4e38:
        return number
    rounded = (float(f"{number:.{digits}g}") for digits in range(1, 10))
    return next(it for it in rounded if struct.pack("f", it) == struct.pack("f", number))


SIMPLIFIERS = {
    "numpy": from_numpy,
    "pandas": from_pandas,
    "polars": from_polars,
    "pyarrow": from_pyarrow,
    "scipy": from_scipy,
}
