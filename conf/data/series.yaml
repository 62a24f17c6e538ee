# Your own time series to forecast: a table with a row for each step of each client. It is split by time.
# code: fl_experiments.data.sources.series.series
defaults: [series_schema, _splitting, _columns, _layout]
path: null  # [path] a file, a folder or a pattern; required
label: null  # [any] the column to forecast, or a list of columns; required
client: null  # [str] the column that names each row's client; null: each of several files is one, else the partition deals out the windows
series: null  # [str] the column that tells a client's several series apart, such as its meters; null: a client has one
time: null  # [str] the column of time stamps; null: the one named time, date, timestamp or the like; "": the rows are evenly spaced and in order
time_format: null  # [str] how the stamps are written, as '%d.%m.%Y %H:%M'; null: numbers, or ISO 8601
window: 24  # [at least 2] the steps that the model reads
horizon: 1  # [at least 1] the steps after those that it forecasts
gaps: skip  # [skip | ignore] where stamps are not one step apart: skip the windows there, or ignore it, as for trading days
cuts: shared  # [shared | each] the validation and test periods begin at one time for all series, or at each series' own shares
marks: null  # [bool] false reads files and columns with words such as test as any others; null: refuse them, since time decides the split
lookalikes: refuse  # [refuse | merge | keep] clients that differ only in letter case, spacing or a full stop
