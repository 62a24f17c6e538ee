# UCI Heart Disease from four hospitals, prepared and split as FLamby's Fed-Heart-Disease.
defaults: [flamby_heart_schema, _splitting]
path: null  # a CSV file of the four UCI files, with their column names and a column "hospital"; required
