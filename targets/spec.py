"""Turn what a user writes for a target into a checked `tvm.target.Target`."""

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import tvm
from tvm.target import Target, codegen

from bridge.relay_ops.errors import TargetError
from bridge.targets import host

TargetLike: TypeAlias = str | Mapping[str, Any] | Target

MAX_TARGETS = 16
CUDA_ARCHS = (75, 80, 86, 87, 88, 89, 90, 100, 103, 110, 120, 121)

_OPTIONS: dict[str, dict[str, type]] = {
    "llvm": {"mcpu": str, "mattr": list, "mtriple": str, "num-cores": int},
    "cuda": {
        "arch": str,
        "max_num_threads": int,
        "max_threads_per_block": int,
        "max_shared_memory_per_block": int,
        "registers_per_block": int,
        "l2_cache_size_bytes": int,
        "thread_warp_size": int,
    },
}
# Not every Linux lists these extensions, so a loader could not check for them. They are never used.
_UNCHECKABLE = {
    "x86_64": re.compile(r"avx10.*|avxvnniint\d+|avxifma|avxneconvert|egpr|push2pop2|ppx|ndd|ccmp|nf|cf|zu"),
    "aarch64": re.compile(r"cssc|mops|hbc|cmpbr|fprcvt|faminmax|lut|fp8.*|sme.*|sve2p.*|sve-(?!bitperm).*"),
}
_BASELINES = {
    "x86_64": ({"64bit", "64bit-mode", "sse2"}, "a 64-bit x86 CPU with SSE2. The oldest is -mcpu=x86-64"),
    "aarch64": ({"neon"}, "a 64-bit Arm CPU with NEON. The oldest is -mcpu=cortex-a53"),
}
_TRIPLE = re.compile(r"(x86_64|aarch64)(-[a-z]+)?-linux(-gnu|-musl)?")
_LABELS = ("tag", "keys", "host", "device", "model")
"""TVM adds some of these, and 0.19 chose its schedules by the others. None changes the instructions."""
_EXAMPLES = '"llvm", "llvm -mcpu=haswell" or "cuda -arch=sm_90"'


def parse_target(target: TargetLike, overrides: Mapping[str, str] = {}) -> Target:
    """Plain "llvm" is this CPU and plain "cuda" is this machine's first card.

    `overrides` are options that replace the target's own, as `--target-llvm-mcpu` does.
    """
    given = {**_as_mapping(target), **overrides}
    kind = given.pop("kind", None)
    if not isinstance(kind, str) or kind not in _OPTIONS:
        raise TargetError(f"{kind!r} is not a kind of target that we compile for. Use {_EXAMPLES}.")
    host_target = given.pop("host", None) if kind == "cuda" else None
    options = {
        name: _checked(kind, name, value)
        for name, value in given.items()
        if name not in _LABELS and not str(name).startswith("feature.")
    }
    if kind == "llvm":
        return _cpu(options, is_arm=given.get("device") == "arm_cpu")
    if host_target is not None and _as_mapping(host_target).get("kind") != "llvm":
        raise TargetError('The host of a CUDA target must be an "llvm" target.')
    return _cuda(options, parse_target(host_target or "llvm -mcpu=generic"))


def parse_targets(
    targets: TargetLike | Sequence[TargetLike], overrides: Mapping[str, str] = {}
) -> list[Target]:
    """One target, or the several CPUs or cards that one artifact is to run on. Each comes once."""
    given = targets if isinstance(targets, list | tuple) else [targets]
    if not 1 <= len(given) <= MAX_TARGETS:
        raise TargetError(f"An artifact takes from 1 to {MAX_TARGETS} targets, not {len(given)}.")
    parsed = {describe(target): target for target in (parse_target(each, overrides) for each in given)}
    kinds = {
        "CPUs" if each.kind.name == "llvm" else f'cards with the host "{describe(each.host)}"'
        for each in parsed.values()
    }
    if len(kinds) > 1:
        raise TargetError(
            f"The targets of one artifact must all be CPUs, or cards with one host, not "
            f"{' and '.join(sorted(kinds))}. Compile an artifact for each."
        )
    return list(parsed.values())


