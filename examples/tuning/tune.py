"""Tunes three models on the wine data that ships with scikit-learn, with a job for each candidate.

    batchyard run tune.py              on this machine
    batchyard run tune.py --on slurm   on a cluster
    python tune.py --direct            in this process, without batchyard

Edit one function in src/tuning/models.py and run it again: only that model's candidates are fitted.
"""

import sys
from pathlib import Path

import pandas as pd

from batchyard import Batch

# An editable install of the package would do the same.
sys.path.insert(0, str(Path(__file__).parent / "src"))

from tuning import data, models, search
from tuning.config import CONFIG

CONFIG.folds = 4
GRIDS = {
    models.logistic: {"strength": [0.01, 1, 100]},
    models.neighbours: {"count": [3, 15]},
    models.forest: {"depth": [1, 4]},
}
CANDIDATES = [(model, params) for model in GRIDS for params in search.combinations(GRIDS[model])]


def directly() -> pd.DataFrame:
    wines = data.load()
    return search.ranking([search.evaluate(model, params, wines) for model, params in CANDIDATES])


def as_jobs() -> pd.DataFrame:
    batch = Batch("tuning")
    wines = batch.python(data.load, name="load")
    scores = [
        batch.python(search.evaluate, model, params, wines, name=search.label(model, params))
        for model, params in CANDIDATES
    ]
    ranking = batch.python(search.ranking, scores, name="ranking")
    batch.run()
    return ranking.result()


if __name__ == "__main__":
    print((directly() if "--direct" in sys.argv else as_jobs()).to_string())
