import pandas as pd
from sklearn.datasets import load_wine


def load() -> pd.DataFrame:
    """178 wines, with 13 measurements and the `target` grower of each."""
    return load_wine(as_frame=True).frame
