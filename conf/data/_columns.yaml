columns: null  # [any] the input columns; null: all that have no other role
drop: null  # [any] columns to leave out
numeric: null  # [any] columns to read as numbers, in which words become gaps
categorical: null  # [any] columns to read as categories, even if they hold numbers
scale: pooled  # [pooled | client | none] standardise numbers by the training rows of all clients (pooled), of each (client), or not (none)
fit_path: null  # [path] a public table with the same columns, which gives the scales and categories; null: the training rows
