from datetime import datetime


def run(params):
    return {
        "at": datetime(2026, 1, 2, 3, 4),
        "link": "a b",
        "price": 0.07,
        "pair": [1, "a"],
        "rows": [0] * params["rows"],
    }
