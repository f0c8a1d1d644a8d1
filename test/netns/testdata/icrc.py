"""Checks the ICRC of every RoCEv2 packet in a capture, and prints their number."""

import struct
import sys
import zlib

from scapy.contrib.roce import BTH
from scapy.layers.inet import IP
from scapy.layers.inet6 import IPv6
from scapy.utils import PcapReader


def expected_icrc(frame):
    if IP in frame:
        return frame[BTH].compute_icrc(b"")
    # Scapy knows the rule for IPv4 only. These are the fields that IPv6 masks.
    masked = bytearray(frame[IPv6].original[:-4])
    masked[0:4] = b"\x6f\xff\xff\xff"  # traffic class and flow label
    masked[7] = 0xFF  # hop limit
    masked[46:48] = b"\xff\xff"  # UDP checksum
    masked[52] = 0xFF  # the BTH's congestion bits
    return struct.pack("<I", zlib.crc32(b"\xff" * 8 + masked))


checked = 0
for number, frame in enumerate(PcapReader(sys.argv[1]), 1):
    if BTH in frame:
        found, expected = frame.original[-4:], expected_icrc(frame)
        if found != expected:
            sys.exit(f"frame {number} has ICRC {found.hex()}, not {expected.hex()}")
        checked += 1
print(checked)
