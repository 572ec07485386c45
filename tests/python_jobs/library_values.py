"""Values that users of the scientific libraries pass to jobs. Tests run this as part of a script."""

import dataclasses
import enum
import typing

import attrs
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pydantic
import scipy.interpolate
import scipy.sparse
import scipy.stats
from omegaconf import OmegaConf
from sklearn.compose import make_column_transformer
from sklearn.ensemble import HistGradientBoostingClassifier, RandomForestClassifier
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import make_scorer, mean_absolute_error
from sklearn.model_selection import GridSearchCV, KFold
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler
from sklearn.svm import SVC

T = typing.TypeVar("T")


class Kind(enum.Enum):
    FAST = "fast"


class Inner(pydantic.BaseModel, typing.Generic[T]):
    item: T


class Settings(pydantic.BaseModel):
    model_config = pydantic.ConfigDict(frozen=True)
    rate: typing.Annotated[float, pydantic.Field(gt=0)] = 0.5
    tags: set[str] = pydantic.Field(default_factory=lambda: {"a", "b", "c"})
    kind: Kind = Kind.FAST
    inner: Inner[int] | None = None
    _hidden: int = pydantic.PrivateAttr(3)

    @pydantic.field_validator("rate")
    @classmethod
    def positive(cls, rate):
        return abs(rate)

    @pydantic.model_validator(mode="after")
    def whole(self):
        return self

    @pydantic.computed_field
    @property
    def double(self) -> float:
        return 2 * self.rate


@pydantic.dataclasses.dataclass
class Checked:
    n: int = 1


@attrs.frozen
class Layer:
    width: int = attrs.field(default=3, validator=attrs.validators.gt(0), converter=int)
    names: tuple = attrs.Factory(tuple)


@attrs.define
class Net:
    layers: list[Layer]


@dataclasses.dataclass
class Schema:
    rate: float = 0.1
    sizes: list[int] = dataclasses.field(default_factory=lambda: [1, 2])


def frame(rows):
    return pd.DataFrame(
        {
            "x": np.arange(rows) / 7,
            "text": [f"row {n % 5}" for n in range(rows)],
            "kind": pd.Categorical(["a", "b"] * (rows // 2)),
            "when": pd.date_range("2020", periods=rows, freq="min", tz="Europe/Paris"),
            "count": pd.array([1, None] * (rows // 2), dtype="Int64"),
        }
    )


def values():
    X = np.random.default_rng(0).normal(size=(60, 3))
    y = X[:, 0] > 0
    columns = make_column_transformer((OneHotEncoder(), ["text"]), (StandardScaler(), ["x"]))
    found = {
        "generator": np.random.default_rng(0),
        "random state": np.random.RandomState(0),
        "seed sequence": np.random.SeedSequence(0).spawn(2),
        "masked": np.ma.masked_less([1, 2, 3], 2),
        "records": np.ones(3, np.dtype([("a", "i1"), ("b", "f8")], align=True)),
        "view": X[::2, 1:],
        "ufunc": np.log1p,
        "polynomial": np.polynomial.Polynomial([1, 2]),
        "timestamp": pd.Timestamp("2020", tz="UTC"),
        "periods": [pd.Timedelta("1h"), pd.Period("2020-01"), pd.NA, pd.NaT, pd.Interval(0, 1)],
        "grouped": frame(10).groupby(["text", "kind"], observed=True).x.mean(),
        "expression": (pl.col("x") * 2).alias("y"),
        "lazy frame": pl.LazyFrame({"x": [1, 2]}).filter(pl.col("x") > 1),
        "distribution": scipy.stats.loguniform(1e-3, 1),
        "discrete": scipy.stats.randint(1, 5),
        "family": scipy.stats.norm,
        "multivariate": scipy.stats.multivariate_normal([0, 0]),
        "test result": scipy.stats.ttest_ind(X[:, 0], X[:, 1]),
        "spline": scipy.interpolate.CubicSpline([0, 1, 2], [0, 1, 4]),
        "unfitted": make_pipeline(StandardScaler(), SVC()),
        "pipeline": make_pipeline(columns, LogisticRegression()).fit(frame(60), y),
        "forest": RandomForestClassifier(3, random_state=0).fit(X, y),
        "large forest": RandomForestClassifier(100, random_state=0).fit(X, X[:, 0] % 0.1 > 0.05),
        "boosting": HistGradientBoostingClassifier(max_iter=3, random_state=0).fit(X, y),
        "neighbours": KNeighborsClassifier().fit(X, y),
        "search": GridSearchCV(SVC(), {"C": [1, 2]}, cv=KFold(3, shuffle=True, random_state=0)),
        "scorer": make_scorer(mean_absolute_error),
        "pydantic": Settings(rate=2, inner=Inner[int](item=1)),
        "pydantic class": Settings,
        "pydantic dataclass": Checked(2),
        "attrs": Net([Layer(4)]),
        "config": OmegaConf.create({"a": {"b": [1, 2]}, "c": "${a.b}"}),
        "part of a config": OmegaConf.create({"a": {"b": "${c}"}, "c": 1}).a,
        "structured config": OmegaConf.structured(Schema),
    }
    for size, rows in (("small", 4), ("large", 20_000)):
        plain = {"x": list(range(rows)), "text": [f"a rather long row {n}" for n in range(rows)]}
        found |= {
            f"{size} array": np.arange(rows) / 3,
            f"{size} frame": frame(rows),
            f"{size} series": frame(rows).set_index("when").text,
            f"{size} polars": pl.DataFrame(plain).with_columns(
                kind=pl.col("text").cast(pl.Categorical)
            ),
            f"{size} arrow": pa.table(plain),
            f"{size} sparse": scipy.sparse.eye(rows, format="csr"),
        }
    return found
