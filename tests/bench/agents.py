"""Compares the cost attributed to real agents with the slowdown of a workload."""

from contextlib import ExitStack

from tests.support.costs import AGENTS, CostWatch, measure_seconds_per_operation, run_agent
from tests.support.hooks import build_cgroup_prefix, create_cgroup

from .report import compute_percent_error, print_heading, print_result

DURATION_MS = 4000
RANKED_AGENTS = [AGENTS[name] for name in ("syscount", "vfsstat", "funclatency, user")]


def measure_explained_cost(agent, milliseconds, **settings):
    """Return the measured slowdown and the attributed cost, in seconds per operation."""
    baseline = measure_seconds_per_operation(agent.job)
    with run_agent(agent):
        slowdown = measure_seconds_per_operation(agent.job) - baseline
        with CostWatch(**settings) as engine:
            engine.run(agent.job, milliseconds // 4)  # The sampling rate follows the load.
            costs = engine.run(agent.job, milliseconds)
    return slowdown, costs.get_owner_seconds(agent.owner) / costs.operations


def rank_agents(milliseconds, **settings):
    """Return the seconds per operation saved by stopping each agent, and attributed to it."""
    with ExitStack() as stack:
        stacks = [stack.enter_context(ExitStack()) for _ in RANKED_AGENTS]
        for agent, agent_stack in zip(RANKED_AGENTS, stacks, strict=True):
            agent_stack.enter_context(run_agent(agent))
        with CostWatch(**settings) as engine:
            engine.run("mixed", milliseconds // 3)
            costs = engine.run("mixed", milliseconds)
        combined, saved = measure_seconds_per_operation("mixed"), {}
        for agent, agent_stack in zip(RANKED_AGENTS, stacks, strict=True):
            agent_stack.close()
            saved[agent.owner] = combined - measure_seconds_per_operation("mixed")
            if agent is not RANKED_AGENTS[-1]:
                agent_stack.enter_context(run_agent(agent))
    return saved, {owner: costs.get_owner_seconds(owner) / costs.operations for owner in saved}


def measure_lighter_service_share(milliseconds, **settings):
    """Return the lighter service's percentage of the cost, where the load is split 1:3."""
    with (
        create_cgroup("system.slice/light.service") as light,
        create_cgroup("system.slice/heavy.service") as heavy,
        run_agent(AGENTS["syscount"]),
        CostWatch(**settings) as engine,
    ):
        engine.run("getppid", milliseconds // 3)
        for service, duration_ms in (light, milliseconds), (heavy, 3 * milliseconds):
            engine.run("getppid", duration_ms, prefix=build_cgroup_prefix(service))
        costs = engine.get_costs().costs.cgroups
    seconds = [costs[name, "syscount"] for name in ("light.service", "heavy.service")]
    return 100 * seconds[0] / sum(seconds)


if __name__ == "__main__":
    print_heading("Program and hook cost vs. workload slowdown (emulated x86-64, Linux 6.12)")
    for name, agent in AGENTS.items():
        slowdown, attributed = measure_explained_cost(agent, DURATION_MS)
        error, note = (
            compute_percent_error(attributed, slowdown),
            f"{attributed * 1e9:,.0f} of {slowdown * 1e9:,.0f} ns",
        )
        print_result(f"{name} ({agent.kind})", error, "%", within=15, note=note)
    print_heading(
        "Three concurrent agents: attributed cost, and time saved by stopping each (emulated)"
    )
    saved, attributed = rank_agents(DURATION_MS)
    for owner in sorted(saved, key=saved.get, reverse=True):
        print_result(
            owner, attributed[owner] * 1e9, "ns", note=f"saves {saved[owner] * 1e9:,.0f} ns"
        )
    print_heading("Two services with a 1:3 load ratio (emulated)")
    share = measure_lighter_service_share(DURATION_MS // 2)
    print_result(
        "the lighter service's share, minus 25%", share - 25, "pts", within=4, note=f"{share:.1f}%"
    )
