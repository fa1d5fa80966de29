"""The way into a job that a fit takes, with its events and its backend."""

from roundel._job import run
from roundel._job.engine import Workers, open_frame
from roundel._job.task import ShardOptions


def run_job(fn, df, num_proc=None, backend=None, on_event=None, repeatable=False, **shard):
    workers = Workers(num_proc, repeatable=repeatable)
    return run.run_job(fn, open_frame(df, backend), workers, ShardOptions(**shard), on_event=on_event)


def schema_of(df):
    return open_frame(df).schema
