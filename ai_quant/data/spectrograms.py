"""Turn a waveform into the features that models of sound read: Whisper's log-mel, any other log-mel, or MFCC."""

import math
from dataclasses import dataclass, fields, replace
from typing import Any

import numpy as np

from ai_quant.errors import DataError, suggest

WHISPER, LOG_MEL, MFCC = KINDS = "whisper", "log-mel", "mfcc"
WHISPER_RATE = 16000
_WHISPER_BANDS = (80, 128)
_MFCC_BANDS = 40
_WORDS = {"mel": ("htk", "slaney"), "center": ("no", "yes")}
_COUNTS = ("fft", "bands", "coefficients")
_MOST = 1 << 16  # of any option's value


@dataclass(frozen=True)
class Features:
    """`log(mel(|STFT| ** power) + offset)` under a periodic Hann window. The defaults are those of `tf.signal`."""

    kind: str
    window: float = 25  # in milliseconds
    hop: float = 10
    fft: int = 0  # points; by default the next power of two
    bands: int = 0  # by default as many as the model takes, or 40 for MFCC
    coefficients: int = 0
    low: float = 125  # in hertz
    high: float = 3800
    power: float = 1
    offset: float = 1e-6
    mel: str = "htk"  # or Slaney's scale, with filters of equal area, as in librosa
    center: str = "no"  # whether a frame lies around its time, with the ends of the clip mirrored

    @classmethod
    def parse(cls, text: Any, where: str) -> "Features":
        """Read a text such as `mfcc,window=30,hop=20`."""
        kind, *pairs = (word.strip() for word in str(text).lower().split(","))
        if kind not in KINDS:
            raise DataError(f'{where}: "{kind}" is unknown; {suggest(kind, KINDS)}')
        if kind == WHISPER:
            if pairs:
                raise DataError(f"{where}: those of Whisper are fixed; leave out the options, or start with {LOG_MEL}")
            return cls(kind, fft=400, low=0, high=WHISPER_RATE / 2, power=2, mel="slaney", center="yes")
        options = (pair.partition("=") for pair in pairs)
        return cls(kind, **{name.strip(): _value_of(name.strip(), value.strip(), where) for name, _, value in options})

    def fitted(self, axes: tuple[int, int], rate: int, where: str) -> tuple["Features", int]:
        """Return the features for an input with these two axes, and which of them is time: by default the first."""
        given = self.coefficients if self.kind == MFCC else self.bands
        widths = _WHISPER_BANDS if self.kind == WHISPER else (given,) if given else axes
        time = next((axis for axis in (0, 1) if axes[1 - axis] in widths and axes[1 - axis] > 0), None)
        if time is None:
            wanted = " or ".join(map(str, widths))
            raise DataError(f"{where}: no axis of the input has {wanted} values; check the features and the model")
        width = axes[1 - time]
        bands = (self.bands or max(_MFCC_BANDS, width)) if self.kind == MFCC else width
        window, hop = self._lengths(rate)
        fft = self.fft or 1 << (window - 1).bit_length()
        for is_wrong, fix in (
            (not self.low < self.high <= rate / 2, f"give a low under a high of at most {rate / 2:g} Hz"),
            (min(window, hop) < 1, "give a window and a hop of at least one sample"),
            (not window <= fft <= _MOST, f"give an fft from the window's {window} samples to {_MOST}"),
            (not width <= bands <= fft, f"give from {width} bands to as many as the fft has points"),
        ):
            if is_wrong:
                raise DataError(f"{where}: the options do not suit the model at {rate} Hz; {fix}")
        return replace(self, fft=fft, bands=bands, coefficients=width), time

    def samples_for(self, frames: int, rate: int) -> int:
        """Return the length of the waveform that gives so many frames."""
        window, hop = self._lengths(rate)
        return frames * hop if self.center == "yes" else window + (frames - 1) * hop

    def of(self, waveform: np.ndarray, rate: int) -> np.ndarray:
        """Return the features of a waveform, with a row for each frame."""
        window, hop = self._lengths(rate)
        count = None
        if self.center == "yes":
            count = len(waveform) // hop
            waveform = np.pad(waveform, window // 2, "reflect")
        frames = np.lib.stride_tricks.sliding_window_view(waveform, window)[::hop][:count]
        spectra = np.abs(np.fft.rfft(frames * np.hanning(window + 1)[:-1], self.fft))
        energies = spectra**self.power @ self._filters(rate)
        if self.kind == WHISPER:
            levels = np.log10(np.maximum(energies, 1e-10))
            return (np.maximum(levels, levels.max() - 8) + 4) / 4
        levels = np.log(energies + self.offset)
        if self.kind == LOG_MEL:
            return levels
        angles = np.outer(np.arange(self.bands) + 0.5, np.arange(self.coefficients)) * math.pi / self.bands
        return levels @ np.cos(angles) * math.sqrt(2 / self.bands)  # the DCT of type II

    def _lengths(self, rate: int) -> tuple[int, int]:
        return round(self.window * rate / 1000), round(self.hop * rate / 1000)

    def _filters(self, rate: int) -> np.ndarray:
        """Return a triangle over the FFT's bins for each band: in mels for HTK's scale, and in hertz for Slaney's."""
        bins, ends = np.fft.rfftfreq(self.fft, 1 / rate), np.array([self.low, self.high], float)
        if self.mel == "htk":
            bins, ends = np.log1p(bins / 700), np.log1p(ends / 700)
            corners = np.linspace(ends[0], ends[1], self.bands + 2)
            heights = np.ones(self.bands)
        else:  # linear up to 15 mels at 1 kHz, and logarithmic from there
            step = math.log(6.4) / 27
            ends = np.minimum(ends, 1000) * 0.015 + np.log(np.maximum(ends, 1000) / 1000) / step
            mels = np.linspace(ends[0], ends[1], self.bands + 2)
            corners = np.minimum(mels, 15) / 0.015 * np.exp(np.maximum(mels - 15, 0) * step)
            heights = 2 / (corners[2:] - corners[:-2])
        return np.stack([np.interp(bins, corners[i : i + 3], (0, top, 0)) for i, top in enumerate(heights)], 1)


def _value_of(name: str, text: str, where: str) -> Any:
    names = [field.name for field in fields(Features) if field.name != "kind"]
    if name not in names:
        raise DataError(f'{where}: the option "{name}" is unknown; {suggest(name, names)}')
    if name in _WORDS:
        if text not in _WORDS[name]:
            raise DataError(f'{where}, {name}: "{text}" is unknown; {suggest(text, _WORDS[name])}')
        return text
    try:
        number = int(text) if name in _COUNTS else float(text)
    except ValueError:
        number = math.nan
    if not (0 < number <= _MOST or (name == "low" and number == 0)):
        kind = "whole number" if name in _COUNTS else "number"
        raise DataError(f'{where}, {name}: "{text}" is not valid; give a {kind} above 0 and up to {_MOST}')
    return number
