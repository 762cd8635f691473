"""Offline batch jobs that survive being killed."""

from pdecode.batch.job import BatchSummary, read_records, run_batch
