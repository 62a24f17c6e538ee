# Centred clipping: the updates are clipped around the last round's result (Karimireddy et al., 2021).
# name: Centred clipping
# code: fl_experiments.parts.robustness.reducers.CenteredClip
defaults: [centered_clip_schema]
radius: null  # [float; above 0] the largest distance from the centre; null: the updates' median distance
iterations: 3  # [from 1 to 10000] how often the centre moves in a round
