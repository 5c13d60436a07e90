"""A 135M model makes nothing of Nim's rules, and on a CPU they would be most of the work."""

from tp.selfplay import BasePromptTemplate


class PilesOnly(BasePromptTemplate):
    def prompt(self, observation: str, players: int) -> str:
        lines = observation.rpartition("Current Pile:")[2].strip().splitlines()
        return "".join(f"{line.strip()}\n" for line in lines)
