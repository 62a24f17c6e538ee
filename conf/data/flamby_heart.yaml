# UCI Heart Disease from four hospitals, prepared and split as FLamby's Fed-Heart-Disease.
# name: Fed-Heart-Disease
defaults: [flamby_heart_schema, _splitting]
path: null  # a CSV file of the four UCI files, with their column names and a column "hospital"; required
scale: client  # whose training rows standardise the training rows: the client's, or pooled as for FLamby's centralized run
test_scale: pooled  # the same for the test rows; FLamby's pooled test set has pooled
