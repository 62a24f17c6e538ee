# Any model of timm's, with the size and normalisation that its weights expect. Name it as timm does, as in resnet18.
# code: fl_experiments.models.vision.Timm
defaults: [timm_schema, _pretrained]
size: null  # [int; from 8 to 4096] the side, in pixels, to which the preprocessing brings images; null: the model's own, often 224
pretrained: true  # false: timm's own initial weights, and no download
head: by_name  # [by_name | by_position | new] for a head with as many outputs as the data: match its labels by_name or by_position, or take a new one
