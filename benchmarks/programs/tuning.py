"""An Optuna ask-and-tell loop: `tuning.py pool|batch SLOTS TRIALS`. Each trial notes its times."""

import os
import sys
import time
from concurrent.futures import FIRST_COMPLETED, ProcessPoolExecutor, wait

import optuna


def objective(x: float, seconds: float, ledger: str) -> float:
    began = time.time()
    time.sleep(seconds)
    with open(ledger, "a") as file:
        print(x, began, time.time(), file=file)
    return (x - 2) ** 2


def main(way: str, slots: int, count: int) -> None:
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    study = optuna.create_study(sampler=optuna.samplers.RandomSampler(seed=0))
    trials, ledger = {}, os.path.abspath("ledger")

    def ask(submit):
        if len(study.get_trials(deepcopy=False)) < count:
            trial = study.ask()
            x, seconds = trial.suggest_float("x", -10, 10), trial.suggest_float("s", 0.5, 1.5)
            trials[submit(x, seconds, ledger)] = trial

    if way == "pool":
        with ProcessPoolExecutor(slots) as pool:
            for _ in range(slots):
                ask(lambda *args: pool.submit(objective, *args))
            while trials:
                for future in wait(trials, return_when=FIRST_COMPLETED).done:
                    study.tell(trials.pop(future), future.result())
                    ask(lambda *args: pool.submit(objective, *args))
    else:
        from batchyard import Batch

        batch = Batch("tuning")
        task = batch.task(objective)
        with batch.start(parallel=slots, quiet=True) as run:
            for _ in range(slots):
                ask(task)
            for job in run.as_completed():
                study.tell(trials.pop(job), job.result())
                ask(task)
    print(study.best_value)


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]), int(sys.argv[3]))
