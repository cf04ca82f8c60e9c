#!/usr/bin/env python3
"""A `command` provider for machines that you already have.

    pool.py POOL_FILE STATE_FILE

POOL_FILE gives each machine's node name, and the commands that start and stop it. Both must be
harmless to repeat. Each group needs its own two files.

Every run records what is wanted before it runs a command, and then runs whichever commands are
still owed. So a run that fails or is killed is finished by the next one.
"""

import fcntl
import json
import os
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass, field
from datetime import datetime, timezone
from pathlib import Path
from typing import Any, Literal

COMMAND_TIMEOUT_SECONDS = 20

# For each machine, its "start" and "stop" commands.
Pool = dict[str, dict[str, list[str]]]


class Refused(Exception):
    """The request cannot be carried out."""


@dataclass
class Instance:
    """One spell of a machine in the group."""

    name: str
    launched_at: str
    state: Literal["attached", "detached", "terminating"] = "attached"
    started: bool = False


@dataclass
class State:
    desired: int = 0
    instances: dict[str, Instance] = field(default_factory=dict)
    launches: dict[str, int] = field(default_factory=dict)

    def attached(self) -> int:
        return sum(each.state == "attached" for each in self.instances.values())


def load_pool(path: Path) -> Pool:
    pool = json.loads(path.read_text(encoding="utf-8-sig"))
    if not isinstance(pool, dict):
        raise Refused(f"{path} must hold an object, with a key for each machine")
    for name, machine in pool.items():
        for key in ("start", "stop"):
            words = machine.get(key) if isinstance(machine, dict) else None
            if not (isinstance(words, list) and words and all(isinstance(w, str) for w in words)):
                raise Refused(f'{path}: {name} needs "{key}", a list of a program and its arguments')
    return pool


def load_state(path: Path) -> State:
    if not path.exists():
        return State()
    saved = json.loads(path.read_text())
    instances = {key: Instance(**each) for key, each in saved["instances"].items()}
    return State(saved["desired"], instances, saved["launches"])


def save_state(path: Path, state: State) -> None:
    draft = Path(f"{path}.new")
    with draft.open("w") as file:
        json.dump(asdict(state), file, indent=2)
        file.flush()
        os.fsync(file.fileno())
    draft.replace(path)


def resize(state: State, pool: Pool, desired: int) -> None:
    if desired > len(pool):
        raise Refused(f"the pool has only {len(pool)} machines")
    if desired < state.attached():
        raise Refused(f"{state.attached()} machines are attached")
    state.desired = desired


def record(state: State, pool: Pool, request: dict[str, Any]) -> None:
    """Looks at the instance's state first, so that a repeated request changes nothing."""
    action = request["action"]
    instance = state.instances.get(request.get("instance", ""))
    if action == "resize":
        resize(state, pool, request["desired"])
    elif action == "detach":
        if instance and instance.state == "attached":
            instance.state = "detached"
    elif action == "attach":
        if not instance or instance.state == "terminating":
            raise Refused(f"{request['instance']} has been terminated")
        if instance.state == "detached":
            resize(state, pool, state.desired + 1)
            instance.state = "attached"
    elif action == "terminate":
        if instance:
            if instance.state == "attached" and request["shrink"]:
                state.desired -= 1
            instance.state = "terminating"
    elif action not in ("refresh", "pre_drain"):
        raise Refused(f"unknown action {action}")


def claim_machines(state: State, pool: Pool) -> None:
    taken = {each.name for each in state.instances.values()}
    free = sorted(pool.keys() - taken, key=lambda name: (state.launches.get(name, 0), name))
    for name in free[: max(0, state.desired - state.attached())]:
        state.launches[name] = state.launches.get(name, 0) + 1
        now = datetime.now(timezone.utc).isoformat(timespec="seconds")
        # Each spell has its own id, so that a late "terminate" cannot hit the machine's next one.
        state.instances[f"{name}.{state.launches[name]}"] = Instance(name, now)


def run_command(pool: Pool, instance: Instance) -> str | None:
    """Starts or stops the machine. Returns what went wrong, if anything did."""
    verb = "stop" if instance.state == "terminating" else "start"
    if instance.name not in pool:
        return f"cannot {verb} {instance.name}: it is no longer in the pool file"
    # Not this program's own output, which is the inventory, nor a pipe that could be left open.
    with tempfile.TemporaryFile("w+", errors="replace") as output:
        try:
            subprocess.run(
                pool[instance.name][verb],
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                timeout=COMMAND_TIMEOUT_SECONDS,
                check=True,
            )
        except (OSError, subprocess.SubprocessError) as error:
            output.seek(0)
            return f"cannot {verb} {instance.name}: {error} {output.read().strip()}"
    return None


def run_owed_commands(state: State, pool: Pool) -> dict[str, str]:
    """Returns the failures, by instance id."""
    owed = {
        key: each
        for key, each in state.instances.items()
        if each.state == "terminating" or not each.started
    }
    with ThreadPoolExecutor(max_workers=max(1, len(owed))) as threads:
        outcomes = list(threads.map(lambda each: run_command(pool, each), owed.values()))
    failures = {}
    for (key, instance), failure in zip(owed.items(), outcomes):
        if failure:
            failures[key] = failure
        elif instance.state == "terminating":
            del state.instances[key]
        else:
            instance.started = True
    return failures


def inventory(state: State, pool: Pool) -> dict[str, Any]:
    instances = [
        {"id": key, "name": each.name, "state": each.state, "launched_at": each.launched_at}
        for key, each in state.instances.items()
    ]
    return {"desired": state.desired, "max": len(pool), "instances": instances}


def serve(pool_file: Path, state_file: Path, request: dict[str, Any]) -> None:
    if request["version"] != 1:
        raise Refused(f"unknown protocol version {request['version']}")
    pool = load_pool(pool_file)
    state = load_state(state_file)
    record(state, pool, request)
    claim_machines(state, pool)
    save_state(state_file, state)
    failures = run_owed_commands(state, pool)
    save_state(state_file, state)

    # One broken machine must not fail the requests that are about the others.
    if request["action"] == "refresh":
        json.dump(inventory(state, pool), sys.stdout)
    elif request["action"] == "terminate" and request["instance"] in failures:
        raise Refused(failures[request["instance"]])
    elif request["action"] == "resize":
        unstarted = [why for key, why in failures.items() if state.instances[key].state == "attached"]
        if unstarted:
            raise Refused("\n".join(unstarted))


def main() -> None:
    if len(sys.argv) != 3:
        sys.exit("usage: pool.py POOL_FILE STATE_FILE")
    try:
        with open(f"{sys.argv[2]}.lock", "w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            serve(Path(sys.argv[1]), Path(sys.argv[2]), json.load(sys.stdin))
    except (Refused, OSError, json.JSONDecodeError) as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main()
