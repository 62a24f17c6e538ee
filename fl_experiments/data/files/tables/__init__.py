"""Tables: from delimited text, JSON, Parquet and spreadsheets to inputs and labels."""
