"""Measures Baton beside stock vLLM on one machine. README.md has examples and defines the measures."""

import argparse
import asyncio
import dataclasses
import math
import shlex
import signal
import sys
import tempfile
import time
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any

import aiohttp
import uvloop
import yaml
from pydantic import ByteSize, TypeAdapter

import machine
import plots
from profiles import PROFILES, Profile, Slice
from report import Report
from scenarios import SCENARIOS
from stages import SYSTEMS, Plan, Run, Stage
from system import Rig

_WIND_DOWN_S = 15
_USUAL = ["latency", "prefill", "steps", "overload", "mixed"]


def size(text: str) -> int:
    return positive(str(int(TypeAdapter(ByteSize).validate_python(text))))


def positive(text: str) -> int:
    if int(text) < 1:
        raise ValueError(text)
    return int(text)


def numbers(text: str) -> tuple[int, ...]:
    return tuple(map(positive, text.split(",")))


def three_numbers(text: str) -> tuple[int, ...]:
    first, second, third = numbers(text)
    return first, second, third


def reals(text: str) -> tuple[float, ...]:
    values = tuple(map(float, text.split(",")))
    if not all(0 < value < math.inf for value in values):
        raise ValueError(text)
    return values


def two_reals(text: str) -> tuple[float, ...]:
    first, second = reals(text)
    return first, second


def trace_slice(text: str) -> Slice:
    path, requests, rates = [*text.rsplit(":", 2), "", ""][:3]
    return Slice(Path(path), positive(requests) if requests else None, reals(rates) if rates else ())


def setting(text: str) -> tuple[str, Any]:
    key, value = text.split("=", 1)
    try:
        return key.replace("-", "_"), yaml.safe_load(value)
    except yaml.YAMLError as error:
        raise ValueError(text) from error


def names_from(known: Collection[str]) -> Callable[[str], list[str]]:
    def parse(text: str) -> list[str]:
        names = text.split(",") if text else []
        if unknown := [name for name in names if name not in known]:
            raise argparse.ArgumentTypeError(f"{unknown[0]!r} is not one of {', '.join(known)}")
        return names

    return parse


def stage(text: str) -> Stage:
    systems, _, scenarios = text.partition(":")
    names = names_from(SYSTEMS)(systems)
    known = [*SCENARIOS, *(f"{scenario}@{name}" for scenario in SCENARIOS for name in names)]
    return Stage(names, names_from(known)(scenarios))


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--profile", choices=PROFILES, required=True)
    add("--out", type=Path, required=True, help="the folder for results.json, results.md, plots and logs")
    add("--stage", type=stage, action="append", metavar="SYSTEMS[:SCENARIOS]", help="up together; repeatable")
    add("--scenarios", type=names_from(SCENARIOS), default=_USUAL, help=f"default: {','.join(_USUAL)}")
    add("--seed", type=int, default=0)
    add("--deadline", type=positive, default=math.inf, help="seconds until everything has been stopped")
    add("--start-timeout", type=positive, default=360, help="seconds for a system to start (default: 360)")
    add("--scenario-timeout", type=positive, default=180, help="seconds for a scenario (default: 180)")
    add("--baton-engine", type=setting, action="append", metavar="KEY=YAML", help="for both of Baton's pools")
    add("--check", metavar="COMMAND", help="runs before the scenarios, with BATON_GRPC and BATON_HTTP set")

    add = parser.add_argument_group("changes to the profile").add_argument
    add("--experts", type=positive, help="routed experts of V4-Flash")
    add("--prefill-pool", type=size, metavar="SIZE")
    add("--decode-pool", type=size, metavar="SIZE")
    add("--store", type=size, metavar="SIZE", help="host memory of Baton's store and of stock-tuned")
    add("--retention-interval", type=positive, metavar="TOKENS", help="between stock-tuned's checkpoints")
    add("--decoders", type=positive, help="Baton's; drain and kill need 2")
    add("--latency-prompts", type=numbers, metavar="TOKENS,...")
    add("--clients", type=numbers, metavar="COUNT,...", help="for `shared`")
    add("--repeats", type=positive, help="of each timing in latency, prefill, steps and checkpoints")
    add(
        "--trace",
        type=trace_slice,
        action="append",
        dest="traces",
        metavar="FILE[:REQUESTS[:RATE,...]]",
        help="for `traces`; repeatable",
    )
    add("--rates", type=reals, metavar="RATE,...", help="requests a second, for `traces`")
    add(
        "--limits",
        type=two_reals,
        dest="limits_s",
        metavar="WAIT,GAP",
        help="seconds, for `shared` and `traces`",
    )
    add("--max-model-len", type=positive, metavar="TOKENS")
    add("--overload", type=three_numbers, metavar="REQUESTS,PROMPT,OUTPUT")
    add("--mixed", type=three_numbers, metavar="PROMPT,SHORTEST,LONGEST")

    arguments = parser.parse_args()
    arguments.stage = arguments.stage or [stage("baton,stock"), stage("stock-tuned"), stage("combined")]
    systems = [name for each in arguments.stage for name in each.systems]
    if len(set(systems)) < len(systems):
        parser.error("a system can be in one stage only")
    if (arguments.check or arguments.baton_engine) and "baton" not in systems:
        parser.error("--check and --baton-engine need baton in a stage")
    for each in arguments.stage:
        named = {entry.partition("@")[0] for entry in each.scenarios or arguments.scenarios}
        if named & {"drain", "kill"} and "baton" in each.systems and arguments.decoders != 2:
            parser.error("drain and kill need --decoders 2")
        if "traces" in named and not arguments.traces:
            parser.error("the scenario `traces` needs --trace")
    if arguments.experts and arguments.profile != "gpu":
        parser.error("--experts needs the gpu profile")
    return arguments


