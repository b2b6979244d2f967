from envs import Observation


class Notes:
    def reset(self, row):
        self.answer = row["answer"]
        return Observation(row["prompt"])

    def step(self, action):
        words = action.lower().strip(" .").split()
        reward = (self.answer in words) / max(len(words), 1)
        return Observation("", reward=reward, done=True, success=reward == 1)
