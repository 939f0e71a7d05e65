def run(params):
    return {"credited": params["order"]}
