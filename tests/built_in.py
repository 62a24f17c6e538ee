"""The code of built-in options, for tests that call it directly. What a call leaves out comes from conf/."""

import functools
import inspect
import pkgutil

from fl_experiments.app.config import schemas
from fl_experiments.app.config.upgrade import with_defaults


def configured(group, name):
    """An option's class or function, with the defaults of its YAML file."""
    option = schemas.OPTIONS[group, name]
    code = pkgutil.resolve_name(option.code)

    @functools.wraps(code)  # which also keeps a class's own attributes
    def call(*arguments, **keys):
        parameters = inspect.signature(code).parameters
        takes_any_key = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
        accepted = set(option.keys if takes_any_key else parameters)
        positional = set(list(parameters)[: len(arguments)])
        defaults = with_defaults({"_target_": option.target})
        from_conf = {key: value for key, value in defaults.items() if key in accepted - positional}
        return code(*arguments, **from_conf | keys)

    return call


arrays = configured("data", "arrays")
cifar10 = configured("data", "cifar10")
cifar100 = configured("data", "cifar100")
emnist = configured("data", "emnist")
fashion_mnist = configured("data", "fashion_mnist")
flamby_heart = configured("data", "flamby_heart")
hf = configured("data", "hf")
images = configured("data", "images")
leaf = configured("data", "leaf")
mnist = configured("data", "mnist")
sequences = configured("data", "sequences")
svhn = configured("data", "svhn")
synthetic = configured("data", "synthetic")
table = configured("data", "table")
text = configured("data", "text")
Auto = configured("partition", "auto")
Classes = configured("partition", "classes")
Dirichlet = configured("partition", "dirichlet")
FromFile = configured("partition", "file")
Natural = configured("partition", "natural")
Quantity = configured("partition", "quantity")
Shards = configured("partition", "shards")
LabelNoise = configured("shift", "label_noise")
Noise = configured("shift", "noise")
Rotation = configured("shift", "rotation")
cnn = configured("model", "cnn")
lenet = configured("model", "lenet")
mlp = configured("model", "mlp")
resnet18 = configured("model", "resnet18")
resnet = configured("model", "resnet")
vgg = configured("model", "vgg")
vit = configured("model", "vit")
CausalLm = configured("model", "hf_causal_lm")
Classifier = configured("model", "hf_classifier")
ImageClassifier = configured("model", "hf_image_classifier")
MaskedLm = configured("model", "hf_masked_lm")
Bce = configured("loss", "bce")
BceWithLogits = configured("loss", "bce_with_logits")
CrossEntropy = configured("loss", "cross_entropy")
Kl = configured("loss", "kl")
L1 = configured("loss", "l1")
Mse = configured("loss", "mse")
Nll = configured("loss", "nll")
adamw = configured("optimizer", "adamw")
FedAdagrad = configured("server_optimizer", "fedadagrad")
FedAdam = configured("server_optimizer", "fedadam")
FedYogi = configured("server_optimizer", "fedyogi")
Quantize = configured("compression", "quantize")
TopK = configured("compression", "top_k")
Krum = configured("aggregator", "krum")
Bulyan = configured("aggregator", "bulyan")
TrimmedMean = configured("aggregator", "trimmed_mean")
GeometricMedian = configured("aggregator", "geometric_median")
CenteredClip = configured("aggregator", "centered_clip")
Bucketing = configured("mixing", "bucketing")
NearestNeighbourMixing = configured("mixing", "nnm")
CentralPrivacy = configured("privacy", "central")
