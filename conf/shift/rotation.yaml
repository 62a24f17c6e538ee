# The clients fall into equal groups, and each group's images are turned by its own angle.
# code: fl_experiments.data.shifts.Rotation
defaults: [rotation_schema]
groups: 4  # [at least 1] how many; the first is not turned
degrees: null  # [float; from -360 to 360] the angle from one group to the next, anticlockwise; null: 360 / groups
