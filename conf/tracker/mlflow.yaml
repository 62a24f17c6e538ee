# Also sends the settings and each round's metrics to MLflow. Needs the extra mlflow.
# code: fl_experiments.app.run.trackers.Mlflow
defaults: [mlflow_schema]
uri: null  # [str] a tracking server or database; null: MLFLOW_TRACKING_URI, else mlflow.db in the working folder
experiment: fl_experiments  # the MLflow experiment that holds the runs; it is created if need be