def cpu_features(target: Target) -> frozenset[str]:
    """Every LLVM feature, such as "avx512vnni", that an llvm target's CPU and attributes turn on."""
    return frozenset(map(str, codegen.llvm_get_cpu_features(target)))


def architecture(target: Target) -> str:
    """The architecture of an llvm target, such as "x86_64"."""
    return host.architecture(str(target.attrs.get("mtriple", "")).partition("-")[0])


def cuda_arch(target: Target) -> int:
    """90 for sm_90, or 0 for a CPU."""
    return int(target.attrs["arch"].removeprefix("sm_")) if target.kind.name == "cuda" else 0


def required_features(target: Target) -> list[str]:
    """The extensions that a CPU must have to run code built for an llvm target."""
    return sorted(cpu_features(target) & host.FLAGS.get(architecture(target), {}).keys())


def describe(target: Target) -> str:
    """The target as `parse_target` reads it. That of a named Arm CPU is the same on any machine."""
    words, is_named = [target.kind.name], target.attrs.get("mcpu", "generic") != "generic"
    implied = [codegen.llvm_get_system_triple(), *["aarch64-linux-gnu"] * is_named]
    for name, kind in _OPTIONS[target.kind.name].items():
        if name in target.attrs and target.attrs[name] not in implied:
            value = target.attrs[name]
            words.append(f"-{name}={','.join(value) if kind is list else value}")
    return " ".join(words)


def _as_mapping(target: object) -> Mapping[str, Any]:
    if isinstance(target, Target):
        return dict(target.export())
    if isinstance(target, Mapping):
        return target
    if not isinstance(target, str) or not target.strip():
        raise TargetError(f"A target is a string such as {_EXAMPLES}, a dict or a Target, not {target!r}.")
    if target.lstrip().startswith("{"):
        try:
            return dict(json.loads(target))
        except (ValueError, RecursionError) as error:
            raise TargetError(f"The target {target!r} is not valid JSON: {error}.") from None
    # TVM 0.19 lists a card and its host with a comma between them.
    parts = sorted(re.split(r",\s*(?=(?:llvm|cuda)(?:\s|$))", target.strip()))
    if [part.split()[:1] for part in parts] == [["cuda"], ["llvm"]]:
        return {**_as_mapping(parts[0]), "host": parts[1] if " " in parts[1].strip() else None}
    kind, *words = target.split()
    options = {"kind": kind}
    for word in words:
        match = re.fullmatch(r"--?([\w-]+)=(.+)", word)
        if not match or match[1] in (*options, "tag", "host"):
            raise TargetError(
                f"Cannot read {word!r} in the target {target!r}. Give one target, and each of its options "
                f"once, as -name=value: {_EXAMPLES}."
            )
        options[match[1]] = match[2]
    return options


def _checked(kind: str, name: str, value: Any) -> Any:
    expected = _OPTIONS[kind].get(name)
    if expected is None:
        known = ", ".join(f"-{name}" for name in _OPTIONS[kind])
        raise TargetError(f"The {kind} target takes no option {name!r}. Its options are {known}.")
    if expected is int and re.fullmatch(r"[1-9][0-9]{0,11}", str(value)):
        return int(value)
    if expected is str and isinstance(value, str) and re.fullmatch(r"[\w.-]+", value, re.ASCII):
        return str(value)
    if expected is list and isinstance(value, str | list | tuple | tvm.ir.Array):
        items = value.split(",") if isinstance(value, str) else [str(item) for item in value]
        if all(re.fullmatch(r"[+-][a-z0-9][a-z0-9._-]*", item) for item in items):
            return items
    wanted = {int: "a positive integer", str: "one name", list: "features with signs, as in +avx2,-fma"}
    raise TargetError(f"The target option -{name} takes {wanted[expected]}, not {value!r}.")


def _known_cpus(triple: Mapping[str, str]) -> list[str]:
    return list(codegen.llvm_get_cpu_archlist(Target({"kind": "llvm", **triple})))


