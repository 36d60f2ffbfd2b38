"""Reads the coordinate reference system (CRS) of a LAS file, and the units of its axes."""

from __future__ import annotations

import json
from typing import BinaryIO

import numpy as np

from gpudbscan.cli.formats.las_layout import GLOBAL_ENCODING, LasLayout
from gpudbscan.inputs.crs import Crs, Unit, parse_crs

PROJECTION_USER_ID = b"LASF_Projection"
WKT_RECORD_ID = 2112
GEOTIFF_KEYS_RECORD_ID = 34735
WKT_BIT = 16  # of the global encoding: the WKT record takes precedence over the GeoTIFF keys

# GeoTIFF key ids and values.
MODEL_TYPE_KEY = 1024
GEOGRAPHIC_CRS_KEY = 2048
ANGULAR_UNIT_KEY = 2054
PROJECTED_CRS_KEY = 3072
LINEAR_UNIT_KEY = 3076
VERTICAL_CRS_KEY = 4096
VERTICAL_UNIT_KEY = 4099
GEOGRAPHIC_MODEL = 2
USER_DEFINED = 32767
USER_DEFINED_NAME = "user-defined"

# The keys of a converted file's Parquet metadata. GeoTIFF keys can state units that the WKT lacks.
CRS_METADATA_KEY, UNITS_METADATA_KEY = "las:crs", "las:units"


def read_crs(file: BinaryIO, layout: LasLayout) -> Crs | None:
    payloads = {
        record.record_id: record.read_payload(file)
        for record in layout.vlrs + layout.evlrs
        if record.user_id == PROJECTION_USER_ID
    }
    wkt = payloads.get(WKT_RECORD_ID, b"").partition(b"\0")[0].decode(errors="replace").strip()
    keys = payloads.get(GEOTIFF_KEYS_RECORD_ID)
    if wkt and (not keys or GLOBAL_ENCODING.read_value(layout.header) & WKT_BIT):
        return _parse_wkt(wkt)
    return (_parse_geotiff_keys(keys) if keys else None) or (_parse_wkt(wkt) if wkt else None)


def _parse_wkt(wkt: str) -> Crs:
    return parse_crs(wkt)._replace(wkt=wkt)


def make_crs_metadata(crs: Crs) -> dict[str, str]:
    units = {"is_geographic": crs.is_geographic, "horizontal": crs.horizontal_unit, "vertical": crs.vertical_unit}
    return ({CRS_METADATA_KEY: crs.wkt} if crs.wkt else {}) | {UNITS_METADATA_KEY: json.dumps(units)}


def parse_crs_metadata(wkt: bytes | None, units_json: bytes | None) -> Crs | None:
    """Return the CRS that `make_crs_metadata` stored under its two keys."""
    if not units_json:
        return _parse_wkt(wkt.decode()) if wkt else None
    units = json.loads(units_json)
    crs = (
        _parse_wkt(wkt.decode()) if wkt else Crs(name=USER_DEFINED_NAME, wkt=None, is_geographic=units["is_geographic"])
    )
    horizontal, vertical = (
        units[axis] and Unit(name=units[axis][0], factor=units[axis][1]) for axis in ("horizontal", "vertical")
    )
    return crs.with_units(horizontal, vertical)


def _parse_geotiff_keys(payload: bytes) -> Crs | None:
    # After one header row, each row is: key id, the tag that holds the value or 0 for this row, count, value.
    rows = np.frombuffer(payload, "<u2", count=len(payload) // 8 * 4).reshape(-1, 4)[1:].tolist()
    keys = {key: value for key, location, _, value in rows if location == 0 and value}
    if MODEL_TYPE_KEY in keys:
        is_geographic = keys[MODEL_TYPE_KEY] == GEOGRAPHIC_MODEL
    elif GEOGRAPHIC_CRS_KEY in keys or PROJECTED_CRS_KEY in keys:
        is_geographic = PROJECTED_CRS_KEY not in keys  # a projected CRS may also name its geographic base
    else:
        return None
    horizontal = _find_epsg_crs(keys.get(GEOGRAPHIC_CRS_KEY if is_geographic else PROJECTED_CRS_KEY))
    vertical = _find_epsg_crs(keys.get(VERTICAL_CRS_KEY))
    horizontal_unit = _find_epsg_unit(keys.get(ANGULAR_UNIT_KEY if is_geographic else LINEAR_UNIT_KEY))
    vertical_unit = _find_epsg_unit(keys.get(VERTICAL_UNIT_KEY))
    crs = horizontal or Crs(name=USER_DEFINED_NAME, wkt=None, is_geographic=is_geographic)
    return crs.with_units(horizontal_unit, vertical_unit or (vertical.vertical_unit if vertical else None))


def _find_epsg_crs(code: int | None) -> Crs | None:
    crs = None if code in (None, USER_DEFINED) else parse_crs(f"EPSG:{code}")
    return None if crs is None or crs.is_geographic is None else crs


def _find_epsg_unit(code: int | None) -> Unit | None:
    from pyproj.database import get_units_map

    units = get_units_map("EPSG").values() if code else ()
    return next((Unit(name=unit.name, factor=unit.conv_factor) for unit in units if unit.code == str(code)), None)
