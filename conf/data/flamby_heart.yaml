# UCI Heart Disease from four hospitals, prepared and split as FLamby's Fed-Heart-Disease.
# name: Fed-Heart-Disease
# code: fl_experiments.data.sources.flamby_heart.flamby_heart
defaults: [flamby_heart_schema, _splitting]
path: null  # [path] a CSV file of the four UCI files, with their column names and a column "hospital"; required
scale: client  # [client | pooled] whose training rows standardise the training rows: the client's, or pooled as for FLamby's centralized run
test_scale: pooled  # [client | pooled] the same for the test rows; FLamby's pooled test set has pooled
