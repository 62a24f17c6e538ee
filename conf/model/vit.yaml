# A small Vision Transformer with LayerNorm. With patch=16 and depth=12 it is ViT-Tiny.
# name: ViT
# code: fl_experiments.models.vit.Vit
defaults: [vit_schema]
patch: 4  # [at least 1] the side of a patch, in pixels; it must divide the images' sides
width: 192  # [at least 1] of a token
depth: 6  # [from 1 to 1000] blocks
heads: 3  # [at least 1] of attention; they must divide the width
dropout: 0.0  # [at least 0 and below 1; tuned] after the positions are added, and in each block
