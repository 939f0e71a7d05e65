def run(params):
    return {"refunded": params["order"]}
