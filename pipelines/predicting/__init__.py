"""`predict` into Parquet: in parts that survive a kill, on Ray Data or in this process."""
