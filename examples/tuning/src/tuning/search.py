import pandas as pd
from sklearn.model_selection import ParameterGrid, StratifiedKFold, cross_val_score

from .config import CONFIG


def combinations(grid: dict[str, list]) -> list[dict]:
    return list(ParameterGrid(grid))


def label(model, params: dict) -> str:
    return f"{model.__name__}/" + ",".join(f"{name}={value}" for name, value in params.items())


def evaluate(model, params: dict, table: pd.DataFrame) -> pd.DataFrame:
    """One row for each fold, with the score of `model(**params)` on it."""
    folds = StratifiedKFold(CONFIG.folds, shuffle=True, random_state=CONFIG.seed)
    features, target = table.drop(columns="target"), table["target"]
    scores = cross_val_score(model(**params), features, target, cv=folds, scoring=CONFIG.scoring)
    return pd.DataFrame({"candidate": label(model, params), "score": scores})


def ranking(scores: list[pd.DataFrame]) -> pd.DataFrame:
    """The candidates, best first."""
    summary = pd.concat(scores).groupby("candidate")["score"].agg(["mean", "std", "count"])
    return summary.sort_values("mean", ascending=False)
