"""A Celery application. Run with a name, it sends that task."""

import os
import sys
import time
from pathlib import Path

from celery import Celery, signals

app = Celery("tasks", broker="redis://{REDIS_HOST}:{REDIS_PORT}".format_map(os.environ))
notes = Path(os.environ["NOTES"])


@app.task(name="work")
def work(name):
    (notes / f"{name}.begun").touch()
    while not (notes / "go").exists():
        time.sleep(0.02)
    (notes / f"{name}.done").write_text(os.environ["VERSION"])


@signals.worker_shutting_down.connect
def note_the_signal(**_):
    (notes / "stopping").touch()


if __name__ == "__main__":
    work.apply_async([sys.argv[1]], retry=False)
