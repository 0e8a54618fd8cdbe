"""Small Gymnasium tasks for pixel observations and for sparse goals."""

import gymnasium
import numpy as np
from gymnasium import spaces

IMAGE_SIZE = 16
OBJECT_SIZE = 4
PIXELS_PER_STEP = 2
MAX_POSITION = IMAGE_SIZE - OBJECT_SIZE


class Catch(gymnasium.Env):
    """A ball falls for six steps and bounces off the walls. The reward is 1 if the paddle covers half of it, else -1.

    An observation is one 16x16 image, which does not show the ball's horizontal velocity.
    """

    observation_space = spaces.Box(0, 255, (IMAGE_SIZE, IMAGE_SIZE, 3), np.uint8)
    action_space = spaces.Discrete(3)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.row = 0
        self.paddle = MAX_POSITION // 2
        self.column = self.np_random.integers(MAX_POSITION + 1)
        self.velocity = self.np_random.integers(-1, 2)
        return self.get_observation(), {}

    def step(self, action):
        self.paddle = min(max(self.paddle + PIXELS_PER_STEP * (action - 1), 0), MAX_POSITION)
        if not 0 <= self.column + self.velocity <= MAX_POSITION:
            self.velocity = -self.velocity
        self.row = self.row + PIXELS_PER_STEP
        self.column = self.column + self.velocity
        terminated = self.row == MAX_POSITION
        reward = 0.0
        if terminated:
            reward = 1.0 if abs(self.column - self.paddle) <= OBJECT_SIZE / 2 else -1.0
        return self.get_observation(), reward, terminated, False, {}

    def get_observation(self):
        pixels = np.zeros((IMAGE_SIZE, IMAGE_SIZE, 3), np.uint8)
        pixels[-2:, self.paddle : self.paddle + OBJECT_SIZE, 2] = 255
        pixels[self.row : self.row + OBJECT_SIZE, self.column : self.column + OBJECT_SIZE, :2] = 255
        return pixels


class BitFlipping(gymnasium.Env):
    """Flip one bit per step to match a random goal (Andrychowicz et al., 2017). The reward is -1 until they match."""

    def __init__(self, bit_count=15):
        bits_space = spaces.Box(0, 1, (bit_count,))
        self.observation_space = spaces.Dict(achieved_goal=bits_space, desired_goal=bits_space)
        self.action_space = spaces.Discrete(bit_count)

    def get_observation(self):
        return {"achieved_goal": self.bits.copy(), "desired_goal": self.goal.copy()}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.bits, self.goal = self.np_random.integers(2, size=(2, self.action_space.n)).astype(np.float32)
        return self.get_observation(), {}

    def step(self, action):
        self.bits[action] = 1 - self.bits[action]
        success = self.compute_terminated(self.bits, self.goal, {})
        reward = self.compute_reward(self.bits, self.goal, {})
        return self.get_observation(), reward, success, False, {"success": success}

    def compute_terminated(self, achieved_goal, desired_goal, info):
        return (achieved_goal == desired_goal).all(-1)

    def compute_reward(self, achieved_goal, desired_goal, info):
        return self.compute_terminated(achieved_goal, desired_goal, info) - 1.0
