"""One of two DDP ranks on gloo. It tunes a trainer, and compares its run with an untuned one."""

import gc
import json
import os
import sys
from pathlib import Path

folder, framework = Path(sys.argv[1]), sys.argv[2]
journal = folder / "tune.jsonl"

if framework == "transformers":
    from transformers_tune_support import build, outcome

    from paceline.transformers import Scheduler, tune

    def run(plan=None):
        trainer = build(folder / "output", ddp_backend="gloo")
        tuning = None if plan else tune(trainer, start=0.01, journal=journal)
        trainer.add_callback(Scheduler(plan or tuning.plan))
        result = outcome(trainer)
        assert type(trainer.model_wrapped).__name__ == "DistributedDataParallel"
        return tuning, result

else:
    from lightning_tune_support import build, outcome

    from paceline.lightning import Scheduler, tune

    def run(plan=None):
        trainer, model, *data = job = build(folder / "output", strategy="ddp", devices=2)
        tuning = None if plan else tune(trainer, model, *data, journal=journal)
        trainer.callbacks.append(Scheduler(plan or tuning.plan))
        return tuning, outcome(*job)


gc.freeze()  # Each trial collects garbage, and the modules would make that slow.
tuning, tuned = run()
result = [tuned == run(tuning.plan)[1], tuning.rate, tuning.trials]
(folder / f"{os.environ['RANK']}.json").write_text(json.dumps(result))
