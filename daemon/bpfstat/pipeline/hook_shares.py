"""Divides the time at a hook among the owners of the programs that are on it."""

from collections import defaultdict
from collections.abc import Mapping, Set
from typing import NamedTuple

from ..discover.attachments import Attachments
from ..discover.hooks import ENTIRE_HOOK, HookSite, describe_unseen_part, get_hook_name, iter_sites
from ..model.costs import UNKNOWN, Part
from ..model.program import Program


class Charge(NamedTuple):
    hook: str
    owner: str


# The time that leads to bpfstat's own programs is part of our overhead.
_OWN_CHARGE = Charge("", "")


class HookShares:
    """The programs on each hook and their owners, at one moment."""

    def __init__(
        self, programs: Mapping[int, Program], attachments: Attachments, sites: Set[HookSite]
    ) -> None:
        self._charges = defaultdict[str, dict[str, dict[int, Charge]]](lambda: defaultdict(dict))
        self.owners: dict[int, str] = {}  # by program id
        self.visible_hooks: set[str] = set()
        self.programs_on = defaultdict[str, set[int]](set)  # program ids by hook
        self.series: set[tuple[str, Part]] = set()
        self.unseen: dict[str, str] = {}
        for program in programs.values():
            attached = attachments.get_attach_points(program.id)
            owner = attachments.get_labels(program.id)[0] or UNKNOWN
            for site in iter_sites(program, attached, sites):
                charge = _OWN_CHARGE if program.own else Charge(get_hook_name(site, program), owner)
                self._charges[site.hook][site.point][program.id] = charge
                if attachments.get_owner(program.id) is not None:  # It has been searched for.
                    self._add_visibility(charge, describe_unseen_part(charge.hook, attached or ()))
                    self.programs_on[charge.hook].add(program.id)
            if not program.own:
                self.owners[program.id] = owner
                self.series.add((owner, Part.PROGRAMS))
        if not sites:  # No sample can hit a hook yet.
            self.visible_hooks.clear()
        # Most programs are without an owner only until the next search.
        self.series = {labels for labels in self.series if labels[0] != UNKNOWN}

    def divide_site(self, site: HookSite, run_rates: Mapping[int, float]) -> dict[Charge, float]:
        """Return each owner's share of the site's time, or nothing if no program is there.

        Every system call takes the slow path, whether it runs a program or not, so the owners
        share that equally. Any other hook's time is divided in proportion to `run_rates`.
        """
        points = self._charges.get(site.hook, {})
        if site.point:
            charges = points.get(site.point) or points.get("", {})
        else:
            charges = {i: charge for by_id in points.values() for i, charge in by_id.items()}
        weights = dict.fromkeys(charges.values(), 0.0)
        for program_id in charges.keys() & run_rates.keys() if site.hook != "syscall" else ():
            weights[charges[program_id]] += run_rates[program_id]
        if not any(weights.values()):
            weights = dict.fromkeys(weights, 1.0)
        total = sum(weights.values())
        return {
            charge: n / total for charge, n in weights.items() if n and charge is not _OWN_CHARGE
        }

    def _add_visibility(self, charge: Charge, unseen: str) -> None:
        if unseen:
            self.unseen[charge.hook] = unseen
        if unseen != ENTIRE_HOOK:
            self.visible_hooks.add(charge.hook)
            self.series.add((charge.owner, Part.HOOKS))
