"""Readers and writers of log files: CSV, Parquet and Minari."""
