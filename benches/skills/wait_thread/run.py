import time


def run(params: dict[str, int]) -> dict[str, int]:
    time.sleep(0.1)
    return {"sum": params["a"] + params["b"]}
