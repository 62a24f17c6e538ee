delimiter: null  # between cells: one character, or tab, space, comma, semicolon; null: detect
decimal: null  # the decimal mark, point or comma; null: detect
encoding: null  # of the text, such as cp1250; null: detect UTF-8, UTF-16 or Windows-1252
header_row: null  # the row of column names, from 1; 0: none, so columns are named 1, 2, ...; null: detect
sheet: null  # of a spreadsheet; null: the one that has the named columns
comment: null  # skip the lines that start with this; null: those that start with #, %, // or | and cannot be data
quotes: null  # whether double quotes enclose cells, or are ordinary characters; null: detect
