# Centred clipping: the updates are clipped around the last round's result (Karimireddy et al., 2021).
# name: Centred clipping
defaults: [centered_clip_schema]
radius: null  # the largest distance from the centre; null: the updates' median distance
iterations: 3  # how often the centre moves in a round
