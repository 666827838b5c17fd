"""Learning from CSV and Parquet files, with no code."""
