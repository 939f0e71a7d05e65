def run(params):
    print("looked")
    return {"text": "订单" * params["size"], "count": 2**70}
