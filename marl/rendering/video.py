"""A sequence of frames that a notebook displays inline and that can be saved as a GIF or an MP4."""

import base64
import io
import zlib
from collections.abc import Iterable, Iterator
from contextlib import closing
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from PIL import Image

from marl import atomic_io
from marl.errors import UsageError
from marl.optional_dependencies import require_package
from marl.training.evaluation import Evaluation
from marl.validation import check_choice

SUFFIXES = (".gif", ".mp4")
MAX_FPS = 50
"""Browsers slow down any GIF with a higher frame rate."""
PAUSE_SECONDS = 0.8
"""How much longer the last frame of an episode is shown."""
PALETTE_SIZE = 255
"""A GIF allows 256 colours. Pillow uses the spare one for unchanged pixels, which more than halves the file size."""
PALETTE_SAMPLE_FRAMES = 12
EXACT_COLOR_COUNT = 32
"""This many of the most frequent colours bypass quantization, which could otherwise tint the white background."""
SIGNATURE = "Filmed by marl"
"""The comment that is stored in each file, by which marl recognises its own videos."""


def check_video_path(path: str | Path, overwrite: bool) -> Path:
    """Return `path` with `~` expanded. Raise `UsageError` if a video cannot be saved there."""
    path = Path(path).expanduser()
    check_choice(f"The suffix of {path}", path.suffix.lower(), SUFFIXES)
    if path.suffix.lower() == ".mp4":
        require_package("imageio_ffmpeg", "video", "An MP4 file, unlike a GIF,")
    if path.is_dir():
        raise UsageError(f"{path} is a directory. Give the path of a .gif or .mp4 file.")
    atomic_io.check_replaceable(path, SIGNATURE, overwrite)
    return path


class CompressedFrame:
    """An RGB image that is stored compressed, since a thousand raw frames would take a gigabyte."""

    def __init__(self, image: Image.Image) -> None:
        self.size = image.size
        self._data = zlib.compress(image.tobytes(), level=1)

    def decompress(self) -> Image.Image:
        return Image.frombytes("RGB", self.size, zlib.decompress(self._data))


class Video:
    """The result of `render`: a sequence of frames, which a notebook displays as an animation.

    `video[i]` is a Pillow image, and `numpy.stack(list(video))` is a uint8 array `[frame, height, width, 3]`. Each
    episode has one frame for its initial state and one for each step. Saved files pause on an episode's last frame.

    Args:
        frames: RGB images of one size.
        fps: Frames per second.
        evaluation: The results of the episodes that `frames` show.
    """

    def __init__(self, frames: Iterable[Image.Image], fps: float, evaluation: Evaluation) -> None:
        self._frames = [CompressedFrame(frame) for frame in frames]
        self.fps = fps
        """Frames per second."""
        self.evaluation = evaluation
        """The returns and lengths of the episodes that the video shows."""
        self.path: Path | None = None
        """The file that the video was last saved to."""

    def __len__(self) -> int:
        return len(self._frames)

    def __getitem__(self, index: int) -> Image.Image:
        return self._frames[index].decompress()

    def __iter__(self) -> Iterator[Image.Image]:
        return (frame.decompress() for frame in self._frames)

    def save(self, path: str | Path, overwrite: bool = False) -> Path:
        """Write the video to a file atomically.

        Args:
            path: A `.gif` or `.mp4` file. MP4 needs the `video` extra.
            overwrite: Whether to replace any existing file. By default, a different video that marl wrote is renamed
                to a backup, and any other file raises `UsageError`.

        Returns:
            The path of the file.
        """
        path = check_video_path(path, overwrite)
        with atomic_io.atomic_write(path, keep_backup=not overwrite) as temporary_path:
            if path.suffix.lower() == ".gif":
                self._write_gif(temporary_path)
            else:
                self._write_mp4(temporary_path)
        self.path = path
        return path

    def _compute_repeat_counts(self) -> np.ndarray:
        """Return the duration of each frame in units of `1 / fps` seconds."""
        repeat_counts = np.ones(len(self), int)
        last_frame_indices = (self.evaluation.lengths.numpy() + 1).cumsum() - 1
        repeat_counts[last_frame_indices] += round(PAUSE_SECONDS * self.fps)
        return repeat_counts

    def _compute_palette(self) -> Image.Image:
        """Return one palette for all frames, so that colours do not flicker."""
        sample_indices = np.linspace(0, len(self) - 1, PALETTE_SAMPLE_FRAMES, dtype=int)
        sampled_pixels = np.concatenate([np.asarray(self[index])[::2, ::2] for index in sample_indices])
        # Pillow looks up a colour by the six highest bits of each channel.
        sample_image = Image.fromarray(sampled_pixels & 0b11111100)
        color_counts: Any = sample_image.getcolors(maxcolors=64**3)
        frequent_colors = [color for _, color in sorted(color_counts, reverse=True)[:EXACT_COLOR_COUNT]]
        palette = sample_image.quantize(PALETTE_SIZE - EXACT_COLOR_COUNT, Image.Quantize.MAXCOVERAGE)
        palette.putpalette([channel for color in frequent_colors for channel in color] + (palette.getpalette() or []))
        return palette

    def _write_gif(self, file: Path | BinaryIO) -> None:
        palette = self._compute_palette()
        frames = (frame.quantize(palette=palette, dither=Image.Dither.NONE) for frame in self)
        # GIF durations are in centiseconds. Rounding the end times keeps the rounding error from accumulating.
        end_centiseconds = (100 * self._compute_repeat_counts().cumsum() / self.fps).round()
        durations_ms = 10 * np.diff(end_centiseconds, prepend=0)
        next(frames).save(
            file,
            "GIF",
            save_all=True,
            append_images=frames,
            duration=durations_ms.tolist(),
            loop=0,
            optimize=True,
            comment=SIGNATURE,
        )

    def _write_mp4(self, path: Path) -> None:
        import imageio_ffmpeg

        ffmpeg_options = [
            *("-vf", "pad=ceil(iw/2)*2:ceil(ih/2)*2:color=white"),  # H.264 needs an even width and height.
            *("-crf", "20"),
            *("-movflags", "+faststart"),
            *("-metadata", f"comment={SIGNATURE}"),
        ]
        writer = imageio_ffmpeg.write_frames(
            str(path.absolute()),
            self._frames[0].size,
            fps=self.fps,
            quality=None,
            macro_block_size=1,
            output_params=ffmpeg_options,
        )
        with closing(writer):
            writer.send(None)
            for frame, repeat_count in zip(self, self._compute_repeat_counts(), strict=True):
                for _ in range(repeat_count):
                    writer.send(frame.tobytes())
        if not path.stat().st_size:
            raise OSError("ffmpeg wrote an empty file. See its output above, or save a .gif instead.")

    def _repr_html_(self) -> str:
        """Embed a GIF, which every notebook front end can display."""
        file = io.BytesIO()
        self._write_gif(file)
        return f'<img src="data:image/gif;base64,{base64.b64encode(file.getvalue()).decode()}" alt="{self!r}">'

    def __repr__(self) -> str:
        width, height = self._frames[0].size
        return f"Video({len(self)} frames of {width} x {height}, {self.fps:g} fps)"
