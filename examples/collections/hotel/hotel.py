"""A small hotel's bookings. This is ordinary Python, which knows nothing of the gateway that serves it."""

from __future__ import annotations

import enum
import os
import sqlite3
from dataclasses import dataclass
from datetime import date, timedelta
from decimal import Decimal
from typing import Annotated

from pydantic import Field

Guest = Annotated[str, Field(min_length=1, max_length=100)]
Nights = Annotated[int, Field(ge=1, le=30)]

DATABASE = sqlite3.connect(os.path.join(os.environ.get("SKILL_DATA_DIR", "."), "bookings.db"))
DATABASE.execute("CREATE TABLE IF NOT EXISTS bookings (number INTEGER PRIMARY KEY, guest, room, arrival, nights)")


class Room(enum.Enum):
    SINGLE = "single"
    DOUBLE = "double"


RATES = {Room.SINGLE: Decimal("90.00"), Room.DOUBLE: Decimal("130.00")}


@dataclass
class Stay:
    room: Room
    arrival: date
    nights: Nights


@dataclass
class Quote:
    total: Decimal
    departure: date


@dataclass
class Booking:
    number: int
    stay: Stay


def quote(room: Room, arrival: date, nights: Nights = 1) -> Quote:
    """Gives the price of a hotel stay. Use when someone asks what a room would cost.

    Args:
        room: The kind of room.
        arrival: The first night.
        nights: How long the stay is.
    """
    return Quote(RATES[room] * nights, arrival + timedelta(days=nights))


def book(guest: Guest, stay: Stay) -> Booking:
    """Reserves a hotel room. Use when a guest has decided to come.

    Args:
        guest: The guest's name, such as Ada.
        stay: The room and its dates.
    """
    with DATABASE:
        row = guest, stay.room.value, stay.arrival.isoformat(), stay.nights
        number = DATABASE.execute("INSERT INTO bookings VALUES (NULL, ?, ?, ?, ?)", row).lastrowid
    return Booking(number or 0, stay)


def find_bookings(guest: Guest) -> list[Booking]:
    """Lists the reservations that a guest already has. Use when someone asks about an existing one.

    Args:
        guest: The guest's name, such as Ada.
    """
    rows = DATABASE.execute("SELECT number, room, arrival, nights FROM bookings WHERE guest = ?", [guest])
    return [Booking(number, Stay(Room(room), date.fromisoformat(day), nights)) for number, room, day, nights in rows]
