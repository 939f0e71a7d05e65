def tip(amount: int) -> int:
    """Tips the courier."""
    return amount


def receipt(context) -> dict:
    """Prints a receipt."""
    return {"receipt": context.attach("收据".encode(), "receipt.txt")}
