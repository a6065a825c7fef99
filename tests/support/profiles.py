"""ICC profiles, written here because a machine may have none."""

import itertools
import struct

import numpy as np

D50 = (0.9642, 1, 0.8249)


def fixed(*numbers):
    return struct.pack(f">{len(numbers)}i", *(round(number * 65536) for number in numbers))


def profile(kind, space, connection, tags):
    tags = {b"wtpt": b"XYZ \0\0\0\0" + fixed(*D50)} | tags
    table, data, start = struct.pack(">I", len(tags)), b"", 132 + 12 * len(tags)
    for name, value in tags.items():
        table += name + struct.pack(">II", start + len(data), len(value))
        data += value + bytes(-len(value) % 4)
    header = struct.pack(">I4xI4s4s4s12x4s28x", start + len(data), 0x02400000, kind, space, connection, b"acsp")
    return (header + fixed(*D50)).ljust(128, b"\0") + table + data


def curve(light):
    return b"curv\0\0\0\0" + struct.pack(">I", len(light)) + (light * 65535).round().astype(">u2").tobytes()


def display_p3():
    signal = np.linspace(0, 1, 1024)
    light = curve(np.where(signal <= 0.04045, signal / 12.92, ((signal + 0.055) / 1.055) ** 2.4))
    primaries = {b"r": (0.5151, 0.2412, -0.0011), b"g": (0.292, 0.6922, 0.0419), b"b": (0.1571, 0.0666, 0.7841)}
    tags = {name + b"XYZ": b"XYZ \0\0\0\0" + fixed(*xyz) for name, xyz in primaries.items()}
    return profile(b"mntr", b"RGB ", b"XYZ ", tags | {name + b"TRC": light for name in primaries})


def press():
    """A table of the Lab colours of inks, each full or absent, that are duller than a screen's colours."""
    inks = np.array([(-40, -35, -50), (-45, 70, -5), (-8, -5, 90), (-85, 0, 0)])
    lab = np.array([(100, 0, 0) + np.array(used) @ inks for used in itertools.product((0, 1), repeat=4)])
    table = ((lab + np.array([0, 128, 128])) * (652.8, 256, 256)).clip(0, 65535).astype(">u2").tobytes()
    line = struct.pack(">2H", 0, 65535)
    lookup = b"mft2\0\0\0\0\4\3\2\0" + fixed(*np.eye(3).flat) + struct.pack(">2H", 2, 2) + 4 * line + table + 3 * line
    return profile(b"prtr", b"CMYK", b"Lab ", {b"A2B0": lookup})


P3, PRESS = display_p3(), press()
GREY = profile(b"mntr", b"GRAY", b"XYZ ", {b"kTRC": curve(np.linspace(0, 1, 256) ** 1.4)})
