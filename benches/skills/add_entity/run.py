def run(params: dict[str, int]) -> dict[str, int]:
    return {"sum": params["a"] + params["b"]}
