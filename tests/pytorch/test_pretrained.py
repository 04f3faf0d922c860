"""Models from Hugging Face, unedited."""

import itertools

import pytest
import torch

import bridge
from benchmarks.networks import DistilBert
from tests.pytorch import flows
from tests.pytorch.flows import assert_within_bound, ops_of

pytestmark = pytest.mark.slow

SUBJECTS = [
    "The film",
    "Her second novel, which I read on a night train last winter,",
    "This soup",
    "The service",
]
VERDICTS = [
    "is wonderful.",
    "was a waste of time.",
    "surprised me in the best way.",
    "is bland, slow and forgettable.",
    "never once disappoints.",
    "left me cold, " + "and then colder still, " * 30,
    "is not bad at all!",
    "could hardly have been worse.",
    "deserves every prize that it has won, and a few that it has not.",
]
SENTENCES = [" ".join(words) for words in itertools.product(SUBJECTS, VERDICTS)]


@pytest.fixture
def transformers():
    return pytest.importorskip("transformers")


def tokens(transformers, name, sentences, length, **options):
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    return dict(
        tokenizer(
            sentences,
            padding="max_length",
            truncation=True,
            max_length=length,
            return_tensors="pt",
            **options,
        )
    )


FLOWS = {
    "quantize_dynamic": lambda model, _: flows.dynamic(model),
    "PT2E dynamic": lambda model, batch: flows.pt2e(model, (), batch, is_dynamic=True),
    "PT2E static": lambda model, batch: flows.pt2e(model, (), batch),
}


@pytest.mark.parametrize("flow", FLOWS)
def test_distilbert_gives_the_labels_of_pytorchs_int8_model(transformers, flow):
    model = transformers.AutoModelForSequenceClassification.from_pretrained(DistilBert.NAME)
    batches = [
        tokens(transformers, DistilBert.NAME, sentence, 128, return_token_type_ids=False)
        for sentence in SENTENCES
    ]
    unpadded = next(batch for batch in batches if batch["attention_mask"].all())
    quantized = FLOWS[flow](model, unpadded)
    mod = bridge.from_pytorch_quantized(quantized, unpadded)
    assert ops_of(mod)["qnn.dense"] == 38
    compiled = bridge.compile(mod)
    ours, theirs, exact = (
        torch.cat([run(**batch)["logits"] for batch in batches]) for run in (compiled, quantized, model)
    )
    assert torch.equal(ours.argmax(1), theirs.argmax(1)) and 10 < ours.argmax(1).sum() < 26
    assert_within_bound(ours, theirs, exact)


def check_encoder(model, batch, output, flow):
    quantized = FLOWS[flow](model, batch)
    mod = bridge.from_pytorch_quantized(quantized, batch)
    assert ops_of(mod)["qnn.dense"] >= sum(isinstance(module, torch.nn.Linear) for module in model.modules())
    assert_within_bound(*(run(**batch)[output] for run in (bridge.compile(mod), quantized, model)))


@pytest.mark.parametrize("flow", ["quantize_dynamic", "PT2E static"])
def test_minilm(transformers, flow):
    name = "sentence-transformers/all-MiniLM-L6-v2"
    batch = tokens(transformers, name, SENTENCES[::5], 32)
    check_encoder(transformers.AutoModel.from_pretrained(name), batch, "last_hidden_state", flow)


@pytest.mark.parametrize("flow", ["quantize_dynamic", "PT2E dynamic"])
def test_vit(transformers, flow):
    model = transformers.AutoModelForImageClassification.from_pretrained("google/vit-base-patch16-224")
    images = torch.nn.functional.interpolate(torch.rand(4, 3, 12, 12) * 2 - 1, 224, mode="bicubic")
    check_encoder(model, {"pixel_values": images}, "logits", flow)
