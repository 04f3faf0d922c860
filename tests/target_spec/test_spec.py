import contextlib

import pytest
import tvm
from hypothesis import given, settings
from hypothesis import strategies as st

from bridge.relay_ops.errors import TargetError
from bridge.targets import host
from bridge.targets.cpu.isa import arm, isa_of
from bridge.targets.spec import architecture, cpu_features, describe, parse_target, required_features

pytestmark = pytest.mark.skipif(host.architecture() != "x86_64", reason="names x86 CPUs")


@pytest.mark.parametrize(
    "target", ["llvm", " llvm -mcpu=native ", {"kind": "llvm"}, tvm.target.Target("llvm")]
)
def test_plain_llvm_has_exactly_this_cpus_features(target):
    assert required_features(parse_target(target)) == sorted(host.features())


@pytest.mark.parametrize("actual", ["x86-64", "haswell", "alderlake", "sapphirerapids"])
def test_a_virtual_machine_that_hides_or_adds_features(monkeypatch, actual):
    features = required_features(parse_target(f"llvm -mcpu={actual}"))
    monkeypatch.setattr(host, "features", lambda: frozenset(features))
    assert required_features(parse_target("llvm")) == features


@pytest.mark.parametrize(
    "target",
    [
        "llvm -mcpu=haswell -mattr=+avxvnni,-fma",
        "llvm  --mattr=+avxvnni,-fma\t--mcpu=haswell",
        '{"kind": "llvm", "mcpu": "haswell", "mattr": ["+avxvnni", "-fma"]}',
        {"kind": "llvm", "mcpu": "haswell", "mattr": "+avxvnni,-fma"},
        tvm.target.Target({"kind": "llvm", "mcpu": "haswell", "mattr": ["+avxvnni", "-fma"]}),
    ],
)
def test_every_spelling_gives_the_same_target(target):
    parsed = parse_target(target)
    assert describe(parsed) == "llvm -mcpu=haswell -mattr=+avxvnni,-fma"
    assert cpu_features(parsed) & {"avx2", "avxvnni", "fma", "avx512f"} == {"avx2", "avxvnni"}


def test_the_strings_of_tvm_0_19():
    assert describe(parse_target("llvm -keys=cpu -mcpu=haswell")) == "llvm -mcpu=haswell"
    arm = parse_target(
        "llvm -keys=arm_cpu,cpu -device=arm_cpu -model=bcm2711 -mtriple=aarch64-linux-gnu -mattr=+neon"
    )
    assert describe(arm) == "llvm -mattr=+neon -mtriple=aarch64-linux-gnu"
    assert str(parse_target("cuda -arch=sm_80, llvm")) == str(parse_target("cuda -arch=sm_80"))
    assert parse_target("llvm -mcpu=haswell,cuda -arch=sm_80").host.attrs["mcpu"] == "haswell"


@pytest.mark.parametrize(
    ("target", "isa"),
    [
        ("llvm -device=arm_cpu -mattr=+neon", arm.NEON),
        (
            "llvm -keys=arm_cpu,cpu -device=arm_cpu -model=rk3399 -mtriple=aarch64-linux-gnu -mattr=+neon",
            arm.NEON,
        ),
        (
            "llvm -device=arm_cpu -model=bcm2711 -mtriple=aarch64-linux-gnu -mattr=+neon -mcpu=cortex-a72",
            arm.NEON,
        ),
        ("llvm --device=arm_cpu --mtriple=aarch64-linux-gnu -mattr=+v8.2a,+dotprod", arm.DOT_PRODUCT),
        ("llvm -device=arm_cpu -mtriple=aarch64-none-linux-gnu -mattr=+v8.2a,+i8mm -num-cores=4", arm.I8MM),
        ("llvm -mcpu=cortex-a76", arm.DOT_PRODUCT),
        ("llvm -mcpu=neoverse-v2", arm.I8MM),
        ("llvm -mcpu=neoverse-v1 -mattr=-i8mm", arm.DOT_PRODUCT),
    ],
)
def test_arm_targets_get_their_kernels(target, isa):
    parsed = parse_target(target)
    assert isa_of(parsed) == isa == isa_of(parse_target(describe(parsed)))


def test_arm_features_that_a_loader_cannot_check_are_off():
    features = cpu_features(parse_target("llvm -mcpu=c1-ultra"))
    assert "i8mm" in features and not features & {"mops", "sme", "sme2"}


