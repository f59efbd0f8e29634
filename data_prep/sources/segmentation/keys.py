"""What a pixel stands for in all of a set's masks, however each file is saved: its colour, or its value."""

from data_prep.mask_files import WHITE_16_BITS
from data_prep.sources.class_lists import ClassList
from data_prep.sources.segmentation.scanning import GREY, Scan

WHITE = 255  # the key of white, at any depth
NO_LABEL = -1  # the key of negative values and of strays
JPEG_DRIFT = 12  # how far JPEG moves the colour of a plain area


def assign(scans: list[Scan], listed: ClassList | None) -> bool:
    """Give each code of each mask its key. Return whether the keys are colours."""
    is_listed = listed is not None and _colours_are_listed(scans, listed)
    has_palettes = any(scan.mode == "P" for scan in scans)
    by_colour = any(map(_is_colourful, scans)) or (is_listed and not has_palettes)
    palette = {colour for scan in scans for colour in scan.palette.values()}
    by_grey = palette <= {GREY * code for scan in scans if scan.mode == "L" for code in scan.counts}
    if not by_colour and _palettes_differ(scans):
        by_grey = not is_listed and all(colour % GREY == 0 for colour in palette)
        by_colour = not by_grey
    # Programs that shrink PNG files save some masks with a palette, or with one bit.
    one_bit = 1 if any(1 in scan.areas for scan in scans if scan.mode != "1") else WHITE
    for scan in scans:
        for code in (*scan.counts, *scan.areas):
            if by_colour:
                scan.keys[code] = scan.colour_of(code)
            elif scan.mode == "RGB" or (scan.mode == "P" and by_grey):
                scan.keys[code] = scan.colour_of(code) & 0xFF
            elif scan.mode == "1":
                scan.keys[code] = one_bit * code
            else:
                scan.keys[code] = WHITE if code == WHITE_16_BITS else max(code, NO_LABEL)
    return by_colour


def _is_colourful(scan: Scan) -> bool:
    """JPEG leaves traces of colour in a grey mask, so there only a coloured area counts."""
    if scan.mode != "RGB" or (scan.counts and not scan.is_lossy):
        return scan.mode == "RGB"
    return any(distance(colour, GREY * (colour & 0xFF)) > JPEG_DRIFT for colour in scan.areas)


def _colours_are_listed(scans: list[Scan], listed: ClassList) -> bool:
    """Tell whether a colour map has all colours of the masks, or all but those of their edges and strays."""
    named = {entry.colour for entry in listed.entries if entry.colour is not None}
    if not named or any(scan.mode not in ("1", "L", "P", "RGB") for scan in scans):
        return False
    if named.issuperset(scan.colour_of(code) for scan in scans for code in scan.counts):
        return True
    solid = {(scan.colour_of(code), JPEG_DRIFT * scan.is_lossy) for scan in scans for code in scan.areas}
    return len(solid) > 1 and all(any(distance(colour, one) <= drift for one in named) for colour, drift in solid)


def _palettes_differ(scans: list[Scan]) -> bool:
    """A program that shrinks PNG files gives each its own palette, in which the indexes mean nothing."""
    uses = {use for scan in scans for use in scan.palette.items()}
    has_one_colour_each = all(len(set(scan.palette.values())) == len(scan.palette) for scan in scans)
    return has_one_colour_each and len(uses) > max(len({code for code, _ in uses}), len({one for _, one in uses}))


def distance(first: int, second: int) -> int:
    """Compare two colours in the band where they differ most."""
    return max(abs(one - other) for one, other in zip(first.to_bytes(3), second.to_bytes(3), strict=True))


def written(key: int, by_colour: bool) -> str:
    return f"#{key:06x}" if by_colour else str(key)
