"""Read a folder of sound files, as waveforms or as the features that the model's input wants."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import KW_ONLY, dataclass
from pathlib import Path
from typing import Any

import numpy as np

from ai_quant.data import coercion
from ai_quant.data.arrays import Column
from ai_quant.data.labels import LABEL
from ai_quant.data.sources import folders
from ai_quant.data.sources.base import ClassesLike, DataSource, Part, Wanted
from ai_quant.data.spectrograms import KINDS, WHISPER, WHISPER_RATE, Features
from ai_quant.errors import DataError, one_line
from ai_quant.litert.model.graph import Tensor
from ai_quant.litert.ops.inputs import Kind, input_roles

_USUAL_RATE = 16000
_RATES = range(100, 768_001)
_MOST_SECONDS = 60  # of a clip, for an input of any length


@dataclass(frozen=True)
class SoundFolder(DataSource):
    """WAV, FLAC, Ogg or MP3 files, with class subfolders as labels.

    Each is mixed down to one channel, resampled to `sample_rate`, and cut or padded with silence to the input's length.
    It feeds a waveform from -1 to 1, or the `features`: "whisper", "log-mel" or "mfcc", as in "mfcc,window=30,hop=20".
    """

    _: KW_ONLY
    features: str | None = None
    sample_rate: int | None = None
    classes: ClassesLike | None = None

    def __post_init__(self) -> None:
        features = self._features
        rates = (WHISPER_RATE,) if features and features.kind == WHISPER else _RATES
        if self.sample_rate is not None and self.sample_rate not in rates:
            fix = f"give the hertz that the model takes, such as {WHISPER_RATE}"
            raise DataError(f"{self.path}, sample_rate: {self.sample_rate} is not valid; {fix}")

    def open(self, wanted: Wanted) -> Callable[[], Iterable[Part]]:
        root = Path(self.path)
        layout = folders.lay_out(root, folders.sample_files(root, folders.SOUND_SUFFIXES, wanted), wanted, self.classes)
        tensors = folders.tensors_of(layout, root, wanted)
        values: dict[Any, Any] = {name: self._column(layout.files[name], own, wanted) for name, own in tensors.items()}
        if layout.labels is not None:
            values[LABEL] = layout.labels
        return lambda: [Part(str(root), values)]

    @property
    def _features(self) -> Features | None:
        return None if self.features is None else Features.parse(self.features, f"{self.path}, features")

    def _column(self, files: Sequence[Path], tensor: Tensor, wanted: Wanted) -> Column:
        shape = coercion.row_shape(tensor)
        axes = [size for size in shape if size != 1]
        features, rate = self._features, int(self.sample_rate or _USUAL_RATE)
        takes = f'{self.path}: the input "{tensor.label}" takes {list(tensor.stated_shape)}'
        if features:
            if len(axes) != 2:
                raise DataError(f"{takes}, which are no frames of features; leave out --features for a waveform")
            features, time = features.fitted((axes[0], axes[1]), rate, f"{self.path}, features")
            least = features.samples_for(max(axes[time], 1), rate)
        elif len(axes) == 1 and input_roles(wanted.graph)[tensor.id].kind not in (Kind.SPECTROGRAM, Kind.MAGNITUDES):
            time, least = 0, max(axes[0], 1)
        else:
            raise DataError(f"{takes}, which is no waveform; name its --features (features=): {', '.join(KINDS)}")
        most = least if axes[time] > 0 else _MOST_SECONDS * rate
        is_rate_known = self.sample_rate is not None or (features is not None and features.kind == WHISPER)

        def rows() -> Iterator[np.ndarray]:
            for file in files:
                waveform, own_rate, seconds = _read(file, rate, most)
                if own_rate != rate and not is_rate_known:
                    wanted.warn(f"its sound is resampled to {rate} Hz; pass the model's own rate with --sample-rate")
                if seconds > 1.1 * most / rate:
                    wanted.warn(f"only the first {most / rate:.3g} s of a file are used; cut long ones into clips")
                values = np.pad(waveform, (0, max(least - len(waveform), 0)))
                if features:
                    values = np.moveaxis(features.of(values, rate), 0, time)
                elif tensor.dtype == "int16" and not tensor.is_quantized:
                    values = np.rint(values * 32768).clip(-32768, 32767)
                yield values.astype(np.float32).reshape(shape)

        return Column((len(files), *(least if size == -1 else size for size in shape)), np.dtype("float32"), rows)


def _read(file: Path, rate: int, most: int) -> tuple[np.ndarray, int, float]:
    """Return up to `most` samples of a file at `rate`, with the file's own rate and its seconds."""
    try:
        import soundfile
        import soxr
    except ImportError:
        raise DataError(f'{file}: sound needs an extra; run `pip install ".[sound]"` in ai_quant\'s folder') from None
    try:
        with file.open("rb") as stream, soundfile.SoundFile(stream) as sound:
            own_rate, seconds = sound.samplerate, sound.frames / sound.samplerate
            if own_rate not in _RATES:
                raise DataError(f"{file}: its rate of {own_rate} Hz is out of range; save it again, or remove it")
            waveform = sound.read(math.ceil(most * own_rate / rate), "float32", always_2d=True).mean(1)
    except (soundfile.LibsndfileError, OSError) as cause:
        why = one_line(getattr(cause, "error_string", None) or cause, 80)
        raise DataError(f"{file}: it cannot be read as sound ({why}); save it again, or remove it") from None
    if not len(waveform):
        raise DataError(f"{file}: it holds no sound; remove it")
    return (waveform if own_rate == rate else soxr.resample(waveform, own_rate, rate))[:most], own_rate, seconds