@pytest.mark.parametrize(
    ("target", "message"),
    [
        ("llvm -device=arm_cpu -model=bcm2837 -mtriple=armv7l-linux-gnueabihf -mattr=+neon", "64-bit Linux"),
        ("llvm -mcpu=cortex-a72 -mattr=-neon", "with NEON"),
        ("llvm -mcpu=haswell -mattr=+neon", "no aarch64 CPU named 'haswell'"),
    ],
)
def test_arm_targets_that_are_refused(target, message):
    with pytest.raises(TargetError, match=message):
        parse_target(target)


def test_overrides_replace_options():
    assert describe(parse_target("llvm -mcpu=haswell", {"mcpu": "znver4"})) == "llvm -mcpu=znver4"


def test_features_that_a_loader_cannot_check_are_off():
    features = cpu_features(parse_target("llvm -mcpu=diamondrapids"))
    assert "avx512vnni" in features and not features & {"avx10.2", "avxvnniint8", "egpr"}


def test_another_architecture():
    target = parse_target("llvm -mtriple=aarch64-linux-gnu -mcpu=neoverse-n1")
    assert architecture(target) == "aarch64" and "dotprod" in required_features(target)


def test_the_host_code_of_a_cuda_target_runs_on_any_cpu():
    target = parse_target("cuda -arch=sm_80")
    assert target.attrs["arch"] == "sm_80" and required_features(target.host) == []
    assert str(parse_target(target)) == str(target)


@pytest.mark.skipif(tvm.cuda().exist, reason="this machine has a card")
def test_plain_cuda_with_no_card_asks_for_an_arch():
    with pytest.raises(TargetError, match="-arch=sm_90"):
        parse_target("cuda")


@pytest.mark.parametrize(
    ("target", "message"),
    [
        ("", "A target is a string"),
        (None, "A target is a string"),
        ("opencl", "'opencl' is not a kind"),
        ("llvm, llvm", "Cannot read 'llvm'"),
        ("llvm -mcpu haswell", "Cannot read '-mcpu'"),
        ("llvm -mcpu=haswell -mcpu=znver4", "once"),
        ("llvm -mcpu=hasswell", "no x86_64 CPU named 'hasswell'"),
        ("llvm -mcpu=i386", "not a 64-bit"),
        ("llvm -mattr=avx2", "with signs"),
        ("llvm -mattr=+avx9", "feature 'avx9'"),
        ("llvm -mattr=-sse2", "SSE2"),
        ("llvm -mtriple=nonsense", "triple"),
        ("llvm -arch=sm_90", "no option 'arch'"),
        ({"kind": "llvm", "fast-math": True}, "no option 'fast-math'"),
        ("cuda -arch=90", "sm_75, sm_80"),
        ("cuda -arch=sm_61", "sm_75, sm_80"),
        ("{llvm}", "not valid JSON"),
    ],
)
def test_bad_targets(target, message):
    with pytest.raises(TargetError, match=message):
        parse_target(target)


NAMES = st.sampled_from(["mcpu", "mattr", "mtriple", "arch", "num-cores", "host", "kind", "mabi"])
VALUES = st.text(max_size=4) | st.sampled_from(
    [
        "haswell",
        "native",
        "generic",
        "+avx2",
        "-avx,+sse4.2",
        "aarch64-linux-gnu",
        "sm_90",
        "4",
        "llvm",
        "cuda",
    ]
)
KINDS = st.sampled_from(["llvm", "llvm", "cuda", "c"])
STRINGS = st.builds(
    lambda kind, options: " ".join([kind, *(f"-{name}={value}" for name, value in options)]),
    KINDS,
    st.lists(st.tuples(NAMES, VALUES), max_size=3),
)
DICTS = st.builds(
    lambda kind, options: {"kind": kind, **options},
    KINDS,
    st.dictionaries(NAMES, VALUES | st.none() | st.integers() | st.lists(VALUES, max_size=2), max_size=2),
)


@settings(max_examples=400)
@given(STRINGS | DICTS | st.text(max_size=12))
def test_any_target_is_refused_or_survives_a_round_trip(target):
    parsed = None
    with contextlib.suppress(TargetError):
        parsed = parse_target(target)
    if parsed is not None:
        assert describe(parse_target(describe(parsed))) == describe(parse_target(parsed)) == describe(parsed)