def _implied_triple(options: Mapping[str, Any], asked: Sequence[str], is_arm: bool) -> dict[str, str]:
    """None for this machine's architecture, unless the target names a CPU or a feature of the other."""
    if is_arm or "+neon" in asked:
        wanted = "aarch64"
    elif (cpu := options.get("mcpu", "generic")) in ("generic", "native"):
        return {}
    else:
        owners = (name for name in host.FLAGS if cpu in _known_cpus({"mtriple": f"{name}-linux-gnu"}))
        wanted = next(owners, host.architecture())
    return {} if wanted == host.architecture() else {"mtriple": f"{wanted}-linux-gnu"}


def _cpu(options: dict[str, Any], is_arm: bool) -> Target:
    asked = options.pop("mattr", [])
    if options.get("mtriple") == codegen.llvm_get_system_triple():  # TVM fills this into Target("llvm").
        del options["mtriple"]
    triple = (
        {"mtriple": options["mtriple"]} if "mtriple" in options else _implied_triple(options, asked, is_arm)
    )
    if triple and not _TRIPLE.fullmatch(triple["mtriple"]):  # TVM crashes on one that LLVM does not know.
        raise TargetError(
            f"Cannot compile for the triple {triple['mtriple']!r}. Use x86_64-linux-gnu or aarch64-linux-gnu: "
            "the system must be 64-bit Linux."
        )
    options |= triple
    generic, known_cpus = Target({"kind": "llvm", **triple}), _known_cpus(triple)

    def features(attributes: list[str]) -> frozenset[str]:
        return cpu_features(Target({"kind": "llvm", **options, "mattr": attributes}))

    attributes = []
    if options.get("mcpu", None if triple or asked else "native") == "native":
        if architecture(generic) != host.architecture():
            raise TargetError(f"-mcpu=native is this machine's CPU, which is not {architecture(generic)}.")
        options.setdefault("num-cores", host.physical_cores())
        detected = codegen.llvm_get_system_cpu()
        options["mcpu"] = detected if detected in known_cpus else "generic"
        # A virtual machine may hide features of the CPU that it names, or name an older one.
        implied = features([]) & host.FLAGS.get(host.architecture(), {}).keys()
        attributes += [f"+{feature}" for feature in sorted(host.features() - implied)]
        attributes += [f"-{feature}" for feature in sorted(implied - host.features())]
    elif options.get("mcpu", "generic") not in ("generic", *known_cpus):
        raise TargetError(
            f"LLVM knows no {architecture(generic)} CPU named {options['mcpu']!r}. Examples are haswell, "
            "cascadelake and znver4 for x86_64, and cortex-a72, neoverse-n1 and neoverse-v1 for aarch64."
        )
    for attribute in asked:
        if attribute[1:] not in features([f"+{attribute[1:]}"]):
            raise TargetError(f"LLVM knows no {architecture(generic)} feature {attribute[1:]!r} (in -mattr).")
    attributes += asked
    enabled, (baseline, oldest) = features(attributes), _BASELINES[architecture(generic)]
    if not baseline <= enabled or "soft-float" in enabled:
        raise TargetError(f"The target is not {oldest}.")
    if "i8mm" in enabled and "dotprod" not in enabled and "-dotprod" not in attributes:
        attributes.append("+dotprod")  # Every CPU with the one has the other.
    attributes += [
        f"-{name}" for name in sorted(enabled) if _UNCHECKABLE[architecture(generic)].fullmatch(name)
    ]
    return Target({"kind": "llvm", **options, **({"mattr": attributes} if attributes else {})})


def _cuda(options: dict[str, Any], host_target: Target) -> Target:
    if "arch" not in options:
        if not (found := host.first_card()):
            raise TargetError(
                'No CUDA card was found to detect. Name the one to compile for, as in "cuda -arch=sm_90".'
            )
        options["arch"] = f"sm_{found}"
    match = re.fullmatch(r"sm_([0-9]+)", options["arch"])
    if not match or match[1] not in map(str, CUDA_ARCHS):
        known = ", ".join(f"sm_{arch}" for arch in CUDA_ARCHS)
        raise TargetError(f"{options['arch']!r} is not a CUDA architecture that we compile for: {known}.")
    return Target({"kind": "cuda", "max_shared_memory_per_block": 48 * 1024, **options}, host=host_target)
