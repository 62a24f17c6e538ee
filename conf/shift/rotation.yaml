# The clients fall into equal groups, and each group's images are turned by its own angle.
defaults: [rotation_schema]
groups: 4  # how many; the first is not turned
degrees: null  # the angle from one group to the next, anticlockwise; null: 360 / groups
