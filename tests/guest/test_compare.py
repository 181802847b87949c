"""Tests `bpfstat compare` on results that `stat` has measured."""

from tests.support.stat import CommandResult, build_driver_command, invoke_cli
from tests.support.targets import Chain


def test_a_chain_is_marked_and_its_sampled_callee_does_not_fail(keep, capfd, tmp_path):
    chain, path = keep(Chain()), tmp_path / "saved"
    flags = f"-b {chain.entry.id},{chain.callee.id} -e task-clock --per-program -j -r 2 -o {path}"
    invoke_cli(
        capfd, f"stat {flags} -- sh -c '{build_driver_command(tmp_path, chain.entry, times=40000)}'"
    )
    entry, callee = CommandResult(0, "", path.read_text()).objects
    assert (entry["prog-type"], entry["includes"]) == ("sched_cls", "tail calls")
    assert (entry["runs"], entry["repeats"]) == (40000, 2) and entry["per-run-stderr"] > 0
    assert (callee["sampled"], callee["pcnt-running"]) == (True, 0)

    result = invoke_cli(capfd, f"compare {path} {path} --fail-above 100000")
    assert result.status == 0 and "included in its caller's row" in result.out
