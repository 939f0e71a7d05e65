"""Results made with scientific libraries and pydantic. `run` returns the one that is named, and lists them without."""

import dataclasses
import datetime
import decimal
import uuid

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pydantic
import pydantic.v1
import scipy.sparse
import scipy.stats
from pydantic import BaseModel, ConfigDict, Field, RootModel, SecretStr, field_serializer
from pydantic.alias_generators import to_camel

NANO = "2024-03-01T10:00:00.000000001"
NANO_COUNT = 1709287200000000001
BIG = 2**60 + 1
SALES = pd.DataFrame({"city": ["a", "a", "b"], "year": [1, 2, 1], "sold": [1, 2, 4]})
DATED = pd.DataFrame({"at": pd.to_datetime(["2024-03-01", None]), "price": [1.5, None], "id": [BIG, 2]})
DATED_ROWS = [{"at": "2024-03-01T00:00:00", "price": 1.5, "id": BIG}, {"at": None, "price": None, "id": 2}]
PAIRS = np.array([(1, "2024-03-01")], dtype=[("n", "i4"), ("day", "M8[D]")])


class Transfer(BaseModel):
    sender: str = Field(alias="from")
    amount: decimal.Decimal = Field(serialization_alias="sum")
    wait: datetime.timedelta = datetime.timedelta(hours=1)
    token: SecretStr = SecretStr("hunter2")
    card: str = "4111111111111111"
    internal: int = Field(1, exclude=True)

    @field_serializer("card", when_used="json")
    def last_digits(self, card):
        return card[-4:]


class Scores(BaseModel):
    model_config = ConfigDict(arbitrary_types_allowed=True, alias_generator=to_camel, populate_by_name=True)
    all_scores: np.ndarray
    mean: float = float("nan")


class Visit(BaseModel):
    at: datetime.datetime
    rows: list


class Account(BaseModel):
    name: str = "a"
    password: str = "hunter2"

    def model_dump(self, **options):
        return super().model_dump(exclude={"password"}, **options)


class Broken(BaseModel):
    n: int = 1

    @field_serializer("n")
    def fail(self, _n):
        raise RuntimeError("no way")


@pydantic.dataclasses.dataclass
class Line:
    kind: str = Field(alias="class")


@dataclasses.dataclass
class Wrapper:
    line: Line


class Old(pydantic.v1.BaseModel):
    sender: uuid.UUID = pydantic.v1.Field(alias="from")
    token: pydantic.v1.SecretStr


TRANSFER = Transfer(**{"from": "a", "amount": "1.50"})
TRANSFER_JSON = {"from": "a", "sum": "1.50", "wait": "PT1H", "token": "**********", "card": "1111"}

