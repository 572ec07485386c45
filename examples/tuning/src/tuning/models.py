from sklearn.ensemble import RandomForestClassifier
from sklearn.linear_model import LogisticRegression
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from .config import CONFIG


def logistic(strength: float):
    return make_pipeline(StandardScaler(), LogisticRegression(C=1 / strength))


def neighbours(count: int):
    return make_pipeline(StandardScaler(), KNeighborsClassifier(count))


def forest(depth: int):
    return RandomForestClassifier(n_estimators=30, max_depth=depth, random_state=CONFIG.seed)
