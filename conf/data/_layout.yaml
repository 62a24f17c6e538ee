delimiter: null  # [str] between cells: one character, or tab, space, comma, semicolon; null: detect
decimal: null  # [point | comma | . | ,] the decimal mark; null: detect
encoding: null  # [str] of the text, such as cp1250; null: detect UTF-8, UTF-16 or Windows-1252
header_row: null  # [int; at least 0 and at most the limit on rows] the row of column names, from 1; 0: none, so columns are named 1, 2, ...; null: detect
sheet: null  # [str] of a spreadsheet; null: the one that has the named columns
comment: null  # [str] skip the lines that start with this; null: those that start with #, %, // or | and cannot be data
quotes: null  # [bool] whether double quotes enclose cells, or are ordinary characters; null: detect
