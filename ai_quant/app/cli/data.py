"""The options that name samples, and say how to read them."""

import argparse
import re
from typing import Any

from ai_quant.errors import DataError

_HELP = "samples: a .npz, a .npy, a .csv, text, a folder of images, sound, arrays or raw files, or 'synthetic'"


def add_data(parser: argparse.ArgumentParser, required: bool = False, repeated: bool = False) -> None:
    """Add `-d`, and the options that say how to read what it names."""
    summary = f"{_HELP}; may be repeated" if repeated else _HELP
    parser.add_argument("-d", "--data", required=required, action="append" if repeated else "store", help=summary)
    images = parser.add_argument_group(
        "images",
        "A pixel from 0 to 255 becomes (pixel - mean) * scale. By default the model must state how.",
    )
    sound = parser.add_argument_group("sound")
    others = parser.add_argument_group("tables, raw files, text and labels")
    synthetic = parser.add_argument_group(
        "synthetic samples", "-d synthetic also takes the options of pixels and --size."
    )
    options = [
        images.add_argument("--mean", type=_numbers, metavar="M[,M,M]", help="one value, or one for each channel"),
        images.add_argument("--scale", type=_numbers, metavar="S[,S,S]", help="such as 1/255"),
        images.add_argument("--std", type=_numbers, metavar="S[,S,S]", help="a divisor, in place of --scale"),
        images.add_argument("--normalize", metavar="imagenet", help="torchvision's mean and std, in place of those"),
        images.add_argument(
            "--resize", metavar="stretch|crop|pad", help="how to reach the model's shape (default: stretch)"
        ),
        images.add_argument("--crop", type=float, metavar="FRACTION", help="keep this central part, such as 0.875"),
        images.add_argument("--size", type=_size, metavar="HxW", help="for a model that takes any size"),
        images.add_argument("--channels", metavar="rgb|bgr", help="the order that the model takes (default: rgb)"),
        sound.add_argument(
            "--features", metavar="whisper|log-mel|mfcc", help="in place of a waveform; as in mfcc,window=30,hop=20"
        ),
        sound.add_argument("--sample-rate", type=int, metavar="HZ", help="that the model takes (default: 16000)"),
        others.add_argument(
            "--columns", type=_names, metavar="A,B,C:F", help="the features, by name or by number from 1"
        ),
        others.add_argument("--label-column", metavar="COLUMN", help="default: one named label, y, class or target"),
        others.add_argument(
            "--stride", type=int, metavar="ROWS", help="between a log's windows (default: their length)"
        ),
        others.add_argument("--decimal", metavar=".|,", help="the decimal mark, where the file leaves it in doubt"),
        others.add_argument(
            "--header", action=argparse.BooleanOptionalAction, help="whether the first row of numbers names the columns"
        ),
        others.add_argument("--raw-dtype", metavar="TYPE", help="the type in .bin files (default: the input's)"),
        others.add_argument("--tokenizer", metavar="FILE", help="reads text for a language model that has none"),
        others.add_argument("--classes", metavar="FILE", help="the names of the model's classes, one on each line"),
        synthetic.add_argument("--range", type=_numbers, metavar="LOW,HIGH", help="of the inputs, as in --range=-1,1"),
        synthetic.add_argument("--count", type=int, metavar="N", help="the number of samples (default: up to 32)"),
    ]
    # These are the names in `choice.OPTIONS`. Importing that would load every reader at the start of each command.
    parser.set_defaults(reading_options=[option.dest for option in options])


def data_of(arguments: argparse.Namespace, path: str | None) -> Any:
    """Return what the exported functions take as `data`, for one path of the command line."""
    options = data_options(arguments)
    if not options:
        return path
    if path is None:
        flag = next(iter(options)).replace("_", "-")
        raise DataError(f"--{flag} says how to read samples; name them with -d, or pass -d synthetic")
    from ai_quant.data.sources.choice import source_of

    return source_of(path, options) or path


def data_options(arguments: argparse.Namespace) -> dict[str, Any]:
    """Return the reading options that were given."""
    values = {name: getattr(arguments, name) for name in arguments.reading_options}
    return {name: value for name, value in values.items() if value is not None}


def _numbers(text: str) -> list[float]:
    def number(word: str) -> float:
        above, slash, below = word.partition("/")
        return float(above) / float(below) if slash else float(word)

    try:
        return [number(word) for word in text.strip("[]()").split(",")]
    except (ValueError, ZeroDivisionError):
        raise argparse.ArgumentTypeError(f'"{text}" is not like 127.5, 1/255 or 124,116,104') from None


def _size(text: str) -> list[int]:
    if not re.fullmatch(r"[0-9]{1,6}([xX,][0-9]{1,6})?", text):
        raise argparse.ArgumentTypeError(f'"{text}" is not like 224 or 480x640')
    return [int(word) for word in re.split("[xX,]", text)]


def _names(text: str) -> list[str]:
    return [word.strip() for word in text.split(",")]