def chosen_profile(arguments: argparse.Namespace) -> Profile:
    changes = {field.name: getattr(arguments, field.name, None) for field in dataclasses.fields(Profile)}
    profile = PROFILES[arguments.profile]
    if arguments.max_model_len:
        changes["engine"] = {**profile.engine, "max_model_len": arguments.max_model_len}
    return dataclasses.replace(profile, **{k: v for k, v in changes.items() if v})


async def measure(plan: Plan, profile: Profile, report: Report) -> None:
    connector = aiohttp.TCPConnector(limit=0, keepalive_timeout=3000)
    async with aiohttp.ClientSession(connector=connector, timeout=aiohttp.ClientTimeout(total=None)) as http:
        with tempfile.TemporaryDirectory(prefix="baton-benchmark-") as folder:
            rig = Rig(profile, profile.prepare_model(Path(folder)), Path(folder), http)
            run = asyncio.create_task(Run(plan, rig, report).all_stages())
            for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
                # A second signal must not interrupt the stopping of the engines.
                asyncio.get_running_loop().add_signal_handler(
                    number, lambda: run.cancelling() or run.cancel()
                )
            await run


def main() -> int:
    arguments = parse_arguments()
    profile = chosen_profile(arguments)
    plan = Plan(
        stages=[Stage(each.systems, each.scenarios or arguments.scenarios) for each in arguments.stage],
        seed=arguments.seed,
        baton_engine=dict(arguments.baton_engine or ()),
        check=arguments.check,
        start_timeout_s=arguments.start_timeout,
        scenario_timeout_s=arguments.scenario_timeout,
        end_s=time.monotonic() + arguments.deadline - _WIND_DOWN_S,
    )
    facts = {"command": f"`{shlex.join(sys.argv)}`", **machine.facts()}
    report = Report(arguments.out, facts, dataclasses.asdict(profile))
    try:
        uvloop.run(measure(plan, profile, report))
    except asyncio.CancelledError:
        print("interrupted", file=sys.stderr)
        return 130
    plots.draw(report.results, arguments.out)
    print(f"\n{report.markdown()}")
    return int(any(result.error for result in report.results))


if __name__ == "__main__":
    sys.exit(main())
