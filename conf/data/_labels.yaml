label_map: null  # new names for labels, as {OLD:NEW} or {NEW:[OLD,OLD]}; OLD:null leaves those rows out
new_classes: refuse  # a class that only test or validation rows have: refuse, skip its rows, or add it so that they count as mistakes
