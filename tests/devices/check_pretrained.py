"""Instruction tuning and image backbones on the accelerator."""

import transformers as tf

from tests.data.sources.test_instructions import with_template, written
from tests.devices.check_training import assert_agrees_and_resumes
from tests.models.test_export import saved
from tests.models.test_vision import DATA, with_processor


def test_instruction_tuning(tmp_path):
    file = written(tmp_path / "d.csv", [{"p": "to be " * (n % 3 + 1), "r": "a b c"[: 1 + n % 5]} for n in range(12)])
    data = f"data=text data.path={file} data.prompt=p data.response=r partition.clients=2 local.steps=1"
    model = f"model=hf_causal_lm model.name={with_template(saved('llama', tmp_path / 'base'))} model.lora.rank=2"
    assert_agrees_and_resumes(f"{data} {model}", tmp_path, tolerance=1e-6)  # Llama normalises in float32


def test_an_image_backbone(tmp_path):
    config = tf.ResNetConfig(embedding_size=4, hidden_sizes=[4], depths=[1], layer_type="basic")
    tf.ResNetForImageClassification(config).save_pretrained(name := with_processor(tmp_path / "base", "ConvNext"))
    overrides = f"model=hf_image_classifier model.name={name} engine=loop local.steps=1"
    assert_agrees_and_resumes(overrides, tmp_path, data=DATA)
