"""Read orientation, camera, capture time and GPS position from EXIF. An invalid tag is treated as absent."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from datetime import UTC, datetime
from typing import Any

from msgspec import Struct
from PIL import Image
from PIL.ExifTags import GPS, IFD, Base

from pytest_datacourt.manifest.model import Position

UPRIGHT = 1  # the EXIF orientation that needs no transform
_ORIENTATIONS = range(1, 9)
_DATETIME_LENGTH = len("YYYY:MM:DD HH:MM:SS")


class Tags(Struct, frozen=True, kw_only=True):
    """The metadata of a frame, from EXIF, TIFF or DICOM tags. See `ImageInfo` for the shared fields."""

    orientation: int = UPRIGHT
    camera: str = ""
    taken_at: float | None = None
    position: Position | None = None
    patient: str = ""
    patient_issuer: str = ""
    no_data: float | None = None  # the sample value that marks a missing measurement in a GeoTIFF
    has_alpha: bool = False  # whether the last band of an array raster is alpha


def read_tags(get_exif: Callable[[], Image.Exif]) -> Tags:
    """Parse the result of `get_exif`. If it raises, keep the image file directories (IFDs) read so far."""
    main_ifd: Mapping[int, Any] = {}
    exif_ifd: Mapping[int, Any] = {}
    gps_ifd: Mapping[int, Any] = {}
    with suppress(Exception):  # Pillow's parser has no common error type, and the pixels may be valid
        if exif := get_exif():
            main_ifd = {tag: exif.get(tag) for tag in (Base.Orientation, Base.Make, Base.Model)}
            exif_ifd = exif.get_ifd(IFD.Exif)
            gps_ifd = exif.get_ifd(IFD.GPSInfo)
    if not main_ifd:
        return Tags()
    orientation = main_ifd.get(Base.Orientation, UPRIGHT)
    make, model = _parse_text(main_ifd.get(Base.Make)), _parse_text(main_ifd.get(Base.Model))
    return Tags(
        orientation=int(orientation) if orientation in _ORIENTATIONS else UPRIGHT,
        camera=model if model.startswith(make) else f"{make} {model}".strip(),
        taken_at=_parse_capture_time(exif_ifd),
        position=_parse_position(gps_ifd),
    )


def _parse_text(value: object) -> str:
    return value.partition("\0")[0].strip() if isinstance(value, str) else ""


def _parse_capture_time(exif_ifd: Mapping[int, Any]) -> float | None:
    """Return seconds since 1970, reading the camera's local time as UTC."""
    # OffsetTimeOriginal is ignored: most cameras omit it, and two cameras at one site must be comparable.
    text = _parse_text(exif_ifd.get(Base.DateTimeOriginal)).replace("-", ":")[:_DATETIME_LENGTH]
    subsecond_digits = _parse_text(exif_ifd.get(Base.SubsecTimeOriginal))
    try:
        seconds = datetime.strptime(text, "%Y:%m:%d %H:%M:%S").replace(tzinfo=UTC).timestamp()
    except ValueError:
        return None
    return seconds + (float(f"0.{subsecond_digits}") if subsecond_digits.isdecimal() else 0)


def _parse_position(gps_ifd: Mapping[int, Any]) -> Position | None:
    try:
        latitude = _parse_degrees(gps_ifd[GPS.GPSLatitude], _parse_text(gps_ifd.get(GPS.GPSLatitudeRef)))
        longitude = _parse_degrees(gps_ifd[GPS.GPSLongitude], _parse_text(gps_ifd.get(GPS.GPSLongitudeRef)))
    except (KeyError, TypeError, ValueError, ZeroDivisionError):
        return None
    # A receiver without a fix writes (0, 0).
    is_valid = (latitude, longitude) != (0, 0) and abs(latitude) <= 90 and abs(longitude) <= 180
    return Position(latitude, longitude) if is_valid else None


def _parse_degrees(degrees_minutes_seconds: tuple[float, float, float], hemisphere: str) -> float:
    degrees, minutes, seconds = map(float, degrees_minutes_seconds)
    sign = -1 if hemisphere.upper() in ("S", "W") else 1
    return sign * (degrees + minutes / 60 + seconds / 3600)
