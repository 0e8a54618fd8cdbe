"""An environment whose rendered frames reveal the step number."""

import numpy as np

from tests.support.toy_envs import CountingGym


class BrightnessEnv(CountingGym):
    """Every pixel has 20 times the step number as its value. The constructor takes no `render_mode`."""

    def render(self):
        return np.full((3, 5, 3), 20 * self.count[0], np.uint8) if self.render_mode == "rgb_array" else None
