"""The `baton` command. What only one command needs is imported there, so that the others start quickly."""

import json
import os
import sys
import time
import traceback
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Literal

import grpc
import typer

from baton.choices import collect
from baton.client import BatonError, Client
from baton.requests import Options, Prompt
from deploy import lifeline, terminal
from deploy.errors import DeployError
from deploy.folder import Folder, cluster_name
from deploy.signals import StopRequest
from deploy.target import Target, is_silence, targeted
from deploy.terminal import fail

_CLEAR = "\x1b[H\x1b[J"

app = typer.Typer(
    help="Serve DeepSeek-V4 from separate prefill and decode pools.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)


@app.command()
def up(
    config: Annotated[
        Path | None, typer.Argument(help="A YAML file. Without one, serves the test model tiny-v4.")
    ] = None,
    checked: Annotated[bool, typer.Option("--check/--no-check", help="First refuse what cannot fit.")] = True,
) -> None:
    """Start a cluster, or adopt this file's running one, and serve until stopped."""
    stop = StopRequest()
    stop.catch_signals()

    from baton.config import Config, load_config
    from baton.settings import ConfigError
    from deploy.environment import prepare_for_ray, ray_address

    try:
        settings = load_config(config) if config else Config()
        name = cluster_name(config)
        folder = None if ray_address() else Folder.claim(name)
        if settings.router.grpc_port:
            lifeline.hold(f"{settings.router.host}:{settings.router.grpc_port}", stop.request)
        prepare_for_ray(folder.token.read_text() if folder else None)

        from deploy.up import run

        run(settings, name, folder, stop, checked)
    except (ConfigError, DeployError) as error:
        fail(str(error))


@app.command()
def check(
    config: Annotated[Path, typer.Argument(help="A YAML file, as for `baton up`.")],
    gpu: Annotated[
        str | None, typer.Option(help="H100, H200, B200 or a size, in place of the file's.")
    ] = None,
) -> None:
    """Say what a configuration takes and holds, or why it cannot work. Loads no weights."""
    from baton.config import load_config
    from baton.settings import ConfigError
    from deploy import check, gpus
    from deploy.environment import PLATFORM

    try:
        settings = load_config(config)
        here = None if os.environ.get(PLATFORM) == "cpu" else gpus.local()
        names = {role: gpu or pool.gpu for role, pool in settings.pools.items()}
        found = {role: gpus.named(name) if name else here for role, name in names.items()}
    except (ConfigError, DeployError) as error:
        fail(str(error))
    verdict = check.check(settings, found, cpu=not any(found.values()))
    figures = verdict.figures
    if rows := dict.fromkeys(name for pool in figures.values() for name in pool):
        print(
            terminal.table(
                [{"": row, **{role: figures[role].get(row, "-") for role in figures}} for row in rows]
            )
        )
    if problems := [*verdict.problems, *filter(None, [verdict.unread])]:
        fail("\nerror: ".join(problems))
    print("No problem found." if len(figures) == 2 else "No problem found. Only V4 on a known GPU is sized.")


@app.command()
@targeted("BATON_ADMIN_KEY", "BATON_API_KEY")
def doctor(
    tokens: Annotated[
        int, typer.Option(min=1, max=1 << 20, help="The length of the longer prompt.")
    ] = 32_767,
    tolerance: Annotated[float, typer.Option(min=0, help="The most that logprobs may differ.")] = 0.25,
    allow_tcp: Annotated[bool, typer.Option("--allow-tcp", help="TCP is no failure.")] = False,
    *,
    target: Target,
) -> None:
    """Prove every kind of move on a running cluster, and name the transport."""
    from deploy import doctor

    with target.connected() as client:
        findings = client.examine(tokens).findings
    print(terminal.table(list(map(doctor.row, findings))))
    if problems := doctor.problems(findings, tolerance, allow_tcp):
        fail("\nerror: ".join(problems))
    print("Every move is sound.")
    for move, need in {"retraction": "a store", "migration": "two decoders"}.items():
        if not any(finding.move == move for finding in findings):
            print(f"No {move} was tried: that needs {need}.")


@app.command()
@targeted("BATON_API_KEY")
def generate(
    prompt: Annotated[str, typer.Argument(help="What to say to the model.")],
    raw: Annotated[bool, typer.Option("--raw", help="Continue the text, with no chat template.")] = False,
    max_tokens: Annotated[int | None, typer.Option(help="The most tokens to generate.")] = None,
    temperature: Annotated[float | None, typer.Option(help="0 is greedy.")] = None,
    seed: Annotated[int | None, typer.Option(help="Makes sampling repeatable.")] = None,
    system: Annotated[str | None, typer.Option(help="A system message.")] = None,
    think: Annotated[
        Literal["none", "low", "high", "max"], typer.Option(help="How hard to think first, on stderr.")
    ] = "none",
    tools: Annotated[str | None, typer.Option(metavar="JSON", help="Functions, as in OpenAI's API.")] = None,
    schema: Annotated[str | None, typer.Option(metavar="JSON", help="A JSON Schema for the answer.")] = None,
    *,
    target: Target,
) -> None:
    """Stream the answer to a prompt."""
    request: Prompt = prompt
    options = Options(max_tokens=max_tokens, temperature=temperature, seed=seed)
    if schema is not None:
        options["structured_outputs"] = {"json": schema}
    if not raw:
        turns = {"system": system, "user": prompt}
        request = [{"role": role, "content": text} for role, text in turns.items() if text is not None]
        options["reasoning_effort"] = think
    elif (system, think, tools) != (None, "none", None):
        fail("--system, --think and --tools need a chat, so they cannot go with --raw")
    if tools is not None:
        try:
            options["tools"] = json.loads(tools.removeprefix("\N{BYTE ORDER MARK}"))
        except (ValueError, RecursionError) as error:
            fail(f"--tools is not JSON: {error}")
    with target.connected() as client:
        (choice,) = collect(terminal.printed(client.generate(request, **options)))
    for call in choice.tool_calls:
        print(f"{call.name}({call.arguments})")


@app.command()
@targeted("BATON_ADMIN_KEY", "BATON_API_KEY")
def status(
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON instead of a table.")] = False,
    watch: Annotated[bool, typer.Option("--watch", help="Renew it every second, until Ctrl-C.")] = False,
    *,
    target: Target,
) -> None:
    """List the workers, the routers and the stores."""
    with target.connected() as client, suppress(KeyboardInterrupt):
        text = terminal.status(client, as_json)
        while watch:
            print(_CLEAR + text if sys.stdout.isatty() and not as_json else text, flush=True)
            time.sleep(1)
            try:
                text = terminal.status(client, as_json)
            except BatonError as error:  # A router that is replaced answers again.
                text = json.dumps({"error": str(error)}) if as_json else f"{target.address}: {error}"
        print(text)


@app.command()
@targeted("BATON_ADMIN_KEY", "BATON_API_KEY")
def drain(
    worker: Annotated[str, typer.Argument(help="An id from `baton status`.")],
    *,
    target: Target,
) -> None:
    """Move a worker's streams away, stop it and replace it. Does not wait."""
    with target.connected() as client:
        client.drain(worker)


@app.command()
@targeted("BATON_ADMIN_KEY", "BATON_API_KEY")
def scale(
    role: Annotated[str, typer.Argument(help="prefill or decode.")],
    replicas: Annotated[int, typer.Argument(min=1, max=4096, help="Workers, or groups of them.")],
    *,
    target: Target,
) -> None:
    """Start workers, or drain the least loaded. Does not wait."""
    with target.connected() as client:
        client.scale(role, replicas)


@app.command()
@targeted("BATON_ADMIN_KEY", "BATON_API_KEY")
def down(*, target: Target) -> None:
    """Finish the running streams and stop the cluster."""
    with target.connected() as client:
        if lifeline.pull(target.address):
            return
        try:
            unsupervised = Folder.serving(target.address)
        except DeployError:  # Then `baton up` has refused that folder too.
            unsupervised = None
        try:
            client.shutdown()
        except BatonError as error:
            if not unsupervised or not is_silence(error):
                raise
            unsupervised.release()  # With no router to ask, it ends without a drain.
        else:
            while _answers(client):
                time.sleep(0.1)
    if unsupervised:
        unsupervised.wait_for_end()


@app.command()
def simulate(
    trace: Annotated[
        Path | None, typer.Argument(help="A Mooncake JSONL or Azure CSV trace. Without one, runs seeds.")
    ] = None,
    prefill: Annotated[int | None, typer.Option(min=1, max=4096, help="Prefill workers for a trace.")] = None,
    decode: Annotated[int | None, typer.Option(min=1, max=4096, help="Decode workers for a trace.")] = None,
    config: Annotated[Path | None, typer.Option(help="The YAML file of the cluster for a trace.")] = None,
    speed: Annotated[float | None, typer.Option(help="Replay the trace this many times as fast.")] = None,
    seed: Annotated[int | None, typer.Option(min=0, help="The first seed; alone, the only one.")] = None,
    seeds: Annotated[int | None, typer.Option(min=1, help="How many seeds to run.  [default: 500]")] = None,
) -> None:
    """Run the production policies on virtual time."""
    from baton.config import Config, load_config
    from baton.settings import ConfigError
    from deploy.simulator import simulation
    from deploy.simulator.replay import replay_of
    from deploy.simulator.seeds import SeedError, run_seeds
    from deploy.simulator.traces import TraceError, read_trace

    if trace and (seed, seeds) != (None, None):
        fail("give a trace or seeds, not both")
    if not trace and (prefill, decode, config, speed) != (None, None, None, None):
        fail("--prefill, --decode, --config and --speed need a trace")
    if speed is not None and not 0.001 <= speed <= 1e6:
        fail(f"--speed must be from 0.001 to 1000000, not {speed}")
    try:
        if trace:
            settings = load_config(config) if config else Config()
            scenario = replay_of(read_trace(trace, speed or 1), settings, prefill, decode)
            print(f"Simulated on {scenario.prefill.workers} P and {scenario.decode.workers} D:")
            figures = simulation.simulate(scenario).figures()
        else:
            chosen = range(seed or 0, (seed or 0) + (seeds or (500 if seed is None else 1)))
            figures = {name: f"{count:,}" for name, count in sorted(run_seeds(chosen).items())}
            print(f"Seeds {chosen[0]} to {chosen[-1]} passed every check:")
    except (ConfigError, TraceError) as error:
        fail(str(error))
    except SeedError as error:
        if seed is not None and seeds is None:
            traceback.print_exception(error.__cause__)
        fail(str(error))
    for name, figure in figures.items():
        print(f"  {name:<37}{figure}")


def _answers(client: Client) -> bool:
    try:
        client.status()
    except BatonError as error:
        if error.code in (grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.CANCELLED):
            return False
        raise
    return True
