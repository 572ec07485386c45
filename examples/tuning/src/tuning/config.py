from dataclasses import dataclass


@dataclass
class Config:
    folds: int = 5
    seed: int = 0
    scoring: str = "neg_log_loss"


CONFIG = Config()
"""The script may change this. Jobs get it as the script has it."""
