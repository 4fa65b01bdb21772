"""Table readers (delimited text, JSON Lines, workbooks, Parquet, data frames) and value conversion."""
