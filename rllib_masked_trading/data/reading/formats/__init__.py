"""From a file's bytes to tables of cells: delimited text, workbooks, JSON and Parquet."""
