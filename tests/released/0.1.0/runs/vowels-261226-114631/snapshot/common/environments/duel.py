from tp import Observation, Outcome


class Duel:
    """Each of two players speaks twice, and the higher sum of characters wins."""

    def reset(self, task):
        self.sums, self.turn = [0, 0], 0
        return Observation("0")

    def step(self, action):
        self.sums[self.turn % 2] += sum(map(ord, action.text))
        self.turn += 1
        if self.turn < 4:
            return Observation(str(self.turn), seat=self.turn % 2, fresh=True)
        return Outcome([1, -1] if self.sums[0] > self.sums[1] else [-1, 1])