# Each result, and the JSON that it must become.
CONVERTED = {
    "records": (DATED.to_dict("records"), DATED_ROWS),
    "model with missing dates": (
        Visit.model_construct(at=pd.NaT, rows=[{"at": pd.NaT}]),
        {"at": None, "rows": [{"at": None}]},
    ),
    "groups that count from 0": (
        pd.Series([5, 6, 7]).groupby([0, 1, 0]).agg(["sum"]),
        [{"index": 0, "sum": 12}, {"index": 1, "sum": 6}],
    ),
    "labelled result": (scipy.stats.mode([1, 1, 2]), {"mode": 1, "count": 2}),
    "frame": (DATED, DATED_ROWS),
    "grouped": (SALES.groupby("city")["sold"].sum(), {"a": 3, "b": 4}),
    "grouped by number": (SALES.groupby(SALES.year - 1)["sold"].sum(), {"0": 5, "1": 2}),
    "grouped twice": (SALES[2:].groupby(["city", "year"])["sold"].sum(), [{"city": "b", "year": 1, "sold": 4}]),
    "aggregated": (SALES[2:].groupby("city").agg({"sold": ["max"]}), [{"city": "b", "sold.max": 4}]),
    "binned": (SALES.groupby(pd.cut(SALES.sold, [0, 9]), observed=True).size(), {"(0, 9]": 3}),
    "filtered": (SALES[SALES.sold > 2][["sold"]], [{"index": 2, "sold": 4}]),
    "index kept": (SALES[2:][["city"]].set_index("city", drop=False), [{"city": "b"}]),
    "no rows": (SALES[:0], []),
    "plain series": (SALES.sold, [1, 2, 4]),
    "repeated labels": (pd.Series([1, 2], ["a", "a"]), [{"index": "a", "value": 1}, {"index": "a", "value": 2}]),
    "dated labels": (pd.Series([1], pd.to_datetime(["2024-03-01"], utc=True)), {"2024-03-01T00:00:00+00:00": 1}),
    "monthly": (pd.Series([1], pd.period_range("2024-03", periods=1, freq="M")), {"2024-03": 1}),
    "nullable": (pd.Series([BIG, None], dtype="Int64"), [BIG, None]),
    "float32 column": (pd.DataFrame({"x": [0.1]}, dtype="float32"), [{"x": 0.1}]),
    "categories": (pd.Categorical(["a", None]), ["a", None]),
    "levels": (pd.MultiIndex.from_tuples([("a", 1)]), [["a", 1]]),
    "pandas scalars": ([pd.NA, pd.NaT, pd.Timestamp(NANO), pd.Timedelta(1500, "ns")], [None, None, NANO, 1.5e-6]),
    "datetime64": (np.array([NANO, "2024-03-01T10", "NaT"], "M8[ns]"), [NANO, "2024-03-01T10:00:00", None]),
    "coarse dates": ([np.datetime64("2024-03"), np.datetime64("2024-03-01")], ["2024-03", "2024-03-01"]),
    "timedelta64": (np.array([1_500_000_000, "NaT"], "m8[ns]"), [1.5, None]),
    "numpy scalars": ([np.float32(0.1), np.uint64(BIG), np.bool_(1), np.str_("a")], [0.1, BIG, True, "a"]),
    "numpy keys": ({np.int64(1): np.array(2), np.datetime64("2024-03-01"): np.nan}, {"1": 2, "2024-03-01": None}),
    "matrix": (np.matrix([[0.1, np.nan]], "f4"), [[0.1, None]]),
    "masked": (np.ma.array([[1, 2]], mask=[[0, 1]]), [[1, None]]),
    "structured": (PAIRS.view(np.recarray), [{"n": 1, "day": "2024-03-01"}]),
    "masked fields": (np.ma.array(PAIRS, mask=[(1, 0)]), [{"n": None, "day": "2024-03-01"}]),
    "polars": (
        pl.DataFrame({"at": pl.Series([NANO_COUNT, None], dtype=pl.Datetime("ns")), "x": [1.5, float("nan")]}),
        [{"at": NANO, "x": 1.5}, {"at": None, "x": None}],
    ),
    "polars nested": (
        pl.Series([{"x": [0.1]}, None], dtype=pl.Struct({"x": pl.List(pl.Float32)})),
        [{"x": [0.1]}, None],
    ),
    "polars spans": (pl.Series([1500], dtype=pl.Duration("ns")), [1.5e-6]),
    "pyarrow": (
        pa.table({"at": pa.array([NANO_COUNT], pa.timestamp("ns")), "x": pa.array([0.1], pa.float32())}),
        [{"at": NANO, "x": 0.1}],
    ),
    "pyarrow scalar": (pa.scalar(1, pa.time64("ns")), "00:00:00.000000001"),
    "model": ({"rows": [TRANSFER]}, {"rows": [TRANSFER_JSON]}),
    "root model": (RootModel[list[Transfer]]([TRANSFER]), [TRANSFER_JSON]),
    "model with an array": (Scores(all_scores=np.array([0.1], "f4")), {"allScores": [0.1], "mean": None}),
    "overridden dump": (Account(), {"name": "a"}),
    "dataclasses": (Wrapper(Line(**{"class": "a"})), {"line": {"class": "a"}}),
    "pydantic types": ([SecretStr("hunter2"), pydantic.AnyUrl("http://a.test")], ["**********", "http://a.test/"]),
    "version 1": (
        Old(**{"from": uuid.UUID(int=0), "token": "hunter2"}),
        {"from": str(uuid.UUID(int=0)), "token": "**********"},
    ),
}

# Each result that JSON cannot hold, and a part of the error.
REFUSED = {
    "sparse": (scipy.sparse.dok_array(np.eye(2)), "is sparse"),
    "repeated columns": (pd.DataFrame([[1, 2]], columns=["a", "a"]), "two columns named `a`"),
    "colliding labels": (pd.Series([1, 2], [1, "1"]), "two keys that are both `1`"),
    "infinity": (pd.DataFrame({"x": [np.inf]}), "`/0/x` is infinite"),
    "months": (np.timedelta64(3, "M"), "no fixed number of seconds"),
    "complex": (np.array([1j]), "`complex`"),
    "failed serializer": (Broken(), "no way"),
}


def run(params):
    if "name" in params:
        return {**CONVERTED, **REFUSED}[params["name"]][0]
    return [{name: expected for name, (_, expected) in cases.items()} for cases in (CONVERTED, REFUSED)]
